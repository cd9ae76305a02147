"""The two ways in which a consumer warpgroup turns a tile's stages into a float32 accumulator.

A main loop is told each step of one tile in turn. Its wgmmas may still be running between those calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import SLAB_ROWS, STAGE_ROW_BYTES, Config
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.scale_loader import StageScales
from jaxnorm.backends.cuda.gemm.transfer import Thread
from jaxnorm.backends.cuda.ptx import assembly

_ELEMENTS = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
}
_WGMMA_ROW_BYTES = 32  # how far one wgmma advances along K
_WGMMAS_PER_STAGE = STAGE_ROW_BYTES // _WGMMA_ROW_BYTES


class Factors:
    """How `a` and `b` lie in a stage, which holds a tile of `a` and then one of `b`."""

    def __init__(self, config: Config, dtype: str, transpose_b: bool) -> None:
        self._config, self._element, self._transpose_b = config, _ELEMENTS[dtype], transpose_b

    def a_layout(self, rows: int) -> cute.ComposedLayout:
        return tma.box_layout(self._element, (rows, self._config.tile_k))

    def b_layout(self, cols: int) -> cute.ComposedLayout:
        return tma.box_layout(self._element, (cols, self._config.tile_k), contiguous=int(self._transpose_b))

    def a_rows(self, stage_address: Int32, first: Any, count: int) -> cute.Tensor:
        address = stage_address + first * STAGE_ROW_BYTES
        return tma.shared_tensor(address, self._element, self.a_layout(count))

    def b_cols(self, stage_address: Int32, first: int, count: int) -> cute.Tensor:
        address = stage_address + (self._config.tiling.tile_m + first) * STAGE_ROW_BYTES
        return tma.shared_tensor(address, self._element, self.b_layout(count))

    def accumulator(self, cols: int) -> cute.Tensor:
        return cute.make_rmem_tensor(self._mma(cols).partition_shape_C((SLAB_ROWS, cols)), Float32)

    def multiply(
        self, a: cute.Tensor, b: cute.Tensor, slabs: Sequence[cute.Tensor], accumulate: bool
    ) -> None:
        """Starts, as one group, the wgmmas that multiply each 64 rows of `a` by `b` into a slab."""
        mma = self._mma(cute.size(b, [0]))
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        warpgroup.fence()
        for k in range(_WGMMAS_PER_STAGE):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
            for i, slab in enumerate(slabs):
                cute.gemm(mma, slab, cute.append_ones(a[None, i, k]), b[None, None, k], slab)
        warpgroup.commit_group()

    def _mma(self, cols: int) -> cute.TiledMma:
        element, b_major = self._element, OperandMajorMode.K if self._transpose_b else OperandMajorMode.MN
        shape = (SLAB_ROWS, cols, self._config.tile_k // _WGMMAS_PER_STAGE)
        rest = Float32, shape, warpgroup.OperandSource.SMEM, OperandMajorMode.K, b_major
        if element.width == 8:
            return cute.make_tiled_mma(warpgroup.MmaF8Op(element, element, *rest))
        return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(element, *rest))


class MainLoop:
    """For 16-bit factors. The tensor cores accumulate the whole of K, one step behind the ring."""

    def __init__(self, config: Config, factors: Factors, ring: Ring, thread: Thread) -> None:
        self._config, self._factors, self._ring, self._thread = config, factors, ring, thread
        self.slabs = [factors.accumulator(config.tiling.tile_n) for _ in range(config.tiling.slabs)]

    def first_step(self, step: Int32) -> None:
        self._multiply(self._ring.wait(step), accumulate=False)

    def next_step(self, step: Int32) -> None:
        self._multiply(self._ring.wait(step), accumulate=True)
        warpgroup.wait_group(1)
        self._ring.release(step - 1)

    def finish(self, last_step: Int32) -> None:
        warpgroup.wait_group(0)
        self._ring.release(last_step)

    @property
    def _top_row(self) -> Any:
        """Where this warpgroup's rows start in the tile."""
        tiling = self._config.tiling
        return 0 if tiling.pingpong else self._thread.warpgroup * tiling.warpgroup_rows

    def _multiply(self, stage: Int32, accumulate: bool) -> None:
        tiling, factors, address = self._config.tiling, self._factors, self._ring.address(stage)
        a = factors.a_rows(address, self._top_row, tiling.warpgroup_rows)
        factors.multiply(a, factors.b_cols(address, 0, tiling.tile_n), self.slabs, accumulate)


class ScaledMainLoop(MainLoop):
    """For FP8 factors, whose scales change at every step.

    The tensor cores keep only about 14 bits of a sum of FP8 products. So they sum one step of one *part*
    of the tile, 64 rows by the columns that share a scale, and the threads *promote* that partial sum:
    they scale it and add it to the float32 accumulator. Meanwhile the other warpgroup has the tensor cores.
    """

    def __init__(self, config: Config, factors: Factors, ring: Ring, thread: Thread) -> None:
        super().__init__(config, factors, ring, thread)
        self._partial = factors.accumulator(config.part_cols)
        self._parts = list(
            itertools.product(range(config.tiling.slabs), range(0, config.tiling.tile_n, config.part_cols))
        )

    def first_step(self, step: Int32) -> None:
        self._step(step, accumulate=False)

    def next_step(self, step: Int32) -> None:
        self._step(step, accumulate=True)

    def finish(self, last_step: Int32) -> None:
        """Nothing is running. If a step left a partial sum running, ptxas would serialise every wgmma."""

    def _step(self, step: Int32, accumulate: bool) -> None:
        stage = self._ring.wait(step)
        for number, part in enumerate(self._parts):
            self._start(stage, *part)
            if number == 0:
                scales = StageScales(self._config, self._ring, stage).products(self._thread.row)
                self._ring.release_scales(stage)
            warpgroup.wait_group(0)
            if part == self._parts[-1]:
                self._ring.release(step)
            self._promote(*part, scales[number], accumulate)

    def _start(self, stage: Int32, slab: int, col: int) -> None:
        factors, address = self._factors, self._ring.address(stage)
        a = factors.a_rows(address, self._top_row + slab * SLAB_ROWS, SLAB_ROWS)
        b = factors.b_cols(address, col, self._config.part_cols)
        factors.multiply(a, b, [self._partial], accumulate=False)

    def _promote(self, slab: int, col: int, scales: Sequence[Float32], accumulate: bool) -> None:
        """Adds the scaled partial sum to its place in the accumulator, or starts the accumulator with it.

        The instructions are pinned, so that the compiler cannot move them before the wait or after the
        next wgmma. Of every four registers, two belong to the thread's upper row and two to its lower.
        """
        total, first = self.slabs[slab], col // 2
        text = "fma.rn.f32 $0, $1, $2, $3;" if accumulate else "mul.rn.f32 $0, $1, $2;"
        for i in range(cute.size(self._partial)):
            so_far = [total[first + i]] if accumulate else []
            scale = scales[i // 2 % 2]
            total[first + i] = assembly.effect(text, [Float32], self._partial[i], scale, *so_far)[0]
