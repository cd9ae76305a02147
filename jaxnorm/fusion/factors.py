"""Sees a `dot_general` as the product of an `(..., K)` array and a matrix, which is what the kernel takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.fusion.body import type_of
from jaxnorm.sharding import partitions


class Factors(NamedTuple):
    """The axes of the two operands, in the kernel's terms. `a` gives the rows and `b` the columns."""

    is_swapped: bool  # whether `a` is the right operand
    rows: tuple[int, ...]
    a_contracted: tuple[int, ...]
    cols: tuple[int, ...]
    b_contracted: tuple[int, ...]

    @classmethod
    def of(cls, dot: JaxprEqn, readers: Sequence[JaxprEqn]) -> "Factors":
        """`jnp.einsum` may put the weight on the left and transpose the product. Then the operands swap."""
        contracted, batch = dot.params["dimension_numbers"]
        free = [
            tuple(axis for axis in range(type_of(operand).ndim) if axis not in (*axes, *shared))
            for operand, axes, shared in zip(dot.invars, contracted, batch, strict=True)
        ]
        is_transposed = len(readers) == 1 and readers[0].primitive.name == "transpose"
        is_swapped = is_transposed and not batch[0] and readers[0].params["permutation"][-1] < len(free[0])
        a, b = (1, 0) if is_swapped else (0, 1)
        pairs = sorted(zip(contracted[a], contracted[b], strict=True))
        return cls(is_swapped, free[a], tuple(i for i, _ in pairs), free[b], tuple(j for _, j in pairs))

    @property
    def transpose_b(self) -> bool:
        return max(self.cols, default=-1) < min(self.b_contracted)

    def describe(self, dot: JaxprEqn) -> tuple[Any, str]:
        """The type of `a` and the product's sizes, for `explain`."""
        a, b = map(type_of, self._ordered(dot.invars))
        n, k = (math.prod(b.shape[axis] for axis in axes) for axes in (self.cols, self.b_contracted))
        return a, f"N = {n}, K = {k}"

    def why_not(self, dot: JaxprEqn) -> str | None:
        a, b = (operand.aval for operand in self._ordered(dot.invars))
        if self.rows and max(self.a_contracted) < min(self.rows):
            return (
                "it sums over the rows, as a weight's gradient does, and the kernel sums over the last axis"
            )
        merged = ((a, self.a_contracted), (b, self.b_contracted), (b, self.cols))
        if any(partitions(aval)[axis] for aval, axes in merged for axis in axes[1:]):
            return "the inner one of two axes that the kernel would merge is sharded"
        return None

    def matrices(self, operands: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Mostly these are reshapes. Where the axes interleave, XLA's own GEMM needs the copy too."""
        a, b = self._ordered(operands)
        b_axes = (self.cols, self.b_contracted) if self.transpose_b else (self.b_contracted, self.cols)
        return _merged(a, [*((axis,) for axis in self.rows), self.a_contracted]), _merged(b, b_axes)

    def product(self, acc: jax.Array, result_type: Any) -> jax.Array:
        """The `dot_general`'s own result, from the kernel's accumulator."""
        order = list(range(result_type.ndim))
        if self.is_swapped:
            order = order[len(self.cols) :] + order[: len(self.cols)]
        product = acc.astype(result_type.dtype).reshape([result_type.shape[axis] for axis in order])
        return lax.transpose(product, [order.index(axis) for axis in range(len(order))])

    def _ordered(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[::-1] if self.is_swapped else operands


def _merged(array: jax.Array, groups: Sequence[Sequence[int]]) -> jax.Array:
    """The array with one axis for each group of its axes."""
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return lax.transpose(array, [axis for group in groups for axis in group]).reshape(shape)
