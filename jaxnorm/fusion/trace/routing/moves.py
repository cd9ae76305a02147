"""Replaces the gathers and scatters that follow an `argsort` with `dispatch` and `combine`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Atom, Body, has_types, is_by_rows, replacement, size, traced, type_of
from jaxnorm.fusion.dispatch import combine, combine_p, dispatch, inverted
from jaxnorm.fusion.trace.routing.indices import Indices, Permutation
from jaxnorm.jax_internals import (
    BROADCASTS,
    CASTS,
    CUSTOM_VJPS,
    bind,
    body_of,
    is_plain_call,
    is_pure,
    is_reshape,
)
from jaxnorm.sharding import partitions
from jaxnorm.spec.program import HALF_TYPES


def with_dispatches(body: Body) -> Body:
    indices = Indices(body)
    found = (_rewritten(eqn, body, indices) for eqn in body.eqns)
    return body.pruned([eqn for eqn in found if eqn]).inlined(is_plain_call)


def with_summing_combines(body: Body) -> Body:
    return body.pruned([found for eqn in body.eqns if (found := _summed(eqn, body))]).inlined(is_plain_call)


def is_whole(atom: Atom) -> bool:
    """Whether an array has a fixed shape, and no Explicit axis in its type."""
    aval = type_of(atom)
    spec, is_fixed = aval.sharding.spec, all(isinstance(extent, int) and extent for extent in aval.shape)
    return is_fixed and not (any(partitions(aval)) or spec.reduced or spec.unreduced)


def _rewritten(eqn: JaxprEqn, body: Body, indices: Indices) -> JaxprEqn | None:
    is_move = eqn.primitive in (lax.gather_p, lax.scatter_add_p, lax.scatter_p) and is_by_rows(eqn)
    if not (is_move or eqn in CUSTOM_VJPS) or not all(map(is_whole, (*eqn.invars, *eqn.outvars))):
        return None
    floats = [atom for atom in eqn.invars if jnp.issubdtype(type_of(atom).dtype, jnp.floating)]
    if not floats or type_of(floats[0]).dtype.itemsize < 2:
        return None
    if not is_move:
        permutation = (
            _of_custom_rule(eqn, floats[0], indices) if len(floats) == len(eqn.outvars) == 1 else None
        )
        return permutation and _gathered(eqn, floats[0], permutation, 1, body)
    k, rest = divmod(size(eqn.invars[1]), size(eqn.invars[0], [0]))
    if rest or not k or not (permutation := indices.permutation(eqn.invars[1], k)):
        return None
    if eqn.primitive is lax.gather_p:
        return _gathered(eqn, eqn.invars[0], permutation, k, body)
    sets_each_once = k == 1 and eqn.params["update_jaxpr"] is None  # `.at[].apply` is a `scatter` too.
    return _scattered(eqn, permutation, k) if eqn.primitive is lax.scatter_add_p or sets_each_once else None


def _gathered(eqn: JaxprEqn, source: Atom, by: Permutation, k: int, body: Body) -> JaxprEqn | None:
    tokens, repeats = _before_repeat(source, body)
    return _in_place_of(eqn, lambda x, order: _moved(dispatch, x, order, by, k * repeats), [tokens, by.order])


def _scattered(eqn: JaxprEqn, by: Permutation, k: int) -> JaxprEqn | None:
    def scattered(start: jax.Array, rows: jax.Array, order: jax.Array) -> jax.Array:
        total = _moved(combine, rows.reshape(-1, *start.shape[1:]), order, by, k)
        return start + total if eqn.primitive is lax.scatter_add_p else total

    return _in_place_of(eqn, scattered, [*eqn.invars[::2], by.order])


def _moved(move: Any, array: jax.Array, order: jax.Array, by: Permutation, k: int) -> jax.Array:
    if by.is_inverse and k == 1:
        return (combine if move is dispatch else dispatch)(array, order)
    return move(array, inverted(order) if by.is_inverse else order, k)


def _summed(eqn: JaxprEqn, body: Body) -> JaxprEqn | None:
    """One combine that replaces a combine, the sum over each token's rows, and any cast to float32."""
    if eqn.primitive is combine_p:
        source, k = eqn, eqn.params["k"]
    elif eqn.primitive is lax.reduce_sum_p:
        copies, source = type_of(eqn.invars[0]), body.maker_of(_unwidened(eqn.invars[0], body))
        if not source or source.primitive is not combine_p or source.params["k"] != 1:
            return None
        if (
            tuple(eqn.params["axes"]) != (copies.ndim - 2,)
            or type_of(source.invars[0]).shape[1:] != copies.shape[-1:]
        ):
            return None
        k = copies.shape[-2]
    else:
        return None

    def summed(rows: jax.Array, order: jax.Array) -> jax.Array:
        return combine(rows.reshape(type_of(source.invars[0]).shape), order, k, type_of(eqn.outvars[0]).dtype)

    return (
        _in_place_of(eqn, summed, [_unwidened(source.invars[0], body), source.invars[1]]) if k > 1 else None
    )


def _unwidened(atom: Atom, body: Body) -> Atom:
    """The array before any reshapes, and any casts from 16 bits to float32."""
    maker = body.maker_of(atom)
    is_widening = (
        maker
        and maker in CASTS
        and type_of(atom).dtype == jnp.float32
        and type_of(maker.invars[0]).dtype.name in HALF_TYPES
    )
    return _unwidened(maker.invars[0], body) if is_widening or is_reshape(maker) else atom


def _in_place_of(eqn: JaxprEqn, function: Any, invars: Sequence[Atom]) -> JaxprEqn | None:
    if not all(map(is_whole, (*invars, *eqn.outvars))):
        return None
    result = type_of(eqn.outvars[0])
    closed = traced(lambda *arrays: [function(*arrays).reshape(result.shape)], invars, eqn)
    varies_alike = closed.out_avals[0].manual_axis_type == result.manual_axis_type
    is_alike = varies_alike and has_types(closed.out_avals, eqn.outvars)
    return replacement(closed, invars, eqn.outvars, eqn) if is_alike else None


def _before_repeat(rows: Atom, body: Body) -> tuple[Atom, int]:
    """The `tokens` and the `k` of `jnp.repeat(tokens, k, axis=0)`."""
    reshape = body.maker_of(rows)
    if is_reshape(reshape):
        spread = body.maker_of(reshape.invars[0])
        if spread and spread in BROADCASTS and type_of(spread.outvars[0]).ndim > 1:
            (tokens, *_), (count, k, *row) = spread.invars, type_of(spread.outvars[0]).shape
            is_new_axis = tuple(spread.params["broadcast_dimensions"]) == (0, *range(2, 2 + len(row)))
            if is_new_axis and (type_of(tokens).shape, type_of(rows).shape) == (
                (count, *row),
                (count * k, *row),
            ):
                return tokens, k
    return rows, 1


def _of_custom_rule(call: JaxprEqn, rows: Atom, indices: Indices) -> Permutation | None:
    """The permutation of a `custom_vjp` that only gathers, and whose backward rule only gathers back."""
    position, own = call.invars.index(rows), body_of(call)

    def gathers(closed: Any, sources: Sequence[int]) -> list[Permutation | None]:
        """For each result, by which permutation it is gathered from the input at that position."""
        inner = Body.of(closed).inlined(is_inlined)
        given = {var: indices.lookup(atom) for var, atom in zip(inner.invars, call.invars, strict=False)}
        found, is_plain = Indices(inner, given), all(map(is_pure, inner.eqns))
        return [
            found.permutation(eqn.invars[1], 1)
            if is_plain and eqn and eqn.primitive is lax.gather_p and is_by_rows(eqn)
            and eqn.invars[0] is inner.invars[source] and has_types([type_of(rows)], eqn.outvars)
            else None
            for eqn, source in zip(map(inner.maker_of, inner.outvars), sources, strict=True)
        ]  # fmt: skip

    def is_inlined(eqn: JaxprEqn) -> bool:
        """The rules often call the function itself."""
        is_itself = eqn in CUSTOM_VJPS and _origin(body_of(eqn)) == _origin(own)
        return is_itself or is_plain_call(eqn)

    def both_rules(*operands: Any) -> list[jax.Array]:
        before, (array, *after, cotangent) = operands[:position], operands[position:]
        result, pullback = jax.vjp(lambda array: bind(call, [*before, array, *after])[0], array)
        return [result, *pullback(cotangent)]

    (permutation,) = gathers(own, [position])
    if permutation is None or not any(
        found and found.permutation and found.permutation.order is permutation.order
        for found in map(indices.lookup, call.invars)
    ):  # The order must exist outside the call.
        return None
    try:
        rules = traced(both_rules, [*call.invars, *call.outvars], call)
    except Exception:  # The rules are the user's code, and may fail where no gradient is taken.
        return None
    return permutation if gathers(rules, [position, -1]) == [permutation, permutation.inverse()] else None


def _origin(closed: Any) -> str:
    return closed.jaxpr.debug_info.func_src_info
