"""Launch configurations, as pure functions of the width, the dtypes and the GPU.

None depends on the row count, so a new count compiles nothing and a row's bits never depend on its batch.
"""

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
# Of the norm's input and dy, in the backward's ring. On an H200 both 40 KiB and 84 KiB are a tenth slower.
_RING_BYTES = 66 * 1024
PREFETCH_BYTES = 2 * 2**20  # a microsecond of reading. On an H200, 8 MiB is slower than none.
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
    vector: int  # elements an access; divides the width, so that every row is aligned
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
    # More elements a thread spread a step's fixed work, which is most felt at width 128 and 8-byte accesses.
    half_accesses = vector * max(sizes.inputs) == ACCESS_BYTES // 2
    # At widths 192, 384 and 768, 16 elements each would also leave a quarter of the lanes idle.
    is_narrow = width == 128 or (width in (192, 384, 768) and vector == 8)
    many_elements = width > 8192 * cluster or is_narrow or (half_accesses and width > 4096)
    threads = _threads(width, vector, cluster, 32 if many_elements else 16)
    row_bytes = math.ceil(width / cluster) * sum(sizes.inputs[:2])

    # A block of several rows ends by adding their sums of dw together, which takes up to a microsecond.
    # So narrow rows take few threads, and a row that keeps eight warps busy takes a block alone.
    most_threads = 128 if width == 128 else 256 if threads <= 64 else 576
    rows = max(1, min(most_threads // threads, _RING_BYTES // (2 * row_bytes)))
    if cluster > 1 or (threads >= 256 and not center):
        rows = 1
    stages = max(2, min(_RING_BYTES // (rows * row_bytes), 3))
    tiling = Tiling(width, vector, threads, rows, cluster, stages)

    # The usual 16-bit calls can ask for more than the memory carries, and then lose up to a quarter.
    if gpu.bytes_in_flight and not grouped and len(sizes.inputs) == 2 and vector == 8 and cluster <= 2:
        fitted = _layer_norm_fitted if center else _rms_norm_fitted
        tiling = fitted(tiling, row_bytes, gpu.bytes_in_flight, gpu.multiprocessors)
    return replace(tiling, stages=min(tiling.stages, _stages_that_fit(tiling, sizes, gpu)))


def _rms_norm_fitted(tiling: Tiling, row_bytes: int, in_flight: int, multiprocessors: int) -> Tiling:
    """The fewest stages that nearly fill the memory, and no more workers than do. Half a stage is idle."""
    tiles = in_flight / (tiling.rows * row_bytes)
    stages = max(2, math.ceil(0.87 * tiles / multiprocessors + 0.5)) if tiling.rows == 1 else tiling.stages
    if tiling.cluster > 1:
        return replace(tiling, stages=max(stages, tiling.stages))
    return replace(tiling, stages=stages, most_workers=int(tiles / (stages - 0.5)))


def _layer_norm_fitted(tiling: Tiling, row_bytes: int, in_flight: int, multiprocessors: int) -> Tiling:
    """Small blocks, whose rings together hold what the memory carries.

    One lane copies the two statistics, since copies in every lane cost up to 14% on an H200. The widest
    rows keep that delay, because even two stages of them are too much.
    """
    if tiling.cluster > 1:
        return replace(tiling, one_lane_copies=True)
    if tiling.threads < WARP or tiling.elements > 16 or row_bytes > 24 * 1024:
        return tiling
    rows = max(1, 128 // tiling.threads)
    tiles = in_flight / multiprocessors / (rows * row_bytes)  # for one multiprocessor
    stages = 3 if 2.3 <= tiles < 3.5 else 2
    blocks = max(1, min(round(0.87 * tiles / stages), 512 // (rows * tiling.threads)))
    workers = int(multiprocessors * max(2 / 3, tiles / stages * (0.9 if stages == 2 else 1)))
    return replace(
        tiling, rows=rows, stages=stages, blocks=blocks, most_workers=workers, one_lane_copies=True
    )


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
    """The fewest threads a block that hold a row with at most `elements` each."""
    needed = math.ceil(width / (cluster * max(elements, vector)))
    return _power_of_two_above(needed) if needed <= WARP else math.ceil(needed / WARP) * WARP


def _power_of_two_above(value: float) -> int:
    return 1 << (math.ceil(value) - 1).bit_length()
