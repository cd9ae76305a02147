"""Moving an epilogue's operands into registers and its results out of them.

A unit (see `Config.units`) is what one instruction moves for a thread. It is held as packed words.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import (
    CONSUMER_WARPS,
    LANE_BITS,
    QUAD_BITS,
    WARP_BITS,
    WARP_ROWS,
    Box,
    Config,
    itemsize,
)
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.backends.cuda.ptx import assembly, memory
from jaxnorm.backends.cuda.ptx.assembly import Scalar
from jaxnorm.spec.program import Bits, Matrix, compress

Words = list[Scalar]


class Thread:
    """Where a consumer thread's first element lies in a tile, and its share of shared memory."""

    def __init__(self, config: Config, warp: Int32, shared: Int32, barriers: cute.Pointer) -> None:
        self.buffers = shared + warp * config.warp_bytes
        self.exchange = shared + CONSUMER_WARPS * config.warp_bytes + (warp >> 2) * config.exchange_bytes
        self.barriers = barriers + warp * config.load_buffers
        self.warp, self.warpgroup, self.lane = warp, warp >> 2, cute.arch.lane_idx()
        self.warp_row = (warp & 3) * WARP_ROWS
        if not config.tiling.pingpong:
            self.warp_row += self.warpgroup * config.tiling.warpgroup_rows
        self.row = self.warp_row + (self.lane >> 2)
        self.col = (self.lane & 3) * 2

    def is_first_of(self, bits: Bits) -> Scalar:
        """Whether this thread leads those that differ from it in `bits` alone."""
        bits &= LANE_BITS | WARP_BITS
        return (self.row & bits.rows | self.col & bits.cols) == 0

    def own_of(self, values: Sequence[Scalar]) -> Scalar:
        """Of four values, the one at this lane's place in its quad."""
        for bit in QUAD_BITS.singles():
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [control.select(self.is_first_of(bit), *pair) for pair in pairs]
        return values[0]


def _unit_bytes(matrix: Matrix) -> int:
    return itemsize(matrix) * (2 if matrix.varies.cols & 1 else 1)


class GlobalTile:
    """A tile of a (batch, rows, halves, columns) array that threads load or store themselves."""

    def __init__(
        self, config: Config, matrix: Matrix, array: cute.Tensor, tile: Tile, thread: Thread
    ) -> None:
        self._matrix, self._array, self._tile, self._thread = matrix, array, tile, thread
        self._row = tile.top(config) + thread.row
        self._row_limit = tile.span.end if config.ragged == "rows" and matrix.varies.rows else array.shape[1]
        self._col = compress(tile.n * config.tile_cols + thread.col, matrix.varies.cols)
        self._lines: dict[Bits, tuple[Int64, Int32]] = {}

    def load(self, unit: Bits, row: Int32 | None = None) -> Words:
        """Outside the array the words are zero. A table is read at `row`."""
        address, remaining, col = self._locate(unit, row)
        return memory.load_global(
            address, col * itemsize(self._matrix), _unit_bytes(self._matrix), remaining > col
        )

    def store(self, unit: Bits, words: Words) -> None:
        """Of the threads that hold the same element, one stores it."""
        address, remaining, col = self._locate(unit)
        stores = (remaining > col) & self._thread.is_first_of(~self._matrix.varies)
        memory.store_global(address, col * itemsize(self._matrix), _unit_bytes(self._matrix), stores, words)

    def store_transposed(self, units: Sequence[Bits], words: Words) -> None:
        """For one of `Config.transposed_results`. Each lane of a quad stores its own of four elements."""
        (_, cols, halves, rows), size = self._array.shape, itemsize(self._matrix)
        places = [(unit.rows, unit.half, compress(unit.cols, self._matrix.varies.cols)) for unit in units]
        row, half, col = (self._thread.own_of(list(map(Int32, axis))) for axis in zip(*places, strict=True))
        row, col = self._row + row, self._col + col
        offset = ((Int64(self._tile.batch) * cols + Int64(col)) * halves + half) * rows + row
        address = Int64(self._array.iterator.toint() + offset * size)
        memory.store_global(address, 0, size, (col < cols) & (row < rows), words)

    def _locate(self, unit: Bits, row: Int32 | None = None) -> tuple[Int64, Int32, int]:
        """The address of the thread's first column, the columns left from there, and the unit's column."""
        line = unit._replace(cols=0)
        if line not in self._lines:
            _, rows, halves, cols = self._array.shape
            if row is None:
                row, limit = compress(self._row + unit.rows, self._matrix.varies.rows), self._row_limit
            else:  # The padding of an uneven shard may hold any index.
                row, limit = cutlass.max(row, 0), rows
            offset = ((Int64(self._tile.batch) * rows + Int64(row)) * halves + unit.half) * cols + self._col
            address = self._array.iterator.toint() + offset * itemsize(self._matrix)
            self._lines[line] = (
                Int64(address),
                control.select(row < limit, cols - self._col, Int32(0)),
            )
        return *self._lines[line], compress(unit.cols, self._matrix.varies.cols)


class SharedBox:
    """A thread's view of its warp's TMA box at `address` in shared memory."""

    def __init__(self, config: Config, matrix: Matrix, thread: Thread, address: Int32) -> None:
        self._config, self._matrix, self._thread, self._address = config, matrix, thread, address
        self.width = config.box_bytes(matrix)
        # ldmatrix and stmatrix move the four units of a 16 x 16 block at once.
        self._by_blocks = itemsize(matrix) == 2 and matrix.varies.cols & 15 == 15

    @staticmethod
    def layout(config: Config, matrix: Matrix) -> cute.ComposedLayout:
        return tma.box_layout(_bits_type(matrix), (WARP_ROWS, config.box_bytes(matrix) // itemsize(matrix)))

    @property
    def tensor(self) -> cute.Tensor:
        return tma.shared_tensor(
            self._address, _bits_type(self._matrix), self.layout(self._config, self._matrix)
        )

    def locate(
        self, tensor_map: tma.TensorMap, tile: Tile, box: Box, is_store: bool = False
    ) -> tuple[tma.TensorMap, tuple[Any, ...]]:
        """A map, and the box's indices in it. Where the rows are ragged, a store ends with the group."""
        first, config = box.units[0], self._config
        row = tile.top(config) + self._thread.warp_row + first.rows
        byte = self._byte(tile.n * config.tile_cols + first.cols)
        down = assembly.divide(compress(row, self._matrix.varies.rows), WARP_ROWS)[0]
        rest = assembly.divide(byte, self.width)[0], first.half, tile.batch
        if config.ragged != "rows":
            return tensor_map, (down, *rest)
        if not is_store:
            return tma.shifted(tensor_map, row), (0, *rest)
        end = cutlass.min(row + WARP_ROWS, tile.span.end)
        return tma.shifted(tensor_map, row + WARP_ROWS - end), (0, *rest, end)

    def read(self, box: Box) -> dict[Bits, Words]:
        found = {}
        for group, address in self._accesses(box):
            if self._by_blocks:
                words = memory.load_block(address)
                found.update({unit: [word] for unit, word in zip(group, words, strict=True)})
            else:
                found[group[0]] = memory.load_shared(address, _unit_bytes(self._matrix))
        return found

    def write(self, box: Box, held: dict[Bits, Words]) -> None:
        """Lanes that hold the same element all write it."""
        for group, address in self._accesses(box):
            words = [word for unit in group for word in held[unit]]
            if self._by_blocks:
                memory.store_block(address, words)
            else:
                memory.store_shared(address, _unit_bytes(self._matrix), words)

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
