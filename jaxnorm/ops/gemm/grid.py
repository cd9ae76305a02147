"""Names the axes of a GEMM's accumulator, so that a mesh may shard any of them that cuts no group."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.layout import Frame, Layout, Mode
from jaxnorm.core.kernel_call import Buffer
from jaxnorm.errors import Unsupported
from jaxnorm.ops.cast import cast_buffers
from jaxnorm.sharding import mesh_axes, shard_counts
from jaxnorm.spec.cast import CastSpec
from jaxnorm.spec.program import Program

_HALVES_ARE_SHARDED = "the epilogue combines the two halves of N, which lie on different devices"


class Axis(NamedTuple):
    extent: int
    name: str


Run = Sequence[Axis]  # the axes into which one axis of an array is split


def buffer(runs: Sequence[Run], dtype: Any) -> Buffer:
    axes = list(chain(*runs))
    names = tuple(name if extent > 1 else None for extent, name in axes)
    return Buffer(tuple(extent for extent, _ in axes), dtype, names, runs=tuple(map(len, runs)))


class Grid:
    """The axes (*examples, *rows, row group, halves, *columns, column group).

    On a mesh, the rows and the columns keep the product's own axes, and are counted in groups along the last.
    The program repeats from group to group, so each device runs it on its own rows and its own columns.
    The `examples` are the row axes that `b` has as well, from `vmap` or `batch_dims`.
    """

    def __init__(
        self, acc: Any, examples: int, column_axes: int, program: Program, frame: Frame, on_mesh: bool
    ) -> None:
        self._frame, row_group, col_group = frame, program.row_period, program.col_period
        rows, columns = list(acc.shape[:-column_axes]), list(acc.shape[-column_axes:])
        if not (on_mesh and len(rows) > examples):
            rows[examples:] = [math.prod(rows[examples:])]
        while rows[-1] % row_group and len(rows) > examples + 1:  # A group spans several axes.
            rows[-2:] = [rows[-2] * rows[-1]]
        if rows[-1] % row_group:
            raise Unsupported(f"a group of {row_group} rows would cross the examples of a vmap or a batch")
        row_runs = _runs(rows, "row", row_group)
        self.examples, self.rows = row_runs[:examples], row_runs[examples:]

        self.whole = {
            "halves": _HALVES_ARE_SHARDED,
            "row_group": f"a group of {row_group} rows would cross devices",
            "col_group": f"a group of {col_group} columns would cross devices",
        }
        halves, is_paired = Axis(frame.halves, "halves"), frame.halves > 1
        # Where the halves are an axis of their own, as for gate and up, each device pairs its own columns.
        has_own_halves = is_paired and column_axes > 1 and columns[0] == 2
        fits = columns[-1] % col_group == 0 and (has_own_halves or not is_paired)
        self.keeps_columns = on_mesh and (fits or column_axes == 1)
        if self.keeps_columns and has_own_halves:
            self.columns = [[halves], *_runs(columns[1:], "col", col_group)]
        else:
            own = columns if self.keeps_columns and not is_paired else [frame.cols]
            first, *rest = _runs(own, "col", col_group)
            self.columns = [[halves, *first], *rest]
            self.whole |= {first[0].name: _HALVES_ARE_SHARDED} if is_paired else {}
        self.axes: list[Axis] = list(chain(*row_runs, *self.columns))
        self.first_column = sum(map(len, row_runs))  # the position of "halves" in `axes`
        self.explicit = self._split(acc, slice(-column_axes), row_runs)
        self.explicit |= self._split(acc, slice(-column_axes, None), self.columns)

    def modes(self, varies: Any) -> list[Layout]:
        """Those of each axis of a matrix that varies along these bits. It always has every example."""
        extents = [axis.extent for axis in self.axes]
        whole = [Mode(math.prod(extents[axis + 1 :]), size) for axis, size in enumerate(extents)]
        modes = layouts.cut(sum(self._frame.layouts(varies), ()), layouts.edges(whole))
        own = [tuple(mode for mode in modes if axis.stride <= mode.stride < axis.end) for axis in whole]
        count = len(self.examples)
        return [*(layouts.concatenated([[axis]]) for axis in whole[:count]), *own[count:]]

    def matrix(self, varies: Any, dtype: Any) -> Buffer:
        """The buffer of one of the program's operands or results."""
        shape = tuple(map(layouts.size, self.modes(varies)))
        names = (
            name if own == full > 1 else None for own, (full, name) in zip(shape, self.axes, strict=True)
        )
        return Buffer(shape, dtype, tuple(names))

    def casts(self, spec: CastSpec) -> list[Buffer]:
        """Those of a result that is cast to FP8."""
        return cast_buffers(spec, self.axes[: self.first_column], self.axes[self.first_column + 1 :])

    def table(self, rows: int, varies: Any, dtype: Any) -> Buffer:
        """That of an operand with rows of its own, each of which varies along these bits."""
        row, axis = self.matrix(varies, dtype), len(self.examples)
        return row._replace(shape=(*row.shape[:axis], rows, *row.shape[axis + 1 :]))

    def _split(self, acc: Any, side: slice, runs: Sequence[Run]) -> dict[str, Any]:
        """How an Explicit mesh shards the rows or the columns. Axes past the last run are merged into it."""
        axes, counts, group = mesh_axes(acc)[side], shard_counts(acc)[side], runs[-1][-1].name
        if math.prod(counts[len(runs) :]) > 1:
            raise Unsupported(self.whole[group])
        split = {}
        for run, own, count in zip(runs, axes, counts, strict=False):
            extent, name = next(axis for axis in run if axis != Axis(1, "halves"))
            if own and (name in self.whole or extent % count):
                raise Unsupported(self.whole.get(name, self.whole[group]))
            split[name] = own
        return split


def _runs(extents: Sequence[int], side: str, group: int) -> list[list[Axis]]:
    *outer, last = extents
    grouped = [Axis(last // group, f"{side}s{len(outer)}"), Axis(group, f"{side}_group")]
    return [*([Axis(extent, f"{side}s{i}")] for i, extent in enumerate(outer)), grouped]
