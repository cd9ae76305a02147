"""What the terms of a GEMM mean, in plain JAX.

`b` is `(*batch, K, N)` and `a` is `(*batch, *rows, K)`, unless a factor's `k_major` or `roles` differ.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnorm.backends.reference.gemm import contracted, gathered_rows, ragged_product
from jaxnorm.backends.reference.tangents import refuse_fp8_gradient
from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.gemm import Factor, Term


def factor(*arrays: Any, k_major: bool = True) -> Factor:
    """The factor of plain arrays, or of `Quantized` ones that have one spec."""
    if not isinstance(arrays[0], Quantized):
        return Factor(arrays, k_major)
    (spec,) = {array.spec for array in arrays}
    values, scales, unquantized = zip(*((q.values, q.scales, q.unquantized) for q in arrays), strict=True)
    return Factor(values, k_major, spec, scales, unquantized)


def dequantized(term: Term, dtype: DTypeLike = jnp.float32) -> Term:
    """The term with any FP8 factors in `dtype`."""

    def plain(own: Factor) -> Factor:
        if own.fp8 is None:
            return own
        parts = zip(own.values, own.scales, own.unquantized, strict=True)
        return Factor(tuple(Quantized(v, s, u, own.fp8).dequantize(dtype) for v, s, u in parts), own.k_major)

    return Term(*map(plain, term))


def multiply(term: Term, dtype: DTypeLike = jnp.float32, groups: jax.Array | None = None) -> jax.Array:
    a, b = dequantized(term)
    if groups is None:
        left = a.values[0] if a.k_major else jnp.moveaxis(a.values[0], b.batch_rank, -1)
        products = [contracted(left, right, b.axes("k"), b.batch_rank, dtype) for right in b.values]
    else:
        (left,), (k_axis,) = _gathered(a), b.axes("k")
        products = [ragged_product(left, right, groups, a.k_major, k_axis, dtype) for right in _gathered(b)]
    return jnp.stack(products, -1 - len(b.axes("n"))) if len(products) > 1 else products[0]


def _gathered(factor: Factor) -> Sequence[jax.Array]:
    return factor.values if factor.index is None else [gathered_rows(factor.values[0], factor.index)]


def as_matrices(factor: Factor) -> Factor:
    """The factor with one axis of K and one of N. That is a copy if their axes interleave, as for XLA."""
    if not factor.roles:
        return factor
    order, rank = "nk" if factor.k_major else "kn", len(factor.shape)
    axes = [*range(factor.batch_rank), *(rank + axis for role in order for axis in factor.axes(role))]
    stored = dataclasses.replace(factor, index=None)
    shape = (*factor.shape[: factor.batch_rank], *map(stored.extent, order))
    values = tuple(array.transpose(axes).reshape(shape) for array in factor.values)
    return dataclasses.replace(factor, values=values, roles="")


def accumulator_type(terms: Sequence[Term], groups: Any = None) -> Any:
    """The type of the float32 sum, with its sharding."""
    return jax.make_jaxpr(multiply, static_argnums=1)(terms[0], jnp.float32, groups).out_avals[0]


def pullback(term: Term, wanted: Term, dacc: jax.Array) -> Term:
    """The gradients of a term's factors, by two of XLA's GEMMs. In `wanted`, a fixed array is None.

    They run in 16 bits, as for an unfused layer; in float32 they would run at half speed. FP8 factors take
    bfloat16, since the forward's scales do not suit the transposed products.
    """
    plain = dequantized(term, jnp.bfloat16)

    def gradient(side: str) -> Any:
        own = getattr(wanted, side)
        if own.fp8 and jax.tree.leaves((own.values, own.scales)):
            refuse_fp8_gradient()
        if not jax.tree.leaves(own):
            return None
        transposed = jax.linear_transpose(
            lambda varied: multiply(plain._replace(**{side: varied}), plain.a.dtype), getattr(plain, side)
        )
        (found,) = transposed(dacc.astype(plain.a.dtype))
        return dataclasses.replace(own, unquantized=found.values) if own.fp8 else found

    return Term(gradient("a"), gradient("b"))


def sizes(terms: Sequence[Term], groups: Any = None) -> str:
    """As `explain` shows them."""
    a, b = terms[0]
    depths = (f"{b.extent('k')}{' in FP8' if b.fp8 or b.may_cast else ''}" for _, b in terms)
    ragged = "" if groups is None else f", {groups.shape[-1]} groups of {'rows' if a.k_major else 'K'}"
    named = (pair for term in terms for pair in term._asdict().items())
    gathers = "".join(f", gathering {side}" for side, own in named if own.index is not None)
    return f"N = {len(b.values) * b.extent('n')}, K = {' + '.join(depths)}{ragged}{gathers}"
