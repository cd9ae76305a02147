"""The forward pass over one tile."""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from jaxnorm.backends.ascend.kernels import arithmetic
from jaxnorm.backends.ascend.kernels.fp8 import quantize
from jaxnorm.backends.ascend.kernels.tile import (
    Index,
    UbTile,
    Vector,
    constant,
    finish_stores,
    rounded,
    scaled,
)


@T.macro
def forward(tile: UbTile) -> None:
    if tile.has("new_residual") or tile.has("sum"):
        add_inputs(tile)
        finish_stores()
    if tile.kernel.spec.center:
        arithmetic.store_row_means(tile, "rough_mean", _prenorm)
        finish_stores()
        store_centered_statistics(tile)
    else:
        store_rstd(tile)
    finish_stores()
    normalize(tile)
    if tile.kernel.spec.quantize is not None:
        finish_stores()
        quantize(tile)


@T.macro
def add_inputs(tile: UbTile) -> None:
    for row in T.serial(tile.rows):
        for chunk in tile.chunks():
            total = _sum_of_inputs(tile, row, chunk)
            for name in ("new_residual", "sum"):
                if tile.has(name):
                    tile.store(name, row, chunk, total)


@T.macro
def store_rstd(tile: UbTile) -> None:
    for row in T.serial(tile.rows):
        tile.store_scalar("rstd", row, _rstd(tile, arithmetic.row_mean(tile, row, _square)))


@T.macro
def store_centered_statistics(tile: UbTile) -> None:
    """One pass sums the deviations from the rough mean and their squares. The first sum corrects both."""
    sums = simd.alloc_var("float32")
    squares = simd.alloc_var("float32")
    for row in T.serial(tile.rows):
        rough_mean = tile.broadcast("rough_mean", row)
        sums = constant(0)
        squares = constant(0)
        for chunk in tile.chunks():
            inside = tile.mask(chunk)
            deviation = simd.vsel(simd.vsub(_prenorm(tile, row, chunk), rough_mean), constant(0), inside)
            sums = simd.vadd(sums, deviation)
            squares = simd.vadd(squares, simd.vmul(deviation, deviation))
        correction = arithmetic.mean_of_lanes(tile, sums)
        variance = simd.vsub(arithmetic.mean_of_lanes(tile, squares), simd.vmul(correction, correction))
        tile.store_scalar("correction", row, correction)
        tile.store_scalar("rstd", row, _rstd(tile, simd.vmax(variance, constant(0))))
        if tile.has("mean"):
            tile.store_scalar("mean", row, simd.vadd(rough_mean, correction))


@T.macro
def normalize(tile: UbTile) -> None:
    for row in T.serial(tile.rows):
        for chunk in tile.chunks():
            h = arithmetic.normalized(tile, row, _prenorm(tile, row, chunk), "rough_mean", "correction")
            y = arithmetic.weighted(tile, chunk, rounded(h, tile.kernel.rounded_to))
            if tile.has("bias"):
                y = simd.vadd(y, arithmetic.parameter(tile, "bias", chunk))
            tile.store("y", row, chunk, y)


def _sum_of_inputs(tile: UbTile, row: Index, chunk: Index) -> Vector:
    total, x_scale = tile.load("x", row, chunk), tile.kernel.spec.x_scale
    if tile.has("x2"):
        total = rounded(simd.vadd(total, tile.load("x2", row, chunk)), tile.dtype("x"))
    if x_scale != 1:
        total = rounded(scaled(total, x_scale), tile.dtype("x"))
    if tile.has("residual"):
        total = simd.vadd(total, tile.load("residual", row, chunk))
    return total


def _prenorm(tile: UbTile, row: Index, chunk: Index) -> Vector:
    """The value that gets normalised. `sum` exists only where the other two differ from it."""
    return tile.load(next(filter(tile.has, ("sum", "new_residual", "x"))), row, chunk)


@T.macro
def _square(tile: UbTile, row: Index, chunk: Index) -> Vector:
    value = _prenorm(tile, row, chunk)
    return simd.vmul(value, value)


def _rstd(tile: UbTile, variance: Vector) -> Vector:
    return simd.vdiv(constant(1), simd.vsqrt(simd.vadds(variance, T.float32(tile.kernel.spec.eps))))
