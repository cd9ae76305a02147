"""Which tiles a block of the persistent grid computes."""

from __future__ import annotations

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import Config
from jaxnorm.backends.cuda.ptx import assembly


class Problem(NamedTuple):
    batch: Int32
    rows: Int32
    cols: Int32  # of one half
    steps: Int32  # along K, for one tile


class Tile(NamedTuple):
    batch: Int32
    m: Int32
    n: Int32


def count_clusters(config: Config, problem: Problem) -> tuple[Int32, Int32]:
    """How many clusters' tiles cover the rows and the columns."""
    tiling = config.tiling
    return (
        cute.ceil_div(problem.rows, tiling.tile_m * tiling.cluster_m),
        cute.ceil_div(problem.cols, config.tile_cols * tiling.cluster_n),
    )


class Schedule:
    """Clusters take tiles in turn, down each column of a band of `raster` rows, band after band.

    A block whose tile lies outside the matrix still runs: its neighbour needs its share of the loads.
    """

    def __init__(self, config: Config, problem: Problem) -> None:
        self._tiling = tiling = config.tiling
        self._raster = config.raster
        self._down, self._across = count_clusters(config, problem)
        self._first, rank = assembly.divide(cute.arch.block_idx()[0], tiling.cluster_size)
        self._stride = cute.arch.grid_dim()[0] // tiling.cluster_size
        self.rank_n, self.rank_m = assembly.divide(rank, tiling.cluster_m)
        self.tile_steps = problem.steps
        remaining = problem.batch * self._down * self._across - self._first
        self.tiles = assembly.divide(remaining + self._stride - 1, self._stride)[0]

    def tile(self, turn: Int32) -> Tile:
        tiling = self._tiling
        batch, index = assembly.divide(self._first + turn * self._stride, self._down * self._across)
        band, index = assembly.divide(index, self._raster * self._across)
        top = band * self._raster
        n, m = assembly.divide(index, cutlass.min(self._down - top, self._raster))
        n = control.select((band & 1) == 0, n, self._across - 1 - n)  # turn round where `b` is still in L2
        m, n = (top + m) * tiling.cluster_m + self.rank_m, n * tiling.cluster_n + self.rank_n
        return Tile(*map(assembly.pinned, (batch, m, n)))
