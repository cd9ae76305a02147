"""A persistent, warp-specialised GEMM for Hopper that runs an epilogue program on its accumulator.

A block has three warpgroups. One warp of the last loads tiles of `a` and `b` by TMA into a ring of
stages; the first two multiply them with wgmma and run the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import CONSUMER_WARPS, SLAB_ROWS, TILE_K, Config
from jaxnorm.backends.cuda.gemm.epilogue import Arrays, TileEpilogue, describe_arrays
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Problem, Schedule, count_clusters
from jaxnorm.backends.cuda.gemm.transfer import Thread

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_TURN_BARRIER = 1  # and the next, one for each warpgroup


@dataclass(frozen=True)
class GemmKernel:
    """Operands: `a` (batch, M, K), `b` (batch, K, halves, N / halves), then the program's.

    With `transpose_b`, `b` is (batch, halves, N / halves, K).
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
        name = f"jaxnorm_flex_gemm_{tiling.tile_m}x{tiling.tile_n}"
        _kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        _kernel(
            self,
            tma.load_map(a, self.a_layout(tiling.tile_m), tiling.cluster_n),
            tma.load_map(b, self.b_layout(config.tile_cols), tiling.cluster_m),
            tuple(describe_arrays(config, operands[2:], results)),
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
    def element(self) -> Any:
        return cutlass.BFloat16 if self.dtype == "bfloat16" else cutlass.Float16

    def a_layout(self, rows: int) -> cute.ComposedLayout:
        return tma.box_layout(self.element, (rows, TILE_K))

    def b_layout(self, cols: int) -> cute.ComposedLayout:
        return tma.box_layout(self.element, (cols, TILE_K), contiguous=int(self.transpose_b))


@cute.kernel
def _kernel(gemm: cutlass.Constexpr, a: tma.TensorMap, b: tma.TensorMap, arrays: Any, problem: Any) -> None:
    _Block(gemm, a, b, Arrays(*arrays), Problem(*problem)).run()


class _Block:
    """One thread block. A stage holds a tile of `a`, then one of `b`."""

    def __init__(
        self, gemm: GemmKernel, a: tma.TensorMap, b: tma.TensorMap, arrays: Arrays, problem: Problem
    ) -> None:
        self.gemm, self.config, self.tiling = gemm, gemm.config, gemm.config.tiling
        self.a, self.b, self.arrays = a, b, arrays
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.schedule = Schedule(self.config, problem)
        config, allocator = self.config, SmemAllocator()
        size = (
            config.stages * self.tiling.stage_bytes
            + CONSUMER_WARPS * config.warp_bytes
            + 2 * config.exchange_bytes
        )
        memory = Int32(allocator.allocate(size, byte_alignment=1024).toint())
        barriers = allocator.allocate_array(Int64, 2 * config.stages + CONSUMER_WARPS * config.load_buffers)
        self.ring = Ring(config, memory, barriers)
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

    def a_rows(self, stage: Int32, first: Any, count: int) -> cute.Tensor:
        address = self.ring.address(stage) + first * TILE_K * 2
        return tma.shared_tensor(address, self.gemm.element, self.gemm.a_layout(count))

    def b_cols(self, stage: Int32, first: int, count: int) -> cute.Tensor:
        address = self.ring.address(stage) + (self.tiling.tile_m + first) * TILE_K * 2
        return tma.shared_tensor(address, self.gemm.element, self.gemm.b_layout(count))

    def produce(self) -> None:
        def load_all() -> None:
            control.loop(0, self.schedule.tiles, 1, self.load_tile)
            if self.gemm.pdl:
                cute.arch.griddepcontrol_launch_dependents()
            self.ring.drain(self.schedule.tiles * self.schedule.tile_steps)

        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        control.when(self.warp == CONSUMER_WARPS, load_all)

    def load_tile(self, turn: Int32) -> None:
        config, tiling, schedule, tile = self.config, self.tiling, self.schedule, self.schedule.tile(turn)
        first = turn * schedule.tile_steps

        def load_step(k: Int32) -> None:
            stage, barrier = self.ring.acquire(first + k, tiling.stage_bytes)
            target = self.a_rows(stage, 0, tiling.tile_m)
            tma.load(self.a, (tile.m, k, tile.batch), target, barrier, tiling.cluster_n, schedule.rank_n)
            for half in range(config.program.halves):
                target = self.b_cols(stage, half * config.tile_cols, config.tile_cols)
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
        tiling, ring, first = self.tiling, self.ring, turn * self.schedule.tile_steps
        shape = self.mma().partition_shape_C((SLAB_ROWS, tiling.tile_n))
        slabs = [cute.make_rmem_tensor(shape, Float32) for _ in range(tiling.slabs)]
        end = first + self.schedule.tile_steps

        def next_step(step: Int32) -> None:
            self.multiply(thread, slabs, ring.wait(step), accumulate=True)
            warpgroup.wait_group(1)
            ring.release(step - 1)

        if tiling.pingpong:
            mine = _TURN_BARRIER + thread.warpgroup
            control.when(turn > 0, lambda: cute.arch.barrier(barrier_id=mine, number_of_threads=256))
        self.multiply(thread, slabs, ring.wait(first), accumulate=False)
        # Finding the tile and starting its loads hide behind those first wgmmas.
        earlier = turn >> 1 if tiling.pingpong else turn
        epilogue = TileEpilogue(self.config, self.arrays, thread, self.schedule.tile(turn), earlier)
        control.loop(first + 1, end, 1, next_step)
        if tiling.pingpong:
            other = _TURN_BARRIER + 1 - thread.warpgroup
            is_followed = turn + 1 < self.schedule.tiles
            control.when(
                is_followed, lambda: cute.arch.barrier_arrive(barrier_id=other, number_of_threads=256)
            )
        warpgroup.wait_group(0)
        ring.release(end - 1)
        epilogue.run(slabs)

    def mma(self) -> cute.TiledMma:
        b_major = OperandMajorMode.K if self.gemm.transpose_b else OperandMajorMode.MN
        shape = (SLAB_ROWS, self.tiling.tile_n, 16)
        op = warpgroup.MmaF16BF16Op(
            self.gemm.element, Float32, shape, warpgroup.OperandSource.SMEM, OperandMajorMode.K, b_major
        )
        return cute.make_tiled_mma(op)

    def multiply(self, thread: Thread, slabs: Sequence[cute.Tensor], stage: Int32, accumulate: bool) -> None:
        """Start the wgmmas of one stage as a group."""
        tiling, mma = self.tiling, self.mma()
        part = mma.get_slice(0)
        top = 0 if tiling.pingpong else thread.warpgroup * tiling.warpgroup_rows
        a = mma.make_fragment_A(part.partition_A(self.a_rows(stage, top, tiling.warpgroup_rows)))
        b = mma.make_fragment_B(part.partition_B(self.b_cols(stage, 0, tiling.tile_n)))
        warpgroup.fence()
        for k in range(TILE_K // 16):
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
            for i, slab in enumerate(slabs):
                cute.gemm(mma, slab, cute.append_ones(a[None, i, k]), b[None, None, k], slab)
        warpgroup.commit_group()
