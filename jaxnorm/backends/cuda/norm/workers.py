"""How a persistent kernel deals rows to its workers, which sum a parameter's gradient as they go.

The rows that share a parameter are a group, and each of a group's workers (a block, or a cluster) takes
every so-many-th tile of them, summing in registers. The schedule is fixed, so the sums are deterministic.
A second, small kernel adds up the workers' sums.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from jaxnorm.backends.cuda.norm import arithmetic
from jaxnorm.backends.cuda.norm.config import Tiling
from jaxnorm.backends.cuda.norm.reduce import store_column_sums
from jaxnorm.backends.cuda.norm.tile import Extents, Row, ThreadPartition
from jaxnorm.backends.cuda.ptx.vectors import Vector
from jaxnorm.spec.norm import Rows


class RowSchedule(NamedTuple):
    extents: Extents
    workers: Uint32  # of each group
    rounds: Uint32  # tiles that each worker takes

    @classmethod
    def of(
        cls, extents: Extents, tiling: Tiling, resident_workers: int, partials: Sequence[Any]
    ) -> "RowSchedule":
        """No more workers than run at once, or than `partials` has room for."""
        groups = extents.outer * extents.inner
        tiles = arithmetic.ceil_div(extents.shared, tiling.rows)
        workers = cutlass.min(Uint32(resident_workers) // groups, tiles)
        scratch = next((p for p in partials if p is not None), None)
        if scratch is not None:
            workers = cutlass.min(workers, Uint32(math.prod(scratch.shape[:-1])) // groups)
        rounds = arithmetic.ceil_div(tiles, cutlass.max(workers, Uint32(1)))
        # Take the fewest workers that finish in these rounds, so that the last round is full.
        return cls(extents, arithmetic.ceil_div(tiles, rounds), rounds)

    @property
    def all_workers(self) -> Uint32:
        return self.extents.outer * self.extents.inner * self.workers

    @property
    def needs_finish(self) -> Any:
        """Whether the second kernel must run.

        A lone worker's sums are already the totals, so a call with few rows saves that launch. But with
        several slots, the second kernel must zero the others.
        """
        return (self.workers > 1) | (self.extents.slots > 1)


class Worker:
    """This block's, or this cluster's, part of a schedule."""

    def __init__(self, schedule: RowSchedule, rows: Rows, partition: ThreadPartition) -> None:
        self._schedule, self._partition = schedule, partition
        self._extents = extents = schedule.extents.folded(rows)
        groups = extents.outer * extents.inner
        self._index, self._group = partition.cluster // groups, partition.cluster % groups
        self._outer, self._inner = self._group // extents.inner, self._group % extents.inner
        self.parameter_row = Row(extents.parameter_row(self._outer, self._inner))

    def row_at(self, step: Any) -> Row:
        partition = self._partition
        tile = Uint32(step) * self._schedule.workers + self._index
        shared = tile * partition.tiling.rows + partition.row_in_block
        return Row(self._row_index(shared), shared < self._extents.shared)

    @property
    def first_row(self) -> Row:
        """Of the group."""
        return Row(self._row_index(0))

    def zeros(self) -> list[cute.Tensor]:
        """Registers for one sum down the rows, by chunk."""
        tiling = self._partition.tiling
        chunks = [cute.make_rmem_tensor(tiling.vector, Float32) for _ in range(tiling.chunks)]
        for chunk in chunks:
            chunk.fill(0.0)
        return chunks

    def store(
        self, scratch: Int32, sums: Sequence[Vector], partial: cute.Pointer, total: cute.Pointer
    ) -> None:
        """Stores its sums for the second kernel or, if it is alone, as the totals."""
        unfinished = self._schedule.needs_finish
        targets = [
            (partial, Row(self._group * self._schedule.workers + self._index, unfinished)),
            (total, Row(self.parameter_row.index, ~unfinished)),
        ]
        store_column_sums(self._partition, scratch, sums, targets)

    def _row_index(self, shared: Any) -> Uint32:
        return (self._outer * self._extents.shared + shared) * self._extents.inner + self._inner
