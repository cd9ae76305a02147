"""A persistent, warp-specialised GEMM for Hopper that runs an epilogue program on its accumulator.

A block has three warpgroups. One warp of the last loads tiles of `a` and `b` by TMA into a ring of
stages; the first two multiply them with wgmma and run the epilogue. For FP8 factors, the last
warpgroup's other three warps load the scales.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import CONSUMER_WARPS, Config
from jaxnorm.backends.cuda.gemm.epilogue import Arrays, TileEpilogue, describe_arrays
from jaxnorm.backends.cuda.gemm.main_loops import Factors, MainLoop, ScaledMainLoop
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.scale_loader import ScaleLoader
from jaxnorm.backends.cuda.gemm.schedule import Problem, Schedule, count_clusters
from jaxnorm.backends.cuda.gemm.transfer import Thread

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_TURN_BARRIER = 1  # and the next, one for each warpgroup


@dataclass(frozen=True)
class GemmKernel:
    """Operands: `a` (batch, M, K), `b` (batch, K, halves, N / halves), then the program's.

    With `transpose_b`, `b` is (batch, halves, N / halves, K). FP8 factors need that, and are followed
    by their scales, each of shape (batch, sequences, *layout).
    """

    config: Config
    dtype: str
    transpose_b: bool
    multiprocessors: int
    pdl: bool

    @cute.jit
    def __call__(self, stream: Any, operands: Sequence[cute.Tensor], results: Sequence[cute.Tensor]) -> None:
        config, tiling = self.config, self.config.tiling
        a = cute.make_tensor(operands[0].iterator, cute.select(operands[0].layout, [1, 2, 0]))
        b_modes = [2, 3, 1, 0] if cutlass.const_expr(self.transpose_b) else [3, 1, 2, 0]
        b = cute.make_tensor(operands[1].iterator, cute.select(operands[1].layout, b_modes))
        problem = Problem(batch=a.shape[2], rows=a.shape[0], cols=b.shape[0], k=a.shape[1])
        down, across = count_clusters(config, problem)
        clusters = cutlass.min(problem.batch * down * across, self.multiprocessors // tiling.cluster_size)
        scales = operands[2:4] if cutlass.const_expr(config.factor_specs) else ()
        name = (
            f"jaxnorm_flex_gemm_{'fp8_' * (config.factor_specs is not None)}{tiling.tile_m}x{tiling.tile_n}"
        )
        _kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        _kernel(
            self,
            tma.load_map(a, self.factors.a_layout(tiling.tile_m), tiling.cluster_n),
            tma.load_map(b, self.factors.b_layout(config.tile_cols), tiling.cluster_m),
            tuple(scales),
            tuple(describe_arrays(config, operands[2 + len(scales) :], results)),
            tuple(problem),
        ).launch(
            grid=[clusters * tiling.cluster_size, 1, 1],
            block=[32 * (CONSUMER_WARPS + 4), 1, 1],
            cluster=[tiling.cluster_size, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.pdl,
        )

    @property
    def factors(self) -> Factors:
        return Factors(self.config, self.dtype, self.transpose_b)


@cute.kernel
def _kernel(
    gemm: cutlass.Constexpr, a: tma.TensorMap, b: tma.TensorMap, scales: Any, arrays: Any, problem: Any
) -> None:
    _Block(gemm, a, b, scales, Arrays(*arrays), Problem(*problem)).run()


class _Block:
    """One thread block. Its shared memory holds the stages, the epilogue's buffers, and any scales."""

    def __init__(
        self,
        gemm: GemmKernel,
        a: tma.TensorMap,
        b: tma.TensorMap,
        scales: Sequence[cute.Tensor],
        arrays: Arrays,
        problem: Problem,
    ) -> None:
        self.gemm, self.config, self.tiling = gemm, gemm.config, gemm.config.tiling
        self.a, self.b, self.scales, self.arrays, self.problem = a, b, scales, arrays, problem
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.schedule = Schedule(self.config, problem)
        config, allocator = self.config, SmemAllocator()
        scales_offset = (
            config.stages * self.tiling.stage_bytes
            + CONSUMER_WARPS * config.warp_bytes
            + 2 * config.exchange_bytes
        )
        size = scales_offset + config.stages * config.stage_scale_bytes
        memory = Int32(allocator.allocate(size, byte_alignment=1024).toint())
        barriers = allocator.allocate_array(Int64, 2 * config.stages + CONSUMER_WARPS * config.load_buffers)
        self.ring = Ring(config, memory, memory + scales_offset, barriers)
        self.queue_barriers = barriers + 2 * config.stages

    def initialize(self) -> None:
        for tensor_map in (self.a, self.b):
            cpasync.prefetch_descriptor(tensor_map[0])
        self.ring.initialize()
        for i in range(CONSUMER_WARPS * self.config.load_buffers):
            cute.arch.mbarrier_init(self.queue_barriers + i, 1)
        cute.arch.mbarrier_init_fence()

    def run(self) -> None:
        control.when(cute.arch.thread_idx()[0] == 0, self.initialize)
        if self.tiling.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.barrier()
        if self.gemm.pdl:
            cute.arch.griddepcontrol_wait()
        control.either(self.warp < CONSUMER_WARPS, self.consume, self.produce)

    def produce(self) -> None:
        def load_all() -> None:
            control.loop(0, self.schedule.tiles, 1, self.load_tile)
            if self.gemm.pdl:
                cute.arch.griddepcontrol_launch_dependents()
            self.ring.drain(self.schedule.tiles * self.schedule.tile_steps)

        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        if self.scales:
            control.either(self.warp == CONSUMER_WARPS, load_all, self.load_scales)
        else:
            control.when(self.warp == CONSUMER_WARPS, load_all)

    def load_scales(self) -> None:
        number = self.warp - (CONSUMER_WARPS + 1)
        loader = ScaleLoader(self.config, self.scales, self.problem, self.schedule, self.ring, number)
        control.loop(0, self.schedule.tiles, 1, loader.load_tile)

    def load_tile(self, turn: Int32) -> None:
        config, tiling, schedule, tile = self.config, self.tiling, self.schedule, self.schedule.tile(turn)
        factors, first = self.gemm.factors, turn * schedule.tile_steps

        def load_step(k: Int32) -> None:
            stage, barrier = self.ring.acquire(first + k, tiling.stage_bytes)
            target = factors.a_rows(self.ring.address(stage), 0, tiling.tile_m)
            tma.load(self.a, (tile.m, k, tile.batch), target, barrier, tiling.cluster_n, schedule.rank_n)
            for half in range(config.program.halves):
                target = factors.b_cols(self.ring.address(stage), half * config.tile_cols, config.tile_cols)
                tma.load(
                    self.b, (tile.n, k, half, tile.batch), target, barrier, tiling.cluster_m, schedule.rank_m
                )

        control.loop(0, schedule.tile_steps, 1, load_step)

    def consume(self) -> None:
        cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
        thread = Thread(self.config, self.warp, self.ring.address(self.config.stages), self.queue_barriers)
        first, stride = (thread.warpgroup, 2) if self.tiling.pingpong else (0, 1)
        control.loop(first, self.schedule.tiles, stride, lambda turn: self.compute_tile(thread, turn))
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def compute_tile(self, thread: Thread, turn: Int32) -> None:
        tiling, first = self.tiling, turn * self.schedule.tile_steps
        end = first + self.schedule.tile_steps
        kind = ScaledMainLoop if self.scales else MainLoop
        main_loop = kind(self.config, self.gemm.factors, self.ring, thread)
        if tiling.pingpong:
            mine = _TURN_BARRIER + thread.warpgroup
            control.when(turn > 0, lambda: cute.arch.barrier(barrier_id=mine, number_of_threads=256))
        main_loop.first_step(first)
        # Finding the tile and starting its loads hide behind those first wgmmas.
        earlier = turn >> 1 if tiling.pingpong else turn
        epilogue = TileEpilogue(self.config, self.arrays, thread, self.schedule.tile(turn), earlier)
        control.loop(first + 1, end, 1, main_loop.next_step)
        if tiling.pingpong:
            other = _TURN_BARRIER + 1 - thread.warpgroup
            is_followed = turn + 1 < self.schedule.tiles
            control.when(
                is_followed, lambda: cute.arch.barrier_arrive(barrier_id=other, number_of_threads=256)
            )
        main_loop.finish(end - 1)
        epilogue.run(main_loop.slabs)
