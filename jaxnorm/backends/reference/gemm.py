"""The matrix product that an epilogue is applied to."""

import functools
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
    return lax.dot_general(
        a,
        b,
        ((tuple(range(len(rows), a.ndim)), k_axes), (batch, batch)),
        preferred_element_type=dtype,
        out_sharding=explicit_sharding((*rows, *_columns(b, (*batch, *k_axes), rows)), a, b),
    )


def ragged_product(
    a: jax.Array, b: jax.Array, sizes: jax.Array, cuts_rows: bool, k_axis: int, dtype: DTypeLike
) -> jax.Array:
    """The two forms that `GemmInputs` describes. The `k_axis` of `b` is counted from the end."""
    batch_rank, k_axis = sizes.ndim - 1, b.ndim + k_axis
    sizes = jnp.clip(sizes, 0, a.shape[-2])  # JAX's sum of them could overflow.
    contracting = ([int(cuts_rows)], [k_axis - batch_rank])
    numbers = lax.RaggedDotDimensionNumbers((contracting, ([], [])), [0], [0] if cuts_rows else [])
    function: Any = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers, preferred_element_type=dtype
    )
    for _ in range(batch_rank):
        function = jax.vmap(function)
    rows = partitions(a)[:-1] if cuts_rows else (*partitions(a)[:-2], None, partitions(a)[-1])
    columns = _columns(b, (*range(batch_rank + 1), k_axis), rows)
    return _with_sharding(function, explicit_sharding((*rows, *columns), a, b, sizes), a, b, sizes)


def gathered_rows(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]` for each example of the batch. An index outside the table selects zeros."""
    batch = tuple(range(index.ndim - 1))
    numbers = lax.GatherDimensionNumbers(
        tuple(range(index.ndim, table.ndim)), (len(batch),), (len(batch),), batch, batch
    )
    sizes = (1,) * index.ndim + table.shape[index.ndim :]

    def function(table: jax.Array, index: jax.Array) -> jax.Array:
        return lax.gather(table, index[..., None], numbers, sizes, mode="fill", fill_value=0)

    sharding = explicit_sharding((*partitions(index), *partitions(table)[index.ndim :]), table, index)
    return _with_sharding(function, sharding, table, index)


def _with_sharding(function: Any, sharding: Any, *arrays: jax.Array) -> jax.Array:
    """JAX cannot type the steps of a sharded gather or ragged dot, so the result's sharding is given."""
    if sharding is None:
        return function(*arrays)
    mesh = sharding.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(*arrays)


def _columns(b: jax.Array, other_axes: Sequence[int], rows: Sequence[Any]) -> list[Any]:
    """How a product's columns are sharded, given how its `rows` are."""
    cols = (own for axis, own in enumerate(partitions(b)) if axis not in other_axes)
    return [None if set(jax.tree.leaves(rows)) & set(jax.tree.leaves(own)) else own for own in cols]


def product_type(a: Any, b: Any, transpose_b: bool) -> Any:
    """The type of the float32 product, with its sharding."""
    return jax.make_jaxpr(product, static_argnums=2)(a, b, transpose_b).out_avals[0]
