"""The matrix product that an epilogue is applied to."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxnorm.sharding import explicit_sharding, partitions


def product(a: jax.Array, b: jax.Array, transpose_b: bool, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`a @ b`, or `a @ b.T`. The leading axes that `vmap` gives `b` are the first of `a`."""
    return contracted(a, b, (-1,) if transpose_b else (-2,), b.ndim - 2, dtype)


def contracted(
    a: jax.Array, b: jax.Array, k_axes: Sequence[int], batch_rank: int, dtype: DTypeLike
) -> jax.Array:
    """The sum over the last axes of `a` and the `k_axes` of `b`, which are counted from the end.

    An Explicit mesh shards the rows as in `a`, and the columns as in `b` unless the rows use those axes.
    """
    batch, k_axes = tuple(range(batch_rank)), tuple(b.ndim + axis for axis in k_axes)
    rows = partitions(a)[: -len(k_axes)]
    cols = (own for axis, own in enumerate(partitions(b)) if axis not in (*batch, *k_axes))
    free = (None if set(jax.tree.leaves(rows)) & set(jax.tree.leaves(own)) else own for own in cols)
    return lax.dot_general(
        a,
        b,
        ((tuple(range(len(rows), a.ndim)), k_axes), (batch, batch)),
        preferred_element_type=dtype,
        out_sharding=explicit_sharding((*rows, *free), a, b),
    )


def product_type(a: Any, b: Any, transpose_b: bool) -> Any:
    """The type of the float32 product, with its sharding."""
    return jax.make_jaxpr(product, static_argnums=2)(a, b, transpose_b).out_avals[0]
