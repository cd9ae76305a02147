"""The row kernel's launch configuration, as a pure function of the program and the GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from jaxnorm.backends.cuda.device import Device
from jaxnorm.backends.cuda.norm import config
from jaxnorm.backends.cuda.norm.config import WARP, Tiling
from jaxnorm.backends.cuda.rows.axes import Axes
from jaxnorm.errors import Unsupported
from jaxnorm.spec.row_program import RowProgram, RowType

_MOST_THREADS = 512  # of a block, so that each can have 128 registers
_MOST_ELEMENTS = 40  # of a row in one thread, which holds them all in registers
_STAGE_BYTES = 24 * 1024  # of the rows that a multiprocessor's blocks work on at one time


@dataclass(frozen=True)
class RowConfig:
    tiling: Tiling
    rereads: bool = False  # each round reads the ring again and redoes the cheap steps, to save registers


def choose(program: RowProgram, axes: Axes, gpu: Device) -> RowConfig:
    """Raises `Unsupported` if no tiling suits the program."""
    full = [row for row, varies in zip(program.operands, axes.varies, strict=True) if all(varies)]
    if not program.column_sums:
        tiling = _one_tile(partitioned(program, full, gpu, 16), program, full, gpu)
        # A kernel that also reads tables, such as RoPE's, is 1.5% slower with a prefetch.
        has_tables = any(any(varies) and not all(varies) for varies in axes.varies)
        return RowConfig(replace(tiling, prefetch=0) if has_tables else tiling)
    streamed = [row for index, row in enumerate(program.operands) if axes.is_streamed(index)]
    return _persistent(program, full, streamed, gpu)


def partitioned(program: RowProgram, full: Sequence[RowType], gpu: Device, elements: int) -> Tiling:
    """Deals a row to threads: about `elements` each, in the widest accesses to the `full` operands."""
    moved = [row for row in (*full, *(store.type for store in program.stores)) if row.span > 1]
    widest = config.ACCESS_BYTES // max(map(_itemsize, moved), default=2)
    fitting = [t for t in _partitions(program, widest, gpu) if t.elements <= _MOST_ELEMENTS]
    if not fitting:
        cuts = f", cut at multiples of {program.granule}," if program.granule else ""
        raise Unsupported(f"a row of {program.width}{cuts} does not fit a block's registers on {gpu.arch}")

    def cost(t: Tiling) -> tuple[int, ...]:
        """Wide accesses matter most, unless a thread would hold over 1.5 times the wanted elements."""
        return t.elements > 1.5 * elements, -t.vector, max(t.elements, elements), t.cluster, t.threads

    return min(fitting, key=cost)


def _partitions(program: RowProgram, widest: int, gpu: Device) -> Iterator[Tiling]:
    """The tilings whose chunks end wherever the program cuts the row.

    Their warps also hold whole FP8 groups.
    """
    width, granule = program.width, program.granule
    least = program.fp8.group_size // WARP if program.fp8 else 1
    for vector in (v for v in (8, 4, 2, 1) if 1 + program.has_pairs <= v <= widest and width % v == 0):
        for cluster in (c for c in (1, 2, 4, 8, 16) if c <= gpu.max_cluster):
            few = [1, 2, 4, 8, 16, *range(WARP, _MOST_THREADS // 2, WARP)] if cluster == 1 else []
            for threads in (*few, *range(_MOST_THREADS // 2, _MOST_THREADS + 1, WARP)):
                tiling = Tiling(width, vector, threads, cluster=cluster)
                if (not granule or granule % tiling.chunk_width == 0) and (
                    vector >= least or threads <= WARP
                ):
                    yield tiling


def _one_tile(tiling: Tiling, program: RowProgram, full: Sequence[RowType], gpu: Device) -> Tiling:
    """Speed follows the bytes that a multiprocessor holds, so registers are capped to what the row needs."""
    tiling = replace(tiling, rows=max(1, 128 // tiling.threads))
    held = _held_values(program)
    loaded = math.ceil(_bytes(program.operands, tiling) / 4)
    registers = loaded + tiling.elements * (held + 1 if held > 1 else 1) + (8 if held <= 1 else 24)
    blocks = min(config.REGISTERS // max(32, registers), config.THREADS) // tiling.block_threads
    row_bytes = [row.columns * _itemsize(row) for row in full if row.span > 1]
    # A kernel that reads more than it writes keeps enough loads in flight, and is 3% slower with a prefetch.
    writes_most = _row_bytes(store.type for store in program.stores) >= sum(row_bytes)
    is_aligned = row_bytes and all(size % config.LINE_BYTES == 0 for size in row_bytes)
    prefetches = writes_most and is_aligned and gpu.capability == 90  # measured on Hopper alone
    ahead = math.ceil(config.PREFETCH_BYTES / (tiling.rows * sum(row_bytes))) if prefetches else 0
    return replace(tiling, blocks=max(1, blocks), prefetch=ahead)


def _persistent(
    program: RowProgram, full: Sequence[RowType], streamed: Sequence[RowType], gpu: Device
) -> RowConfig:
    """Several small blocks hide each other's reductions, and together keep two stages of rows in flight."""
    held = _held_values(program)
    tiling = partitioned(program, full, gpu, 16)
    if held >= 3 and tiling.threads <= _MOST_THREADS // 2 and tiling.cluster == 1:
        halved = partitioned(program, full, gpu, 8)
        tiling = halved if (halved.vector, halved.cluster) == (tiling.vector, 1) else tiling
    tiling = replace(tiling, rows=max(1, 128 // tiling.threads))

    registers = tiling.elements * (held + 2 * len(program.column_sums) + 3) + 32
    tile_bytes = max(1, tiling.rows * _row_bytes(full) // tiling.cluster)
    stage_bytes = _bytes(streamed, tiling) * tiling.block_threads + 16 * len(streamed) + 1
    sums_bytes = 4 * tiling.elements * tiling.block_threads
    shared_bytes = gpu.shared_bytes - config.RESERVED_SHARED_BYTES
    blocks = min(
        round(_STAGE_BYTES / tile_bytes),
        config.REGISTERS // (min(registers, 255) * tiling.block_threads),
        gpu.shared_bytes // (max(3 * stage_bytes, sums_bytes) + config.RESERVED_SHARED_BYTES),
    )
    blocks = max(1, blocks)
    spills = registers > min(255, config.REGISTERS // tiling.block_threads)
    rereads = spills or (blocks == 1 and max(program.rounds) == 1)  # the latter is 7% faster on an H200
    # A stage that is read again is refilled later, so it takes one more to keep as much in flight.
    wanted = 3 if blocks * tile_bytes < (1.5 if rereads else 0.75) * _STAGE_BYTES else 2
    stages = min(wanted, shared_bytes // stage_bytes)
    return RowConfig(
        replace(tiling, blocks=blocks, stages=stages, one_lane_copies=True), rereads and stages > 0
    )


def _held_values(program: RowProgram) -> int:
    """The most values along the row, beside the operands, that wait in registers for a reduction."""
    needed_in: list[set[int]] = [set() for _ in program.steps]
    for result in program.results:
        needed_in[result.step].add(program.rounds[result.step])
    for number, step in reversed(list(enumerate(program.steps))):
        for arg in step.args:
            needed_in[arg].add(program.rounds[number] - 1 if step.op == "sum" else min(needed_in[number]))
    computed = [own for own, step in zip(needed_in, program.steps, strict=True) if step.varies and step.args]
    return max(sum(min(own) <= r < max(own) for own in computed) for r in range(max(program.rounds) + 1))


def _bytes(rows: Sequence[RowType], tiling: Tiling) -> int:
    """Of one thread's part of these rows."""
    columns = (math.ceil(row.span / tiling.chunk_width) * tiling.vector // row.repeat for row in rows)
    return sum(4 if row.span == 1 else n * _itemsize(row) for row, n in zip(rows, columns, strict=True))


def _row_bytes(rows: Iterable[RowType]) -> int:
    return sum(row.columns * _itemsize(row) for row in rows)


def _itemsize(row: RowType) -> int:
    return jnp.dtype(row.dtype).itemsize
