"""Row means, centring and the weight: the arithmetic that both passes share."""

from collections.abc import Callable

import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from jaxnorm.backends.ascend.kernels.tile import Index, UbTile, Vector, constant, scaled

Term = Callable[[UbTile, Index, Index], Vector]  # of a row and a chunk


@T.macro
def store_row_means(tile: UbTile, name: str, term: Term) -> None:
    for row in T.serial(tile.rows):
        tile.store_scalar(name, row, row_mean(tile, row, term))


@T.macro
def row_mean(tile: UbTile, row: Index, term: Term) -> Vector:
    """The mean of `term` along a row, in the first lane. The order of the sum depends on the width alone."""
    sums = simd.alloc_var("float32")
    sums = constant(0)
    for chunk in tile.chunks():
        inside = tile.mask(chunk)
        sums = simd.vsel(simd.vadd(sums, term(tile, row, chunk)), sums, inside)
    return mean_of_lanes(tile, sums)


def mean_of_lanes(tile: UbTile, sums: Vector) -> Vector:
    return simd.vdiv(simd.vcadd(sums), constant(tile.kernel.width))


def normalized(tile: UbTile, row: Index, value: Vector, *means: str) -> Vector:
    """LayerNorm first subtracts the statistics named in `means`, one after the other."""
    for name in means if tile.kernel.spec.center else ():
        value = simd.vsub(value, tile.broadcast(name, row))
    return simd.vmul(value, tile.broadcast("rstd", row))


def weighted(tile: UbTile, chunk: Index, value: Vector) -> Vector:
    """`value * ((weight + weight_offset) * out_scale)`."""
    if tile.has("weight"):
        return simd.vmul(value, parameter(tile, "weight", chunk))
    return scaled(value, tile.kernel.spec.out_scale)


def parameter(tile: UbTile, name: str, chunk: Index) -> Vector:
    resident = f"resident_{name}"
    return tile.load(resident, 0, chunk) if tile.has(resident) else _prepared(tile, name, chunk)


@T.macro
def prepare_resident_parameters(tile: UbTile) -> None:
    for name in ("weight", "bias"):
        if tile.has(f"resident_{name}"):
            for chunk in tile.chunks():
                tile.store(f"resident_{name}", 0, chunk, _prepared(tile, name, chunk))


def _prepared(tile: UbTile, name: str, chunk: Index) -> Vector:
    value, spec = tile.load(name, 0, chunk), tile.kernel.spec
    if name == "bias":
        return value
    if spec.weight_offset:
        value = simd.vadds(value, T.float32(spec.weight_offset))
    return scaled(value, spec.out_scale)
