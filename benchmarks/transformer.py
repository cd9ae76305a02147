"""The `fold` suite's baseline: a pre-norm transformer with QK-norm and SwiGLU, and no embedding or RoPE."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.case import Contender, Random


class Model(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    batch: int
    sequence: int = 2048
    head_width: int = 128

    def inputs(self):
        """The parameters of each layer, and a batch of activations."""

        def matrix(rows, columns):
            return Random((rows, columns), scale=rows**-0.5)

        width, mlp = self.width, self.mlp_width
        layer = {name: matrix(width, width) for name in ("q", "k", "v", "out")}
        layer |= {"gate": matrix(width, mlp), "up": matrix(width, mlp), "down": matrix(mlp, width)}
        gains = {
            "attention_norm": width,
            "mlp_norm": width,
            "q_norm": self.head_width,
            "k_norm": self.head_width,
        }
        layer |= {name: Random((size,), scale=0.1, mean=1.0) for name, size in gains.items()}
        return [layer] * self.layers, Random((self.batch, self.sequence, width))


MODELS = {"narrow": Model(1024, 3072, layers=4, batch=8), "wide": Model(4096, 14336, layers=2, batch=4)}


def flax_norm(x, gain):
    import flax.linen

    return flax.linen.RMSNorm().apply({"params": {"scale": gain}}, x)


def separate_add(norm, hidden, w_out, stream, gain, w_ins):
    """From the last matrix of one branch to the first ones of the next: their products, and the stream."""
    stream = stream + hidden @ w_out
    normalised = norm(stream, gain)
    return [normalised @ w for w in w_ins], stream


def loss(norm, layers, stream):
    hidden = w_down = None
    for layer in layers:
        w_qkv = [layer[name] for name in "qkv"]
        if hidden is None:
            normalised = norm(stream, layer["attention_norm"])
            qkv = [normalised @ w for w in w_qkv]
        else:
            qkv, stream = separate_add(norm, hidden, w_down, stream, layer["attention_norm"], w_qkv)
        q, k, v = (a.reshape(*a.shape[:2], -1, layer["q_norm"].size) for a in qkv)
        attended = jax.nn.dot_product_attention(
            norm(q, layer["q_norm"]),
            norm(k, layer["k_norm"]),
            v,
            is_causal=True,
            implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        ).reshape(stream.shape)
        w_ins = [layer["gate"], layer["up"]]
        (gate, up), stream = separate_add(norm, attended, layer["out"], stream, layer["mlp_norm"], w_ins)
        hidden, w_down = jax.nn.silu(gate) * up, layer["down"]
    return jnp.square((stream + hidden @ w_down).astype(jnp.float32)).mean()


def gradient(name, norm):
    return Contender(name, jax.grad(functools.partial(loss, norm), (0, 1)))
