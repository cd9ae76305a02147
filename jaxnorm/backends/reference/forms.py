"""The arithmetic of the norm forms. The row kernel is compiled from these functions, and from their VJPs.

All arrays have one rank and one dtype, float32 or float64. `norm(v, weight)` is RMSNorm.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm.sharding import partitions, with_partitions

Norm = Callable[[Array, Array | None], Array]


def rms_norm(v: Array, weight: Array | None, *, eps: float, weight_offset: float) -> Array:
    h = v * lax.rsqrt(jnp.mean(jnp.square(v), -1, keepdims=True) + eps)
    return h if weight is None else h * (weight + weight_offset if weight_offset else weight)


def gated(
    norm: Norm, x: Array, gate: Array, weight: Array | None = None, *, activation: Any, gate_first: bool
) -> list[Array]:
    factor = _activated(activation, gate)
    return [norm(x * factor, weight) if gate_first else norm(x, weight) * factor]


def added(norm: Norm, x: Array, residual: Array, weight: Array | None = None) -> list[Array]:
    return [residual + norm(x, weight)]


def sandwich(
    norm: Norm, x: Array, residual: Array, post_weight: Array | None = None, weight: Array | None = None
) -> list[Array]:
    new_residual = residual + norm(x, post_weight)
    return [norm(new_residual, weight), new_residual]


def rotary(
    norm: Norm, x: Array, cos: Array, sin: Array, weight: Array | None = None, *, interleaved: bool
) -> list[Array]:
    return [rotate(norm(x, weight), cos, sin, interleaved)]


def rotate(v: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """The rotary embedding of the first `2 * cos.shape[-1]` features of each row."""
    sharded, pairs = partitions(v), cos.shape[-1]
    v = with_partitions(v, (*sharded[:-1], None))  # a pair may straddle two shards
    if interleaved:
        turning, *rest = _parts(v, 2 * pairs, 1)
        a, b = jnp.unstack(turning.reshape(*v.shape[:-1], pairs, 2), axis=-1)
        turned = [jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(turning.shape)]
    else:
        a, b, *rest = _parts(v, pairs, 2)
        turned = [a * cos - b * sin, b * cos + a * sin]
    return with_partitions(jnp.concatenate([*turned, *rest], -1), sharded)


def _parts(v: Array, size: int, count: int) -> list[Array]:
    """`count` parts of `size` columns, and then the rest. A GEMM's epilogue needs that in equal parts too."""
    width = v.shape[-1]
    is_even = isinstance(width, int) and width % size == 0
    return jnp.split(v, width // size if is_even else [size * (i + 1) for i in range(count)], -1)


def _activated(activation: Callable[[Array], Any], gate: Array) -> Array:
    factor = activation(gate)
    if not isinstance(factor, Array) or factor.shape != gate.shape:
        got = f"shape {factor.shape}" if isinstance(factor, Array) else type(factor).__name__
        raise TypeError(
            f"activation must return an array of the gate's shape, {gate.shape}, got {got}. "
            "Pass a pointwise function, such as jax.nn.silu."
        )
    return factor.astype(gate.dtype)
