"""Any function of rows as an op: one kernel, with one more for its derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from jaxnorm.backends.reference import fp8 as reference_fp8
from jaxnorm.backends.reference.norm import compute_dtype_of
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.backends.reference.tangents import refuse_fp8_gradient
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.rows import only_copies
from jaxnorm.core.notes import mark_reference
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.forms.kernel_call import RowKernelCall
from jaxnorm.spec.fp8 import Fp8

Function = Callable[..., Sequence[jax.Array]]


def map_rows(
    function: Function,
    arrays: Sequence[jax.Array],
    *,
    name: str,
    backend: str,
    fp8: Fp8 | None = None,
    fast_math: bool = False,
) -> list[jax.Array]:
    """`function(*arrays)`, in one kernel. The axes of the first array but its last are the rows.

    Args:
        function: Of `jax.numpy`. It may close over arrays, and may hold an epilogue's pointwise operations,
            broadcasts, and sums along the last axis or down the rows. It may slice, split, pad and
            concatenate the last axis, and take its even and odd columns.
        name: What `explain` and a profile call it.
        backend: The name that was asked for, such as `"auto"`.
        fp8: Quantises the first result. Its values and scales are appended, and it is dropped unless kept.
        fast_math: The kernel may keep float32 where the function rounds, and approximate `tanh`.
    """
    graph, captured, _ = Graph.closure_converted(function, *arrays)
    op, (first, *rest) = RowOp(graph, name, backend, fp8, fast_math), arrays
    if backend == "reference" or graph.jaxpr.effects:  # plain JAX, with its derivatives
        first = mark_reference(first, name, backend, "it has side effects or collectives")
        return op.reference([first, *rest, *captured])
    return op([*arrays, *captured])


@dataclass(frozen=True)
class RowOp(Op):
    """From the list of a graph's inputs to the list of its results; see `map_rows`."""

    graph: Graph
    name: str
    backend: str
    fp8: Fp8 | None = None
    fast_math: bool = False

    def reference(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        results = self.graph(*inputs)
        if self.fp8 is None:
            return results
        y = round_to(results[0].astype(compute_dtype_of(results[0].dtype)), results[0].dtype)
        return [*results[not self.fp8.keep_unquantized :], *reference_fp8.quantize(y, self.fp8)]

    def describe(self, types: Any) -> tuple[str, str]:
        return self.name, ""

    def kernel_call(self, types: Sequence[Any], on_mesh: bool) -> RowKernelCall:
        return RowKernelCall(self.name, self.graph, types[0], self.fp8, self.fast_math, on_mesh)

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> tuple[Op, Any]:
        """The mapped axis is one more axis of rows, so the first input must have it."""
        inputs = [inputs[0] if mapped[0] else broadcast(inputs[0]), *inputs[1:]]
        return dataclasses.replace(self, graph=self.graph.mapped(inputs, [True, *mapped[1:]])), inputs

    def forward(self, inputs: Sequence[jax.Array], wanted: Any) -> tuple[Any, Any]:
        """Saves only the inputs. The backward kernel reads them anyway, and computes the sums again."""
        return self(inputs), inputs

    def backward(self, saved: Sequence[jax.Array], cotangents: Sequence[Any], wanted: Sequence[Any]) -> Any:
        if self.fp8 is not None:
            *cotangents, dvalues, dscales = cotangents
            if dvalues is not None or (dscales is not None and jnp.issubdtype(dscales.dtype, jnp.floating)):
                refuse_fp8_gradient()
            cotangents = cotangents if self.fp8.keep_unquantized else [None, *cotangents]
        free = [i for i, aval in enumerate(wanted) if aval is not None]

        def pullback(*arrays: jax.Array) -> list[jax.Array]:
            given = iter(arrays[len(saved) :])
            live = [None if cotangent is None else next(given) for cotangent in cotangents]
            gradients = self.graph.pullback(arrays[: len(saved)], free, live)
            return [gradients[i] for i in free]

        graph, arrays = _on_needed_arrays(pullback, [*saved, *(c for c in cotangents if c is not None)])
        op = RowOp(graph, f"{self.name}_backward", self.backend, fast_math=self.fast_math)
        gradients = dict(zip(free, graph(*arrays) if only_copies(graph) else op(arrays), strict=True))
        return [gradients.get(i) for i in range(len(saved))]

    def pruned(self, used: Sequence[bool], types: Sequence[Any]) -> Op | None:
        if self.fp8 is not None:
            return None
        graph = Graph(lambda *inputs: list(compress(self.graph(*inputs), used)), *types)
        return (
            None if only_copies(graph) else dataclasses.replace(self, graph=graph)
        )  # XLA drops a copy's kernel


def _on_needed_arrays(function: Function, arrays: Sequence[jax.Array]) -> tuple[Graph, list[jax.Array]]:
    """The function of the first array and of those that it reads, so that `jit` need not save the others."""
    closed = Graph(function, *arrays).jaxpr
    kept = [True] + [False] * (len(arrays) - 1)
    jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=kept)
    needed = list(compress(arrays, used))
    return Graph(lambda *inputs: jax.core.eval_jaxpr(jaxpr, closed.consts, *inputs), *needed), needed
