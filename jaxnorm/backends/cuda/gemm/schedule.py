"""Which tiles a cluster of the persistent grid computes: the next in order, whenever it becomes free.

Other kernels, such as a collective's, may hold multiprocessors for any time, so only each cluster's first
tile is fixed. A cluster that found no room starts as soon as another runs out of tiles, so that its tile
runs beside the others' last ones. To take the first tile from the counter too would gain nothing, and delay
every launch. One block sums the whole of a tile in one order, so the bits do not depend on which block it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import Config
from jaxnorm.backends.cuda.gemm.counter import close_counter, open_counter, take_number
from jaxnorm.backends.cuda.gemm.mailbox import Mailbox
from jaxnorm.backends.cuda.ptx import assembly


class Problem(NamedTuple):
    batch: Int32
    rows: Int32
    cols: Int32  # of one half
    steps: Int32  # along K, for one tile


class Span(NamedTuple):
    """The rows, or the part of K, that a tile of a ragged GEMM takes from its group."""

    start: Int32
    end: Int32  # the group's
    # The factors' indices in their batches. They are -1 past the last group, where TMA then gives zeros.
    a_batch: Int32
    b_batch: Int32


class Tile(NamedTuple):
    batch: Int32
    m: Int32
    n: Int32
    span: Any = None  # a `Span`, in a ragged GEMM

    def top(self, config: Config) -> Int32:
        """Its first row."""
        return self.span.start if config.ragged == "rows" else self.m * config.tiling.tile_m


class Divisor(NamedTuple):
    """The host finds its reciprocal. A division in the kernel would hold up a tile's first step."""

    value: Int32
    reciprocal: Int64

    @classmethod
    def of(cls, value: Any) -> Divisor:
        return cls(Int32(value), Int64(2**62) // Int64(value) + 1)

    def divide(self, dividend: Int32) -> tuple[Int32, Int32]:
        """The quotient and the remainder, which are exact for numbers below 2**31."""
        quotient = Int32(
            assembly.pure("mul.hi.u64 $0, $1, $2;", Int64, Int64(dividend) << 2, self.reciprocal)
        )
        return quotient, dividend - quotient * self.value


class Grid(NamedTuple):
    """Here a tile is that of a whole cluster."""

    down: Int32
    across: Int32
    batch_tiles: Divisor
    band_tiles: Divisor
    last_band_rows: Divisor
    tiles: Int32
    clusters: Int32
    counter: Int64  # its address


def plan_grid(config: Config, problem: Problem, multiprocessors: int, counter: cute.Tensor) -> Grid:
    """On the host."""
    tiling = config.tiling
    down = cute.ceil_div(problem.rows, tiling.cluster_rows)
    across = cute.ceil_div(problem.cols, config.tile_cols * tiling.cluster_n)
    tiles = problem.batch * down * across
    most = multiprocessors // tiling.cluster_size
    clusters = Int32(most) if config.ragged == "rows" else cutlass.min(tiles, most)
    batch, band = Divisor.of(down * across), Divisor.of(config.raster * across)
    last = Divisor.of((down - 1) % config.raster + 1)
    return Grid(down, across, batch, band, last, tiles, clusters, Int64(counter.iterator.toint()))


class Schedule:
    """A cluster's *turns* count its tiles from 0. Every warp follows them with `for_each`.

    The loading warp also leads them: in each turn it calls `request` and `announce`, and at last `end`.
    In the cluster's first block, that takes tiles' numbers from the counter and posts them to all warps.
    The message that is sent in a turn has that turn's number, and names the next turn's tile.
    """

    def __init__(self, config: Config, grid: Grid, mailbox: Mailbox, steps: Int32) -> None:
        self._tiling, self._raster, self._grid, self._mailbox = config.tiling, config.raster, grid, mailbox
        self._cluster, rank = assembly.divide(cute.arch.block_idx()[0], config.tiling.cluster_size)
        self.rank_n, self.rank_m = assembly.divide(rank, config.tiling.cluster_m)
        self._leads, self._steps = rank == 0, steps

    def begin(self) -> None:
        """Every warp calls this first, once it may read global memory."""

    def for_each(self, body: Callable[[Int32, Int32, Int32], None], first: Any = 0, stride: int = 1) -> Int32:
        """Calls `body` with each turn, its tile's number and its `first_step`.

        Returns the turn that found no tile left.
        """

        def receive(turn: Int32) -> Int32:
            return self._mailbox.read(turn - 1, default=self._cluster)

        def take_turn(turn: Int32, number: Int32) -> None:
            body(turn, number, self._release(turn))

        return control.loop_while_below(Int32(first), stride, receive, self._grid.tiles, take_turn)

    def first_step(self, turn: Int32) -> Int32:
        """How many steps the ring has taken before this turn."""
        return turn * self._steps

    def tile(self, number: Int32) -> Tile:
        """The order goes down each column of a band of `raster` rows, band after band.

        A block whose tile lies outside the matrix still runs: its neighbour needs its share of the loads.
        """
        tiling, grid = self._tiling, self._grid
        batch, index = grid.batch_tiles.divide(number)
        band, index = grid.band_tiles.divide(index)
        top = band * self._raster
        in_full_band, in_last_band = assembly.divide(index, self._raster), grid.last_band_rows.divide(index)
        is_full = top + self._raster < grid.down
        n, m = (control.select(is_full, *pair) for pair in zip(in_full_band, in_last_band, strict=True))
        n = control.select((band & 1) == 0, n, grid.across - 1 - n)  # turn round where `b` is still in L2
        m, n = (top + m) * tiling.cluster_m + self.rank_m, n * tiling.cluster_n + self.rank_n
        return Tile(*map(assembly.pinned, (batch, m, n)))

    def request(self, turn: Int32) -> Int32:
        """Starts to take the next tile. Pass the result to `announce`, a microsecond or so later."""
        grid = self._grid
        counts = self._leads & (cute.arch.lane_idx() == 0) & (grid.tiles > grid.clusters)
        control.when(counts & (turn == 0), lambda: open_counter(grid.counter))
        return take_number(grid.counter, counts)

    def announce(self, turn: Int32, request: Int32, next_step: Int32) -> None:
        """`next_step` is the next turn's first."""

        def post() -> None:
            grid = self._grid
            number = assembly.pinned(request) + grid.clusters
            self._mailbox.send(turn, *self._message(number, next_step))
            # Each cluster stops at its first number beyond the tiles.
            is_last = (number == grid.tiles + grid.clusters - 1) & (cute.arch.lane_idx() == 0)
            close_counter(grid.counter, is_last)

        control.when(self._leads, post)

    def end(self, turn: Int32) -> None:
        """`turn` found no tile. Where warpgroups alternate, the other one must hear of the end too."""

        def post() -> None:
            if self._tiling.pingpong:
                self._mailbox.send(turn, self._grid.tiles)
            else:
                self._mailbox.wait_empty(turn)

        control.when(self._leads, post)

    def _release(self, turn: Int32) -> Int32:
        """Lets go of the message that named this turn's tile. Returns the turn's first step."""
        self._mailbox.release(turn - 1)
        return self.first_step(turn)

    def _message(self, number: Int32, first_step: Int32) -> tuple[Int32, ...]:
        return (number,)
