"""A linear layer's parameters."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxnorm.ops.fold.arrays import broadcastable, sharded_like, to_float32
from jaxnorm.ops.fold.kernels import Kernels
from jaxnorm.sharding import explicit_sharding, partitions, with_partitions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """`x @ kernel + bias`. Wherever one is expected, a bare matrix stands for one with no bias."""

    kernel: Any
    bias: Any = None

    def gathered_to_match(self, axis: int, *splits: Any) -> "Linear":
        """Gathers `axis` of the kernel if an Explicit mesh shards it unlike the arrays that it will meet.

        `splits` are their `PartitionSpec` entries for that axis. The first that is sharded decides.
        """
        own = list(partitions(self.kernel))
        if own[axis] == next(filter(None, splits), own[axis]):
            return self
        own[axis] = None
        return Linear(with_partitions(self.kernel, tuple(own)), self.bias)

    def biased(self, acc: jax.Array) -> jax.Array:
        return acc if self.bias is None else acc + broadcastable(to_float32(self.bias), acc)

    def apply(self, x: jax.Array, kernels: Kernels) -> jax.Array:
        return self.biased(to_float32(kernels.dot(x, self.kernel))).astype(x.dtype)

    def gradient(self, x: jax.Array, cotangent: jax.Array) -> "Linear":
        # XLA would merge the GEMMs that share an `x`, by copying their cotangents into one array.
        x, cotangent = lax.optimization_barrier((x, cotangent))
        # JAX's own rule would end in a transpose, and XLA's CPU back end then sums in bfloat16.
        rows = tuple(range(x.ndim - 1))
        out_sharding = explicit_sharding(partitions(self.kernel), self.kernel, x, cotangent)
        dkernel = lax.dot_general(x, cotangent, ((rows, rows), ((), ())), out_sharding=out_sharding)
        if self.bias is None:
            return Linear(dkernel)
        return Linear(
            dkernel, sharded_like(to_float32(cotangent).sum(rows).astype(self.bias.dtype), self.bias)
        )


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def linears(tree: Any) -> list[Linear]:
    return list(filter(is_linear, jax.tree.leaves(tree, is_leaf=is_linear)))
