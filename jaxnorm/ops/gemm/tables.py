"""`table[index]` with one index a row, as for an expert's bias. The kernel reads such a table itself."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.captures import Placed
from jaxnorm.compiler.graph import Operation
from jaxnorm.compiler.layout import Frame, Layout
from jaxnorm.compiler.translate import Translation
from jaxnorm.spec.program import Bits, Matrix


class Lookup(NamedTuple):
    gather: Operation
    columns: Layout  # of one row of the table

    @property
    def rows(self) -> int:
        return self.gather.inputs[0].shape[0] + self._fills

    @property
    def _fills(self) -> bool:
        return bool(self.gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP)

    def arrays(self, table: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The table, and an int32 index within it. A fill for the indices outside becomes its last row."""
        index = index.astype(index.dtype if index.dtype.itemsize >= 4 else jnp.int32)
        inside = jnp.clip(index, 0, len(table) - 1)
        if self._fills:
            inside = jnp.where(index == inside, inside, len(table))
            table = jnp.concatenate([table, jnp.full_like(table[:1], self.gather.params["fill_value"])])
        return table, inside.astype(jnp.int32)


def with_lookups(translation: Translation) -> tuple[Translation, dict[int, Lookup]]:
    """Adds an index to the operands for each table. Also returns the operands that became tables."""
    program, frame, placed, _ = translation
    operands, lookups = list(program.operands), {}
    for i, matrix in enumerate(program.operands):
        if matrix.varies.cols and (lookup := _lookup(placed[i], frame)):
            operands[i], lookups[i] = matrix._replace(index_operand=len(operands)), lookup
            operands.append(Matrix("int32", Bits(rows=-1)))
    return translation._replace(program=dataclasses.replace(program, operands=tuple(operands))), lookups


def _lookup(placed: Placed, frame: Frame) -> Lookup | None:
    if (gather := placed.value.producer) is None or gather.name != "gather":
        return None
    (table, index), numbers = gather.inputs, gather.params["dimension_numbers"]
    row = table.shape[1:]
    takes_whole_rows = (
        tuple(numbers.start_index_map) == (0,)
        and not numbers.operand_batching_dims
        and tuple(gather.params["slice_sizes"]) == (1, *row)
        and min(numbers.offset_dims, default=0) >= len(index.shape) - 1
    )
    if not (takes_whole_rows and index.size == frame.rows):
        return None
    rows, first = frame.axes[0], placed.layout[0]
    if first.end != rows.end or first.size % rows.size:
        return None
    return Lookup(gather, layouts.by_axis(placed.layout, (frame.rows, math.prod(row)))[1])
