"""Spells the choice of one column in each row, a `gather`, as a comparison and a maximum."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_GROUP = 32  # columns are numbered within groups, so that a thread need not hold the number of each


def as_reduction(equation: Any) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
    """The same function of the array and its indices, if the `gather` takes one element of the last axis."""
    source, (result,) = equation.invars[0].aval, equation.outvars
    dimensions, params = equation.params["dimension_numbers"], equation.params
    batched = dict(zip(dimensions.operand_batching_dims, dimensions.start_indices_batching_dims, strict=True))
    if not all(isinstance(extent, int) and extent for extent in (*source.shape, *result.aval.shape)):
        return None
    rows = [batched.get(axis, -1) for axis, extent in enumerate(source.shape[:-1]) if extent > 1]
    if (
        tuple(dimensions.start_index_map) != (source.ndim - 1,)
        or -1 in rows
        or rows != sorted(rows)
        or result.aval.size != math.prod(source.shape[:-1])
        or not jnp.issubdtype(source.dtype, jnp.floating)
    ):
        return None
    fill = params["fill_value"] if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
    return functools.partial(_take, fill=fill, shape=result.aval.shape)


def _take(source: jax.Array, index: jax.Array, fill: Any, shape: tuple[int, ...]) -> jax.Array:
    """An index outside the row gives `fill`, or without one the nearest column."""
    *rows, width = source.shape
    group = math.gcd(width, _GROUP)
    index = index.reshape(*rows, 1, 1).astype(index.dtype if index.dtype.itemsize >= 4 else jnp.int32)
    inside = jnp.clip(index, 0, width - 1)
    starts = lax.broadcasted_iota(jnp.int32, (*[1] * len(rows), width // group, 1), len(rows)) * group
    places = lax.broadcasted_iota(jnp.int32, (*[1] * len(rows), 1, group), len(rows) + 1)
    is_chosen = (inside.astype(jnp.int32) - starts == places).reshape(source.shape)
    # Unlike a sum over zeros, this keeps the sign of a zero.
    taken = jnp.where(is_chosen, source.astype(jnp.float32), -jnp.inf).max(-1).astype(source.dtype)
    if fill is not None:
        taken = jnp.where((index == inside).reshape(rows), taken, jnp.asarray(fill, source.dtype))
    return taken.reshape(shape)
