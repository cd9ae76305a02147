"""The two ways in which a consumer warpgroup turns a tile's stages into a float32 accumulator.

A main loop serves one tile, in three calls. Its wgmmas may still be running between them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import SLAB_ROWS, STAGE_ROW_BYTES, Config
from jaxnorm.backends.cuda.gemm.factors import StageLayout, Stretch
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.scale_loader import StageScales
from jaxnorm.backends.cuda.gemm.schedule import Span
from jaxnorm.backends.cuda.gemm.transfer import Thread
from jaxnorm.backends.cuda.ptx import assembly

_WGMMA_ROW_BYTES = 32  # how far one wgmma advances along K
_WGMMAS_PER_STAGE = STAGE_ROW_BYTES // _WGMMA_ROW_BYTES


def _mma(layout: StageLayout, cols: int) -> cute.TiledMma:
    element, shape = layout.element, (SLAB_ROWS, cols, layout.tile_k // _WGMMAS_PER_STAGE)
    majors = (OperandMajorMode.K if k else OperandMajorMode.MN for k in (layout.a_k_major, layout.b_k_major))
    rest = Float32, shape, warpgroup.OperandSource.SMEM, *majors
    if element.width == 8:
        return cute.make_tiled_mma(warpgroup.MmaF8Op(element, element, *rest))
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(element, *rest))


def _accumulator(layout: StageLayout, cols: int) -> cute.Tensor:
    return cute.make_rmem_tensor(_mma(layout, cols).partition_shape_C((SLAB_ROWS, cols)), Float32)


def _multiply(
    layout: StageLayout, a: cute.Tensor, b: cute.Tensor, slabs: Sequence[cute.Tensor], accumulate: bool
) -> None:
    """Starts, as one group, the wgmmas that multiply each 64 rows of `a` by `b` into a slab."""
    mma = _mma(layout, cute.size(b, [0]))
    a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
    warpgroup.fence()
    for k in range(_WGMMAS_PER_STAGE):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
        for i, slab in enumerate(slabs):
            cute.gemm(mma, slab, cute.append_ones(a[None, i, k]), b[None, None, k], slab)
    warpgroup.commit_group()


class MainLoop:
    """For 16-bit factors. The tensor cores accumulate the whole of K, one step behind the ring.

    `first` is the ring's step at which the tile starts.
    """

    def __init__(
        self, config: Config, stretches: Sequence[Stretch], ring: Ring, thread: Thread, first: Int32
    ) -> None:
        self._config, self._stretches, self._ring, self._thread = config, stretches, ring, thread
        self._first, self._end = first, first + stretches[-1].end
        layout = stretches[0].layout
        self.slabs = [_accumulator(layout, config.tiling.tile_n) for _ in range(config.tiling.slabs)]

    def start(self) -> None:
        self._step(self._stretches[0].layout, self._first, accumulate=False)

    def fit(self, stretches: Sequence[Stretch], span: Span) -> None:
        """The length of a ragged tile is known only once the tile is found, which may follow `start`."""
        self._stretches, self._end, self._span = stretches, self._first + stretches[-1].end, span

    def proceed(self) -> None:
        """Starts all the other steps."""
        begin: Any = 1
        for layout, end in self._stretches:
            if self._config.skips_slabs:
                begin = self._without_last_slab(layout, begin, end)
            control.loop(self._first + begin, self._first + end, 1, functools.partial(self._step, layout))
            begin = end

    def finish(self) -> None:
        warpgroup.wait_group(0)
        self._ring.release(self._end - 1)

    @property
    def _top_row(self) -> Any:
        """Where this warpgroup's rows start in the tile."""
        tiling = self._config.tiling
        return 0 if tiling.pingpong else self._thread.warpgroup * tiling.warpgroup_rows

    def _without_last_slab(self, layout: StageLayout, begin: Any, end: Int32) -> Int32:
        """Takes all these steps if that slab lies past the group's end, else none. Returns the next step."""
        slabs = self.slabs[:-1]
        is_needed = self._span.start + self._top_row + len(slabs) * SLAB_ROWS < self._span.end
        end = control.select(is_needed, Int32(begin), end)
        control.loop(
            self._first + begin, self._first + end, 1, lambda step: self._step_on(slabs, layout, step)
        )
        return end

    def _step(self, layout: StageLayout, step: Int32, accumulate: bool = True) -> None:
        self._step_on(self.slabs, layout, step, accumulate)

    def _step_on(
        self, slabs: Sequence[Any], layout: StageLayout, step: Int32, accumulate: bool = True
    ) -> None:
        tiling, address = self._config.tiling, self._ring.address(self._ring.wait(step))
        a = layout.a_rows(address, self._top_row, tiling.warpgroup_rows)
        _multiply(layout, a, layout.b_cols(address, 0, tiling.tile_n), slabs, accumulate)
        if accumulate:
            warpgroup.wait_group(1)
            self._ring.release(step - 1)


class ScaledMainLoop(MainLoop):
    """For FP8 factors, whose scales change at every step.

    The tensor cores keep only about 14 bits of a sum of FP8 products. So they sum one step of one *part*
    of the tile, 64 rows by the columns that share a scale, and the threads *promote* that partial sum:
    they scale it and add it to the float32 accumulator. Meanwhile the other warpgroup has the tensor cores.
    """

    def __init__(self, config: Config, stretches: Sequence[Stretch], *others: Any) -> None:
        super().__init__(config, stretches, *others)
        self._partial = _accumulator(stretches[0].layout, config.part_cols)
        self._parts = list(
            itertools.product(range(config.tiling.slabs), range(0, config.tiling.tile_n, config.part_cols))
        )

    def finish(self) -> None:
        """Nothing is running. If a step left a partial sum running, ptxas would serialise every wgmma."""

    def _step(self, layout: StageLayout, step: Int32, accumulate: bool = True) -> None:
        stage = self._ring.wait(step)
        for number, part in enumerate(self._parts):
            self._start_part(layout, stage, *part)
            if number == 0:
                scales = StageScales(self._config, self._ring, stage).products(self._thread.row)
                self._ring.release_scales(stage)
            warpgroup.wait_group(0)
            if part == self._parts[-1]:
                self._ring.release(step)
            self._promote(*part, scales[number], accumulate)

    def _start_part(self, layout: StageLayout, stage: Int32, slab: int, col: int) -> None:
        address = self._ring.address(stage)
        a = layout.a_rows(address, self._top_row + slab * SLAB_ROWS, SLAB_ROWS)
        b = layout.b_cols(address, col, self._config.part_cols)
        _multiply(layout, a, b, [self._partial], accumulate=False)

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
