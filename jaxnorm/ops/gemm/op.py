"""A sum of matrix products with an epilogue, as an op."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.product import MOVES, product_dtype
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall
from jaxnorm.ops.gemm.pinned import PinnedValues
from jaxnorm.ops.gemm.terms import accumulator_type, multiply, pullback, sizes
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.gemm import GemmInputs, Term

CHECKPOINT_NAME = "flex_gemm"
_UNREMARKABLE = {*MOVES.names, "convert_element_type", "optimization_barrier", "reduce_precision"}


def fused_gemm(
    terms: Sequence[Term],
    epilogue: Callable[[jax.Array], Sequence[jax.Array]],
    backend: str,
    term_dtype: str | None = None,
) -> list[jax.Array]:
    """The call that `fuse` makes after every transform. It has `fast_math`, and checks no argument."""
    graph, captured, _ = Graph.closure_converted(epilogue, accumulator_type(terms))
    return Gemm(graph, backend, True, term_dtype).bare(GemmInputs(terms, captured))


@dataclass(frozen=True)
class Gemm(Op):
    """From `GemmInputs` to the list of the epilogue's results."""

    epilogue: Graph
    backend: str
    fast_math: bool = False
    term_dtype: str | None = None  # that of each product, in user's code that goes on to sum in a wider one

    def reference(self, inputs: GemmInputs) -> list[jax.Array]:
        """Where the epilogue starts by rounding the sum, XLA's GEMMs may round the products instead.

        Devices that share K then sum 16-bit parts, as they do for `a @ b`. That needs `fast_math`, as does
        rounding each of several terms.
        """
        terms, dtype = inputs.terms, product_dtype(self.epilogue)
        has_mesh = not all(jax.typeof(array).sharding.mesh.empty for array in jax.tree.leaves(terms))
        may_round = self.fast_math or (len(terms) == 1 and not has_mesh)
        if not (may_round and all(term.a.dtype == dtype for term in terms)):
            dtype = "float32"
        products = (multiply(term, self.term_dtype or dtype).astype(dtype) for term in terms)
        return self.epilogue(functools.reduce(jnp.add, products).astype("float32"), *inputs.captured)

    def describe(self, types: GemmInputs) -> tuple[str, str]:
        names = dict.fromkeys(operation.name for operation in self.epilogue.needed(self.epilogue.outputs))
        steps = ", ".join(name for name in names if name not in _UNREMARKABLE)
        return "flex_gemm", sizes(types.terms) + (steps and f", with {steps}")

    def kernel_call(self, types: GemmInputs, on_mesh: bool) -> GemmKernelCall:
        return GemmKernelCall(types.terms, self.epilogue, self.fast_math, on_mesh)

    def batch(self, inputs: GemmInputs, mapped: GemmInputs, broadcast: Broadcast) -> tuple[Op, GemmInputs]:
        """The mapped axis becomes one more leading axis of each `a`, and of each `b` only if it must."""

        def with_axis(factor: Any, has_axis: Any) -> Any:
            return jax.tree.map(lambda array, has: array if has else broadcast(array), factor, has_axis)

        pairs = list(zip(inputs.terms, mapped.terms, strict=True))
        is_shared = all(
            a.k_major and not b.batch_rank and not any(jax.tree.leaves(has.b)) for (a, b), has in pairs
        )
        terms = varying_alike(
            [Term(with_axis(a, has.a), b if is_shared else with_axis(b, has.b)) for (a, b), has in pairs]
        )
        epilogue = self.epilogue.mapped([accumulator_type(terms), *inputs.captured], [True, *mapped.captured])
        return dataclasses.replace(self, epilogue=epilogue), GemmInputs(terms, inputs.captured)

    def forward(self, inputs: GemmInputs, wanted: GemmInputs) -> tuple[Any, Any]:
        """The kernel stores the sum too, in 16 bits if the epilogue rounds it first anyway.

        It also stores the epilogue's pinned values. Under `jit`, what the gradient does not read is dropped.
        """
        dtype, epilogue = product_dtype(self.epilogue), PinnedValues(self.epilogue).with_results
        saving = self._with_epilogue(lambda acc, *rest: [acc.astype(dtype), *epilogue(acc, *rest)])
        (acc, *results), count = saving(inputs), len(self.epilogue.outputs)
        stored = [checkpoint_name(array, CHECKPOINT_NAME) for array in (acc, *results[count:])]
        return results[:count], (stored, inputs)

    def backward(self, saved: Any, cotangents: Sequence[Any], wanted: GemmInputs) -> GemmInputs:
        """The epilogue's own derivative, and then each term's."""
        (acc, *pinned), (terms, captured) = saved
        free = [0, *(1 + i for i, aval in enumerate(wanted.captured) if aval is not None)]
        epilogue, inputs = PinnedValues(self.epilogue).replayed(), [acc.astype("float32"), *captured, *pinned]
        dacc, *dcaptured = epilogue.pullback(inputs, free, cotangents)[: 1 + len(captured)]
        dterms = [pullback(term, own, dacc) for term, own in zip(terms, wanted.terms, strict=True)]
        return GemmInputs(dterms, dcaptured)

    def pruned(self, used: Sequence[bool], types: GemmInputs) -> Op:
        return self._with_epilogue(lambda *inputs: list(compress(self.epilogue(*inputs), used)))

    def _with_epilogue(self, function: Any) -> "Gemm":
        return dataclasses.replace(self, epilogue=Graph(function, *self.epilogue.jaxpr.in_avals))
