"""Moving an epilogue's operands into registers and its results out of them.

A unit (see `Plan.units`) is what one instruction moves for a thread. It is held as packed words.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import ptx, tma
from jaxnorm.backends.cuda.gemm.config import (
    CONSUMER_WARPS,
    LANE_BITS,
    WARP_BITS,
    WARP_ROWS,
    Box,
    Plan,
    itemsize,
)
from jaxnorm.backends.cuda.gemm.ptx import Scalar
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.spec.epilogue.program import Bits, Matrix, compress

Words = list[Scalar]


class Thread:
    """Where a consumer thread's first element lies in a tile, and its share of shared memory."""

    def __init__(self, plan: Plan, warp: Int32, memory: Int32, barriers: cute.Pointer) -> None:
        self.buffers = memory + warp * plan.warp_bytes
        self.exchange = memory + CONSUMER_WARPS * plan.warp_bytes + (warp >> 2) * plan.exchange_bytes
        self.barriers = barriers + warp * plan.load_buffers
        self.warp, self.warpgroup, self.lane = warp, warp >> 2, cute.arch.lane_idx()
        self.warp_row = (warp & 3) * WARP_ROWS
        if not plan.tiling.pingpong:
            self.warp_row += self.warpgroup * plan.tiling.warpgroup_rows
        self.row = self.warp_row + (self.lane >> 2)
        self.col = (self.lane & 3) * 2

    def is_first_of(self, bits: Bits) -> Scalar:
        """Whether this thread leads those that differ from it in `bits` alone."""
        bits &= LANE_BITS | WARP_BITS
        return (self.row & bits.rows | self.col & bits.cols) == 0


def _access(matrix: Matrix) -> tuple[str, int]:
    """The type suffix of the loads and stores of a unit, and its number of words."""
    size = itemsize(matrix) * (2 if matrix.varies.cols & 1 else 1)
    return ("v2.b32", 2) if size == 8 else (f"u{8 * size}", 1)


class GlobalTile:
    """A tile of a (batch, rows, halves, columns) array that threads load or store themselves."""

    def __init__(self, plan: Plan, matrix: Matrix, array: cute.Tensor, tile: Tile, thread: Thread) -> None:
        self._matrix, self._array, self._tile, self._thread = matrix, array, tile, thread
        self._row = tile.m * plan.tiling.tile_m + thread.row
        self._col = compress(tile.n * plan.tile_cols + thread.col, matrix.varies.cols)
        self._lines: dict[Bits, tuple[Int64, Int32]] = {}

    def load(self, unit: Bits) -> Words:
        """Outside the array the words are zero."""
        address, remaining, col = self._locate(unit)
        suffix, count = _access(self._matrix)
        clear = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
        source = f"[${count} + {col * itemsize(self._matrix)}]"
        text = f"{clear} @${count + 1} ld.global.{suffix} {ptx.operand_list(0, count)}, {source};"
        return ptx.effect(text, [Int32] * count, address, remaining > col)

    def store(self, unit: Bits, words: Words) -> None:
        """Of the threads that hold the same element, one stores it."""
        address, remaining, col = self._locate(unit)
        suffix, count = _access(self._matrix)
        stores = (remaining > col) & self._thread.is_first_of(~self._matrix.varies)
        text = f"@$1 st.global.{suffix} [$0 + {col * itemsize(self._matrix)}], {ptx.operand_list(2, count)};"
        ptx.effect(text, [], address, stores, *words)

    def _locate(self, unit: Bits) -> tuple[Int64, Int32, int]:
        """The address of the thread's first column, the columns left from there, and the unit's column."""
        line = unit._replace(cols=0)
        if line not in self._lines:
            _, rows, halves, cols = self._array.shape
            row = compress(self._row + unit.rows, self._matrix.varies.rows)
            offset = ((Int64(self._tile.batch) * rows + Int64(row)) * halves + unit.half) * cols + self._col
            address = self._array.iterator.toint() + offset * itemsize(self._matrix)
            self._lines[line] = Int64(address), control.select(row < rows, cols - self._col, Int32(0))
        return *self._lines[line], compress(unit.cols, self._matrix.varies.cols)


class SharedBox:
    """A thread's view of its warp's TMA box at `address` in shared memory."""

    def __init__(self, plan: Plan, matrix: Matrix, thread: Thread, address: Int32) -> None:
        self._plan, self._matrix, self._thread, self._address = plan, matrix, thread, address
        self.width = plan.box_bytes(matrix)
        # ldmatrix and stmatrix move the four units of a 16 x 16 block at once.
        self._by_blocks = itemsize(matrix) == 2 and matrix.varies.cols & 15 == 15

    @staticmethod
    def layout(plan: Plan, matrix: Matrix) -> cute.ComposedLayout:
        return tma.box_layout(_bits_type(matrix), (WARP_ROWS, plan.box_bytes(matrix) // itemsize(matrix)))

    @property
    def tensor(self) -> cute.Tensor:
        return tma.shared_tensor(
            self._address, _bits_type(self._matrix), self.layout(self._plan, self._matrix)
        )

    def index(self, tile: Tile, box: Box) -> tuple[Any, ...]:
        """The box's indices in its tensor map."""
        first = box.units[0]
        row = tile.m * self._plan.tiling.tile_m + self._thread.warp_row + first.rows
        byte = self._byte(tile.n * self._plan.tile_cols + first.cols)
        return ptx.divide(row, WARP_ROWS)[0], ptx.divide(byte, self.width)[0], first.half, tile.batch

    def read(self, box: Box) -> dict[Bits, Words]:
        found = {}
        for group, address in self._accesses(box):
            if self._by_blocks:
                text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
                words = ptx.effect(text, [Int32] * 4, address)
                found.update({unit: [word] for unit, word in zip(group, words, strict=True)})
            else:
                suffix, count = _access(self._matrix)
                text = f"ld.shared.{suffix} {ptx.operand_list(0, count)}, [${count}];"
                found[group[0]] = ptx.effect(text, [Int32] * count, address)
        return found

    def write(self, box: Box, held: dict[Bits, Words]) -> None:
        """Lanes that hold the same element all write it."""
        for group, address in self._accesses(box):
            words = [word for unit in group for word in held[unit]]
            op = f"st.shared.{_access(self._matrix)[0]}"
            op = "stmatrix.sync.aligned.m8n8.x4.shared.b16" if self._by_blocks else op
            ptx.effect(f"{op} [$0], {ptx.operand_list(1, len(words))};", [], address, *words)

    def _accesses(self, box: Box) -> list[tuple[list[Bits], Int32]]:
        """The units that each instruction moves, and the address that this lane gives it."""
        lane, width = self._thread.lane, self.width
        if self._by_blocks:
            row, col = lane & 15, (lane >> 4) * 8
            block = [Bits(), Bits(rows=8), Bits(cols=8), Bits(rows=8, cols=8)]
        else:
            row, col, block = lane >> 2, self._thread.col, [Bits()]
        own = row * width + (self._byte(col) ^ tma.swizzle(row, width))
        return [
            (
                [unit | corner for corner in block],
                self._address + (own ^ self._byte(unit.cols) % width) + unit.rows % WARP_ROWS * width,
            )
            for unit in box.units
            if not unit & block[-1]
        ]

    def _byte(self, col: Any) -> Any:
        return compress(col, self._matrix.varies.cols) * itemsize(self._matrix)


def _bits_type(matrix: Matrix) -> Any:
    return getattr(cutlass, f"Uint{8 * itemsize(matrix)}")
