"""Language models in plain `jax.numpy`, written as their users write them. Nothing here knows of jaxnorm.

All have causal attention with grouped queries, a rotary embedding on halves, and a tied embedding.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.case import Integers, Random

Weights = dict[str, Any]
Stacking = Literal["unrolled", "checkpointed", "scan"]  # the second is a `scan` of `jax.checkpoint`


class Model(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    layers: int
    vocabulary: int
    batch: int
    sequence: int = 2048
    qk_norm: bool = False
    gemma: bool = False  # norms after each branch too, weights stored less one, GeGLU and a scaled embedding


MODELS = {
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128, layers=28, vocabulary=151936, batch=8, qk_norm=True),
    "Gemma3-1B": Model(
        1152, 6912, 4, 1, 256, layers=26, vocabulary=262144, batch=8, qk_norm=True, gemma=True
    ),
    "Llama-1B": Model(2048, 8192, 32, 8, 64, layers=16, vocabulary=128256, batch=4),
    "Llama-8B": Model(4096, 14336, 32, 8, 128, layers=32, vocabulary=128256, batch=4),
}


def rms_norm(model: Model, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    normalised = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + 1e-6)
    return (normalised * (1 + weight if model.gemma else weight)).astype(x.dtype)


def rotary_tables(model: Model) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines, of shape `(sequence, 1, head_width / 2)`."""
    frequencies = 1e6 ** (-jnp.arange(0, model.head_width, 2) / model.head_width)
    angles = jnp.arange(model.sequence)[:, None, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def attention(model: Model, tables: tuple[jax.Array, jax.Array], x: jax.Array, weights: Weights) -> jax.Array:
    q, k, v = ((x @ weights[name]).reshape(*x.shape[:2], -1, model.head_width) for name in "qkv")
    if model.qk_norm:
        q, k = rms_norm(model, q, weights["q_norm"]), rms_norm(model, k, weights["k_norm"])
    suits_cudnn = jax.default_backend() == "gpu" and x.dtype != jnp.float32 and model.sequence > 1
    implementation = "cudnn" if suits_cudnn else "xla"
    attended = jax.nn.dot_product_attention(
        rotate(q, *tables), rotate(k, *tables), v, is_causal=True, implementation=implementation
    )
    return attended.reshape(*x.shape[:2], -1) @ weights["out"]


def mlp(model: Model, x: jax.Array, weights: Weights) -> jax.Array:
    activation = jax.nn.gelu if model.gemma else jax.nn.silu
    return (activation(x @ weights["gate"]) * (x @ weights["up"])) @ weights["down"]


def layer(model: Model, tables: tuple[jax.Array, jax.Array], x: jax.Array, weights: Weights) -> jax.Array:
    y = attention(model, tables, rms_norm(model, x, weights["attention_norm"]), weights)
    x = x + (rms_norm(model, y, weights["post_attention_norm"]) if model.gemma else y)
    y = mlp(model, rms_norm(model, x, weights["mlp_norm"]), weights)
    return x + (rms_norm(model, y, weights["post_mlp_norm"]) if model.gemma else y)


def run_layers(model: Model, stacking: Stacking, layers: Any, x: jax.Array) -> jax.Array:
    step = functools.partial(layer, model, rotary_tables(model))
    if stacking == "unrolled":
        return functools.reduce(step, layers, x)
    body = jax.checkpoint(step, prevent_cse=False) if stacking == "checkpointed" else step
    return jax.lax.scan(lambda x, weights: (body(x, weights), None), x, layers)[0]


def layers_loss(model: Model, stacking: Stacking, layers: Any, x: jax.Array) -> jax.Array:
    """A loss of the layers alone, with no embedding or head. It takes `layers_inputs`."""
    return jnp.square(run_layers(model, stacking, layers, x).astype(jnp.float32)).mean()


def whole_loss(model: Model, weights: Weights, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy with one-hot labels, which XLA runs faster than a gather. It takes `whole_inputs`."""
    x = weights["embedding"][tokens]
    x = run_layers(model, "checkpointed", weights["layers"], x * model.width**0.5 if model.gemma else x)
    logits = (rms_norm(model, x, weights["final_norm"]) @ weights["embedding"].T).astype(jnp.float32)
    return -(jax.nn.one_hot(labels, model.vocabulary) * jax.nn.log_softmax(logits)).sum(-1).mean()


def layers_inputs(model: Model, stacking: Stacking) -> tuple[Any, Random]:
    """The layers' weights, as a list or stacked for `scan`, and a batch of activations."""
    stack = () if stacking == "unrolled" else (model.layers,)
    width, queries, keys = model.width, model.heads * model.head_width, model.kv_heads * model.head_width
    matrices = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "out": (queries, width)}
    matrices |= {
        "gate": (width, model.mlp_width),
        "up": (width, model.mlp_width),
        "down": (model.mlp_width, width),
    }
    norms = {"attention_norm": width, "mlp_norm": width}
    if model.qk_norm:
        norms |= {"q_norm": model.head_width, "k_norm": model.head_width}
    if model.gemma:
        norms |= {"post_attention_norm": width, "post_mlp_norm": width}
    weights = {name: Random((*stack, *shape), scale=shape[0] ** -0.5) for name, shape in matrices.items()}
    weights |= {name: _norm_weight(model, (*stack, size)) for name, size in norms.items()}
    return weights if stack else [weights] * model.layers, Random((model.batch, model.sequence, width))


def whole_inputs(model: Model) -> tuple[Weights, Integers, Integers]:
    weights = {
        "embedding": Random((model.vocabulary, model.width), scale=model.width**-0.5),
        "layers": layers_inputs(model, "checkpointed")[0],
        "final_norm": _norm_weight(model, (model.width,)),
    }
    tokens = Integers((model.batch, model.sequence), below=model.vocabulary)
    return weights, tokens, tokens


def _norm_weight(model: Model, shape: tuple[int, ...]) -> Random:
    return Random(shape, scale=0.1, mean=0.0 if model.gemma else 1.0)
