"""Quantises a tile's `y` to FP8, in groups of half a register (32) or of two (128)."""

from typing import Any

import numpy as np
import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from jaxnorm.backends.ascend.kernels.tile import (
    Index,
    UbTile,
    Vector,
    chunks_of,
    constant,
    finish_stores,
    mask_of,
    scaled,
)
from jaxnorm.spec.fp8 import FP8_MAX

_MANTISSA_BITS = 23
_ONE_BITS, _INFINITY_BITS = 127 << _MANTISSA_BITS, 255 << _MANTISSA_BITS


@T.macro
def quantize(tile: UbTile) -> None:
    store_amax(tile)
    finish_stores()
    store_scales(tile)
    finish_stores()
    store_values(tile)


@T.macro
def store_amax(tile: UbTile) -> None:
    for row in T.serial(tile.rows):
        if _fp8(tile).group_size == 128:
            for group in T.serial(_groups(tile)):
                larger = simd.vmax(_magnitude(tile, row, 2 * group), _magnitude(tile, row, 2 * group + 1))
                tile.store_scalar("amax", row, simd.vcmax(larger), group)
        else:
            low = simd.pset(32, "PAT_VL32")
            every = simd.pset(32)
            high = simd.pnot(low, every)
            for chunk in tile.chunks():
                magnitude = _magnitude(tile, row, chunk)
                tile.store_scalar("amax", row, simd.vcmax(magnitude, low), 2 * chunk)
                tile.store_scalar("amax", row, simd.vcmax(magnitude, high), 2 * chunk + 1)


@T.macro
def store_scales(tile: UbTile) -> None:
    """Here a lane is a group."""
    for row in T.serial(tile.rows):
        for chunk in chunks_of(_groups(tile)):
            amax = _as_float(simd.vmaxs(tile.load("amax", row, chunk), T.uint32(_floor_bits(tile))))
            if _fp8(tile).scale_format == "float32":
                tile.store("scales", row, chunk, _float32_scale(amax))
                tile.store("inverse_scales", row, chunk, simd.vdiv(constant(FP8_MAX), amax))
            else:
                _store_power_of_two_scales(tile, row, chunk, amax)


@T.macro
def _store_power_of_two_scales(tile: UbTile, row: Index, chunk: Index, amax: Vector) -> None:
    bits = simd.vmins(_as_bits(scaled(amax, 1 / FP8_MAX)), T.uint32(_INFINITY_BITS))
    carried = simd.vadds(bits, T.uint32((1 << _MANTISSA_BITS) - 1))  # any fraction raises the exponent
    real_groups = mask_of(_groups(tile), chunk)  # the rest become zero, which pads the packed layouts
    exponent = simd.vshrs(carried, _MANTISSA_BITS, real_groups)
    finite = simd.vcmps(bits, T.uint32(_INFINITY_BITS), op="lt")
    scale = simd.vsel(_as_float(simd.vshls(exponent, _MANTISSA_BITS)), amax, finite)
    tile.store("scales", row, chunk, exponent if _fp8(tile).scale_format == "ue8m0" else scale)
    tile.store("inverse_scales", row, chunk, simd.vdiv(constant(1), scale))


@T.macro
def store_values(tile: UbTile) -> None:
    """No product exceeds 448 by more than a rounding error, so the conversion needs no clamp."""
    for row in T.serial(tile.rows):
        for chunk in tile.chunks():
            inverse = _inverse_scales(tile, row, chunk)
            tile.store("values", row, chunk, simd.vmul(tile.load("y", row, chunk), inverse))


@T.macro
def _inverse_scales(tile: UbTile, row: Index, chunk: Index) -> Vector:
    if _fp8(tile).group_size == 128:
        return tile.broadcast("inverse_scales", row, chunk // 2)
    low = simd.pset(32, "PAT_VL32")
    first = tile.broadcast("inverse_scales", row, 2 * chunk)
    return simd.vsel(first, tile.broadcast("inverse_scales", row, 2 * chunk + 1), low)


def _float32_scale(amax: Vector) -> Vector:
    """The division corrects its quotient by a remainder, which would underflow for a tiny `amax`."""
    is_small = simd.vcmps(_as_bits(amax), T.uint32(_ONE_BITS), op="lt")
    up, down = (simd.vsel(constant(2.0**power), constant(1), is_small) for power in (64, -64))
    return simd.vmul(simd.vdiv(simd.vmul(amax, up), constant(FP8_MAX)), down)


def _magnitude(tile: UbTile, row: Index, chunk: Index) -> Vector:
    """The bits of `|y|`. They order like the values, with NaN above infinity, so a maximum keeps NaN."""
    return _as_bits(simd.vabs(tile.load("y", row, chunk)))


def _as_bits(value: Vector) -> Vector:
    return T.reinterpret(value, "uint32x64")


def _as_float(bits: Vector) -> Vector:
    return T.reinterpret(bits, "float32x64")


def _fp8(tile: UbTile) -> Any:
    return tile.kernel.spec.quantize


def _floor_bits(tile: UbTile) -> int:
    return int(np.float32(_fp8(tile).amax_floor).view(np.uint32))


def _groups(tile: UbTile) -> int:
    return tile.kernel.width // _fp8(tile).group_size
