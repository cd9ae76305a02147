"""A linear layer's parameters."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxnorm.ops.fold.steps import dot, row, sharded_like, wide
from jaxnorm.sharding import explicit_sharding, partitions, with_partitions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """`x @ kernel + bias`. Wherever one is expected, a bare matrix stands for one with no bias."""

    kernel: Any
    bias: Any = None

    def meeting(self, axis: int, *splits: Any) -> "Linear":
        """With `axis` of the kernel gathered, if an Explicit mesh splits it unlike the first of `splits`.

        Those are the `PartitionSpec` entries of the arrays that share the axis. None suits any other.
        """
        own = list(partitions(self.kernel))
        if own[axis] == next(filter(None, splits), own[axis]):
            return self
        own[axis] = None
        return Linear(with_partitions(self.kernel, tuple(own)), self.bias)

    def biased(self, acc: jax.Array) -> jax.Array:
        return acc if self.bias is None else acc + row(self.bias, acc)

    def apply(self, x: jax.Array) -> jax.Array:
        return self.biased(wide(dot(x, self.kernel))).astype(x.dtype)

    def gradient(self, x: jax.Array, cotangent: jax.Array) -> "Linear":
        # XLA would merge the GEMMs that share an `x`, by copying their cotangents into one array.
        x, cotangent = lax.optimization_barrier((x, cotangent))
        # Not by transposing `dot`: that ends in a transpose, with which XLA's CPU back end sums in bfloat16.
        rows = tuple(range(x.ndim - 1))
        out_sharding = explicit_sharding(partitions(self.kernel), self.kernel, x, cotangent)
        dkernel = lax.dot_general(x, cotangent, ((rows, rows), ((), ())), out_sharding=out_sharding)
        if self.bias is None:
            return Linear(dkernel)
        return Linear(dkernel, sharded_like(wide(cotangent).sum(rows).astype(self.bias.dtype), self.bias))


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def linears(tree: Any) -> list[Linear]:
    return list(filter(is_linear, jax.tree.leaves(tree, is_leaf=is_linear)))
