"""Casts a matrix to FP8 in one orientation or in both. A thread block reads one tile into registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import jax
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda.ptx import assembly, memory, pointwise
from jaxnorm.backends.cuda.quantize.normalise import normalised_patch
from jaxnorm.backends.cuda.quantize.tile import PATCH, SIDE, SLOT_BYTES, STRETCH_BYTES, THREADS, TileCaster
from jaxnorm.spec.cast import TILE, Casts, CastSpec
from jaxnorm.spec.norm import NormSpec

_PITCH = STRETCH_BYTES | SLOT_BYTES


@dataclass(frozen=True)
class CastKernel:
    """From a matrix whose width is a multiple of 8 to its `Casts`.

    Blocks take the tiles of a `band` of rows of tiles column by column. So those that run together write
    long pieces of the transposed lines, and still read long pieces of the rows.
    """

    spec: CastSpec
    norm: NormSpec | None  # With one, the kernel applies a `Normalisation` first.
    band: int
    pdl: bool

    def __call__(self, stream: Any, operands: tuple[cute.Tensor, Any], results: Casts) -> None:
        x, (leaves, tree) = operands[0], jax.tree.flatten((operands[1], results))
        bands, across = cute.ceil_div(x.shape[0], self.band * TILE), cute.ceil_div(x.shape[1], TILE)
        _kernel.set_name_prefix("jaxnorm_cast", remove_cutlass_symbol=True, keep_mangled_name=False)
        _kernel(self, tree, x, tuple(leaves), across).launch(
            grid=[bands * across * self.band, 1, 1],
            block=[THREADS, 1, 1],
            min_blocks_per_mp=3,  # Four would leave too few registers.
            preferred_smem_carveout=-1,  # the driver's choice; left open, CuTeDSL would need a GPU to compile
            stream=stream,
            use_pdl=self.pdl,
        )


@cute.kernel
def _kernel(
    kernel: cutlass.Constexpr, tree: cutlass.Constexpr, x: cute.Tensor, leaves: Any, across: Int32
) -> None:
    by, results = jax.tree.unflatten(tree, leaves)
    _cast_tile(kernel, x, by, results, across)


def _cast_tile(kernel: CastKernel, x: cute.Tensor, by: Any, results: Casts, across: Int32) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    if kernel.norm:  # The norm's kernel has just read the matrix, so its last rows are still in L2.
        block = cute.arch.grid_dim()[0] - 1 - block
    column, within = assembly.divide(block, kernel.band)
    band, tile_n = assembly.divide(column, across)
    tile_m = band * kernel.band + within
    shared = Int32(SmemAllocator().allocate(SIDE * _PITCH, byte_alignment=SLOT_BYTES).toint())
    row, col = (
        tile * TILE + own * PATCH
        for tile, own in zip((tile_m, tile_n), assembly.divide(thread, SIDE), strict=True)
    )
    if kernel.pdl:
        cute.arch.griddepcontrol_wait()
    if kernel.norm:
        patch = normalised_patch(kernel.norm, x, by, row, col)
    else:
        patch = _load_patch(x, row, col, kernel.spec.dtype)
    if kernel.pdl:
        cute.arch.griddepcontrol_launch_dependents()
    TileCaster(kernel.spec, thread, shared, _PITCH, cute.arch.barrier).run(patch, results, tile_m, tile_n)


def _load_patch(x: cute.Tensor, row: Int32, col: Int32, dtype: str) -> list[list[Int32]]:
    """Zeros outside the matrix. Float32 is rounded to `dtype`."""
    (rows, cols), size = x.shape, x.element_type.width // 8
    first, stride = x.iterator.toint() + (Int64(row) * Int64(cols) + Int64(col)) * size, Int64(cols) * size

    def load_row(i: int) -> list[Int32]:
        address, live = Int64(first + i * stride), (rows - row > i) & (col < cols)
        return [
            word for at in range(0, PATCH * size, 16) for word in memory.load_global(address, at, 16, live)
        ]

    def rounded(words: Sequence[Int32]) -> list[Int32]:
        values = [pointwise.unpack("float32", words, i) for i in range(PATCH)]
        return [pointwise.pack(dtype, values[i : i + 2])[0] for i in range(0, PATCH, 2)]

    loaded = list(map(load_row, range(PATCH)))
    return loaded if size == 2 else list(map(rounded, loaded))
