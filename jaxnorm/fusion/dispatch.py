"""The two moves of a mixture of experts, as primitives that are each other's transpose.

`order` is a permutation of the `k` copies of all tokens. JAX transposes a gather to a scatter-add, whose
atomic additions are slow in 16 bits and have no fixed order. Knowing the permutation, both ways are gathers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

dispatch_p, combine_p = Primitive("jaxnorm_dispatch"), Primitive("jaxnorm_combine")
TRANSPOSED = {dispatch_p: combine_p, combine_p: dispatch_p}
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def dispatch(tokens: jax.Array, order: jax.Array, k: int = 1) -> jax.Array:
    """`tokens[order // k]`."""
    return dispatch_p.bind(tokens, order, k=k, dtype=tokens.dtype)


def combine(rows: jax.Array, order: jax.Array, k: int = 1, dtype: Any = None) -> jax.Array:
    """`zeros.at[order // k].add(rows)`, summed in at least float32. By default it has the dtype of `rows`."""
    return combine_p.bind(rows, order, k=k, dtype=dtype or rows.dtype)


def inverted(order: jax.Array) -> jax.Array:
    places = lax.iota(order.dtype, order.size)
    return jnp.zeros_like(order).at[order].set(places, unique_indices=True, **_IN_BOUNDS)


def _dispatch(tokens: jax.Array, order: jax.Array, *, k: int, dtype: Any) -> jax.Array:
    return tokens.astype(dtype).at[order // k].get(**_IN_BOUNDS)


def _combine(rows: jax.Array, order: jax.Array, *, k: int, dtype: Any) -> jax.Array:
    copies = rows.at[inverted(order).reshape(-1, k)].get(**_IN_BOUNDS)
    return copies.sum(1, jnp.float32 if rows.dtype.itemsize < 4 else rows.dtype).astype(dtype)


def _define(primitive: Primitive, meaning: Callable[..., jax.Array], rows: Callable[..., int]) -> None:
    def result_type(array: Any, order: Any, *, k: int, dtype: Any) -> Any:
        return array.update(shape=(rows(order.size, k), *array.shape[1:]), dtype=dtype)

    def batch(operands: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
        return jax.vmap(functools.partial(meaning, **params), tuple(dims))(*operands), 0

    def transposed(cotangent: Any, array: Any, order: jax.Array, *, k: int, dtype: Any) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [None, None]
        return [TRANSPOSED[primitive].bind(cotangent, order, k=k, dtype=array.aval.dtype), None]

    primitive.def_impl(meaning)
    primitive.def_abstract_eval(result_type)
    ad.defjvp(primitive, lambda tangent, _, order, **params: primitive.bind(tangent, order, **params), None)
    ad.primitive_transposes[primitive] = transposed
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(meaning, multiple_results=False))


_define(dispatch_p, _dispatch, lambda copies, k: copies)
_define(combine_p, _combine, lambda copies, k: copies // k)
