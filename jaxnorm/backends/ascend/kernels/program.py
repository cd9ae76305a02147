"""The persistent, pipelined loop around a pass: it moves tiles between global memory and the UB.

TileLang schedules the copies and the arithmetic on their own pipes, and inserts the flags between them.
"""

from typing import Any

import tilelang.ascend.language as T
from tvm.tirx.script.builder import arg

from jaxnorm.backends.ascend.description import KernelSpec
from jaxnorm.backends.ascend.kernels import transposed_scales
from jaxnorm.backends.ascend.kernels.arithmetic import prepare_resident_parameters
from jaxnorm.backends.ascend.kernels.backward import backward
from jaxnorm.backends.ascend.kernels.forward import forward
from jaxnorm.backends.ascend.kernels.tile import Arrays, Index, UbTile, chunks_of, constant
from jaxnorm.backends.ascend.planner import Role, UbBuffer


def program(kernel: KernelSpec) -> Any:
    """The TileLang function. Its arguments are named after the buffers, and after these extents."""
    extents = {name: T.dynamic(name) for name in ("blocks", "rows", "sequences", "padded_rows")}
    tiling, compute = kernel.tiling, forward if kernel.direction == "forward" else backward

    @T.prim_func
    def main() -> None:
        gm = _declare_arguments(kernel, extents)
        with T.Kernel(extents["blocks"]) as block:
            ub = _allocate(kernel)
            before_tiles(UbTile(kernel, ub, 1), gm)
            tiles = T.ceildiv(extents["rows"], tiling.rows)
            for index in T.Persistent([tiles], extents["blocks"], block, 1, num_stages=tiling.stages):
                first_row = index * tiling.rows
                tile = UbTile(kernel, ub, T.min(tiling.rows, extents["rows"] - first_row))
                copy_in(tile, gm, first_row)
                with T.SimdVF():
                    compute(tile)
                copy_out(tile, gm, first_row)
            after_tiles(UbTile(kernel, ub, 1), gm, block, extents["blocks"])

    return main.with_attr("global_symbol", kernel.name)


@T.macro
def before_tiles(tile: UbTile, gm: Arrays) -> None:
    for buffer in _with_role(tile.kernel, Role.PARAMETER):
        T.copy(gm[buffer.name], tile.ub[buffer.name][:, : buffer.columns])
    if any(_with_role(tile.kernel, Role.RESIDENT, Role.PARTIAL, Role.PADDING)):
        with T.SimdVF():
            prepare_resident_parameters(tile)
            for buffer in _with_role(tile.kernel, Role.PARTIAL, Role.PADDING):
                for chunk in chunks_of(buffer.columns):
                    tile.store(buffer.name, 0, chunk, constant(0))


@T.macro
def copy_in(tile: UbTile, gm: Arrays, first_row: Index) -> None:
    for buffer in _with_role(tile.kernel, Role.INPUT):
        T.copy(gm[buffer.name][first_row : first_row + tile.rows, :], _rows_in_ub(tile, buffer))


@T.macro
def copy_out(tile: UbTile, gm: Arrays, first_row: Index) -> None:
    for buffer in _with_role(tile.kernel, Role.OUTPUT):
        if buffer.name == "scales" and tile.kernel.transposes_scales:
            transposed_scales.copy_out(tile, gm, first_row)
        else:
            T.copy(_rows_in_ub(tile, buffer), gm[buffer.name][first_row : first_row + tile.rows, :])


@T.macro
def after_tiles(tile: UbTile, gm: Arrays, block: Index, blocks: Index) -> None:
    """XLA adds up the cores' partial sums, which spares a barrier across cores."""
    for buffer in _with_role(tile.kernel, Role.PARTIAL):
        T.copy(_rows_in_ub(tile, buffer), gm[buffer.name][block : block + 1, :])
    if tile.has("zero_scales"):
        transposed_scales.pad(tile, gm, block, blocks)


def _declare_arguments(kernel: KernelSpec, extents: dict[str, Index]) -> Arrays:
    rows_by_role = {
        Role.INPUT: extents["rows"],
        Role.OUTPUT: extents["rows"],
        Role.PARAMETER: 1,
        Role.PARTIAL: extents["blocks"],
    }

    def shape(buffer: UbBuffer) -> tuple[Index, ...]:
        fp8 = kernel.spec.quantize
        if fp8 is not None and buffer.name == "scales" and kernel.transposes_scales:
            words = buffer.columns // fp8.scales_per_word
            return extents["sequences"], words, extents["padded_rows"], fp8.scales_per_word
        return rows_by_role[buffer.role], buffer.columns

    arg("blocks", extents["blocks"])
    return {b.name: arg(b.name, T.Tensor(shape(b), b.dtype.name)) for b in _with_role(kernel, *rows_by_role)}


def _allocate(kernel: KernelSpec) -> Arrays:
    ub = {b.name: T.alloc_shared(b.shape(kernel.tiling), b.dtype.name) for b in kernel.buffers}
    T.annotate_buffer_versions({ub[b.name]: b.versions(kernel.tiling) for b in kernel.buffers})
    return ub


def _with_role(kernel: KernelSpec, *roles: Role) -> list[UbBuffer]:
    return [buffer for buffer in kernel.buffers if buffer.role in roles]


def _rows_in_ub(tile: UbTile, buffer: UbBuffer) -> Any:
    return tile.ub[buffer.name][: tile.rows, : buffer.columns]
