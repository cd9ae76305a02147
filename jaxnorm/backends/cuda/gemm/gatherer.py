"""The way of a gathered factor from its table into the ring's stages.

TMA cannot follow an index, so the producer warpgroup's spare warps copy the rows with `cp.async`, and lay
them out as TMA would. A stage is made of *lines* of 128 bytes, and eight threads copy a line.

| groups cut | line `i` holds | the indices change |
| --- | --- | --- |
| the rows | the step's part of the tile's row `i` | with each tile |
| K | part `i // 64` of the tile's width, in the step's row `i % 64` | with each step |
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import factors, tma
from jaxnorm.backends.cuda.gemm.config import GATHERING_WARPS, STAGE_ROW_BYTES, Config
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Span, Tile
from jaxnorm.backends.cuda.ptx import assembly, memory
from jaxnorm.spec.gemm import Factor

_LINE = STAGE_ROW_BYTES // 2  # elements
_WARP_LINES = 4  # that one instruction copies
_ROUND_LINES = _WARP_LINES * GATHERING_WARPS
# A load of indices queues behind the copies that are under way, so it starts this many steps early.
_STEPS_AHEAD = 4


class RowTable(NamedTuple):
    """A table of shape (batch, rows, width), and an index of shape (batch, length)."""

    address: Int64
    rows: Int32
    width: Int32
    index_address: Int64
    length: Int32

    @classmethod
    def of(cls, factor: Factor) -> RowTable:
        (table,), index = factor.values, factor.index
        addresses = [Int64(array.iterator.toint()) for array in (table, index)]
        rows, width, length = map(Int32, (table.shape[1], table.shape[-1], index.shape[1]))
        return cls(addresses[0], rows, width, addresses[1], length)


class Gatherer:
    """One of the warps that gather. In each *round*, each of them copies four lines."""

    def __init__(
        self, config: Config, term: factors.MappedTerm, table: RowTable, ring: Ring, number: Int32
    ) -> None:
        self._config, self._term, self._table, self._ring = config, term, table, ring
        self._lane, self._warp_line = cute.arch.lane_idx(), number * _WARP_LINES
        self._line = self._warp_line + (self._lane >> 3)  # in the first round
        self._lines = config.gathered_lines if config.ragged == "rows" else _LINE  # of one part
        self._rounds = range(0, self._lines, _ROUND_LINES)

    def load(self, tile: Tile, first: Int32) -> None:
        """`first` is the ring's step at which the tile starts."""
        (term,) = factors.terms_of_span(self._config, [self._term], tile.span)
        (self._load_rows if self._config.ragged == "rows" else self._load_k)(tile, first, term.steps)

    def _load_rows(self, tile: Tile, first: Int32, steps: Int32) -> None:
        rows = self._fetch(tile.span, tile.span.start + self._line, self._rounds)
        control.repeat(steps, lambda k: self._load_step(first + k, rows, k * _LINE, tile.span))

    def _load_k(self, tile: Tile, first: Int32, steps: Int32) -> None:
        """As for TMA, the last step ends with the group. Each lane fetches one line's index for its warp."""
        span, lane = tile.span, self._lane
        col = (tile.m if self._config.gathered == "a" else tile.n) * self._config.gathered_lines
        top = span.end - steps * _LINE + self._warp_line + (lane & 3) + (lane >> 2) * _ROUND_LINES
        fetched = cute.make_rmem_tensor(_STEPS_AHEAD, Int32)

        def fetch(start: Int32) -> None:
            rows = self._fetch(span, top + start * _LINE, range(0, _STEPS_AHEAD * _LINE, _LINE))
            for i, row in enumerate(rows):
                fetched[i] = row

        def load_step(arrived: Sequence[Int32], k: Int32) -> None:
            own, *later = arrived
            for i, row in enumerate(later, 1):
                own = control.select(assembly.divide(k, _STEPS_AHEAD)[1] == i, row, own)
            holders = (i * _WARP_LINES + (lane >> 3) for i in range(len(self._rounds)))
            rows = [assembly.shuffle("idx", own, holder) for holder in holders]
            self._load_step(first + k, rows, col, span)

        def load_steps(start: Int32) -> None:
            arrived, end = [fetched[i] for i in range(_STEPS_AHEAD)], start + _STEPS_AHEAD
            fetch(end)
            control.loop(start, cutlass.min(end, steps), 1, functools.partial(load_step, arrived))

        fetch(Int32(0))
        control.loop(0, steps, _STEPS_AHEAD, load_steps)

    def _fetch(self, span: Span, first: Int32, offsets: range) -> list[Int32]:
        """The indices at `first + offsets`. Outside any group they are -1, and so select zeros."""
        table, text = self._table, "mov.b32 $0, -1; @!$2 ld.global.b32 $0, [$1];"
        address = table.index_address + 4 * (Int64(span.a_batch) * Int64(table.length) + Int64(first))
        size = control.select(span.a_batch >= 0, cutlass.max(span.end - span.start, 0), Int32(0))
        return [
            assembly.effect(text, [Int32], address + 4 * i, _is_outside(first - span.start + i, size))[0]
            for i in offsets
        ]

    def _load_step(self, step: Int32, rows: Sequence[Int32], col: Int32, span: Span) -> None:
        """Copies from the column `col` on, of one of `rows` in each round."""
        config, table, chunk = self._config, self._table, self._lane & 7
        col += 8 * chunk
        example = table.address + 2 * Int64(span.a_batch) * Int64(table.rows) * Int64(table.width)
        start = example + 2 * Int64(col)
        parts = range(config.gathered_lines // self._lines)
        # Past the table's last column, no row counts as inside it.
        limits = [control.select(col + part * _LINE < table.width, table.rows, Int32(0)) for part in parts]
        stage = self._ring.wait_empty(step)
        line = self._line + (config.tiling.tile_m if config.gathered == "b" else 0)
        # The swizzle repeats after eight lines, and so after two rounds.
        swizzles = (tma.swizzle(line + i * _ROUND_LINES, STAGE_ROW_BYTES) for i in range(2))
        targets = [self._ring.address(stage) + line * STAGE_ROW_BYTES + (16 * chunk ^ s) for s in swizzles]

        def copy_round(i: int) -> None:
            source = assembly.pure("mad.wide.s32 $0, $1, $2, $3;", Int64, rows[i], 2 * table.width, start)
            for part, limit in zip(parts, limits, strict=True):
                target = targets[i % 2] + (i * _ROUND_LINES + part * self._lines) * STAGE_ROW_BYTES
                memory.start_copy(target, source + part * STAGE_ROW_BYTES, _is_outside(rows[i], limit))

        whole_rounds, rest = divmod(self._lines, _ROUND_LINES)
        for i in range(whole_rounds):
            copy_round(i)
        if rest:
            control.when(self._warp_line < rest, functools.partial(copy_round, whole_rounds))
        self._ring.publish_copies(stage)


def _is_outside(index: Int32, size: Int32) -> Boolean:
    """Compared without a sign, a negative index is too large."""
    return assembly.pure("setp.ge.u32 $0, $1, $2;", Boolean, index, size)
