"""Views a weight with several axes of columns, such as `(K, heads, size)`, as a matrix."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxnorm.sharding import explicit_sharding, partitions, with_partitions

Epilogue = Callable[[jax.Array], Any]


def check_shapes(a: tuple[int, ...], b: tuple[int, ...], transpose_b: bool, batch_dims: Any) -> None:
    if not a:
        raise ValueError("a must have shape (..., K), got a scalar.")
    if type(batch_dims) is not int or not 0 <= batch_dims < len(a):
        raise ValueError(
            f"batch_dims must be an int from 0 to {len(a) - 1} for a of shape {a}, got {batch_dims!r}."
        )
    batch, own = a[:batch_dims], b[batch_dims:]
    if b[:batch_dims] != batch or len(own) < 2 or own[-1 if transpose_b else 0] != a[-1]:
        wanted = ", ".join(map(str, (*batch, "N", a[-1]) if transpose_b else (*batch, a[-1], "N")))
        hint = " N may be several axes. For a batch of matrices, pass batch_dims=." if len(b) > 2 else ""
        raise ValueError(f"b must have shape ({wanted}) for a of shape {a}, got {b}.{hint}")


def merge_columns(
    b: jax.Array, epilogue: Epilogue, transpose_b: bool, batch_dims: int
) -> tuple[Any, Epilogue]:
    """`b` with one axis of columns, and the epilogue for the product that this gives."""
    if b.ndim == batch_dims + 2:
        return b, epilogue
    first, end = (batch_dims, b.ndim - 1) if transpose_b else (batch_dims + 1, b.ndim)
    columns, own, inner = b.shape[first:end], partitions(b), (None,) * (end - first - 1)
    # Of the merged axes, an Explicit mesh can go on sharding only the first.
    b = with_partitions(b, (*own[: first + 1], *inner, *own[end:]))
    merged = _reshape(
        b, (*b.shape[:first], math.prod(columns), *b.shape[end:]), (*own[: first + 1], *own[end:])
    )

    def on_all_axes(acc: jax.Array) -> Any:
        return epilogue(_reshape(acc, (*acc.shape[:-1], *columns), (*partitions(acc), *inner)))

    return merged, on_all_axes


def _reshape(array: jax.Array, shape: tuple[int, ...], wanted: tuple[Any, ...]) -> jax.Array:
    return lax.reshape(array, shape, out_sharding=explicit_sharding(wanted, array))
