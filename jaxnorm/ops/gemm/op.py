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
from jaxnorm.core.contexts import inside_derivative
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall
from jaxnorm.ops.gemm.pinned import PinnedValues
from jaxnorm.ops.gemm.terms import accumulator_type, multiply, pullback, sizes
from jaxnorm.sharding import partitions, varying_alike, with_partitions
from jaxnorm.spec.gemm import Factor, GemmInputs, Term

CHECKPOINT_NAME = "flex_gemm"
_UNREMARKABLE = {*MOVES.names, "convert_element_type", "optimization_barrier", "reduce_precision"}


def fused_gemm(
    terms: Sequence[Term],
    epilogue: Callable[[jax.Array], Sequence[jax.Array]],
    backend: str,
    term_dtype: str | None = None,
    groups: jax.Array | None = None,
) -> list[jax.Array]:
    """The call that `fuse` makes after every transform. It has `fast_math`, and checks no argument."""
    graph, captured, _ = Graph.closure_converted(epilogue, accumulator_type(terms, groups))
    return Gemm(graph, backend, True, term_dtype).bare(GemmInputs(terms, captured, groups))


def ragged_gemm(term: Term, groups: jax.Array, dtype: Any, backend: str) -> jax.Array:
    """The product alone. It always has the op's derivative, since JAX cannot transpose a ragged K."""
    graph = Graph(lambda acc: [acc.astype(dtype)], accumulator_type([term], groups))
    with inside_derivative(False):
        return Gemm(graph, backend)(GemmInputs([term], [], groups))[0]


def why_impure(epilogue: Graph) -> str | None:
    """An op may be repeated, split or dropped, so it cannot hold such an epilogue."""
    culprits = ", ".join(sorted({eqn.primitive.name for eqn in epilogue.jaxpr.eqns if eqn.effects}))
    return f"the epilogue has side effects or collectives ({culprits})" if culprits else None


@dataclass(frozen=True)
class Gemm(Op):
    """From `GemmInputs` to the list of the epilogue's results."""

    epilogue: Graph
    backend: str
    fast_math: bool = False
    term_dtype: str | None = None  # that of each product, in user's code that goes on to sum in a wider one

    @property
    def why_no_kernel(self) -> str | None:  # type: ignore[override]
        return "backend='reference' was asked for" if self.backend == "reference" else None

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
        products = (multiply(term, self.term_dtype or dtype, inputs.groups).astype(dtype) for term in terms)
        return self.epilogue(functools.reduce(jnp.add, products).astype("float32"), *inputs.captured)

    def describe(self, types: GemmInputs) -> tuple[str, str]:
        names = dict.fromkeys(operation.name for operation in self.epilogue.needed(self.epilogue.outputs))
        steps = ", ".join(name for name in names if name not in _UNREMARKABLE)
        return "flex_gemm", sizes(types.terms, types.groups) + (steps and f", with {steps}")

    def describe_reference(self, types: GemmInputs) -> tuple[str, str]:
        """Only the kernel casts 16-bit factors to FP8."""
        terms = [Term(a, dataclasses.replace(b, may_cast=False)) for a, b in types.terms]
        return self.describe(types._replace(terms=terms))

    def kernel_call(self, types: GemmInputs, on_mesh: bool) -> GemmKernelCall:
        return GemmKernelCall(types, self.epilogue, self.fast_math, on_mesh)

    def batch(self, inputs: GemmInputs, mapped: GemmInputs, broadcast: Broadcast) -> tuple[Op, GemmInputs]:
        """The mapped axis becomes one more leading axis of each `a`, and of each `b` only if it must."""

        def with_axis(factor: Any, has_axis: Any) -> Any:
            return jax.tree.map(lambda array, has: array if has else broadcast(array), factor, has_axis)

        pairs = list(zip(inputs.terms, mapped.terms, strict=True))
        is_shared = all(
            a.k_major and not b.batch_rank and not any(jax.tree.leaves(has.b)) for (a, b), has in pairs
        )
        terms = [Term(with_axis(a, has.a), b if is_shared else with_axis(b, has.b)) for (a, b), has in pairs]
        terms, groups = varying_alike((terms, with_axis(inputs.groups, mapped.groups)))
        types = [accumulator_type(terms, groups), *inputs.captured]
        epilogue = self.epilogue.mapped(types, [True, *mapped.captured])
        return dataclasses.replace(self, epilogue=epilogue), GemmInputs(terms, inputs.captured, groups)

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
        (acc, *pinned), (terms, captured, groups) = saved
        free = [0, *(1 + i for i, aval in enumerate(wanted.captured) if aval is not None)]
        epilogue, inputs = PinnedValues(self.epilogue).replayed(), [acc.astype("float32"), *captured, *pinned]
        dacc, *dcaptured = epilogue.pullback(inputs, free, cotangents)[: 1 + len(captured)]
        of_term = pullback if groups is None else functools.partial(self._ragged_pullback, groups)
        dterms = [of_term(term, own, dacc) for term, own in zip(terms, wanted.terms, strict=True)]
        return GemmInputs(dterms, dcaptured)

    def pruned(self, used: Sequence[bool], types: GemmInputs) -> Op:
        return self._with_epilogue(lambda *inputs: list(compress(self.epilogue(*inputs), used)))

    def _ragged_pullback(self, groups: jax.Array, term: Term, wanted: Term, dacc: jax.Array) -> Term:
        """Each gradient of a ragged product is one too. Only `fuse` makes pairs, after all derivatives."""
        (a,), (b,), dy = term.a.values, term.b.values, dacc.astype(term.a.dtype)

        def over_rows(left: jax.Array, right: jax.Array, k_major: bool) -> Term:
            return Term(Factor((left,)), Factor((right,), k_major))

        def over_k(left: jax.Array, right: jax.Array) -> Term:
            return Term(Factor((left,), False), Factor((right,), False))

        def gradient(own: Factor, is_wanted: Factor, product: Term) -> Any:
            if not jax.tree.leaves(is_wanted):
                return None
            found = ragged_gemm(product, groups, own.dtype, self.backend)
            return dataclasses.replace(own, values=(with_partitions(found, partitions(own.values[0])),))

        if term.a.k_major:
            products = (
                over_rows(dy, b, not term.b.k_major),
                over_k(dy, a) if term.b.k_major else over_k(a, dy),
            )
        else:
            products = over_rows(b, dy, True), over_rows(a, dy, False)
        return Term(*map(gradient, term, wanted, products))

    def _with_epilogue(self, function: Any) -> "Gemm":
        return dataclasses.replace(self, epilogue=Graph(function, *self.epilogue.jaxpr.in_avals))
