"""One input times two weights as one GEMM, whose product holds the two results side by side.

`fuse` calls it for gate and up. Each tile takes half of its columns from either weight, so the weights are
never concatenated.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.reference.gemm import product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.kernel_call import Buffer, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm.axes import Epilogue
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall
from jaxnorm.ops.gemm.op import Gemm, GemmInputs


def paired_gemm(
    a: jax.Array, pair: Sequence[jax.Array], epilogue: Epilogue, transpose_b: bool, backend: str
) -> list[jax.Array]:
    """`flex_gemm` of the concatenated pair, with `fast_math`, on one device and after any transform."""
    acc = product_type(a, _joined_type(pair, transpose_b), transpose_b)
    graph, captured, _ = Graph.closure_converted(epilogue, acc)
    return PairedGemm(graph, transpose_b, backend, fast_math=True).bare(GemmInputs(a, pair, captured))


@dataclass(frozen=True)
class PairedGemm(Gemm):
    """Its `b` is a pair of arrays."""

    def reference(self, inputs: GemmInputs) -> list[jax.Array]:
        return super().reference(inputs._replace(b=_joined(inputs.b, self.transpose_b)))

    def describe(self, types: GemmInputs) -> tuple[str, str]:
        return super().describe(types._replace(b=_joined_type(types.b, self.transpose_b)))

    def kernel_call(self, types: GemmInputs, on_mesh: bool) -> GemmKernelCall:
        return PairedKernelCall(types.a, types.b, self.epilogue, self.transpose_b, self.fast_math)


class PairedKernelCall(GemmKernelCall):
    """The two weights are the second and third operands."""

    def __init__(self, a: Any, b: Sequence[Any], epilogue: Graph, transpose_b: bool, fast_math: bool) -> None:
        super().__init__(a, _joined_type(b, transpose_b), epilogue, transpose_b, fast_math, on_mesh=False)
        if self._translation.program.halves != 2:
            raise Unsupported("the two products are so narrow that one tile holds both")
        a_buffer, self._both, *rest = self.operands
        half = Buffer(b[0].shape, b[0].dtype, (None,) * b[0].ndim)
        self.operands = [a_buffer, half, half, *rest]

    def before(self, inputs: GemmInputs) -> list[jax.Array]:
        return [inputs.a.reshape(self.operands[0].shape), *inputs.b, *self._loaded(inputs)]

    def local(self, backend: Backend, shard: Shard) -> Launch:
        a, _, _, *rest = shard.operands
        both = Type(self._both.shape, self._both.dtype)
        call = dataclasses.replace(self._gemm_call(shard._replace(operands=[a, both, *rest])), b_arrays=2)
        return self._launch(backend, call, shard, self._factor_shapes(call, call.k))


def _joined(pair: Sequence[jax.Array], transpose_b: bool) -> jax.Array:
    return jnp.concatenate(pair, -2 if transpose_b else -1)


def _joined_type(pair: Sequence[Any], transpose_b: bool) -> Any:
    return jax.make_jaxpr(_joined, static_argnums=1)(pair, transpose_b).out_avals[0]
