"""How a GEMM is cut into tiles, and what that leaves of shared memory and registers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp

from jaxnorm.spec.epilogue.program import Bits, Matrix, Program, compress

TILE_K = 64  # 128 bytes, the widest swizzle
CONSUMER_WARPS = 8
SLAB_ROWS = 64  # of one wgmma
WARP_ROWS = 16  # of a slab, held by one warp
BOX_BYTES = 128  # the widest row of a swizzled TMA box
STORE_BUFFER_BYTES = WARP_ROWS * BOX_BYTES

# Who holds an element of the accumulator. All other bits of its position choose a register.
LANE_BITS = Bits(rows=0b000111, cols=0b110)
WARP_BITS = Bits(rows=0b110000)

_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 1024
# Of a consumer's 240 registers, the rest are for addresses and the epilogue's temporaries.
_DATA_REGISTERS = 200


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
    raster: int = 8  # cluster rows that are walked together, to reuse `b` from L2
    store_buffers: int = 2  # for each warp

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def warpgroup_rows(self) -> int:
        return self.tile_m if self.pingpong else self.tile_m // 2

    @property
    def slabs(self) -> int:
        return self.warpgroup_rows // SLAB_ROWS

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * TILE_K * 2


def itemsize(matrix: Matrix) -> int:
    return jnp.dtype(matrix.dtype).itemsize


@dataclass(frozen=True)
class Plan:
    """A program on a tiling: the way of each operand and result, and the memory that this takes.

    TMA needs rows that are a multiple of 16 bytes long. `aligned_*` tell which arrays have them.
    """

    program: Program
    tiling: Tiling
    aligned_operands: tuple[bool, ...]
    aligned_results: tuple[bool, ...]

    @property
    def tile_cols(self) -> int:
        """The columns that a tile takes from each half."""
        return self.tiling.tile_n // self.program.halves

    @property
    def fits(self) -> bool:
        """Whether every group lies within the rows of one warpgroup and the columns of one tile."""
        crossed = self.program.crossed
        return self.tile_cols % 64 == 0 and all(
            extent % (1 << bits.bit_length()) == 0 and (extent % period == 0 or period % extent == 0)
            for extent, bits, period in (
                (self.tiling.warpgroup_rows, crossed.rows, self.program.row_period),
                (self.tile_cols, crossed.cols, self.program.col_period),
            )
        )

    def registers(self, varies: Bits) -> list[Bits]:
        """The positions of a thread's distinct elements of a value, relative to its first."""
        rows = [SLAB_ROWS * slab + row for slab in range(self.tiling.slabs) for row in (0, 8)]
        cols = [col for col in range(self.tile_cols) if not col & LANE_BITS.cols]
        held = (Bits(r, h, c) for r in rows for h in range(self.program.halves) for c in cols)
        return [position for position in held if not position & ~varies]

    def box_bytes(self, matrix: Matrix) -> int:
        """The width of the TMA boxes that move a tile of `matrix`, or 0 if it is too small for them."""
        if matrix.varies.rows != -1 or matrix.varies.cols >= 0:
            return 0
        width = compress(self.tile_cols, matrix.varies.cols) * itemsize(matrix)
        return next((box for box in (BOX_BYTES, 64, 32) if width and width % box == 0), 0)

    def boxes(self, matrix: Matrix) -> list[list[Bits]]:
        """A thread's positions in `matrix`, sorted into boxes from left to right."""
        boxes: dict[tuple[int, int], list[Bits]] = {}
        for position in self.registers(matrix.varies):
            byte = compress(position.cols, matrix.varies.cols) * itemsize(matrix)
            boxes.setdefault((byte // self.box_bytes(matrix), position.half), []).append(position)
        return [boxes[key] for key in sorted(boxes)]

    @cached_property
    def staged_results(self) -> tuple[int, ...]:
        """The results that leave through shared memory and TMA. Threads store the others themselves."""
        results = enumerate(self.program.results)
        return tuple(i for i, matrix in results if self.aligned_results[i] and self.box_bytes(matrix))

    @cached_property
    def streamed_operands(self) -> tuple[int, ...]:
        """The full-size operands that follow `a` and `b` through the ring of stages."""
        operands, chosen = self.program.operands, list[int]()
        for i, matrix in enumerate(operands):
            if self.aligned_operands[i] and self.box_bytes(matrix) == BOX_BYTES:
                trial = [*chosen, i]
                if self._have_registers(trial) and len(self._deliveries(trial)) < self.stages:
                    chosen = trial
        return tuple(chosen)

    @cached_property
    def early_operands(self) -> tuple[int, ...]:
        """The vectors that are loaded before the main loop. What is left is loaded where it is used."""
        operands, chosen = self.program.operands, list[int]()
        for i in sorted(range(len(operands)), key=self._operand_registers):
            is_vector = not (operands[i].varies.rows and self.box_bytes(operands[i]))
            if is_vector and self._have_registers([*self.streamed_operands, *chosen, i]):
                chosen.append(i)
        return tuple(chosen)

    @cached_property
    def deliveries(self) -> list[list[tuple[int, list[Bits]]]]:
        """For each stage that follows a tile's main loop, its boxes as (operand, positions)."""
        return self._deliveries(self.streamed_operands)

    @property
    def exchange_bytes(self) -> int:
        """Room for a warpgroup to combine groups of over 16 rows: a row of floats a warp and slab."""
        return 4 * self.tiling.slabs * self.tiling.tile_n * 4 if self.program.crossed & WARP_BITS else 0

    @property
    def store_bytes(self) -> int:
        """Room for one warp's boxes on their way out."""
        return self.tiling.store_buffers * STORE_BUFFER_BYTES if self.staged_results else 0

    @property
    def stages(self) -> int:
        taken = _BARRIER_BYTES + 2 * self.exchange_bytes + CONSUMER_WARPS * self.store_bytes
        return min(8, (_SHARED_BYTES - taken) // self.tiling.stage_bytes)

    def _deliveries(self, operands: list[int] | tuple[int, ...]) -> list[list[tuple[int, list[Bits]]]]:
        boxes = [(i, box) for i in operands for box in self.boxes(self.program.operands[i])]
        per_stage = self.tiling.stage_bytes // (self.tiling.tile_m * BOX_BYTES)
        return [boxes[i : i + per_stage] for i in range(0, len(boxes), per_stage)]

    def _operand_registers(self, index: int) -> int:
        matrix = self.program.operands[index]
        pairs_share = matrix.varies.cols & 1 and itemsize(matrix) < 4
        return len(self.registers(matrix.varies)) // (2 if pairs_share else 1)

    def _have_registers(self, operands: list[int]) -> bool:
        accumulator = self.tiling.slabs * self.tiling.tile_n // 2
        return accumulator + sum(map(self._operand_registers, operands)) <= _DATA_REGISTERS
