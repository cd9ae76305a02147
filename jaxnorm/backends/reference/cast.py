"""The cast of FP8 training."""

import math

import jax
import jax.numpy as jnp

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.sharding import explicit_sharding, partitions, shard_counts, with_partitions
from jaxnorm.spec.cast import GROUPS, TILE, Casts, CastSpec
from jaxnorm.spec.fp8 import Fp8


def cast(x: jax.Array, spec: CastSpec) -> Casts:
    """On an Explicit mesh the results are sharded like `x`, except where a shard would cut a scale."""
    x = round_to(x.astype(jnp.float32), spec.dtype)
    return Casts(
        spec.plain and _quantized(x if spec.plain == GROUPS else _matrix(x), spec.plain),
        spec.transposed and _quantized(_matrix(x).T, spec.transposed),
    )


def _matrix(x: jax.Array) -> jax.Array:
    """All the rows as one axis, whose shards can be only those of the first."""
    for axis in range(1, x.ndim - 1):
        x = _gathered(x, axis)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _quantized(x: jax.Array, spec: Fp8) -> tuple[jax.Array, jax.Array]:
    for axis in (-1,) if spec == GROUPS else (-1, -2):
        if x.shape[axis] % (TILE * shard_counts(x)[axis]) != 0:
            x = _gathered(x, axis)
    if (missing := -x.shape[-1] % TILE) != 0:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    if spec == GROUPS:
        values, scales = fp8.quantize(_split(x, -1), spec)
        return _merged(values, -1), _merged(scales, -1)
    values, scales = fp8.quantize(_split(_split(x, -2), -1).swapaxes(1, 2), spec)
    return _merged(_merged(values.swapaxes(1, 2), -1), -2), _merged(_merged(scales.swapaxes(1, 2), -1), -2)


def _gathered(x: jax.Array, axis: int) -> jax.Array:
    wanted = list(partitions(x))
    wanted[axis] = None
    return with_partitions(x, tuple(wanted))


def _split(x: jax.Array, axis: int) -> jax.Array:
    """Makes the shards of an axis a new axis before it. `fp8.quantize` gathers only its last two."""
    axis, count, own = axis % x.ndim, shard_counts(x)[axis], partitions(x)
    shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return jnp.reshape(
        x, shape, out_sharding=explicit_sharding((*own[: axis + 1], None, *own[axis + 1 :]), x)
    )


def _merged(x: jax.Array, axis: int) -> jax.Array:
    """Undoes `_split`."""
    axis, own = axis % x.ndim, partitions(x)
    shape = (*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])
    return jnp.reshape(x, shape, out_sharding=explicit_sharding((*own[:axis], *own[axis + 1 :]), x))
