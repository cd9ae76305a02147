"""A persistent, warp-specialised GEMM for Hopper that runs an epilogue program on its accumulator.

A block has three warpgroups. One warp of the last loads tiles of `a` and `b` by TMA into a ring of
stages; the first two multiply them with wgmma and run the epilogue. The last warpgroup's other three warps
load the scales of FP8 factors, or a factor that is gathered.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import jax
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm import factors, mailbox
from jaxnorm.backends.cuda.gemm.config import CONSUMER_WARPS, GATHERING_WARPS, Config
from jaxnorm.backends.cuda.gemm.epilogue import Arrays, TileEpilogue, describe_arrays
from jaxnorm.backends.cuda.gemm.gatherer import Gatherer, RowTable
from jaxnorm.backends.cuda.gemm.hopper.main_loops import MainLoop, ScaledMainLoop
from jaxnorm.backends.cuda.gemm.ragged import GroupTable, RaggedKSchedule, RaggedRowsSchedule
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.scale_loader import LOADER_WARPS, ScaleLoader
from jaxnorm.backends.cuda.gemm.schedule import Grid, Problem, Schedule, plan_grid
from jaxnorm.backends.cuda.gemm.transfer import Thread
from jaxnorm.backends.cuda.ptx import assembly
from jaxnorm.spec.gemm import GemmInputs

_TURN_BARRIER = 1  # and the next, one for each warpgroup
_RAGGED = {"rows": RaggedRowsSchedule, "k": RaggedKSchedule}


class _Arguments(NamedTuple):
    terms: Sequence[factors.MappedTerm]
    arrays: Arrays
    problem: Problem
    grid: Grid
    groups: Any  # a `GroupTable`, in a ragged GEMM
    table: Any  # a `RowTable`, if a factor is gathered


@dataclass(frozen=True)
class GemmKernel:
    """Its inputs have the shapes that `GemmCall` describes. Its outputs are the results and the counter."""

    config: Config
    multiprocessors: int
    pdl: bool

    def __call__(self, stream: Any, inputs: GemmInputs, outputs: Any) -> None:
        config, tiling, (results, counter) = self.config, self.config.tiling, outputs
        terms = [factors.map_term(config, term) for term in inputs.terms]
        a, b = (factors.rows_first(factor, factor.values[0]) for factor in inputs.terms[0])
        table = config.gathered and RowTable.of(getattr(inputs.terms[0], config.gathered))
        rows = table.length if table and config.ragged == "rows" else a.shape[0]
        batch = jax.tree.leaves(results)[0].shape[0]
        problem = Problem(batch, rows, b.shape[0], steps=sum(term.steps for term in terms))
        grid = plan_grid(config, problem, self.multiprocessors, counter)
        groups = GroupTable.of(inputs.groups) if config.ragged else None
        kind = f"ragged_{config.ragged}_" if config.ragged else "fp8_" * config.is_scaled
        kind += f"gathering_{config.gathered}_" if config.gathered else ""
        name = f"jaxnorm_flex_gemm_{kind}{tiling.tile_m}x{tiling.tile_n}"
        _kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
        arrays = describe_arrays(config, inputs.captured, results)
        leaves, tree = jax.tree.flatten(_Arguments(terms, arrays, problem, grid, groups, table))
        _kernel(self, tree, tuple(leaves)).launch(
            grid=[grid.clusters * tiling.cluster_size, 1, 1],
            block=[32 * (CONSUMER_WARPS + 4), 1, 1],
            cluster=[tiling.cluster_size, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.pdl,
        )


@cute.kernel
def _kernel(gemm: cutlass.Constexpr, tree: cutlass.Constexpr, leaves: Any) -> None:
    _Block(gemm, jax.tree.unflatten(tree, leaves)).run()


class _Block:
    """One thread block. Its shared memory holds the stages, the epilogue's buffers, and any scales."""

    def __init__(self, gemm: GemmKernel, arguments: _Arguments) -> None:
        self.gemm, self.config, self.tiling = gemm, gemm.config, gemm.config.tiling
        self.terms, self.arrays, self.problem, grid, groups, self.table = arguments
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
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
        self.mailbox = mailbox.Mailbox(
            allocator.allocate_array(Int64, mailbox.WORDS), self.tiling.cluster_size
        )
        common = config, grid, self.mailbox, self.problem.steps
        self.schedule = _RAGGED[config.ragged](groups, *common) if config.ragged else Schedule(*common)

    def initialize(self) -> None:
        for term in self.terms:
            for tensor_map in (*term.a.values, *term.b.values):
                cpasync.prefetch_descriptor(tensor_map[0])
        self.ring.initialize()
        spare_warps = GATHERING_WARPS if self.config.gathered else LOADER_WARPS * self.config.is_scaled
        self.mailbox.initialize(readers=self.tiling.tile_warps + 1 + spare_warps)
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
        self.schedule.begin()
        control.either(self.warp < CONSUMER_WARPS, self.consume, self.produce)

    def produce(self) -> None:
        def load_all() -> None:
            loader = factors.FactorLoader(self.config, self.terms, self.schedule, self.ring)
            turns = loader.load_all()
            if self.gemm.pdl:
                cute.arch.griddepcontrol_launch_dependents()
            self.ring.drain(self.schedule.first_step(turns))

        cute.arch.setmaxregister_decrease(self.config.thread_registers[0])
        if self.config.gathered:
            control.either(self.warp == CONSUMER_WARPS, load_all, self.gather)
        elif self.config.is_scaled:
            control.either(self.warp == CONSUMER_WARPS, load_all, self.load_scales)
        else:
            control.when(self.warp == CONSUMER_WARPS, load_all)

    def load_scales(self) -> None:
        own = self.warp - (CONSUMER_WARPS + 1)
        loader = ScaleLoader(self.config, self.terms, self.problem, self.ring, own)
        self.schedule.for_each(lambda turn, number, first: loader.load(self.schedule.tile(number), first))

    def gather(self) -> None:
        own = self.warp - (CONSUMER_WARPS + 1)
        gatherer = Gatherer(self.config, self.terms[0], self.table, self.ring, own)
        self.schedule.for_each(lambda turn, number, first: gatherer.load(self.schedule.tile(number), first))
        assembly.effect("cp.async.wait_all;", [])  # A thread must outlive its copies.

    def consume(self) -> None:
        cute.arch.setmaxregister_increase(self.config.thread_registers[1])
        thread = Thread(self.config, self.warp, self.ring.address(self.config.stages), self.queue_barriers)
        first, stride = (thread.warpgroup, 2) if self.tiling.pingpong else (0, 1)
        self.schedule.for_each(functools.partial(self.compute_tile, thread), first, stride)
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def compute_tile(self, thread: Thread, turn: Int32, number: Int32, first: Int32) -> None:
        tiling, find_tile = self.tiling, functools.cache(lambda: self.schedule.tile(number))
        kind = ScaledMainLoop if self.config.is_scaled else MainLoop
        main_loop = kind(
            self.config, factors.stretches(self.terms, self.problem.steps), self.ring, thread, first
        )
        if tiling.pingpong:
            if self.config.ragged:  # The search may outlast a step, and this warpgroup must wait anyway.
                find_tile()
            mine = _TURN_BARRIER + thread.warpgroup
            control.when(turn > 0, lambda: cute.arch.barrier(barrier_id=mine, number_of_threads=256))
        main_loop.start()
        # Finding the tile and starting its loads hide behind those first wgmmas.
        earlier = turn >> 1 if tiling.pingpong else turn
        epilogue = TileEpilogue(self.config, self.arrays, thread, find_tile(), earlier)
        if self.config.ragged:
            terms = factors.terms_of_span(self.config, self.terms, find_tile().span)
            main_loop.fit(factors.stretches(terms, sum(term.steps for term in terms)), find_tile().span)
        main_loop.proceed()
        if tiling.pingpong:
            # After the last turn, no one waits for this. A barrier starts afresh in each block.
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - thread.warpgroup, number_of_threads=256)
        main_loop.finish()
        epilogue.run(main_loop.slabs)
