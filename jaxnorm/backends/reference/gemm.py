"""The matrix product that an epilogue is applied to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxnorm.sharding import explicit_sharding, partitions


def product(a: jax.Array, b: jax.Array, transpose_b: bool, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`a @ b`, or `a @ b.T`. The leading axes that `vmap` gives `b` are the first of `a`."""
    batch = tuple(range(b.ndim - 2))
    k_axis, n_axis = (b.ndim - 1, b.ndim - 2) if transpose_b else (b.ndim - 2, b.ndim - 1)
    return lax.dot_general(
        a,
        b,
        (((a.ndim - 1,), (k_axis,)), (batch, batch)),
        preferred_element_type=dtype,
        out_sharding=_product_sharding(a, b, n_axis),
    )


def product_type(a: Any, b: Any, transpose_b: bool) -> Any:
    """The type of the float32 product, with its sharding."""
    return jax.make_jaxpr(product, static_argnums=2)(a, b, transpose_b).out_avals[0]


def _product_sharding(a: jax.Array, b: jax.Array, n_axis: int) -> NamedSharding | None:
    """On an Explicit mesh: rows as in `a`, and columns as in `b` unless the rows use those mesh axes."""
    rows, cols = partitions(a)[:-1], partitions(b)[n_axis]
    is_taken = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(cols))
    return explicit_sharding((*rows, None if is_taken else cols), a, b)
