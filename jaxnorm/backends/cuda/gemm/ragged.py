"""The schedules of ragged GEMMs, which read their groups from a table in global memory.

Their tiles differ in length, so the message that names a tile also tells at which step of the ring it starts.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.schedule import Divisor, Schedule, Span, Tile
from jaxnorm.backends.cuda.ptx import assembly, memory

_ENTRY_BYTES = 16  # where the rows are ragged; see `backend.with_tile_numbers`
_SEARCHED_AT_ONCE = 128


class GroupTable(NamedTuple):
    """An entry for each group of each example."""

    address: Int64
    entries: Int32
    per_example: Divisor

    @classmethod
    def of(cls, table: cute.Tensor) -> GroupTable:
        examples, groups, _ = table.shape
        return cls(Int64(table.iterator.toint()), Int32(examples * groups), Divisor.of(groups))

    def pair(self, byte: Int32) -> tuple[Int32, Int32]:
        start, end = map(assembly.pinned, memory.load_global(self.address + Int64(byte), 0, 8, Boolean(True)))
        return start, end


class _RaggedSchedule(Schedule):
    def __init__(self, table: GroupTable, *others: Any) -> None:
        super().__init__(*others)
        self._table = table

    def first_step(self, turn: Int32) -> Int32:
        return self._mailbox.word(turn - 1, 1, default=Int32(0))

    def _release(self, turn: Int32) -> Int32:
        first_step = self.first_step(turn)
        self._mailbox.release(turn - 1)
        return first_step

    def _message(self, number: Int32, first_step: Int32) -> tuple[Int32, ...]:
        return number, first_step


class RaggedKSchedule(_RaggedSchedule):
    """Each group is one result of the batch, and its entry holds its bounds."""

    def tile(self, number: Int32) -> Tile:
        tile = super().tile(number)
        example = assembly.pinned(self._table.per_example.divide(tile.batch)[0])
        return tile._replace(span=Span(*self._table.pair(8 * tile.batch), example, example))


class RaggedRowsSchedule(_RaggedSchedule):
    """The tiles are numbered group after group. They start at their group's first row, so none spans two."""

    def begin(self) -> None:
        self._grid = self._grid._replace(tiles=self._tile_numbers(self._table.entries - 1)[1])

    def tile(self, number: Int32) -> Tile:
        tiling, entry = self._tiling, self._find(number)
        start, end = self._table.pair(_ENTRY_BYTES * entry)
        down = assembly.divide(end - start + (tiling.cluster_rows - 1), tiling.cluster_rows)[0]
        m, n = self._in_group(number - self._tile_numbers(entry)[0], down)
        m, n = m * tiling.cluster_m + self.rank_m, n * tiling.cluster_n + self.rank_n
        example, group = self._table.per_example.divide(entry)
        is_group = group < self._table.per_example.value - 1
        batches = (control.select(is_group, index, Int32(-1)) for index in (example, entry - example))
        span = Span(assembly.pinned(start + m * tiling.tile_m), end, *batches)
        return Tile(example, m, assembly.pinned(n), span)

    def _in_group(self, index: Int32, down: Int32) -> tuple[Int32, Int32]:
        """The order of a dense GEMM, but a short last band joins the one before it, and so shares its `b`."""
        grid, raster = self._grid, self._raster
        last_band = cutlass.max(assembly.divide(down + raster // 2, raster)[0] - 1, 0)
        band = cutlass.min(grid.band_tiles.divide(index)[0], last_band)
        height = control.select(band == last_band, down - band * raster, Int32(raster))
        n, m = assembly.divide(index - band * grid.band_tiles.value, height)
        return band * raster + m, control.select((band & 1) == 0, n, grid.across - 1 - n)

    def _tile_numbers(self, entry: Int32) -> tuple[Int32, Int32]:
        return self._table.pair(_ENTRY_BYTES * entry + 8)

    def _find(self, number: Int32) -> Int32:
        """The lanes share the search. It touches the whole table, which therefore stays in L1."""
        table, lane = self._table, cute.arch.lane_idx()

        def count_passed(first: Int32) -> Int32:
            """Of these entries, how many this lane finds to end before the tile."""
            entries = [first + offset + lane for offset in range(0, _SEARCHED_AT_ONCE, 32)]
            clamped = (cutlass.min(entry, table.entries - 1) for entry in entries)  # The last never counts.
            addresses = (table.address + Int64(_ENTRY_BYTES * entry) for entry in clamped)
            ends = [memory.load_global(address, 12, 4, Boolean(True))[0] for address in addresses]
            return sum(control.select(end <= number, Int32(1), Int32(0)) for end in ends)

        passed = control.total(table.entries - 1, _SEARCHED_AT_ONCE, count_passed)
        return assembly.effect("redux.sync.add.s32 $0, $1, -1;", [Int32], passed)[0]
