"""The steps that move or select rows of the logits. They commute with the head, so `x` can take them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnorm.backends.reference.tangents import straight_through
from jaxnorm.fusion.trace.recognise.axes import moved_dimensions
from jaxnorm.fusion.trace.recognise.search import Equation
from jaxnorm.jax_internals import CONSTRAINTS, name_of
from jaxnorm.sharding import explicit_sharding, partitions, varying_alike, with_partitions


@dataclass(frozen=True)
class RowStep:
    """Two steps are equal if they do the same. `classes` is the dimension of the result that holds those."""

    name: str
    params: dict[str, Any]
    classes: int
    eqn: Equation = field(compare=False)

    @classmethod
    def of(cls, eqn: Equation, classes: int) -> "RowStep":
        return cls(name_of(eqn), eqn.params, classes, eqn)

    def on_rows(self, array: jax.Array, fill: float = 0) -> jax.Array:
        """Applies the step to all but the last axis of an array. New rows hold `fill`."""
        params, result, last = self.params, self.eqn.outvars[0].aval, array.ndim - 1
        if self.name == "slice":
            starts, limits = self._rows(params["start_indices"]), self._rows(params["limit_indices"])
            strides = params["strides"] and [*self._rows(params["strides"]), 1]
            return lax.slice(array, [*starts, 0], [*limits, array.shape[last]], strides)
        if self.name == "pad":
            return lax.pad(array, array.dtype.type(fill), [*self._rows(params["padding_config"]), (0, 0, 0)])
        if self.name == "transpose":
            order = self._rows(params["permutation"])
            return lax.transpose(array, [*map(sorted(order).index, order), last])
        if self.eqn in CONSTRAINTS:
            return self._constrained(array, [*self._rows(range(result.ndim)), None])
        sharding = explicit_sharding((*self._rows(partitions(result)), None), array)
        return lax.reshape(array, (*self._rows(result.shape), array.shape[last]), out_sharding=sharding)

    def on_factors(self, x: jax.Array, weight: jax.Array, is_transposed: bool) -> tuple[jax.Array, jax.Array]:
        """The op shards its stored exponentials like the rows of `x` and the classes of `weight`."""
        order, result = -1 if is_transposed else 1, self.eqn.outvars[0].aval
        if self.name not in ("dot_general", "reshard"):
            return self.on_rows(x), weight

        def unless_taken(features: Any, others: Any) -> Any:
            return None if set(jax.tree.leaves(features)) & set(jax.tree.leaves(others)) else features

        rows, columns = self._rows(partitions(result)), partitions(result)[self.classes]
        of_weight = (unless_taken(partitions(weight)[::order][0], columns), columns)[::order]
        of_x, mesh = (*rows, unless_taken(partitions(x)[-1], rows)), result.sharding.mesh
        return with_partitions(x, of_x, mesh), with_partitions(weight, of_weight, mesh)

    def constrained_weight(self, weight: jax.Array, is_transposed: bool, dtype: Any) -> jax.Array:
        """XLA gathers a master weight after its cast to the GEMM's `dtype`. Its gradient is not rounded."""
        if self.eqn not in CONSTRAINTS:
            return weight
        narrow = weight.astype(dtype) if weight.dtype.itemsize > dtype.itemsize else weight
        narrow = self._constrained(narrow, [self.classes, None] if is_transposed else [None, self.classes])
        return straight_through(narrow.astype(weight.dtype), weight)

    def _rows(self, entries: Any) -> list[Any]:
        return [entry for d, entry in enumerate(entries) if d != self.classes]

    def _constrained(self, array: jax.Array, dimensions: Sequence[int | None]) -> jax.Array:
        """Gives each axis the constraint on one dimension of the logits. None leaves an axis to XLA."""
        sharding = self.params["sharding"]
        free = PartitionSpec.UNCONSTRAINED if sharding.mesh.auto_axes else None
        wanted = dict(enumerate(sharding.spec))
        spec = PartitionSpec(*(free if d is None else wanted.get(d) for d in dimensions))
        return lax.with_sharding_constraint(array, sharding.update(spec=spec))


def classes_before(eqn: Equation, classes: int) -> int | None:
    """If `eqn` only rearranges, selects or shards rows: the dimension of its operand with the classes."""
    if len(eqn.invars) != 1:
        return None
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if eqn in CONSTRAINTS:
        sharding = eqn.params["sharding"]
        is_plain = isinstance(sharding, NamedSharding) and sharding.memory_kind in (None, "device")
        return classes if is_plain and eqn.params["layout"] is None else None
    if eqn.primitive.name in ("slice", "reshard"):
        return classes if before[classes] == after[classes] else None
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
        place = (math.prod(after[:classes]), after[classes])
        return next((d for d, n in enumerate(before) if (math.prod(before[:d]), n) == place), None)
    origins = moved_dimensions(eqn)
    return origins[classes] if origins and math.prod(before) == math.prod(after) else None


def after_steps(steps: Sequence[RowStep], values: jax.Array, fill: float = 0) -> jax.Array:
    """Applies the steps to one number a row."""
    if not steps:
        return values
    values = values[..., None]
    for step in steps:
        values = step.on_rows(values, fill)
    return values.squeeze(-1)


def before_steps(steps: Sequence[RowStep], labels: jax.Array, x: jax.Array) -> jax.Array:
    """The labels of the rows of `x`, from those of the rows that the steps select. The others get -1."""
    rows, labels = varying_alike((x.sum(-1).astype(labels.dtype), labels))  # Only the type of `rows` counts.
    selected = jax.typeof(after_steps(steps, rows))
    labels = with_partitions(labels, partitions(selected), selected.sharding.mesh)
    return jax.linear_transpose(lambda values: after_steps(steps, values), rows)(labels + 1)[0] - 1
