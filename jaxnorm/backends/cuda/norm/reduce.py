"""Sums across threads, always in the same order, so that the same inputs give the same bits."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.norm.config import WARP, Tiling
from jaxnorm.backends.cuda.norm.tile import Row, ThreadPartition, element_address
from jaxnorm.backends.cuda.ptx import vectors
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector


def add_all(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def across_lanes(
    value: Float32, lanes: int, combine: Callable[..., Any] = operator.add, first: int = 1
) -> Float32:
    """Combines every `first`-th lane of each aligned run of `lanes`. All of them get the result."""
    distance = first
    while distance < lanes:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
        distance *= 2
    return value


class RowSums:
    """Sums `count` values at a time over the threads of a row: by shuffles, then through shared memory.

    Each warp posts its sum to a mailbox in every block of the cluster. Turns alternate between two sets of
    mailboxes: nobody can post turn `t + 2` before everybody has posted `t + 1`, and so has read `t`.
    """

    def __init__(self, partition: ThreadPartition, allocator: SmemAllocator, count: int) -> None:
        self._partition, tiling = partition, partition.tiling
        self._warps = tiling.threads // WARP
        self._posts = self._warps * tiling.cluster
        if tiling.cluster > 1:
            self._arrivals = allocator.allocate_array(Int64, 2)
            control.when(partition.thread == 0, self._init_arrivals)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()
        if self._posts > 1:
            layout = cute.make_layout((self._posts, count, tiling.rows, 2))
            self._mailboxes = allocator.allocate_tensor(Float32, layout, byte_alignment=16)

    def join(self) -> None:
        """Waits until the mailboxes of all the cluster's blocks are ready. Call it once, after starting
        loads.
        """
        if self._partition.tiling.cluster > 1:
            cute.arch.cluster_wait()

    def __call__(self, turn: Any, *partials: Vector, dtype: Any = Float32) -> list[Any]:
        """The warps' sums are added up in `dtype`."""
        lanes = min(self._partition.tiling.threads, WARP)
        sums = [across_lanes(_tree_sum(vectors.elements_of(partial)), lanes) for partial in partials]
        if self._posts <= 1:
            return sums
        mailboxes = self._mailboxes[None, None, Int32(self._partition.row_in_block), Int32(turn % 2)]
        if self._partition.tiling.cluster == 1:
            self._post_in_block(mailboxes, sums)
        else:
            self._post_in_cluster(mailboxes, sums, turn)
        return [self._total(mailboxes[None, index], dtype) for index in range(len(sums))]

    def _init_arrivals(self) -> None:
        for turn in range(2):
            cute.arch.mbarrier_init(self._arrivals + turn, 1)

    def _post_in_block(self, mailboxes: cute.Tensor, sums: list[Float32]) -> None:
        def post() -> None:
            for index, value in enumerate(sums):
                mailboxes[Int32(self._partition.thread_in_row // WARP), index] = value

        control.when(cute.arch.lane_idx() == 0, post)
        cute.arch.barrier()

    def _post_in_cluster(self, mailboxes: cute.Tensor, sums: list[Float32], turn: Any) -> None:
        partition, peer, arrivals = self._partition, cute.arch.lane_idx(), self._arrivals + Int32(turn % 2)
        expected = 4 * self._posts * len(sums) * partition.tiling.rows
        own = Int32(partition.rank * self._warps + partition.thread_in_row // WARP)

        def post() -> None:
            for index, value in enumerate(sums):
                mailbox = mailboxes.iterator + (own + index * self._posts)
                cute.arch.store_async_dsmem(mailbox, value.bitcast(Int32), arrivals, peer)

        control.when(
            partition.thread == 0, lambda: cute.arch.mbarrier_arrive_and_expect_tx(arrivals, expected)
        )
        control.when(peer < partition.tiling.cluster, post)
        cute.arch.mbarrier_wait(arrivals, Int32(turn // 2 % 2))

    def _total(self, posts: cute.Tensor, dtype: Any) -> Any:
        if self._posts <= 16:  # a few broadcast reads are quicker than another five shuffles
            return _tree_sum([dtype(posts[index]) for index in range(self._posts)])
        mine = []
        for start in range(0, self._posts, WARP):
            index = cute.arch.lane_idx() + start
            exists = start + WARP <= self._posts or index < self._posts
            mine.append(control.select(exists, posts[control.select(exists, index, Int32(0))], Float32(0)))
        return across_lanes(_tree_sum([dtype(post) for post in mine]), WARP)


def column_sum_bytes(tiling: Tiling, chunks: int) -> int:
    """The shared memory that `store_column_sums` needs."""
    return 4 * chunks * tiling.chunk_width * _column_posts(tiling) if tiling.rows > 1 else 0


def store_column_sums(
    partition: ThreadPartition,
    scratch: Int32,
    partials: Sequence[Vector],
    targets: Sequence[tuple[cute.Pointer, Row]],
) -> None:
    """Sums the chunks `partials` over a block's rows, and stores the result to each live target."""
    tiling, posts = partition.tiling, _column_posts(partition.tiling)
    if tiling.rows == 1:
        for array, row in targets:
            for chunk, values in enumerate(partials):
                partition.store(array, row, chunk, values)
        return

    assert tiling.cluster == 1, "a block's scratch holds whole chunks"
    # Shuffles leave one sum a warp. Those meet in shared memory, where each thread takes whole columns.
    span = len(partials) * tiling.chunk_width
    own = partition.thread_in_row * tiling.vector
    post = partition.thread // max(tiling.threads, WARP)
    leads = tiling.threads >= WARP or cute.arch.lane_idx() < tiling.threads
    cute.arch.barrier()  # the scratch may still be in other use
    for chunk, values in enumerate(partials):
        sums = [across_lanes(value, WARP, first=tiling.threads) for value in vectors.elements_of(values)]
        place = scratch + Int32(post * span + own + chunk * tiling.chunk_width) * 4
        Packed.of(vectors.vector_of(sums), Float32).store("shared", place, leads)
    cute.arch.barrier()

    length = min(tiling.vector, 4)
    for first in range(0, span, tiling.block_threads * length):
        place = partition.thread * length + first
        column = partition.column - own + place
        inside = (place < span) & (column < tiling.width)
        places = (scratch + Int32(place + post * span) * 4 for post in range(posts))
        total = _tree_sum([Packed(Float32, length).load("shared", p, inside).unpack() for p in places])
        for array, row in targets:
            address = element_address(array, Int64(row.index) * tiling.width + Int64(column))
            Packed.of(total, array.dtype).store("global", address, control.both(row.live, inside))


def _column_posts(tiling: Tiling) -> int:
    return tiling.block_threads // max(tiling.threads, WARP)


def _tree_sum(values: Sequence[Any]) -> Any:
    half = len(values) // 2
    return _tree_sum(values[:half]) + _tree_sum(values[half:]) if half else values[0]
