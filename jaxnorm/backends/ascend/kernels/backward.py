"""The backward pass over one tile. `h` is the normalised value, and `dh` is `dy` times the weight."""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from jaxnorm.backends.ascend.kernels import arithmetic
from jaxnorm.backends.ascend.kernels.tile import Index, UbTile, Vector, finish_stores, rounded, scaled


@T.macro
def backward(tile: UbTile) -> None:
    if tile.has("dx") or tile.has("dresidual"):
        arithmetic.store_row_means(tile, "mean_dh_h", _dh_times_h)
        if tile.kernel.spec.center:
            arithmetic.store_row_means(tile, "mean_dh", _dh)
        finish_stores()
        store_input_gradients(tile)
    if tile.has("dweight"):
        accumulate_columns(tile, "dweight", _dy_times_h)
    if tile.has("dbias"):
        accumulate_columns(tile, "dbias", _dy)


@T.macro
def store_input_gradients(tile: UbTile) -> None:
    for row in T.serial(tile.rows):
        for chunk in tile.chunks():
            along_h = simd.vmul(_h(tile, row, chunk), tile.broadcast("mean_dh_h", row))
            dv = simd.vsub(_dh(tile, row, chunk), along_h)
            if tile.kernel.spec.center:
                dv = simd.vsub(dv, tile.broadcast("mean_dh", row))
            dv = simd.vmul(dv, tile.broadcast("rstd", row))
            if tile.has("dnew_residual"):
                dv = simd.vadd(dv, tile.load("dnew_residual", row, chunk))
            if tile.has("dx"):
                tile.store("dx", row, chunk, scaled(dv, tile.kernel.spec.x_scale))
            if tile.has("dresidual"):
                tile.store("dresidual", row, chunk, dv)


@T.macro
def accumulate_columns(tile: UbTile, name: str, term: arithmetic.Term) -> None:
    """Adds the tile's rows of `term` to this core's partial sums."""
    sums = simd.alloc_var("float32")
    for chunk in tile.chunks():
        sums = tile.load(name, 0, chunk)
        for row in T.serial(tile.rows):
            sums = simd.vadd(sums, term(tile, row, chunk))
        tile.store(name, 0, chunk, sums)


def _dy(tile: UbTile, row: Index, chunk: Index) -> Vector:
    return tile.load("dy", row, chunk)


def _h(tile: UbTile, row: Index, chunk: Index) -> Vector:
    return arithmetic.normalized(tile, row, tile.load("prenorm", row, chunk), "mean")


def _dh(tile: UbTile, row: Index, chunk: Index) -> Vector:
    return arithmetic.weighted(tile, chunk, _dy(tile, row, chunk))


def _dh_times_h(tile: UbTile, row: Index, chunk: Index) -> Vector:
    return simd.vmul(_dh(tile, row, chunk), _h(tile, row, chunk))


def _dy_times_h(tile: UbTile, row: Index, chunk: Index) -> Vector:
    return simd.vmul(_dy(tile, row, chunk), rounded(_h(tile, row, chunk), tile.kernel.rounded_to))
