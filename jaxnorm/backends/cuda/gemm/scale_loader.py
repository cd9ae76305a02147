"""The way of FP8 factors' scales from global memory, through the ring, to the threads that apply them.

The producer warpgroup's spare warps load them with ordinary instructions, and store them as float32.
So any format and layout serves, also those that TMA cannot address, and all cost the main loop the same.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import SLAB_ROWS, Config
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Problem, Schedule
from jaxnorm.backends.cuda.ptx import assembly, memory
from jaxnorm.backends.cuda.scales import ScaleArray, float_bits

LOADER_WARPS = 3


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
        self, config: Config, arrays: Any, problem: Problem, schedule: Schedule, ring: Ring, number: Int32
    ) -> None:
        self._config, self._arrays, self._problem = config, arrays, problem
        self._schedule, self._ring, self._number = schedule, ring, number

    def load_tile(self, turn: Int32) -> None:
        config, problem, ring = self._config, self._problem, self._ring
        assert config.factor_specs is not None
        tile, lane = self._schedule.tile(turn), cute.arch.lane_idx()
        a, b = (ScaleArray(*pair, tile.batch) for pair in zip(config.factor_specs, self._arrays, strict=True))
        rows = [lane + first for first in range(0, config.tiling.tile_m, 32)]
        a_offsets = [_row_offset(a, tile.m * config.tiling.tile_m + row, problem.rows) for row in rows]
        part = assembly.divide(lane, config.parts_across)[1]
        half, col = assembly.divide(part * config.part_cols, config.tile_cols)
        b_row = half * problem.cols + tile.n * config.tile_cols + col
        b_offset = _row_offset(b, b_row, config.program.halves * problem.cols)
        first = turn * self._schedule.tile_steps

        def load_step(k: Int32) -> None:
            a_scales, b_scale = [_load(a, offset, k) for offset in a_offsets], _load(b, b_offset, k)
            stage = ring.wait_empty(first + k)
            target = StageScales(config, ring, stage)
            for row, scale in zip(rows, a_scales, strict=True):
                memory.store_shared(target.of_row(row), 4, [float_bits(scale, a.spec)])
            memory.store_shared(target.of_part(part), 4, [float_bits(b_scale, b.spec)], lane == part)
            ring.publish_scales(stage)

        def load_if_own(k: Int32) -> None:
            owner = assembly.divide(ring.stage(first + k), LOADER_WARPS)[1]
            control.when(owner == self._number, lambda: load_step(k))

        control.loop(0, self._schedule.tile_steps, 1, load_if_own)


def _row_offset(scales: ScaleArray, row: Int32, rows: Int32) -> Int32:
    """Where the scales of one of a factor's `rows` start. Those are its sequences end to end.

    A row beyond the edge takes the last row's scales. Its products are never stored.
    """
    length = assembly.divide(rows, scales.sequences)[0]
    sequence, position = assembly.divide(cutlass.min(row, rows - 1), length)
    return scales.row_offset(sequence, assembly.divide(position, scales.spec.block_rows)[0])


def _load(scales: ScaleArray, row_offset: Int32, group: Int32) -> Int32:
    return memory.load_global(scales.address(row_offset, group), 0, scales.scale_bytes, Boolean(True))[0]
