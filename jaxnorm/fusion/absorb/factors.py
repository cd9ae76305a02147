"""Sees a `dot_general` as the product of an `(..., K)` array and a matrix, which is what the kernel takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, size, type_of
from jaxnorm.fusion.fp8 import is_permitted
from jaxnorm.fusion.precision import factor_dtype
from jaxnorm.jax_internals import DOTS, TRANSPOSES, annotation
from jaxnorm.spec.gemm import Factor, Term
from jaxnorm.spec.work import DotWork

_HALF_TYPES = (jnp.bfloat16, jnp.float16)
_THIN = 4
_MIXED_PRECISION = 'if bfloat16 factors will do, set jax.default_matmul_precision("BF16_BF16_F32")'


class Factors(NamedTuple):
    """The axes of the two operands, in the kernel's terms. `a` gives the rows and `b` the columns."""

    is_swapped: bool  # whether `a` is the right operand
    a_batch: tuple[int, ...]
    b_batch: tuple[int, ...]
    rows: tuple[int, ...]
    a_contracted: tuple[int, ...]
    cols: tuple[int, ...]
    b_contracted: tuple[int, ...]
    may_cast: bool  # to FP8

    @classmethod
    def of(cls, dot: JaxprEqn, readers: Sequence[JaxprEqn]) -> "Factors":
        """`jnp.einsum` may put the weight on the left and transpose the product. Then the operands swap."""
        contracted, batch = dot.params["dimension_numbers"]
        free = [
            tuple(axis for axis in range(type_of(operand).ndim) if axis not in (*axes, *shared))
            for operand, axes, shared in zip(dot.invars, contracted, batch, strict=True)
        ]
        is_transposed = len(readers) == 1 and readers[0] in TRANSPOSES
        is_swapped = is_transposed and not batch[0] and readers[0].params["permutation"][-1] < len(free[0])
        a, b = (1, 0) if is_swapped else (0, 1)
        pairs = sorted(zip(contracted[a], contracted[b], strict=True))
        a_contracted, b_contracted = zip(*pairs, strict=True)
        return cls(
            is_swapped, batch[a], batch[b], free[a], a_contracted, free[b], b_contracted, is_permitted(dot)
        )

    @property
    def transpose_b(self) -> bool:
        return max(self.cols, default=-1) < min(self.b_contracted)

    def a(self, dot: JaxprEqn) -> Any:
        return self._ordered(dot.invars)[0]

    def k(self, dot: JaxprEqn) -> int:
        return size(self.a(dot), self.a_contracted)

    def row_count(self, dot: JaxprEqn) -> int:
        return size(self.a(dot), self.rows)

    def sizes(self, dot: JaxprEqn) -> str:
        """As `explain` shows them."""
        shape = type_of(self._ordered(dot.invars)[1]).shape
        n, k = (math.prod(shape[axis] for axis in axes) for axes in (self.cols, self.b_contracted))
        return f"N = {n}, K = {k}"

    def work(self, dot: JaxprEqn, shares_input: bool = False) -> DotWork:
        elements = sum(type_of(atom).size for atom in (*dot.invars, *dot.outvars))
        return DotWork(elements, self.row_count(dot), shares_input)

    def why_not(self) -> str | None:
        # A weight's gradient in FP8 has its own scales, even if attention has moved the cotangent's axes.
        if self.rows and (min if self.may_cast else max)(self.a_contracted) < min(self.rows):
            return (
                "it sums over the rows, as a weight's gradient does, and the kernel sums over the last axis"
            )
        return None

    def term(self, *products: Sequence[jax.Array]) -> Term:
        """From the operands of one product, or of a pair that shares `a`."""
        (a, *_), weights = zip(*map(self._ordered, products), strict=True)
        a = lax.transpose(a, (*self.a_batch, *self.rows, *self.a_contracted))
        own = sorted((*self.cols, *self.b_contracted))
        roles = "".join("n" if axis in self.cols else "k" for axis in own)
        remaining = {
            "n": iter(self.cols),
            "k": iter(self.b_contracted),
        }  # K's axes must be in the order of a's
        order = (*self.b_batch, *(next(remaining[role]) for role in roles))
        weights = tuple(lax.transpose(weight, order) for weight in weights)
        if not self.cols:
            weights, roles = tuple(jnp.expand_dims(w, len(self.b_batch)) for w in weights), f"n{roles}"
        left = Factor((a,), roles="k" * len(self.a_contracted))
        return Term(left, Factor(weights, self.transpose_b, roles=roles, may_cast=self.may_cast))

    def product(self, acc: jax.Array, result_type: Any) -> jax.Array:
        """The `dot_general`'s own result, from the kernel's accumulator."""
        order = list(range(result_type.ndim))
        if self.is_swapped:
            order = order[len(self.cols) :] + order[: len(self.cols)]
        product = acc.astype(result_type.dtype).reshape([result_type.shape[axis] for axis in order])
        return lax.transpose(product, [order.index(axis) for axis in range(len(order))])

    def _ordered(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[::-1] if self.is_swapped else operands


def why_not_kernel(dot: JaxprEqn) -> str | None:
    _, (batch, _) = dot.params["dimension_numbers"]
    if tuple(batch) != tuple(range(len(batch))):
        return "its batch axes are not the first ones, as in attention"
    if len(batch) > 1 and factor_dtype(dot):
        return "it is a product over examples and heads, whose factors XLA casts while it transposes them"
    return why_not_operands(dot)


def why_not_operands(dot: JaxprEqn) -> str | None:
    a, b = map(type_of, dot.invars[:2])
    # Every `lax.Precision` multiplies 16-bit factors exactly and sums in float32, as the kernel does.
    if isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "its precision names an algorithm"
    if a.dtype != b.dtype or a.dtype not in _HALF_TYPES:
        reason = f"the GEMM kernel takes two bfloat16 or two float16 factors, not {a.dtype} and {b.dtype}"
        may_round = {a.dtype.name, b.dtype.name} <= {"float32", "bfloat16"} and not dot.params["precision"]
        return f"{reason}; {_MIXED_PRECISION}" if may_round and is_plain_gemm(dot) else reason
    if type_of(dot.outvars[0]).dtype not in (a.dtype, jnp.float32):
        return f"its result is {type_of(dot.outvars[0]).dtype}"
    if not all(isinstance(operand, Var) for operand in dot.invars):
        return "a factor is a constant"
    return None


def fits_kernel(eqn: JaxprEqn) -> bool:
    return is_gemm(eqn) and why_not_kernel(eqn) is None


def is_gemm(eqn: JaxprEqn) -> bool:
    """A `dot_general` that contracts no axis is only a product of elements."""
    return eqn in DOTS and bool(eqn.params["dimension_numbers"][0][0])


def is_plain_gemm(eqn: JaxprEqn) -> bool:
    """A GEMM with no batch axes, such as a layer's."""
    return is_gemm(eqn) and not eqn.params["dimension_numbers"][1][0]


def is_thin(dot: JaxprEqn) -> bool:
    """Whether the left factor is much smaller than the product, as an adapter's is."""
    return size(dot.invars[0]) * _THIN <= size(dot.outvars[0])


def without_transposes(body: Body) -> Body:
    """`x @ w.T` as a product that reads `w`. XLA does the same for its own GEMMs, to save a copy."""
    eqns = [_reading_in_place(eqn, body) if fits_kernel(eqn) else eqn for eqn in body.eqns]
    return body.replace(eqns=eqns).pruned()


def _reading_in_place(dot: JaxprEqn, body: Body) -> JaxprEqn:
    operands, (contracted, batch) = list(dot.invars), map(list, dot.params["dimension_numbers"])
    for i, operand in enumerate(operands):
        if (maker := body.maker_of(operand)) and maker in TRANSPOSES and not annotation(maker):
            source = maker.params["permutation"]
            free = [axis for j, axis in enumerate(source) if j not in (*contracted[i], *batch[i])]
            if free == sorted(free):  # Otherwise the product's axes would change places.
                operands[i] = maker.invars[0]
                contracted[i], batch[i] = (tuple(source[j] for j in axes[i]) for axes in (contracted, batch))
    return dot.replace(operands, params=dot.params | {"dimension_numbers": (tuple(contracted), tuple(batch))})
