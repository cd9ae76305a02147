"""The backward's second kernel, which adds up its workers' sums of dw and db."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.norm import arithmetic, launch
from jaxnorm.backends.cuda.norm.config import Tiling
from jaxnorm.backends.cuda.norm.reduce import add_all, column_sum_bytes, store_column_sums
from jaxnorm.backends.cuda.norm.tile import Extents, Row, ThreadPartition, pointers
from jaxnorm.backends.cuda.norm.workers import RowSchedule
from jaxnorm.spec.norm import Rows

# Each thread starts this many loads at once, so that the sums of 132 workers take one trip to L2.
_LOADS_IN_FLIGHT = 9


class ParameterGradients(NamedTuple):
    dweight: Any
    dbias: Any


class _ChunkPartition(ThreadPartition):
    """A thread's part of one chunk only. The block's index picks the chunk, and callers name it chunk 0."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling)
        self.column += self.cluster % tiling.chunks * tiling.chunk_width

    def inside(self, chunk: int) -> control.Predicate:
        return self.column < self.tiling.width


@dataclass(frozen=True)
class Finish:
    """A block sums one chunk of one parameter row. Slot 0 gets the total, and the other slots zero."""

    name: str
    width: int
    rows: Rows
    pdl: bool

    @property
    def tiling(self) -> Tiling:
        """Enough blocks to fill the GPU, both for wide rows with few workers and narrow rows with many."""
        threads = 8 if self.width <= 16384 else 64
        return Tiling(self.width, math.gcd(self.width, 4), threads, 128 // threads)

    def __call__(
        self, stream: Any, partials: Sequence[Any], totals: Sequence[Any], schedule: RowSchedule
    ) -> None:
        """Launches the kernel if the schedule needs it. The gradients that nobody wants are None."""

        def start() -> None:
            extents = schedule.extents
            blocks = extents.outer * extents.slots * extents.inner * self.tiling.chunks
            arguments = (self, pointers(partials), pointers(totals), extents, schedule.workers)
            launch.start(_kernel, f"{self.name}_finish", arguments, self.tiling, blocks, self.pdl, stream)

        control.when(schedule.needs_finish, start)

    def run(self, partials: Sequence[Any], totals: Sequence[Any], extents: Extents, workers: Uint32) -> None:
        tiling, extents = self.tiling, extents.folded(self.rows)
        partition = _ChunkPartition(tiling)
        target = partition.cluster // tiling.chunks
        inner, rest = target % extents.inner, target // extents.inner
        outer, slot = (rest // extents.slots, rest % extents.slots) if self.rows.outer_rank else (0, rest)
        first = (outer * extents.inner + inner) * workers
        count = control.select(slot == 0, workers, Uint32(0))
        scratch = launch.shared_address(SmemAllocator(), column_sum_bytes(tiling, 1))
        pairs = [pair for pair in zip(partials, totals, strict=True) if pair[0] is not None]
        sums = [cute.make_rmem_tensor(tiling.vector, Float32) for _ in pairs]
        per_trip = _LOADS_IN_FLIGHT * tiling.rows

        def trip(index: Int32) -> None:
            own = [
                Uint32(index) * per_trip + partition.row_in_block + i * tiling.rows
                for i in range(_LOADS_IN_FLIGHT)
            ]
            loaded = [
                [partition.load(source, Row(first + w, w < count), 0) for w in own] for source, _ in pairs
            ]
            for total, parts in zip(sums, loaded, strict=True):
                total.store(total.load() + add_all(part.unpack() for part in parts))

        for total in sums:
            total.fill(0.0)
        launch.wait_for_inputs(self.pdl)
        launch.let_next_kernel_start(self.pdl)
        control.repeat(Int32(arithmetic.ceil_div(count, per_trip)), trip)
        for total, (_, destination) in zip(sums, pairs, strict=True):
            store_column_sums(partition, scratch, [total.load()], [(destination, Row(target))])


@cute.kernel
def _kernel(finish: cutlass.Constexpr, partials: Any, totals: Any, extents: Any, workers: Uint32) -> None:
    finish.run(partials, totals, extents, workers)
