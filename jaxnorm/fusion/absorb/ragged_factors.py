"""Sees a ragged dot as one of the two forms that the kernel takes, which `spec/gemm.py` describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Body, replacement, traced, type_of
from jaxnorm.errors import Unsupported
from jaxnorm.fusion.absorb.factors import why_not_operands
from jaxnorm.jax_internals import RAGGED_DOTS, TRANSPOSES, bind, is_reshape
from jaxnorm.sharding import partitions
from jaxnorm.spec.gemm import Factor, Term

_NUMBERS = "ragged_dot_dimension_numbers"


class RaggedAxes(NamedTuple):
    """Those of a ragged dot's operands `a` and `b`."""

    ragged: int  # of `a`
    groups: tuple[int, ...]  # of `b`, which has none if the groups cut K, as for the weights' gradient
    batch: Sequence[tuple[int, ...]]
    contracted: Sequence[tuple[int, ...]]
    free: Sequence[tuple[int, ...]]

    @classmethod
    def of(cls, dot: JaxprEqn) -> "RaggedAxes":
        numbers = dot.params[_NUMBERS]
        contracted, batch = ([*map(tuple, pair)] for pair in numbers.dot_dimension_numbers)
        groups = tuple(numbers.rhs_group_dimensions)
        taken = [(*contracted[0], *batch[0]), (*contracted[1], *batch[1], *groups)]
        free = [tuple(i for i in range(type_of(dot.invars[n]).ndim) if i not in taken[n]) for n in (0, 1)]
        return cls(numbers.lhs_ragged_dimensions[0], groups, batch, contracted, free)

    @property
    def cuts_rows(self) -> bool:
        return bool(self.groups)

    def term(self, a: jax.Array, *weights: jax.Array) -> Term:
        """With two `weights`, they lie side by side."""

        def matrices(array: jax.Array, side: int, k_major: bool) -> jax.Array:
            lead = (*self.batch[side], *(self.groups if side else ()))
            parts = (self.free[side], self.contracted[side])[:: 1 if k_major else -1]
            array = lax.transpose(array, (*lead, *parts[0], *parts[1]))
            if len(parts[0]) == len(parts[1]) == 1:
                return array
            if any(partitions(array)):
                raise Unsupported("a sharded factor has several axes of rows, of columns or of K")
            return lax.collapse(lax.collapse(array, len(lead), len(lead) + len(parts[0])), len(lead) + 1)

        k_major = self.cuts_rows and max(self.free[1], default=0) < min(self.contracted[1])
        right = Factor(tuple(matrices(b, 1, k_major) for b in weights), k_major)
        return Term(Factor((matrices(a, 0, self.cuts_rows),), self.cuts_rows), right)

    def product(self, acc: jax.Array, result_type: Any) -> jax.Array:
        """The ragged dot's own result, from the kernel's accumulator."""
        acc = acc if self.cuts_rows else jnp.moveaxis(acc, len(self.batch[0]), 0)
        return acc.astype(result_type.dtype).reshape(result_type.shape)


def why_not(dot: JaxprEqn) -> str | None:
    axes = RaggedAxes.of(dot)
    if (axes.ragged,) != (axes.free if axes.cuts_rows else axes.contracted)[0] or not axes.contracted[0]:
        return "the kernel's groups cut the only axis of the rows, or the only one of K"
    if dot.params["group_offset"] is not None or dot.params.get("reduction_order") is not None:
        return "it has a group_offset or a reduction_order"
    return why_not_operands(dot)


def fits_kernel(eqn: JaxprEqn) -> bool:
    return eqn in RAGGED_DOTS and why_not(eqn) is None


def without_transposes(body: Body) -> Body:
    """Weights that are stored as (E, ..., K) are read in place, and their gradients are written in place."""
    plain = (dot for dot in body.eqns if fits_kernel(dot) and dot.params.get("out_sharding") is None)
    dots = [dot for dot in plain if [type_of(x).ndim for x in dot.invars] in ([2, 3, 1], [2, 2, 1])]
    found = (_reading_in_place(d, body) if RaggedAxes.of(d).cuts_rows else _swapped(d, body) for d in dots)
    return body.pruned([eqn for eqn in found if eqn]).inlined(lambda _: False)


def _reading_in_place(dot: JaxprEqn, body: Body) -> JaxprEqn | None:
    axes, weights = RaggedAxes.of(dot), type_of(dot.invars[1])
    transpose = body.maker_of(dot.invars[1])
    transpose = body.maker_of(transpose.invars[0]) if is_reshape(transpose) else transpose
    if (
        axes.groups != (0,)
        or not _turns(transpose, 1)
        or type_of(transpose.outvars[0]).shape[:2] != weights.shape[:2]
    ):
        return None
    numbers = lax.RaggedDotDimensionNumbers(
        ((axes.contracted[0], axes.free[1]), ((), ())), [axes.ragged], [0]
    )

    def product(a: jax.Array, stored: jax.Array, sizes: jax.Array) -> Any:
        return bind(dot, [a, lax.collapse(stored, 1, stored.ndim - 1), sizes], **{_NUMBERS: numbers})

    invars = [dot.invars[0], transpose.invars[0], dot.invars[2]]
    return replacement(traced(product, invars, dot), invars, dot.outvars, dot)


def _swapped(dot: JaxprEqn, body: Body) -> JaxprEqn | None:
    def only_reader(eqn: JaxprEqn) -> Any:
        readers = body.readers_of(eqn.outvars[0])
        return readers[0] if len(readers) == 1 and eqn.outvars[0] not in body.results else None

    gradient, transpose = type_of(dot.outvars[0]), only_reader(dot)
    transpose = only_reader(transpose) if is_reshape(transpose) else transpose
    if not _turns(transpose, -1) or type_of(transpose.invars[0]).shape[:2] != gradient.shape[:2]:
        return None
    if RaggedAxes.of(dot).contracted != [(0,), (0,)]:
        return None

    def product(a: jax.Array, b: jax.Array, sizes: jax.Array) -> Any:
        return [bind(dot, [b, a, sizes])[0].reshape(type_of(transpose.outvars[0]).shape)]

    return replacement(traced(product, dot.invars, dot), dot.invars, transpose.outvars, dot)


def _turns(eqn: JaxprEqn | None, shift: int) -> bool:
    """Whether it is a transpose that rotates all axes but the first by `shift` places."""
    if eqn is None or eqn not in TRANSPOSES or any(partitions(eqn.invars[0].aval)):
        return False
    first, *others = range(type_of(eqn.invars[0]).ndim)
    return len(others) > 1 and list(eqn.params["permutation"]) == [first, *others[-shift:], *others[:-shift]]
