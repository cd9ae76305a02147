"""How a GEMM is cut into tiles, and what that leaves of shared memory and registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp

from jaxnorm.spec.cast import TILE
from jaxnorm.spec.gemm import SCALE_BLOCK, GemmCall, Ragged, Side
from jaxnorm.spec.program import Bits, Matrix, Program, compress

STAGE_ROW_BYTES = 128  # the widest swizzle
CONSUMER_WARPS = 8
GATHERING_WARPS = 3
SLAB_ROWS = 64  # of one wgmma
WARP_ROWS = 16  # of a slab, held by one warp
BUFFER_BYTES = WARP_ROWS * 128  # for a TMA box of the widest swizzle
CAST_BYTES = WARP_ROWS * TILE * 2  # for a warp's part of a square that is cast to FP8

# Who holds an element of the accumulator. All other bits of its position choose a register.
LANE_BITS = Bits(rows=0b000111, cols=0b110)
QUAD_BITS = Bits(cols=0b110)  # A quad is the four lanes that share a row.
WARP_BITS = Bits(rows=0b110000)
REGISTER_BITS = ~(LANE_BITS | WARP_BITS)

_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 512
_L2_BYTES = 50 * 2**20
_WORKING_REGISTERS = 40  # of a consumer, for addresses and the epilogue's temporaries


@dataclass(frozen=True)
class Tiling:
    """The launch choices.

    With `pingpong` the two consumer warpgroups take whole tiles in turn, so that one's epilogue
    hides behind the other's main loop. Otherwise each takes half of the rows of every tile.
    """

    tile_m: int
    tile_n: int
    pingpong: bool
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster_rows(self) -> int:
        return self.tile_m * self.cluster_m

    @property
    def warpgroup_rows(self) -> int:
        return self.tile_m if self.pingpong else self.tile_m // 2

    @property
    def tile_warps(self) -> int:
        """The consumer warps that work on one tile."""
        return CONSUMER_WARPS // 2 if self.pingpong else CONSUMER_WARPS

    @property
    def slabs(self) -> int:
        return self.warpgroup_rows // SLAB_ROWS

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * STAGE_ROW_BYTES


class Box(NamedTuple):
    """A thread's units in a part of an operand or result that is moved at once."""

    array: int
    units: tuple[Bits, ...]


def itemsize(matrix: Matrix) -> int:
    return jnp.dtype(matrix.dtype).itemsize


def count_steps(call: GemmCall) -> int:
    """Those along K for one tile. A step takes one stage's row of one term."""
    if call.ragged == "k":  # on average
        return len(call.terms) * math.ceil(2 * call.depths[0] / (call.groups * STAGE_ROW_BYTES) + 0.5)
    row_bytes = (k * a.dtype.itemsize for k, (a, _) in zip(call.depths, call.terms, strict=True))
    return sum(math.ceil(size / STAGE_ROW_BYTES) for size in row_bytes)


def _raster(call: GemmCall, tiling: Tiling) -> int:
    """A `b` that outgrows L2 is read again for each band of rows. Taller bands save up to 3% of the time."""
    if call.ragged:  # Most groups are then one band.
        return 16 // tiling.cluster_m
    b_bytes = 2 * call.k * call.cols * call.program.halves
    tall_band_bytes = 2 * call.k * 16 * tiling.cluster_rows
    return 16 if b_bytes > 2 * _L2_BYTES and tall_band_bytes <= _L2_BYTES / 3 else 8


def _transposed_results(call: GemmCall) -> tuple[int, ...]:
    """The long rows of statistics, such as a loss's partial sums, of which a tile has a few numbers a row.

    Stored row by row, each number is a memory transaction of its own, and four such results slow a GEMM
    with K = 1024 by half. Transposed, eight rows share one.
    """
    results = enumerate(zip(call.program.results, call.result_shapes, strict=True))
    return tuple(
        i
        for i, (matrix, shape) in results
        if not call.ragged and matrix.varies.rows == -1 and not matrix.varies.cols & 63 and shape[-1] >= 512
    )


@dataclass(frozen=True)
class Config:
    """A program on a tiling: the way of each operand and result, and the memory that this takes.

    TMA needs rows that are a multiple of 16 bytes long. `aligned_*` tell which arrays have them.
    """

    program: Program
    tiling: Tiling
    aligned_operands: tuple[bool, ...]
    aligned_results: tuple[bool, ...]
    is_scaled: bool = False  # whether any term is FP8
    raster: int = 8  # cluster rows that are walked together, to reuse `b` from L2
    ragged: Ragged = None
    transposed_results: tuple[int, ...] = ()  # those that are stored as (batch, columns, halves, rows)
    gathered: Side | None = None  # the factor that has an index

    @classmethod
    def of(cls, call: GemmCall, tiling: Tiling) -> Config:
        def aligned(matrices: Sequence[Matrix], shapes: Sequence[tuple[int, ...]]) -> tuple[bool, ...]:
            return tuple(s[-1] * itemsize(m) % 16 == 0 for m, s in zip(matrices, shapes, strict=True))

        operands = aligned(call.program.operands, call.operand_shapes)
        results = aligned(call.program.results, call.result_shapes)
        raster, transposed = _raster(call, tiling), _transposed_results(call)
        options = call.is_scaled, raster, call.ragged, transposed, next(iter(call.gathered), None)
        return cls(call.program, tiling, operands, results, *options)

    @property
    def gathered_lines(self) -> int:
        """The rows of a stage that are gathered."""
        return {"a": self.tiling.tile_m, "b": self.tiling.tile_n, None: 0}[self.gathered]

    @property
    def thread_registers(self) -> tuple[int, int]:
        """Those of a producer and of a consumer. A thread that gathers holds its rows' indices."""
        return (40, 232) if self.gathered else (24, 240)

    @property
    def skips_slabs(self) -> bool:
        """Whether a warpgroup leaves out its last slab where that lies past the end of a group."""
        return self.ragged == "rows" and self.tiling.cluster_rows > SLAB_ROWS

    @property
    def part_cols(self) -> int:
        """The columns of an FP8 partial sum, which must all have the same scale."""
        return min(self.tile_cols, SCALE_BLOCK)

    @property
    def parts_across(self) -> int:
        return self.tiling.tile_n // self.part_cols

    @property
    def stage_scale_bytes(self) -> int:
        return 4 * (self.tiling.tile_m + self.parts_across) if self.is_scaled else 0

    @property
    def accumulator_registers(self) -> int:
        return self.tiling.slabs * self.tiling.tile_n // 2

    @property
    def tile_cols(self) -> int:
        """The columns that a tile takes from each half."""
        return self.tiling.tile_n // self.program.halves

    @property
    def fits(self) -> bool:
        """Whether every group lies within the rows of one warpgroup and the columns of one tile.

        The exception is a cast to FP8, for which both warpgroups work on whole squares.
        """
        crossed, tiling = self.program.crossed, self.tiling
        if self.program.casts and (tiling.pingpong or tiling.tile_m != TILE or self.tile_cols % TILE):
            return False
        return self.tile_cols % 64 == 0 and all(
            extent % (1 << bits.bit_length()) == 0 and (extent % period == 0 or period % extent == 0)
            for extent, bits, period in (
                (self.tiling.warpgroup_rows, crossed.rows, self.program.row_period),
                (self.tile_cols, crossed.cols, self.program.col_period),
            )
        )

    def units(self, varies: Bits) -> list[Bits]:
        """The positions of a thread's distinct units of a value, in the order of the epilogue.

        A unit is a pair of neighbouring columns, or one element where the value ignores column bit 0.
        Columns that a rotation combines come together, as halves do, so their registers come free together.
        """
        joined = self.program.joined.cols
        held = (
            Bits(SLAB_ROWS * slab + row, half, col)
            for slab in range(self.tiling.slabs)
            for col in sorted(range(0, self.tile_cols, 8), key=lambda col: col & ~joined)
            for half in range(self.program.halves)
            for row in (0, 8)
        )
        return [position for position in held if not position & ~varies]

    def box_bytes(self, matrix: Matrix) -> int:
        """The width of the TMA boxes that move a tile of `matrix`, or 0 if it is too small for them."""
        if ~matrix.varies.rows & (WARP_ROWS - 1):
            return 0
        width = (compress(self.tile_cols - 1, matrix.varies.cols) + 1) * itemsize(matrix)
        return next((box for box in (128, 64, 32) if width % box == 0), 0)

    @cached_property
    def queued_operands(self) -> list[int]:
        """The operands that come by TMA through shared memory. Threads load the others themselves.

        A table that repeats, such as a rotation's cosines, comes by TMA only if the registers cannot hold it.
        """
        operands = self.program.operands
        full = self._queued(operands, self.aligned_operands, tables=False)
        held = sum(self._registers(i) for i in range(len(operands)) if i not in full)
        return self._queued(operands, self.aligned_operands, tables=held > self._spare_registers)

    @cached_property
    def queued_results(self) -> list[int]:
        return self._queued(self.program.results, self.aligned_results, tables=False)

    @cached_property
    def operand_boxes(self) -> list[Box]:
        return self._boxes(self.program.operands, self.queued_operands)

    @cached_property
    def result_boxes(self) -> list[Box]:
        return self._boxes(self.program.results, self.queued_results)

    @cached_property
    def early_operands(self) -> list[int]:
        """The small operands for which there are registers all through the main loop."""
        direct = [i for i in range(len(self.program.operands)) if i not in self.queued_operands]
        direct.sort(key=self._registers)
        totals = itertools.accumulate(map(self._registers, direct))
        return [i for i, total in zip(direct, totals, strict=True) if total <= self._spare_registers]

    @property
    def _spare_registers(self) -> int:
        partial_sum = self.part_cols // 2 if self.is_scaled else 0
        return self.thread_registers[1] - _WORKING_REGISTERS - self.accumulator_registers - partial_sum

    @property
    def load_buffers(self) -> int:
        return min(self._queue_depth, len(self.operand_boxes))

    @property
    def store_buffers(self) -> int:
        return min(self._queue_depth, len(self.result_boxes))

    @property
    def warp_bytes(self) -> int:
        queues = (self.load_buffers + self.store_buffers) * BUFFER_BYTES
        return max(queues, CAST_BYTES if self.program.casts else 0)

    @property
    def exchange_bytes(self) -> int:
        """Room for a warpgroup to combine groups of over 16 rows: a row of floats a warp and slab."""
        return 4 * self.tiling.slabs * self.tiling.tile_n * 4 if self.program.crossed & WARP_BITS else 0

    @property
    def stages(self) -> int:
        return self._stages_beside(self.warp_bytes)

    @cached_property
    def _queue_depth(self) -> int:
        """Two buffers a queue, unless that leaves only three stages, which cost the main loop 6%."""
        queues = bool(self.queued_operands) + bool(self.queued_results)
        return 2 if self._stages_beside(2 * queues * BUFFER_BYTES) >= 4 else 1

    def _stages_beside(self, warp_bytes: int) -> int:
        taken = _BARRIER_BYTES + 2 * self.exchange_bytes + CONSUMER_WARPS * warp_bytes
        return min(8, (_SHARED_BYTES - taken) // (self.tiling.stage_bytes + self.stage_scale_bytes))

    def _queued(self, matrices: Sequence[Matrix], aligned: Sequence[bool], tables: bool) -> list[int]:
        return [
            i
            for i, matrix in enumerate(matrices)
            if aligned[i]
            and matrix.index_operand is None
            and matrix.cast is None
            and self.box_bytes(matrix)
            and (tables or (matrix.varies.rows == -1 and matrix.varies.cols < 0))
        ]

    def _boxes(self, matrices: Sequence[Matrix], queued: Sequence[int]) -> list[Box]:
        units: dict[tuple[int, ...], list[Bits]] = {}
        for unit in self.units(~Bits()):
            for i in (i for i in queued if not unit & ~matrices[i].varies):
                byte = compress(unit.cols, matrices[i].varies.cols) * itemsize(matrices[i])
                key = i, unit.rows // SLAB_ROWS, unit.half, byte // self.box_bytes(matrices[i])
                units.setdefault(key, []).append(unit)
        return [Box(key[0], tuple(held)) for key, held in units.items()]

    def _registers(self, operand: int) -> int:
        matrix = self.program.operands[operand]
        return len(self.units(matrix.varies)) * (2 if matrix.varies.cols & 1 and itemsize(matrix) == 4 else 1)
