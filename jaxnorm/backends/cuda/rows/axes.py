"""The leading axes of a row kernel's arrays, with as many merged as their broadcasting allows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxnorm.spec.norm import Rows

Shape = tuple[Any, ...]  # extents may be symbolic


@dataclass(frozen=True)
class Axes:
    """What a kernel knows of the merged axes. It reads their extents at run time."""

    varies: tuple[tuple[bool, ...], ...]  # for each operand, along each axis
    rows: Rows  # its shared axes are those that the column sums run over
    frame: int  # the first of the operands, stores and FP8 values that has every row

    def is_streamed(self, operand: int) -> bool:
        """Whether an operand changes from row to row within a group."""
        return any(self.varies[operand][self.rows.outer_rank :][: self.rows.shared_rank])


class Merger:
    """Merges neighbouring axes along which the same arrays vary, and drops those of size 1."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        """The shapes are of one rank, and broadcast against each other but for their last axis."""
        patterns = {axis: [shape[axis] != 1 for shape in shapes] for axis in range(len(shapes[0]) - 1)}
        long = [axis for axis, pattern in patterns.items() if any(pattern)]
        self._runs = [list(run) for _, run in itertools.groupby(long, patterns.get)] or [[]]

    def merged(self, shape: Shape) -> Shape:
        return (*(math.prod(shape[axis] for axis in run) for run in self._runs), shape[-1])

    def axes(self, operands: Sequence[Shape], stores: Sequence[Shape], total: Shape | None) -> Axes:
        """`total` is the shape of the column sums."""
        varies = [tuple(extent != 1 for extent in self.merged(shape)[:-1]) for shape in (*operands, *stores)]
        summed = [True] * len(self._runs) if total is None else [n == 1 for n in self.merged(total)[:-1]]
        outer, shared = (summed.index(True) if any(summed) else len(summed)), sum(summed)
        rows = Rows(outer, shared, len(summed) - outer - shared)
        return Axes(tuple(varies[: len(operands)]), rows, varies.index(max(varies, key=sum)))
