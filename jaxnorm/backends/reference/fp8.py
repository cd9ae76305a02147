"""FP8 group quantisation, and the layouts of its scales."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm.backends.reference.rounding import divide_exactly
from jaxnorm.backends.reference.tangents import straight_through, without_derivative
from jaxnorm.sharding import partitions, shard_counts, with_partitions
from jaxnorm.spec.fp8 import FP8_MAX, NAN_BITS, Fp8


def quantize(
    y: jax.Array, fp8: Fp8, divide: Callable[[jax.Array, jax.Array], jax.Array] = divide_exactly
) -> tuple[jax.Array, jax.Array]:
    """The values and scales of `y`, already rounded to its output dtype. `divide` must round correctly."""
    y = without_derivative(y.astype(jnp.float32), fp8.keep_unquantized)
    groups = _grouped(_whole_rows(y), fp8)  # a shard may end inside a group
    # Magnitudes order as their bits do, with NaN on top. XLA's float maximum can drop a NaN.
    magnitudes = lax.bitcast_convert_type(groups, jnp.int32) & 0x7FFFFFFF
    floor = np.float32(fp8.amax_floor).view(np.int32)
    largest = jnp.maximum(_block_maxima(magnitudes.max(-1), fp8), floor)
    amax = lax.bitcast_convert_type(largest, jnp.float32)
    if fp8.scale_format == "float32":
        limit = jnp.full_like(amax, FP8_MAX)
        scales, inverse = divide(amax, limit), divide(limit, amax)
    else:
        exponent = _ceil_exponent(amax * np.float32(1 / FP8_MAX))
        finite = exponent < 255
        scales = jnp.where(finite, _power_of_two(exponent), amax)
        inverse = jnp.where(finite, _power_of_two(254 - exponent), 1 / amax)
        if fp8.scale_format == "ue8m0":
            scales = lax.bitcast_convert_type(exponent.astype(jnp.uint8), jnp.float8_e8m0fnu)
    inverse = _for_each_row(inverse, fp8, y.shape)
    values = jnp.clip(groups * inverse[..., None], -FP8_MAX, FP8_MAX)  # the cast alone overflows to NaN
    scales = straight_through(scales, _block_maxima(groups[..., 0], fp8))  # so that their derivative raises
    # On GPUs XLA drops a cast to FP8 that is cast back, which would leave the values unquantised.
    values = lax.optimization_barrier(values.astype(jnp.float8_e4m3fn).reshape(y.shape))
    return values, arrange_scales(scales, fp8)


def dequantize(values: jax.Array, scales: jax.Array, fp8: Fp8) -> jax.Array:
    """The float32 product of each value and its group's scale."""
    if shard_counts(values)[-1] > 1 and values.shape[-1] % (shard_counts(values)[-1] * fp8.group_size):
        values = _whole_rows(values)  # a shard ends inside a group
    scales = scale_of_each_row(scales, fp8, values.shape)
    if (mesh := jax.typeof(values).sharding.mesh).explicit_axes:
        scales = with_partitions(scales, partitions(values), mesh)
    return (_grouped(values.astype(jnp.float32), fp8) * scales[..., None]).reshape(values.shape)


def scale_of_each_row(scales: jax.Array, fp8: Fp8, shape: tuple[Any, ...]) -> jax.Array:
    """The scales of values of `shape` (..., S, N) as float32 (..., S, G), from any format and layout."""
    scales = row_scales(scales, fp8, shape)
    if fp8.scale_format == "ue8m0":
        exponent = lax.bitcast_convert_type(scales, jnp.uint8).astype(jnp.int32)
        # NaN is chosen as bits, because `debug_nans` reports a float NaN even where it is not selected.
        scales = lax.bitcast_convert_type(jnp.where(exponent < 255, exponent << 23, NAN_BITS), jnp.float32)
    return _for_each_row(scales, fp8, shape)


def arrange_scales(scales: jax.Array, fp8: Fp8) -> jax.Array:
    """Moves scales from the row layout to `fp8.scale_layout`."""
    if fp8.scale_layout == "row":
        return scales
    *lead, rows, groups = scales.shape
    *_, words, padded_rows = fp8.scales_shape((*lead, rows * fp8.block_rows, groups * fp8.group_size))
    padding = [(0, 0)] * len(lead) + [(0, padded_rows - rows), (0, words * fp8.scales_per_word - groups)]
    scales = _unsharded_matrix(scales)
    if fp8.scale_format == "float32" or fp8.scale_format == "pow2":
        return jnp.pad(scales, padding).mT
    exponents = jnp.pad(lax.bitcast_convert_type(scales, jnp.uint8), padding)  # e8m0 itself has no zero
    if fp8.scales_per_word == 1:
        padded = lax.bitcast_convert_type(exponents, scales.dtype)
        return straight_through(padded, jnp.pad(scales.astype(jnp.float32), padding)).mT
    exponents = exponents.reshape(*lead, padded_rows, words, fp8.scales_per_word).astype(fp8.scales_dtype)
    return (exponents << _byte_shifts(fp8, exponents.ndim)).sum(-1, promote_integers=False).mT


def row_scales(scales: jax.Array, fp8: Fp8, shape: tuple[Any, ...]) -> jax.Array:
    """Moves the scales of values of `shape` from `fp8.scale_layout` to the row layout."""
    if fp8.scale_layout == "row":
        return scales
    scales = _unsharded_matrix(scales).mT
    if fp8.scales_per_word > 1:
        exponents = (scales[..., None] >> _byte_shifts(fp8, scales.ndim + 1)) & 0xFF
        scales = lax.bitcast_convert_type(lax.collapse(exponents.astype(jnp.uint8), -2), jnp.float8_e8m0fnu)
    return scales[..., : fp8.scale_rows(shape[-2]), : shape[-1] // fp8.group_size]


def _block_maxima(by_row: jax.Array, fp8: Fp8) -> jax.Array:
    """From (..., S, G) magnitudes to the largest in each block of rows. The last block may be short."""
    if fp8.block_rows == 1:
        return by_row
    *lead, rows, groups = by_row.shape
    blocks = fp8.scale_rows(rows)
    by_row = _unsharded_matrix(by_row)
    if (missing := blocks * fp8.block_rows - rows) != 0:
        by_row = jnp.pad(by_row, [(0, 0)] * len(lead) + [(0, missing), (0, 0)])
    return by_row.reshape(*lead, blocks, fp8.block_rows, groups).max(-2)


def _for_each_row(by_block: jax.Array, fp8: Fp8, shape: tuple[Any, ...]) -> jax.Array:
    """Repeats each block's scales for the rows of values of `shape`."""
    if fp8.block_rows == 1:
        return by_block
    *lead, blocks, groups = by_block.shape
    repeated = jnp.broadcast_to(
        _unsharded_matrix(by_block)[..., None, :], (*lead, blocks, fp8.block_rows, groups)
    )
    return repeated.reshape(*lead, blocks * fp8.block_rows, groups)[..., : shape[-2], :]


def _byte_shifts(fp8: Fp8, rank: int) -> np.ndarray:
    """Where a word's exponents lie. A bitcast between sizes would not survive a symbolic export."""
    return np.array(range(0, 8 * fp8.scales_per_word, 8), fp8.scales_dtype, ndmin=rank)


def _grouped(y: jax.Array, fp8: Fp8) -> jax.Array:
    return y.reshape(*y.shape[:-1], y.shape[-1] // fp8.group_size, fp8.group_size)


def _whole_rows(y: jax.Array) -> jax.Array:
    return with_partitions(y, (*partitions(y)[:-1], None))


def _unsharded_matrix(scales: jax.Array) -> jax.Array:
    """Padding cannot be split evenly over an Explicit mesh, and scales are small enough to gather."""
    return with_partitions(scales, (*partitions(scales)[:-2], None, None))


def _ceil_exponent(value: jax.Array) -> jax.Array:
    """The biased exponent of the least power of two that is at least `value`; 255 for NaN and infinity."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    return jnp.where(jnp.isfinite(value), (bits + 0x7FFFFF) >> 23, 255)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(biased_exponent << 23, jnp.float32)
