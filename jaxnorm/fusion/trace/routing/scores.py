"""Moves the router's scores from after the experts' last product to before it.

A factor for each row commutes with the product: `(h @ w) * s == (h * s) @ w`. The gradient of `s` then needs
`h`, which the backward pass has anyway, and not the experts' results, which are the layer's largest array.
Both the factor and its gradient join the epilogues that make `h` and its gradient.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Atom, Body, replacement, size, traced, type_of
from jaxnorm.fusion.dispatch import TRANSPOSED
from jaxnorm.fusion.trace.routing.moves import is_whole
from jaxnorm.jax_internals import (
    BROADCASTS,
    CASTS,
    CONSTRAINTS,
    DOTS,
    NAMES,
    RAGGED_DOTS,
    Kind,
    bind,
    is_plain_call,
    is_reshape,
)

_KEEP_ROWS = Kind(CASTS, NAMES, CONSTRAINTS)


class Scale(NamedTuple):
    """A factor for each row, after the rows were permuted by each of `moves`."""

    factor: Atom
    moves: tuple[JaxprEqn, ...]
    without: JaxprEqn  # replaces the equation that applied it


def with_early_scores(body: Body) -> Body:
    replacements = []
    for dot in body.eqns:
        if _has_scalable_rows(dot, body) and (scales := list(_scales(dot.outvars[0], body))):
            replacements += [_scaled_first(dot, scales), *(scale.without for scale in scales)]
    return body.pruned(replacements).inlined(is_plain_call) if replacements else body


def _has_scalable_rows(dot: JaxprEqn, body: Body) -> bool:
    """Whether a factor for each row may move from after this ragged dot to before it.

    It may not in float16, where a small factor could make the rows underflow. Nor may it for a product of one
    column, which may itself be such a factor.
    """
    if dot not in RAGGED_DOTS:
        return False
    numbers, rows, maker = (
        dot.params["ragged_dot_dimension_numbers"],
        dot.invars[0],
        body.maker_of(dot.invars[0]),
    )
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    return (
        (tuple(numbers.lhs_ragged_dimensions), tuple(contracted), tuple(batch)) == ((0,), (1,), ())
        and [type_of(atom).ndim for atom in dot.invars] == [2, 3, 1]
        and type_of(rows).dtype == jnp.bfloat16
        and size(dot.outvars[0], [1]) > 1
        and type_of(dot.outvars[0]).dtype in (jnp.bfloat16, jnp.float32)
        and all(map(is_whole, (*dot.invars, *dot.outvars)))
        and bool(maker and is_pointwise(maker) and body.readers_of(rows) == [dot])
    )


def _scales(value: Var, body: Body) -> Iterator[Scale]:
    """Follows the product through the steps that keep each row whole, while nothing else reads it."""
    (rows, width), moves = type_of(value).shape, tuple[JaxprEqn, ...]()

    def for_each_row(atom: Atom) -> Atom | None:
        """The array with one element for each row of `value` that `atom` spreads along the rows, if any."""
        shape, maker = type_of(atom).shape, body.maker_of(atom)
        if shape == (*type_of(value).shape[:-1], 1):
            return atom
        if maker and maker in BROADCASTS and shape == type_of(value).shape:
            source, axes = maker.invars[0], list(maker.params["broadcast_dimensions"])
            spread = math.prod(
                n for n, axis in zip(type_of(source).shape, axes, strict=True) if axis == len(shape) - 1
            )
            return source if axes == sorted(axes) and spread == 1 and size(source) == rows else None
        return None

    while len(readers := body.readers_of(value)) == 1 and value not in body.results:
        (eqn,) = readers
        if len(eqn.outvars) != 1 or not all(map(is_whole, (*eqn.invars, *eqn.outvars))):
            return
        result, others = type_of(eqn.outvars[0]), [atom for atom in eqn.invars if atom is not value]
        if result.dtype not in (jnp.bfloat16, jnp.float32):
            return
        if eqn in DOTS and _is_weighted_sum(eqn, value, others[0]):
            yield Scale(others[0], moves, _instead(eqn, value, lambda y: y.sum(-2, jnp.float32)))
            return
        if (result.size, result.shape[-1:]) != (rows * width, (width,)):
            return
        if eqn.primitive is lax.mul_p and (factor := for_each_row(others[0])):
            yield Scale(factor, moves, _instead(eqn, value, lambda y: y))
        elif eqn.primitive in TRANSPOSED and type_of(value).ndim == 2:
            moves += (eqn,)
        elif eqn.primitive is lax.select_n_p:  # A mask commutes with the factor too.
            if not all(body.constants.number(atom) == 0 for atom in others[1:]):
                return
        elif not (eqn in _KEEP_ROWS or is_reshape(eqn)):
            return
        value = eqn.outvars[0]


def _is_weighted_sum(dot: JaxprEqn, copies: Var, weights: Atom) -> bool:
    """Whether it is `einsum("...kd,...k->...d", copies, weights)`."""
    shape = type_of(copies).shape
    last, leading = (len(shape) - 2,), tuple(range(len(shape) - 2))
    numbers = jax.tree.map(int, dot.params["dimension_numbers"])
    return type_of(weights).shape == shape[:-1] and numbers == ((last, last), (leading, leading))


def _instead(eqn: JaxprEqn, value: Var, function: Callable[[jax.Array], jax.Array]) -> JaxprEqn:
    dtype = type_of(eqn.outvars[0]).dtype
    closed = traced(lambda array: [function(array).astype(dtype)], [value], eqn)
    return replacement(closed, [value], eqn.outvars, eqn)


def _scaled_first(dot: JaxprEqn, scales: list[Scale]) -> JaxprEqn:
    orders = (move.invars[1] for scale in scales for move in scale.moves)
    atoms = [*dot.invars, *(scale.factor for scale in scales), *orders]

    def product(rows: jax.Array, weights: jax.Array, sizes: jax.Array, *rest: jax.Array) -> Any:
        total, values = jnp.ones(len(rows), jnp.float32), dict(zip(map(id, atoms[3:]), rest, strict=True))
        for scale in scales:
            factor = values[id(scale.factor)].ravel().astype(jnp.float32)
            for move in reversed(scale.moves):
                factor = TRANSPOSED[move.primitive].bind(
                    factor, values[id(move.invars[1])], k=1, dtype=factor.dtype
                )
            total *= factor
        # Rows past the last group may hold anything, and must not give their scores a gradient.
        total = jnp.where(jnp.arange(len(rows), dtype=jnp.int32) < sizes.astype(jnp.int32).sum(), total, 0)
        return bind(dot, [(rows.astype(jnp.float32) * total[:, None]).astype(rows.dtype), weights, sizes])

    return replacement(traced(product, atoms, dot), atoms, dot.outvars, dot)
