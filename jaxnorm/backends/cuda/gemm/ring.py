"""The ring of shared-memory stages between the warp that loads and the warps that multiply.

Both sides number their steps from 0 in the same order, and step `i` uses stage `i % stages`. The
stage and the phase of its barriers follow from the number, so no loop has to carry them.
"""

from __future__ import annotations

from cutlass import Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import GATHERING_WARPS, Config
from jaxnorm.backends.cuda.ptx import assembly


class Ring:
    """The stages start at the address `memory`, and take two of `barriers` each.

    The scales of FP8 factors lie apart, at `scales`, because a stage must start at a multiple of 1024 bytes.
    """

    def __init__(self, config: Config, memory: Int32, scales: Int32, barriers: cute.Pointer) -> None:
        self.tiling, self.stages, self._memory = config.tiling, config.stages, memory
        self._scales, self._scale_bytes = scales, config.stage_scale_bytes
        self._full, self._empty = barriers, barriers + self.stages
        self._gatherers = 32 * GATHERING_WARPS if config.gathered else 0

    def initialize(self) -> None:
        readers = self.tiling.tile_warps
        writers = 1 + (32 if self._scale_bytes else 0)  # TMA, and the lanes that store scales
        scale_readers = 32 * readers if self._scale_bytes else 0
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self._full + stage, writers + self._gatherers)
            # A multicast writes to the neighbours' stages too, so their readers count.
            cute.arch.mbarrier_init(self._empty + stage, readers * self.tiling.cluster_size + scale_readers)

    def address(self, stage: Int32) -> Int32:
        return self._memory + stage * self.tiling.stage_bytes

    def scales_address(self, stage: Int32) -> Int32:
        return self._scales + stage * self._scale_bytes

    def stage(self, step: Int32) -> Int32:
        return assembly.divide(step, self.stages)[1]

    def acquire(self, step: Int32, size: int) -> tuple[Int32, cute.Pointer]:
        """Producer: wait for a free stage. Returns it, and the barrier that awaits `size` bytes."""
        stage = self.wait_empty(step)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._full + stage, size)
        return stage, self._full + stage

    def publish_scales(self, stage: Int32) -> None:
        """Producer: this lane has stored its share of the stage's scales."""
        cute.arch.mbarrier_arrive(self._full + stage)

    def publish_copies(self, stage: Int32) -> None:
        """Producer: this lane's share of the stage is there once the copies that it has started are done."""
        barrier = Int32((self._full + stage).toint())
        assembly.effect("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], barrier)

    def drain(self, steps: Int32) -> None:
        """Producer: outlive the last signals that the neighbours send to this block's barriers."""
        control.loop(steps, steps + self.stages, 1, self.wait_empty)

    def wait(self, step: Int32) -> Int32:
        """Consumer: wait until the step's data has arrived. Returns its stage."""
        lap, stage = assembly.divide(step, self.stages)
        cute.arch.mbarrier_wait(self._full + stage, lap & 1)
        if self._gatherers:  # Unlike TMA, `cp.async` writes through another proxy than wgmma reads through.
            assembly.effect("fence.proxy.async.shared::cta;", [])
        return stage

    def release_scales(self, stage: Int32) -> None:
        """Consumer: this lane has read its scales. racecheck does not let one lane vouch for its warp."""
        cute.arch.mbarrier_arrive(self._empty + stage)

    def release(self, step: Int32) -> None:
        """Consumer: this warp has finished reading the step's stage."""
        barrier = self._empty + self.stage(step)
        lane, blocks = cute.arch.lane_idx(), self.tiling.cluster_size
        control.when(lane < blocks, lambda: cute.arch.mbarrier_arrive(barrier, lane if blocks > 1 else None))

    def wait_empty(self, step: Int32) -> Int32:
        """Producer: wait until all readers have left the step's stage. Returns the stage."""
        lap, stage = assembly.divide(step, self.stages)
        cute.arch.mbarrier_wait(self._empty + stage, (lap & 1) ^ 1)
        return stage
