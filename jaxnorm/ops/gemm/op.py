"""A GEMM with an epilogue, as an op."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxnorm.backends.reference.gemm import product, product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.product import MOVES, product_dtype
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall
from jaxnorm.sharding import varying_alike

CHECKPOINT_NAME = "flex_gemm"
_UNREMARKABLE = {*MOVES, "convert_element_type", "keep_in_kernel", "optimization_barrier", "reduce_precision"}


class GemmInputs(NamedTuple):
    """The leading axes that `vmap` gives `b` are the first of `a`."""

    a: Any
    b: Any
    captured: Sequence[Any]  # the epilogue's inputs after the accumulator


@dataclass(frozen=True)
class Gemm(Op):
    """From `GemmInputs` to the list of the epilogue's results."""

    epilogue: Graph
    transpose_b: bool
    backend: str
    fast_math: bool = False

    @staticmethod
    def product_type(a: Any, b: Any, transpose_b: bool) -> Any:
        return product_type(a, b, transpose_b)

    def reference(self, inputs: GemmInputs) -> list[jax.Array]:
        """Where the epilogue starts by rounding the product, XLA's GEMM may round it instead.

        Devices that share K then sum 16-bit parts, as they do for `a @ b`. That needs `fast_math`.
        """
        a, b, captured = inputs
        has_mesh = not all(jax.typeof(factor).sharding.mesh.empty for factor in (a, b))
        is_rounded = a.dtype == product_dtype(self.epilogue) and (self.fast_math or not has_mesh)
        dtype = a.dtype if is_rounded else "float32"
        return self.epilogue(product(a, b, self.transpose_b, dtype).astype("float32"), *captured)

    def describe(self, types: GemmInputs) -> tuple[str, str]:
        names = dict.fromkeys(operation.name for operation in self.epilogue.needed(self.epilogue.outputs))
        steps = ", ".join(name for name in names if name not in _UNREMARKABLE)
        return "flex_gemm", gemm_sizes(types.b, self.transpose_b) + (steps and f", with {steps}")

    def kernel_call(self, types: GemmInputs, on_mesh: bool) -> GemmKernelCall:
        return GemmKernelCall(types.a, types.b, self.epilogue, self.transpose_b, self.fast_math, on_mesh)

    def batch(self, inputs: GemmInputs, mapped: GemmInputs, broadcast: Broadcast) -> tuple[Op, GemmInputs]:
        """The mapped axis becomes one more leading axis of `a`, and of `b` only if it must."""

        def with_axis(factor: Any, has_axis: Any) -> Any:
            """An FP8 factor is a pytree, all of whose arrays need the axis."""
            return jax.tree.map(lambda array, has: array if has else broadcast(array), factor, has_axis)

        is_shared = jax.tree.leaves(inputs.b)[0].ndim == 2 and not any(jax.tree.leaves(mapped.b))
        b = inputs.b if is_shared else with_axis(inputs.b, mapped.b)
        a, b = varying_alike((with_axis(inputs.a, mapped.a), b))
        acc = self.product_type(a, b, self.transpose_b)
        epilogue = self.epilogue.mapped([acc, *inputs.captured], [True, *mapped.captured])
        return dataclasses.replace(self, epilogue=epilogue), GemmInputs(a, b, inputs.captured)

    def forward(self, inputs: GemmInputs, wanted: GemmInputs) -> tuple[Any, Any]:
        """The kernel stores the product too, in 16 bits if the epilogue rounds it first anyway.

        Under `jit` it is dropped if the gradient does not read it.
        """
        dtype = product_dtype(self.epilogue)
        saving = self._with_epilogue(lambda acc, *rest: [acc.astype(dtype), *self.epilogue(acc, *rest)])
        acc, *results = saving(inputs)
        return results, (checkpoint_name(acc, CHECKPOINT_NAME), inputs)

    def backward(self, saved: Any, cotangents: Sequence[Any], wanted: GemmInputs) -> GemmInputs:
        """The epilogue's own derivative, and then two of XLA's GEMMs."""
        acc, (a, b, captured) = saved
        free = [0, *(1 + i for i, aval in enumerate(wanted.captured) if aval is not None)]
        dacc, *dcaptured = self.epilogue.pullback([acc.astype("float32"), *captured], free, cotangents)
        dacc = dacc.astype(a.dtype)  # as for an unfused layer; in float32 the GEMMs would run at half speed
        dot = partial(product, transpose_b=self.transpose_b, dtype=a.dtype)
        (da,) = jax.linear_transpose(lambda a: dot(a, b), a)(dacc) if wanted.a else (None,)
        (db,) = jax.linear_transpose(lambda b: dot(a, b), b)(dacc) if wanted.b else (None,)
        return GemmInputs(da, db, dcaptured)

    def pruned(self, used: Sequence[bool], types: GemmInputs) -> Op:
        return self._with_epilogue(lambda *inputs: list(compress(self.epilogue(*inputs), used)))

    def _with_epilogue(self, function: Any) -> "Gemm":
        return dataclasses.replace(self, epilogue=Graph(function, *self.epilogue.jaxpr.in_avals))


def gemm_sizes(b: Any, transpose_b: bool) -> str:
    k, n = reversed(b.shape[-2:]) if transpose_b else b.shape[-2:]
    return f"N = {n}, K = {k}"
