"""The way of FP8 factors' scales from global memory, through the ring, to the threads that apply them.

The producer warpgroup's spare warps load them with ordinary instructions, and store them as float32.
So any format and layout serves, also those that TMA cannot address, and all cost the main loop the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import SLAB_ROWS, Config
from jaxnorm.backends.cuda.gemm.factors import MappedTerm
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Problem, Tile
from jaxnorm.backends.cuda.ptx import assembly, memory
from jaxnorm.backends.cuda.scales import ScaleArray, float_bits
from jaxnorm.spec.gemm import Factor

LOADER_WARPS = 3
_ONE = 0x3F800000  # the bits of a float32


class StageScales:
    """The scales of a stage: a float32 for each row of the tile, then one for each part's columns."""

    def __init__(self, config: Config, ring: Ring, stage: Int32) -> None:
        self._config, self._address = config, ring.scales_address(stage)

    def of_row(self, row: Any) -> Int32:
        return self._address + 4 * row

    def of_part(self, part: Any) -> Int32:
        return self.of_row(self._config.tiling.tile_m + part)

    def products(self, thread_row: Int32) -> list[list[Float32]]:
        """For each part, slab by slab: `a`'s scale times `b`'s in the thread's two rows."""
        config = self._config
        a_scales = [
            [_read(self.of_row(thread_row + slab * SLAB_ROWS + row)) for row in (0, 8)]
            for slab in range(config.tiling.slabs)
        ]
        b_scales = [_read(self.of_part(part)) for part in range(config.parts_across)]
        return [[a * b for a in rows] for rows in a_scales for b in b_scales]


def _read(address: Int32) -> Float32:
    return memory.load_shared(address, 4, Float32)[0]


class ScaleLoader:
    """One of the warps that fill the ring with scales.

    A load from global memory takes longer than a step. So the warps share out the stages, and each
    starts its loads before it waits for the stage to come free.
    """

    def __init__(
        self, config: Config, terms: Sequence[MappedTerm], problem: Problem, ring: Ring, number: Int32
    ) -> None:
        self._config, self._terms, self._problem = config, terms, problem
        self._ring, self._number, self._lane = ring, number, cute.arch.lane_idx()
        self._rows = [self._lane + first for first in range(0, config.tiling.tile_m, 32)]
        self._part = assembly.divide(self._lane, config.parts_across)[1]

    def load(self, tile: Tile, first: Int32) -> None:
        """`first` is the ring's step at which the tile starts."""
        for term in self._terms:
            self._load_term(term, tile, first)
            first += term.steps

    def _load_term(self, term: MappedTerm, tile: Tile, first: Int32) -> None:
        ring, fetch = self._ring, self._fetcher(term, tile)

        def load_step(k: Int32) -> None:
            loaded = fetch(k)
            stage = ring.wait_empty(first + k)
            target = StageScales(self._config, ring, stage)
            for row, scale in zip(self._rows, loaded, strict=False):
                memory.store_shared(target.of_row(row), 4, [_as_float(scale, term.a)])
            b_scale = [_as_float(loaded[-1], term.b)]
            memory.store_shared(target.of_part(self._part), 4, b_scale, self._lane == self._part)
            ring.publish_scales(stage)

        def load_if_own(k: Int32) -> None:
            owner = assembly.divide(ring.stage(first + k), LOADER_WARPS)[1]
            control.when(owner == self._number, functools.partial(load_step, k))

        control.loop(0, term.steps, 1, load_if_own)

    def _fetcher(self, term: MappedTerm, tile: Tile) -> Callable[[Int32], list[Int32]]:
        """From a step of the term to the stored scales of this lane's rows, and then of its part."""
        config, problem = self._config, self._problem
        if term.a.fp8 is None or term.b.fp8 is None:  # a 16-bit term among FP8 ones
            return lambda k: [Int32(_ONE)] * (len(self._rows) + 1)
        a = ScaleArray(term.a.fp8, term.a.scales[0], tile.batch)
        b = [ScaleArray(term.b.fp8, scales, tile.batch) for scales in term.b.scales]
        a_offsets = [_row_offset(a, tile.m * config.tiling.tile_m + row, problem.rows) for row in self._rows]
        half, col = assembly.divide(self._part * config.part_cols, config.tile_cols)
        b_row = (half * problem.cols if len(b) == 1 else 0) + tile.n * config.tile_cols + col
        b_offset = _row_offset(b[0], b_row, config.program.halves // len(b) * problem.cols)

        def fetch(k: Int32) -> list[Int32]:
            a_scales = [_load(a, a.address(offset, k)) for offset in a_offsets]
            addresses = [scales.address(b_offset, k) for scales in b]
            return [
                *a_scales,
                _load(b[0], control.select(len(b) == 1 or half == 0, addresses[0], addresses[-1])),
            ]

        return fetch


def _as_float(stored: Int32, factor: Factor) -> Int32:
    return float_bits(stored, factor.fp8) if factor.fp8 else stored


def _row_offset(scales: ScaleArray, row: Int32, rows: Int32) -> Int32:
    """Where the scales of one of a factor's `rows` start. Those are its sequences end to end.

    A row beyond the edge takes the last row's scales. Its products are never stored.
    """
    length = assembly.divide(rows, scales.sequences)[0]
    sequence, position = assembly.divide(cutlass.min(row, rows - 1), length)
    return scales.row_offset(sequence, assembly.divide(position, scales.spec.block_rows)[0])


def _load(scales: ScaleArray, address: Int64) -> Int32:
    return memory.load_global(address, 0, scales.scale_bytes, Boolean(True))[0]
