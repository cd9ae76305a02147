"""Layers in the layouts of public models, in plain `jax.numpy`. Each loss takes its weights and its input."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from benchmarks.case import Case, Random
from benchmarks.fuse import gradient_cases
from benchmarks.models import Weights

HEAD_WIDTH = 128


def _norm(x: jax.Array, weight: Any = 1.0, centred: bool = False) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide = wide - wide.mean(-1, keepdims=True) if centred else wide
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def _rotate(x: jax.Array) -> jax.Array:
    """Neighbouring columns, with the heads before the tokens."""
    angles = jnp.arange(x.shape[2])[:, None] * 1e4 ** -jnp.linspace(0, 1, HEAD_WIDTH // 2)
    pairs, cos, sin = x.reshape(*x.shape[:-1], -1, 2), jnp.cos(angles), jnp.sin(angles)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape).astype(x.dtype)


def _attend(*heads_first: jax.Array) -> jax.Array:
    q, k, v = (part.swapaxes(1, 2).astype(jnp.bfloat16) for part in heads_first)
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attended = jax.nn.dot_product_attention(q, k, v, implementation=implementation)
    return attended.reshape(*q.shape[:2], -1).astype(heads_first[0].dtype)


def _heads(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, HEAD_WIDTH).swapaxes(1, 2)


def parallel_layer(x: jax.Array, weights: Weights) -> jax.Array:
    """As in diffusion transformers, attention and the MLP share both GEMMs."""
    width = x.shape[-1]
    both = _norm(x, centred=True) @ weights["in"] + weights["bias"]
    *qkv, hidden = jnp.split(both, [width, 2 * width, 3 * width], -1)
    q, k, v = map(_heads, qkv)
    attended = _attend(_rotate(_norm(q, weights["q_norm"])), _rotate(_norm(k, weights["k_norm"])), v)
    return x + jnp.concatenate([attended, jax.nn.gelu(hidden)], -1) @ weights["out"]


def serial_layer(x: jax.Array, weights: Weights) -> jax.Array:
    """Packed q, k and v, and a named activation. A weight has an adapter if `weights` holds one."""

    def linear(x: jax.Array, name: str) -> jax.Array:
        if f"{name}_a" not in weights:
            return x @ weights[name]
        frozen = jax.lax.stop_gradient(weights[name])
        return x @ frozen + (x @ weights[f"{name}_a"]) @ weights[f"{name}_b"] * 1.5

    q, k, v = map(_heads, jnp.split(linear(_norm(x, centred=True), "qkv"), 3, -1))
    x = x + linear(_attend(_rotate(q), _rotate(k), v), "out")
    hidden = jax.nn.gelu(linear(_norm(x, centred=True), "up"))
    return x + linear(checkpoint_name(hidden, "hidden"), "down")


def _loss(layer: Any, layers: Any, x: jax.Array, precision: str | None = None) -> jax.Array:
    """A list of layers is unrolled, and stacked weights are scanned."""
    with jax.default_matmul_precision(precision):
        if isinstance(layers, list):
            x = functools.reduce(layer, layers, x)
        else:
            x = jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, layers)[0]
    return jnp.square(x.astype(jnp.float32)).mean()


def _matrices(shapes: dict[str, tuple[int, int]]) -> Weights:
    return {name: Random(shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}


def suite() -> list[Case]:
    parallel = _matrices({"in": (3072, 7 * 3072), "out": (5 * 3072, 3072)})
    parallel |= {"bias": Random((7 * 3072,), scale=0.1)}
    parallel |= dict.fromkeys(("q_norm", "k_norm"), Random((HEAD_WIDTH,), scale=0.1, mean=1.0))
    shapes = {"qkv": (1536, 3 * 1536), "out": (1536, 1536), "up": (1536, 6144), "down": (6144, 1536)}
    serial, x = _matrices(shapes), Random((8, 2048, 1536))
    adapters = _matrices({f"{name}_a": (k, 16) for name, (k, _) in shapes.items()})
    adapters |= _matrices({f"{name}_b": (16, n) for name, (_, n) in shapes.items()})
    stacked = {name: replace(array, shape=(4, *array.shape)) for name, array in serial.items()}
    in_float32 = jax.tree.map(lambda array: replace(array, dtype="float32"), ([serial] * 4, x))
    loss = functools.partial(_loss, serial_layer)
    cases = {
        "parallel layers": (
            functools.partial(_loss, parallel_layer),
            ([parallel] * 3, Random((2, 4608, 3072))),
        ),
        "packed q, k and v, scan": (loss, (stacked, x)),
        "adapters": (loss, ([serial | adapters] * 4, x)),
        "float32, BF16_BF16_F32": (functools.partial(loss, precision="BF16_BF16_F32"), in_float32),
    }
    return [
        case for name, (own, inputs) in cases.items() for case in gradient_cases(name, own, (0, 1), inputs)
    ]
