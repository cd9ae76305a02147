"""A persistent, warp-specialised GEMM for Hopper that runs an epilogue program on its accumulator.

A block has three warpgroups. One warp of the last loads tiles of `a` and `b` by TMA into a ring of
stages; the first two multiply them with wgmma and run the epilogue. For FP8 factors, the last
warpgroup's other three warps load the scales.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class _Term(NamedTuple):
    a: tma.TensorMap
    b: Sequence[tma.TensorMap]  # one for both halves, or one for each
    steps: Int32  # along K


@dataclass(frozen=True)
class GemmKernel:
    """Operands: `a` (batch, M, K), `b` (batch, K, halves, N / halves), then the program's.

    With `transpose_b`, `b` is (batch, halves, N / halves, K). FP8 factors need that, and are followed
    by their scales, each of shape (batch, sequences, *layout). With several `terms`, the operands
    start with `a` and `b` of each, and the ring carries one term after another. With two
    `b_arrays`, each holds one half.
    """

    config: Config
    dtype: str
    transpose_b: bool
    terms: int
    b_arrays: int
    multiprocessors: int
    pdl: bool

    @cute.jit
    def __call__(self, stream: Any, operands: Sequence[cute.Tensor], results: Sequence[cute.Tensor]) -> None:
        config, tiling = self.config, self.config.tiling
        terms, rest = self._terms(operands), operands[(1 + self.b_arrays) * self.terms :]
        batch, rows, _ = operands[0].shape
        cols = operands[1].shape[2 if cutlass.const_expr(self.transpose_b) else 3]
        problem = Problem(batch, rows, cols, steps=sum(term.steps for term in terms))
        down, across = count_clusters(config, problem)
        clusters = cutlass.min(problem.batch * down * across, self.multiprocessors // tiling.cluster_size)
        scales = rest[:2] if cutlass.const_expr(config.factor_specs) else ()
        name = (
            f"jaxnorm_flex_gemm_{'fp8_' * (config.factor_specs is not None)}{tiling.tile_m}x{tiling.tile_n}"
        )
        _kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        _kernel(
            self,
            tuple(map(tuple, terms)),
            tuple(scales),
            tuple(describe_arrays(config, rest[len(scales) :], results)),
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

    def _terms(self, operands: Sequence[cute.Tensor]) -> list[_Term]:
        config, tiling, count = self.config, self.config.tiling, 1 + self.b_arrays

        def reordered(array: cute.Tensor, modes: list[int]) -> cute.Tensor:
            return cute.make_tensor(array.iterator, cute.select(array.layout, modes))

        def b_map(b: cute.Tensor) -> tma.TensorMap:
            b = reordered(b, [2, 3, 1, 0] if self.transpose_b else [3, 1, 2, 0])
            return tma.load_map(b, self.factors.b_layout(config.tile_cols), tiling.cluster_m)

        def term(a: cute.Tensor, *b: cute.Tensor) -> _Term:
            a_map = tma.load_map(
                reordered(a, [1, 2, 0]), self.factors.a_layout(tiling.tile_m), tiling.cluster_n
            )
            return _Term(a_map, tuple(map(b_map, b)), cute.ceil_div(a.shape[2], config.tile_k))

        return [term(*operands[i * count : (i + 1) * count]) for i in range(self.terms)]


@cute.kernel
def _kernel(gemm: cutlass.Constexpr, terms: Any, scales: Any, arrays: Any, problem: Any) -> None:
    _Block(gemm, list(map(_Term._make, terms)), scales, Arrays(*arrays), Problem(*problem)).run()


class _Block:
    """One thread block. Its shared memory holds the stages, the epilogue's buffers, and any scales."""

    def __init__(
        self,
        gemm: GemmKernel,
        terms: Sequence[_Term],
        scales: Sequence[cute.Tensor],
        arrays: Arrays,
        problem: Problem,
    ) -> None:
        self.gemm, self.config, self.tiling = gemm, gemm.config, gemm.config.tiling
        self.terms, self.scales, self.arrays, self.problem = terms, scales, arrays, problem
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
        for term in self.terms:
            for tensor_map in (term.a, *term.b):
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

        def load_step(term: _Term, first: Int32, k: Int32) -> None:
            stage, barrier = self.ring.acquire(first + k, tiling.stage_bytes)
            target = factors.a_rows(self.ring.address(stage), 0, tiling.tile_m)
            tma.load(term.a, (tile.m, k, tile.batch), target, barrier, tiling.cluster_n, schedule.rank_n)
            for half in range(config.program.halves):
                target = factors.b_cols(self.ring.address(stage), half * config.tile_cols, config.tile_cols)
                index, array = divmod(half, len(term.b))
                box = tile.n, k, index, tile.batch
                tma.load(term.b[array], box, target, barrier, tiling.cluster_m, schedule.rank_m)

        for term in self.terms:
            control.loop(0, term.steps, 1, functools.partial(load_step, term, first))
            first += term.steps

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
