"""The ring of shared-memory stages between the warp that loads and the warps that multiply.

Both sides number their steps from 0 in the same order, and step `i` uses stage `i % stages`. The
stage and the phase of its barriers follow from the number, so no loop has to carry them.
"""

from __future__ import annotations

from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda.gemm import ptx
from jaxnorm.backends.cuda.gemm.config import CONSUMER_WARPS, Plan


class Ring:
    """`extra_bytes` for the epilogue follow the last stage."""

    def __init__(self, plan: Plan, extra_bytes: int) -> None:
        allocator = SmemAllocator()
        self.tiling, self.stages = plan.tiling, plan.stages
        self._memory = allocator.allocate(
            self.stages * self.tiling.stage_bytes + extra_bytes, byte_alignment=1024
        )
        self._full = allocator.allocate_array(Int64, self.stages, byte_alignment=8)
        self._empty = allocator.allocate_array(Int64, self.stages, byte_alignment=8)

    def initialize(self) -> None:
        """Call from one thread, and synchronise the cluster before the first step."""
        readers = CONSUMER_WARPS // 2 if self.tiling.pingpong else CONSUMER_WARPS
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self._full + stage, 1)
            # A multicast writes to the neighbours' stages too, so their readers count.
            cute.arch.mbarrier_init(self._empty + stage, readers * self.tiling.cluster_size)
        cute.arch.mbarrier_init_fence()

    def address(self, stage: Int32) -> Int32:
        return Int32(self._memory.toint()) + stage * self.tiling.stage_bytes

    def acquire(self, step: Int32, size: int) -> tuple[Int32, cute.Pointer]:
        """Producer: wait for a free stage. Returns it, and the barrier that awaits `size` bytes."""
        stage = self._wait_empty(step)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._full + stage, size)
        return stage, self._full + stage

    def drain(self, steps: Int32) -> None:
        """Producer: outlive the last signals that the neighbours send to this block's barriers."""
        ptx.loop(steps, steps + self.stages, 1, self._wait_empty)

    def wait(self, step: Int32) -> Int32:
        """Consumer: wait until the step's data has arrived. Returns its stage."""
        lap, stage = ptx.divide(step, self.stages)
        cute.arch.mbarrier_wait(self._full + stage, lap & 1)
        return stage

    def release(self, step: Int32) -> None:
        """Consumer: this warp has finished reading the step's stage."""
        barrier = self._empty + ptx.divide(step, self.stages)[1]
        lane, blocks = cute.arch.lane_idx(), self.tiling.cluster_size
        ptx.when(lane < blocks, lambda: cute.arch.mbarrier_arrive(barrier, lane if blocks > 1 else None))

    def _wait_empty(self, step: Int32) -> Int32:
        lap, stage = ptx.divide(step, self.stages)
        cute.arch.mbarrier_wait(self._empty + stage, (lap & 1) ^ 1)
        return stage
