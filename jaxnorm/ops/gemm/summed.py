"""A sum of matrix products as one GEMM, whose accumulator goes on from each product to the next.

`fuse` calls it for a cotangent such as `dq @ wq.T + dk @ wk.T + dv @ wv.T`. Nothing is concatenated.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm.backends.base import Backend
from jaxnorm.backends.reference.gemm import product, product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.kernel_call import Launch, Shard
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall


class Term(NamedTuple):
    a: Any  # (..., K), where each term has its own K
    b: Any  # (K, N), or (N, K) if transposed


@dataclass(frozen=True)
class SummedGemm(Op):
    """From a list of `Term`s to a list that holds their sum.

    The reference rounds each product to `product_dtype` and adds in `dtype`, as the user's code did. Where
    K is sharded, XLA then sends the same partial sums as without jaxnorm.
    """

    transpose_b: bool
    product_dtype: str
    dtype: str
    backend: str

    def reference(self, inputs: Sequence[Term]) -> list[jax.Array]:
        products = (product(*term, self.transpose_b, self.product_dtype) for term in inputs)
        return [functools.reduce(jnp.add, (array.astype(self.dtype) for array in products))]

    def describe(self, types: Sequence[Term]) -> tuple[str, str]:
        n, depths = types[0].b.shape[0 if self.transpose_b else 1], (str(a.shape[-1]) for a, _ in types)
        return "flex_gemm", f"N = {n}, K = {' + '.join(depths)}"

    def kernel_call(self, types: Sequence[Term], on_mesh: bool) -> GemmKernelCall:
        cast = Graph(lambda acc: [acc.astype(self.dtype)], product_type(*types[0], self.transpose_b))
        return SummedKernelCall(types, cast, self.transpose_b, on_mesh)

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> None:
        """`fuse` makes this op only after every transform."""


class SummedKernelCall(GemmKernelCall):
    """The operands are `a` and `b` of each term in turn."""

    def __init__(self, terms: Sequence[Term], cast: Graph, transpose_b: bool, on_mesh: bool) -> None:
        super().__init__(*terms[0], cast, transpose_b, True, on_mesh)
        others = [GemmKernelCall(*term, cast, transpose_b, True, on_mesh) for term in terms[1:]]
        self.operands = [buffer for call in (self, *others) for buffer in call.operands]

    def before(self, inputs: Sequence[Term]) -> list[jax.Array]:
        pairs = zip(jax.tree.leaves(inputs), self.operands, strict=True)
        return [factor.reshape(buffer.shape) for factor, buffer in pairs]

    def local(self, backend: Backend, shard: Shard) -> Launch:
        depths = [a.shape[-1] for a in shard.operands[::2]]
        if any(k % 8 for k in depths):
            raise Unsupported(f"TMA needs each K to be a multiple of 8, got {depths}")
        first = self._gemm_call(shard._replace(operands=shard.operands[:2]))
        call = dataclasses.replace(first, k=sum(depths), terms=len(depths))
        return self._launch(backend, call, shard, [s for k in depths for s in self._factor_shapes(call, k)])

    def _known(self, inputs: Any) -> dict[Any, Any]:
        return {}
