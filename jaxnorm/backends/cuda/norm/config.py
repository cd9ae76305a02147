"""Launch configurations, as pure functions of the width, the dtypes and the GPU.

None depends on the row count, so a new count compiles nothing and a row's bits never depend on its batch.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxnorm.backends.cuda.device import Device
from jaxnorm.spec.fp8 import Fp8

WARP = 32
LINE_BYTES = 128  # of L2
SMALLEST_COPY_BYTES = 4  # of an asynchronous copy
MAX_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room to prefetch past the last

ACCESS_BYTES = 16
REGISTERS = 65536  # of a multiprocessor
THREADS = 1536  # of a multiprocessor, on the GPUs that hold the fewest
# The bytes of the norm's input and of dy that the backward's ring holds. On an H200, both 40 KiB and 84 KiB
# are a tenth slower.
_RING_BYTES = 66 * 1024
# The penalty for leaving only so many multiprocessors to collectives. It is in the units of the misfit
# between the loads in flight and those that just fill the memory.
_COST_BY_FREE = {32: 0.0, 16: 0.1, 0: 0.3}
# This is about a microsecond of reading. On an H200, 8 MiB is slower than no prefetch.
PREFETCH_BYTES = 2 * 2**20
_BLOCK_WIDTH = 16384  # the most columns whose dw and db fit one block's registers
# The row reduction's mailboxes, and the 1 KiB that CUDA takes for each block.
RESERVED_SHARED_BYTES = 6 * 1024


class Sizes(NamedTuple):
    """Bytes an element of the activations that a kernel reads and writes, and of its parameters."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    parameters: Sequence[int] = ()

    def vector(self, width: int) -> int:
        return math.gcd(width, ACCESS_BYTES // max((*self.inputs, *self.outputs)))


@dataclass(frozen=True)
class Tiling:
    """How rows are dealt to threads.

    A row is cut into vectors, which go round robin to the `threads` of each of `cluster` blocks. One
    round is a chunk: a thread holds one vector of each chunk, and only the last chunk can be ragged.
    """

    width: int
    vector: int  # elements in one access; it divides the width, so that every row is aligned
    threads: int  # of one block on one row: a power of two up to a warp, or whole warps
    rows: int = 1  # that a block works on side by side
    cluster: int = 1
    stages: int = 0  # tiles of rows in flight to shared memory; 0 loads straight to registers
    blocks: int = 1  # that must fit one multiprocessor, which caps their registers
    lookahead: int = 2  # chunks of the parameters that the forward loads before it needs them
    prefetch: int = 0  # a block of the forward asks L2 for the tile this far ahead of its own
    most_workers: int | None = None  # of the backward, if fewer than fit are faster
    one_lane_copies: bool = False  # a row's statistics for its whole warp; else each lane copies its own

    @property
    def block_threads(self) -> int:
        return self.threads * self.rows

    @property
    def chunk_width(self) -> int:
        return self.vector * self.threads * self.cluster

    @property
    def chunks(self) -> int:
        return math.ceil(self.width / self.chunk_width)

    @property
    def elements(self) -> int:
        """Of one row in one thread."""
        return self.chunks * self.vector


def max_width(gpu: Device) -> int:
    return _BLOCK_WIDTH * gpu.max_cluster


def forward_tiling(width: int, sizes: Sizes, fp8: Fp8 | None, gpu: Device) -> Tiling:
    tiling = _forward_partition(width, sizes, fp8, gpu)
    loses_by_prefetch = (
        width * min(sizes.inputs) % LINE_BYTES != 0
        or (_is_dense(sizes, fp8) and width > 256)
        or (tiling.cluster > 1 and len(sizes.inputs) > 1)
    )
    if loses_by_prefetch or gpu.capability != 90:  # measured on Hopper alone
        return tiling
    return replace(tiling, prefetch=math.ceil(PREFETCH_BYTES / (tiling.rows * width * sum(sizes.inputs))))


def _forward_partition(width: int, sizes: Sizes, fp8: Fp8 | None, gpu: Device) -> Tiling:
    """Speed follows the bytes that a multiprocessor holds while its blocks reduce.

    So registers are capped to what the row needs: left alone, the compiler halves the blocks that fit,
    and costs a third.
    """
    vector, dense = sizes.vector(width), _is_dense(sizes, fp8)
    cluster = min(_power_of_two_above(width / 8192), gpu.max_cluster) if width > _BLOCK_WIDTH else 1
    widest_in_registers = 4096 if dense else 8192 if len(sizes.parameters) == 2 else _BLOCK_WIDTH
    if width > widest_in_registers:
        staged = Tiling(width, vector, max(128, _threads(width, vector, cluster, 64)), 1, cluster, stages=1)
        if fitting := _stages_that_fit(staged, sizes, gpu):
            return _with_occupancy(staged, sizes, row_registers=56, most_blocks=fitting)

    if dense and vector == 8 and not sizes.outputs:
        vector = 16  # halves the lanes of a group, and makes each store of values 16 bytes
    elements = 16 if width <= (256 if dense else 2048 if len(sizes.parameters) == 2 else 4096) else 32
    if fp8 and fp8.scale_format == "ue8m0" and vector == 16 and width == 4096:
        elements = 64  # two whole warps a row; up to a tenth faster
    if len(sizes.inputs) > 1 and len(sizes.parameters) < 2 and not fp8 and 4096 <= width <= 5120:
        elements = 8  # of each input; up to 2% faster
    threads = max(_threads(width, vector, cluster, elements), fp8.group_size // vector if fp8 else 1)
    tiling = Tiling(width, vector, threads, 1 if elements == 64 else max(1, 128 // threads), cluster)
    held = max(elements, tiling.chunks * _registers(vector, sizes.inputs))
    spare = 16 if elements == 16 and sum(sizes.inputs) > 2 else 8
    return _with_occupancy(tiling, sizes, held + elements // 2 + spare)


def backward_tiling(width: int, sizes: Sizes, center: bool, gpu: Device, grouped: bool = False) -> Tiling:
    """`grouped` is for parameters per head or per sample, whose groups divide the workers between them."""
    vector = sizes.vector(width)
    # Half a block's width already fills the ring's two stages.
    cluster = max(_power_of_two_above(width / _BLOCK_WIDTH), min(2, gpu.max_cluster) if width > 8192 else 1)
    is_wide = width > 8192 * cluster
    # LayerNorm's widest rows need every multiprocessor for their arithmetic.
    is_fitted = gpu.bytes_in_flight is not None and vector == 8 and not grouped and not (center and is_wide)

    # More elements a thread spread a step's fixed work, which is most felt at width 128 and 8-byte accesses.
    half_accesses = vector * max(sizes.inputs) == ACCESS_BYTES // 2
    many_elements = is_wide or (width == 128 and not is_fitted) or (half_accesses and width > 4096)
    threads = _threads(width, vector, cluster, 32 if many_elements else 16)
    if vector == 8 and width <= 24 * WARP:  # At widths such as 192 and 640, 16 each leave many lanes idle.
        threads = min(threads, _threads(width, vector, cluster, 24))
    if is_fitted:
        return _fitted(Tiling(width, vector, threads, cluster=cluster), sizes, center, gpu)

    # A block of several rows ends by adding their sums of dw together, which takes up to a microsecond.
    # So narrow rows take few threads, and a row that keeps eight warps busy takes a block alone.
    row_bytes = math.ceil(width / cluster) * sum(sizes.inputs[:2])
    most_threads = 128 if width == 128 else 256 if threads <= 64 else 576
    rows = max(1, min(most_threads // threads, _RING_BYTES // (2 * row_bytes)))
    if cluster > 1 or (threads >= 256 and not center):
        rows = 1
    stages = max(2, min(_RING_BYTES // (rows * row_bytes), 3))
    tiling = Tiling(width, vector, threads, rows, cluster, stages)
    return replace(tiling, stages=min(stages, _stages_that_fit(tiling, sizes, gpu)))


def _fitted(partition: Tiling, sizes: Sizes, center: bool, gpu: Device) -> Tiling:
    """The rows, stages and workers that just fill the memory, and leave room for a collective.

    More loads in flight than the memory carries cost up to a quarter. A collective holds up to 32 whole
    multiprocessors, and a worker that finds none free runs after the others, which doubles the time.
    """
    assert gpu.bytes_in_flight is not None
    appetite, options = _appetite(partition, sizes, center), []
    fewest = min(gpu.bytes_in_flight // appetite.most_bytes, gpu.multiprocessors)
    for rows, stages, free in itertools.product(_row_counts(partition), appetite.shares, _COST_BY_FREE):
        tiling, most = replace(partition, rows=rows, stages=stages), gpu.multiprocessors - free
        if most >= max(fewest, 1) and stages <= _stages_that_fit(tiling, sizes, gpu):
            stage_bytes = rows * tiling.width / tiling.cluster * sum(sizes.inputs)
            ideal = appetite.shares[stages] * gpu.bytes_in_flight / stage_bytes
            blocks = min(max(ideal, fewest), most)
            # Too few loads cost twice as much as too many.
            misfit = max(blocks / ideal, (ideal / blocks) ** 2) - 1
            unused = 1 - blocks / most if free == max(_COST_BY_FREE) else 0
            options.append((misfit + 0.4 * unused + _COST_BY_FREE[free], round(blocks), tiling))
    _, blocks, best = min(options, key=lambda option: option[0])
    return replace(
        best,
        most_workers=math.ceil(blocks / best.cluster),
        # A worker that finds no multiprocessor free can then share one, which costs half as much.
        blocks=2 if best.block_threads <= 256 and best.elements <= 16 else 1,
        one_lane_copies=best.threads >= WARP,  # Copies in every lane cost LayerNorm up to a fifth.
    )


def _row_counts(partition: Tiling) -> list[int]:
    """The rows a block that make 8 to 16 warps, as the registers allow. A row of 7 warps or more is alone."""
    if partition.cluster > 1 or partition.threads >= 7 * WARP:
        return [1]
    sizes = range(8 * WARP, (16 if partition.elements <= 16 else 8) * WARP + 1, WARP)
    return [size // partition.threads for size in sizes if size % partition.threads == 0]


class _Appetite(NamedTuple):
    """What one kind of backward step needs to keep the memory busy, from sweeps on an H100 and an H200."""

    # For each number of stages, the size of one stage of all the workers, over the card's bytes in flight.
    shares: dict[int, float]
    # the most bytes of a stage that one multiprocessor's arithmetic keeps up with
    most_bytes: int = 66 * 1024


def _appetite(partition: Tiling, sizes: Sizes, center: bool) -> _Appetite:
    """The longer a stage waits for its refill, the larger it must be."""
    has_stream = len(sizes.inputs) > 2
    if partition.threads <= WARP and not has_stream:  # No warp waits for another.
        return _Appetite({2: 0.49, 3: 0.32, 4: 0.25}, 76 * 1024)
    if has_stream:
        shares = {2: 0.79, 3: 0.48, 4: 0.36}
    elif center:  # The stage is refilled before the row's reduction.
        shares = {2: 0.49, 3: 0.36}
    else:
        shares = {2: 0.69, 3: 0.42, 4: 0.31}
    if partition.cluster > 1:  # Each step waits for the other blocks, which short steps feel most.
        most_bytes = (50 if partition.elements <= 16 else 62) * 1024
        return _Appetite(shares | {3: max(shares[3], 0.42), 4: 0.38}, most_bytes)
    return _Appetite(shares)


def resident_workers(tiling: Tiling, gpu: Device) -> int:
    """How many clusters run at once. One too many would double a persistent kernel's time.

    A cluster cannot span two groups of multiprocessors, whose sizes differ from card to card.
    """
    usable = {1: 1.0, 2: 1.0, 4: 0.91}.get(tiling.cluster, 0.85)
    fitting = max(1, int(gpu.multiprocessors * usable) // tiling.cluster) * tiling.blocks
    return min(fitting, tiling.most_workers or fitting)


def _is_dense(sizes: Sizes, fp8: Fp8 | None) -> bool:
    """Quantising one input is the most work for each byte moved, so it wants many elements a thread."""
    return fp8 is not None and len(sizes.inputs) == 1


def _with_occupancy(tiling: Tiling, sizes: Sizes, row_registers: int, most_blocks: int = 32) -> Tiling:
    """Adds the forward's lookahead, of about 8 registers, and as many blocks as the registers allow."""
    a_chunk = _registers(tiling.vector, sizes.parameters)
    lookahead = max(2 if tiling.stages else 1, 8 // max(1, a_chunk))
    registers = row_registers + min(lookahead, tiling.chunks) * a_chunk
    blocks = min(min(REGISTERS // registers, THREADS) // tiling.block_threads, most_blocks)
    return replace(tiling, blocks=max(1, blocks), lookahead=lookahead)


def _stages_that_fit(tiling: Tiling, sizes: Sizes, gpu: Device) -> int:
    if tiling.vector * min(sizes.inputs) < SMALLEST_COPY_BYTES:
        return 0
    stage_bytes = tiling.block_threads * (tiling.elements * sum(sizes.inputs) + 8)  # with two statistics
    return (gpu.shared_bytes - RESERVED_SHARED_BYTES) // stage_bytes


def _registers(vector: int, sizes: Sequence[int]) -> int:
    return sum(math.ceil(vector * size / 4) for size in sizes)


def _threads(width: int, vector: int, cluster: int, elements: int) -> int:
    """The fewest threads in each block that can hold a row, with at most `elements` in each thread."""
    needed = math.ceil(width / (cluster * max(elements, vector)))
    return _power_of_two_above(needed) if needed <= WARP else math.ceil(needed / WARP) * WARP


def _power_of_two_above(value: float) -> int:
    return 1 << (math.ceil(value) - 1).bit_length()
