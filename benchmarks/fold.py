"""The folded norm: one chain against its two bare GEMMs, and the transformer's gradient."""

import functools

import jax
import jax.numpy as jnp

from benchmarks import transformer
from benchmarks.case import Case, Contender, Random, by_both_clocks
from jaxnorm import fold, fuse

CHAINS = {"narrow": (16384, 1024, 3072), "wide": (8192, 4096, 14336)}  # rows, width, projected width


def _bare(x, w_out, stream, gain, w_in):
    return x @ w_out @ w_in


def _unfused(x, w_out, stream, gain, w_in):
    return transformer.separate_add(transformer.flax_norm, x, w_out, stream, gain, [w_in])


def _chain(name):
    rows, width, projected = CHAINS[name]
    w_out, w_in = (Random((width, columns), scale=width**-0.5) for columns in (width, projected))
    inputs = (
        Random((rows, width)),
        w_out,
        Random((rows, width)),
        Random((width,), scale=0.1, mean=1.0),
        w_in,
    )
    contenders = [
        Contender("cublas", _bare),
        Contender("jaxnorm", fold.linear_norm_linear),
        Contender("jaxnorm, separate norm", functools.partial(fold.linear_norm_linear, fold=False)),
        Contender("xla", _unfused),
    ]
    return Case(f"{name} chain", inputs, contenders)


def loss(layers, stream, **options):
    """The function of `transformer.loss`."""
    chain = functools.partial(fold.linear_norm_linear, **options)
    hidden = w_down = None
    for layer in layers:
        w_qkv = (*(fold.HeadNorm(layer[name], layer[f"{name}_norm"]) for name in "qk"), layer["v"])
        if hidden is None:
            qkv, stream = fold.norm_linear(stream, layer["attention_norm"], w_qkv)
        else:
            qkv, stream = chain(hidden, w_down, stream, layer["attention_norm"], w_qkv)
        attended = jax.nn.dot_product_attention(
            *(a.reshape(*a.shape[:2], -1, layer["q_norm"].size) for a in qkv),
            is_causal=True,
            implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        ).reshape(stream.shape)
        mlp, w_down = fold.SwiGLU(layer["gate"], layer["up"]), layer["down"]
        hidden, stream = chain(attended, layer["out"], stream, layer["mlp_norm"], mlp)
    return jnp.square((stream + hidden @ w_down).astype(jnp.float32)).mean()


def gradient(name, function):
    return Contender(name, jax.grad(function, (0, 1)))


def _step(model):
    contenders = [
        gradient("jaxnorm", fuse(loss)),
        gradient("jaxnorm, no outer fuse", loss),
        gradient("jaxnorm, separate norm", fuse(functools.partial(loss, fold=False))),
        gradient("flax under fuse", fuse(functools.partial(transformer.loss, transformer.flax_norm))),
        transformer.gradient("flax", transformer.flax_norm),
    ]
    inputs = transformer.MODELS[model].inputs()
    return by_both_clocks(Case(f"{model} gradient", inputs, contenders, scratch=True))


def suite():
    return [_chain("narrow"), _chain("wide"), *_step("narrow"), *_step("wide")]
