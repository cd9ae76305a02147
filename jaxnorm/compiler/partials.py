"""How a reduction is shared between the kernel, which stores partial results, and XLA."""

import math
from collections.abc import Sequence

from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.graph import Graph, Value
from jaxnorm.compiler.layout import Frame, Layout, Mode
from jaxnorm.errors import Unsupported
from jaxnorm.sharding import shard_counts
from jaxnorm.spec.program import Bits

_COMPACT = 16  # A value is compact if the accumulator has at least this many times as many elements.
# The most rows and columns that one partial result covers. The rows are those of one warp, since combining
# warps would spill registers. The columns divide every tile.
_ROWS, _COLS = 16, 64


def remaining_axes(modes: Sequence[Layout], reduced: Sequence[int], group: Layout) -> list[Layout]:
    """The modes of each axis of a partial result, given those of the array and of the kernel's group.

    The axes stay apart, and so keep their sharding, unless a group straddles them: 16 rows of (8, 197) do.
    """
    try:
        return [layouts.without(own, group) for own in modes]
    except Unsupported:
        merged = {reduced[0]: layouts.without(layouts.concatenated(modes[axis] for axis in reduced), group)}
        return [merged.get(axis, ()) if axis in reduced else own for axis, own in enumerate(modes)]


def _consecutive(shape: Sequence[int], shards: Sequence[int]) -> int:
    """How many neighbouring elements of an array one shard holds."""
    innermost = max((axis for axis, count in enumerate(shards) if count > 1), default=0)
    return math.prod(shape[innermost:]) // math.prod(shards[innermost:])


class Partials:
    def __init__(self, epilogue: Graph, frame: Frame, column_axes: int) -> None:
        self._epilogue, self._frame = epilogue, frame
        acc = epilogue.jaxpr.in_avals[0]
        shards = shard_counts(acc)
        self._col_shards = math.prod(shards[-column_axes:])
        # An Explicit mesh must not cut a group, so it divides the consecutive rows and columns of a shard.
        rows = _consecutive(acc.shape[:-column_axes], shards[:-column_axes])
        cols = _consecutive(acc.shape[-column_axes:], shards[-column_axes:])
        self._limits = {"rows": math.gcd(rows, _ROWS), "half": 2, "cols": math.gcd(cols, _COLS)}

    def is_compact(self, value: Value) -> bool:
        """Whether it is cheap to store the value for XLA to go on from."""
        return value.size * _COMPACT <= self._frame.size

    def why_split(self, group: Layout, result: Value) -> str | None:
        """Even where one tile could hold all the rows or columns, partial results let them be sharded."""
        rows = layouts.size(mode for axis, mode in self._frame.within_axes(group) if axis == "rows")
        if rows == self._frame.rows > self._limits["rows"]:
            reason = f"it spans all {rows} rows, and partial results need an even number of rows"
        elif self._col_shards > 1 and layouts.size(group) // rows == self._frame.cols:
            reason = "it spans the columns of several devices"
        else:
            return None
        return None if self._flows_back(result) else reason

    def within_kernel(self, group: Layout) -> Layout:
        """The modes of a group that the kernel reduces. It leaves the rows alone if the columns suffice."""
        units = {name: axis.stride for name, axis in zip(Bits._fields, self._frame.axes, strict=True)}
        taken = [
            (axis, Mode(mode.stride * units[axis], math.gcd(mode.size, self._limits[axis] // mode.stride)))
            for axis, mode in self._frame.within_axes(group)
            if self._limits[axis] % mode.stride == 0
        ]
        columns = layouts.concatenated([mode] for axis, mode in taken if axis != "rows")
        return columns if layouts.size(columns) >= _COMPACT else layouts.concatenated([m] for _, m in taken)

    def _flows_back(self, value: Value) -> bool:
        """Whether anything that is not compact is computed from the value."""
        reached = {value}
        for operation in self._epilogue.needed(self._epilogue.outputs):
            if reached.intersection(operation.inputs):
                reached.update(operation.outputs)
        return not all(map(self.is_compact, reached))
