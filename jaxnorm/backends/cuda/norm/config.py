"""Launch configurations, as pure functions of the width, the dtypes and the GPU.

None depends on the row count, so a new count compiles nothing and a row's bits never depend on its batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxnorm.backends.cuda.device import Device

WARP = 32
MAX_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room to prefetch past the last

_ACCESS_BYTES = 16
_BLOCK_WIDTH = 16384  # the most columns whose dw and db fit one block's registers
_RESERVED_SHARED_BYTES = 6 * 1024  # the row reduction's slots, and the 1 KiB that CUDA takes for each block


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
    blocks: int = 1  # that must fit one multiprocessor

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


def forward_tiling(
    width: int, input_sizes: Sequence[int], output_sizes: Sequence[int], group: int, gpu: Device
) -> Tiling:
    """`*_sizes` are the activations' bytes an element, and `group` the FP8 group size, or 1."""
    vector = _vector(width, (*input_sizes, *output_sizes))
    cluster = min(_power_of_two_above(width / 8192), gpu.max_cluster) if width > _BLOCK_WIDTH else 1
    elements = 16 if width <= 8192 else 32
    threads = max(_threads(width, vector, cluster, elements), group // vector)
    return Tiling(width, vector, threads, max(1, 128 // threads), cluster)


def backward_tiling(
    width: int, input_sizes: Sequence[int], output_sizes: Sequence[int], gpu: Device
) -> Tiling:
    vector = _vector(width, (*input_sizes, *output_sizes))
    cluster = _power_of_two_above(width / _BLOCK_WIDTH)
    threads = _threads(width, vector, cluster, 16 if width <= 8192 else 32)
    tiling = Tiling(width, vector, threads, max(1, 512 // threads), cluster)
    if vector * min(input_sizes) < 4:  # below the smallest asynchronous copy
        return tiling
    stage_bytes = tiling.block_threads * (tiling.elements * sum(input_sizes) + 8)
    stages = min(4, (gpu.shared_bytes - _RESERVED_SHARED_BYTES) // stage_bytes)
    return Tiling(width, vector, threads, tiling.rows, cluster, stages)


def resident_workers(tiling: Tiling, gpu: Device) -> int:
    """How many clusters run at once. One too many would double a persistent kernel's time.

    A cluster cannot span two groups of multiprocessors, whose sizes differ from card to card.
    """
    usable = {1: 1.0, 2: 1.0, 4: 0.91}.get(tiling.cluster, 0.85)
    return max(1, int(gpu.multiprocessors * usable) // tiling.cluster) * tiling.blocks


def _vector(width: int, sizes: Sequence[int]) -> int:
    return math.gcd(width, _ACCESS_BYTES // max(sizes))


def _threads(width: int, vector: int, cluster: int, elements: int) -> int:
    """The fewest threads a block that hold a row with at most `elements` each."""
    needed = math.ceil(width / (cluster * max(elements, vector)))
    return _power_of_two_above(needed) if needed <= WARP else math.ceil(needed / WARP) * WARP


def _power_of_two_above(value: float) -> int:
    return 1 << (math.ceil(value) - 1).bit_length()
