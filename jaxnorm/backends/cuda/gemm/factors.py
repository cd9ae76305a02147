"""The way of a GEMM's factors from global memory into the ring's stages, one term after another."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass
import jax
from cutlass import Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import STAGE_ROW_BYTES, Config
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Schedule, Span, Tile
from jaxnorm.backends.cuda.ptx import assembly
from jaxnorm.spec.gemm import Factor, Term

# The next tile is requested so many steps before it is announced, which hides the counter's latency. It is
# announced as many steps before the tile's last load, so that the other loading warps need not wait for it.
_STEPS_AHEAD = 4


@dataclass(frozen=True)
class StageLayout:
    """How a step of a term lies in a stage, which holds `tile_m` rows of `a` and then the columns of `b`."""

    element: Any
    a_k_major: bool
    b_k_major: bool
    tile_m: int

    @property
    def tile_k(self) -> int:
        return 8 * STAGE_ROW_BYTES // self.element.width

    def box(self, extent: int, k_major: bool) -> cute.ComposedLayout:
        return tma.box_layout(self.element, (extent, self.tile_k), contiguous=int(k_major))

    def a_rows(self, stage_address: Int32, first: Any, count: int) -> cute.Tensor:
        address = stage_address + first * STAGE_ROW_BYTES
        return tma.shared_tensor(address, self.element, self.box(count, self.a_k_major))

    def b_cols(self, stage_address: Int32, first: int, count: int) -> cute.Tensor:
        address = stage_address + (self.tile_m + first) * STAGE_ROW_BYTES
        return tma.shared_tensor(address, self.element, self.box(count, self.b_k_major))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedTerm:
    """A term whose factors' values are tensor maps. A gathered factor has none."""

    a: Factor
    b: Factor
    steps: Int32  # along K
    layout: StageLayout = field(metadata={"static": True})


class Stretch(NamedTuple):
    """Neighbouring terms that lie alike in a stage, so that one loop multiplies them all."""

    layout: StageLayout
    end: Int32  # the step of the tile at which they are done


def rows_first(factor: Factor, array: cute.Tensor) -> cute.Tensor:
    """An array of `a` as (rows, K, batch), or one of `b` as (columns, K, halves, batch)."""
    batch, *own = range(len(array.shape))
    k = own.pop(-1 if factor.k_major else 0)
    return cute.make_tensor(array.iterator, cute.select(array.layout, [own[-1], k, *own[:-1], batch]))


def map_term(config: Config, term: Term) -> MappedTerm:
    """On the host: make the tensor maps."""
    (a, b), tiling = term, config.tiling
    layout = StageLayout(a.values[0].element_type, a.k_major, b.k_major, tiling.tile_m)

    def mapped(factor: Factor, extent: int, sharers: int) -> Factor:
        if factor.index is not None:
            return Factor((), factor.k_major)
        box = layout.box(extent, factor.k_major)
        views = [rows_first(factor, array) for array in factor.values]
        if config.ragged == "k":
            views = [tma.with_any_start(view, mode=1) for view in views]
        return dataclasses.replace(factor, values=tuple(tma.load_map(view, box, sharers) for view in views))

    steps = cute.ceil_div(rows_first(a, a.values[0]).shape[1], layout.tile_k)
    return MappedTerm(
        mapped(a, tiling.tile_m, tiling.cluster_n),
        mapped(b, config.tile_cols, tiling.cluster_m),
        steps,
        layout,
    )


def terms_of_span(config: Config, terms: Sequence[MappedTerm], span: Span) -> list[MappedTerm]:
    """The terms, with the steps of one tile of a ragged GEMM.

    A tile with nothing to multiply takes one step on zeros, so that no main loop needs a case for it.
    """

    def count(term: MappedTerm) -> Int32:
        if config.ragged == "rows":
            return control.select(span.a_batch >= 0, term.steps, Int32(1))
        depth, tile_k = cutlass.max(span.end - span.start, 1), term.layout.tile_k
        return assembly.divide(depth + (tile_k - 1), tile_k)[0]

    return [dataclasses.replace(term, steps=count(term)) for term in terms]


def stretches(terms: Sequence[MappedTerm], steps: Int32) -> list[Stretch]:
    """`steps` are those of all the terms."""
    ends = itertools.accumulate(term.steps for term in terms)
    changes = zip(itertools.pairwise(term.layout for term in terms), ends, strict=False)
    earlier = [Stretch(layout, end) for (layout, following), end in changes if layout != following]
    return [*earlier, Stretch(terms[-1].layout, steps)]


class FactorLoader:
    """The warp that fills the ring by TMA. The blocks of a cluster load what they share for one another."""

    def __init__(self, config: Config, terms: Sequence[MappedTerm], schedule: Schedule, ring: Ring) -> None:
        self._config, self._terms, self._schedule, self._ring = config, terms, schedule, ring

    def load_all(self) -> Int32:
        """Leads the schedule through its tiles. Returns the number of turns."""
        turns = self._schedule.for_each(self._load_tile)
        self._schedule.end(turns)
        return turns

    def _load_tile(self, turn: Int32, number: Int32, first: Int32) -> None:
        tile = self._schedule.tile(number)
        *earlier, last = (
            terms_of_span(self._config, self._terms, tile.span) if self._config.ragged else self._terms
        )
        for term in earlier:
            control.loop(0, term.steps, 1, functools.partial(self._load_step, term, tile, first))
            first += term.steps
        load_step = functools.partial(self._load_step, last, tile, first)
        # The first request waits for memory, so it comes after some loads have started.
        request_at = cutlass.min(cutlass.max(last.steps - 2 * _STEPS_AHEAD, _STEPS_AHEAD), last.steps)
        announce_at = cutlass.min(request_at + _STEPS_AHEAD, last.steps)
        control.loop(0, request_at, 1, load_step)
        request = self._schedule.request(turn)
        control.loop(request_at, announce_at, 1, load_step)
        self._schedule.announce(turn, request, first + last.steps)
        control.loop(announce_at, last.steps, 1, load_step)

    def _load_step(self, term: MappedTerm, tile: Tile, first: Int32, k: Int32) -> None:
        config, tiling, schedule = self._config, self._config.tiling, self._schedule
        size = tiling.stage_bytes - config.gathered_lines * STAGE_ROW_BYTES
        stage, barrier = self._ring.acquire(first + k, size)
        target = term.layout.a_rows(self._ring.address(stage), 0, tiling.tile_m)
        a, b, m, a_batch, b_batch = self._sources(term, tile)
        if a:
            tma.load(a[0], (m, k, *a_batch), target, barrier, tiling.cluster_n, schedule.rank_n)
        for half in range(config.program.halves if b else 0):
            target = term.layout.b_cols(self._ring.address(stage), half * config.tile_cols, config.tile_cols)
            index, array = divmod(half, len(b))
            box = tile.n, k, index, *b_batch
            tma.load(b[array], box, target, barrier, tiling.cluster_m, schedule.rank_m)

    def _sources(self, term: MappedTerm, tile: Tile) -> tuple[Any, ...]:
        """The maps of `a` and `b`, the tile's index down `a`, and the last indices of each factor's boxes."""
        a, b, span = term.a.values, term.b.values, tile.span
        if (
            self._config.ragged == "rows"
        ):  # Rows of the next group come too, but their results are not stored.
            return [tma.shifted(own, span.start) for own in a], b, 0, (span.a_batch,), (span.b_batch,)
        if self._config.ragged == "k":  # The last step ends with the group, and the first starts with zeros.
            first = span.end - span.start - term.steps * term.layout.tile_k
            maps = [[tma.shifted(own, 0, first) for own in side] for side in (a, b)]
            return *maps, tile.m, (span.a_batch, span.start), (span.b_batch, span.start)
        return a, b, tile.m, (tile.batch,), (tile.batch,)
