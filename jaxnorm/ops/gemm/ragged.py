"""`flex_gemm` with `group_sizes`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.product import product_dtype
from jaxnorm.core.notes import mark_reference
from jaxnorm.errors import Unsupported
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.op import Gemm, ragged_gemm, why_impure
from jaxnorm.ops.gemm.terms import accumulator_type
from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.gemm import GemmInputs, Term


def checked(a: Any, b: Any, group_sizes: Any, transpose_b: bool, batch_dims: Any) -> tuple[jax.Array, ...]:
    """The factors, and the sizes as int32."""
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        raise TypeError("With group_sizes, a and b cannot be Quantized. Call .dequantize(dtype) on them.")
    a, b = checks.factors(a, b)
    try:
        sizes = jnp.asarray(group_sizes)
    except (TypeError, ValueError) as error:
        kind = type(group_sizes).__name__
        raise TypeError(f"group_sizes must be an array of integers, got {kind}.") from error
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must hold integers, got {sizes.dtype}. Cast it with .astype(int).")
    if type(batch_dims) is not int or batch_dims < 0 or a.ndim != batch_dims + 2:
        raise ValueError(
            f"With group_sizes, a must have shape (M, K) after its batch_dims, got shape {a.shape} and "
            f"batch_dims={batch_dims!r}."
        )
    *batch, _, k = a.shape
    if sizes.ndim != batch_dims + 1 or sizes.shape[:-1] != a.shape[:-2] or sizes.shape[-1] == 0:
        wanted = ", ".join(map(str, (*batch, "E"))) if batch else "E,"
        raise ValueError(f"group_sizes must have shape ({wanted}) with E of at least 1, got {sizes.shape}.")
    if b.shape[:-2] != sizes.shape or b.shape[-1 if transpose_b else -2] != k:
        wanted = ", ".join(map(str, (*sizes.shape, "N", k) if transpose_b else (*sizes.shape, k, "N")))
        raise ValueError(
            f"b must have shape ({wanted}) for a of shape {a.shape} and group_sizes of shape {sizes.shape}, "
            f"got {b.shape}."
        )
    if jnp.iinfo(sizes.dtype).max > (most := jnp.iinfo(jnp.int32).max):
        sizes = jnp.minimum(sizes, most)
    return a, b, sizes.astype(jnp.int32)


def with_epilogue(
    term: Term, groups: jax.Array, epilogue: Callable[[jax.Array], Any], backend: str, fast_math: bool
) -> Any:
    """XLA's ragged product is slow, so the kernel still multiplies where XLA must run the epilogue."""
    if backend == "reference" or 0 in term.a.shape:
        return epilogue(ragged_gemm(term, groups, jnp.float32, backend))
    graph, captured, tree = Graph.closure_converted(epilogue, accumulator_type([term], groups))
    op, inputs = Gemm(graph, backend, fast_math), GemmInputs([term], captured, groups)
    if reason := why_impure(graph) or _why_not_fused(op, inputs):
        acc = ragged_gemm(term, groups, product_dtype(graph), backend).astype(jnp.float32)
        acc = mark_reference(acc, "flex_gemm", backend, reason, "the epilogue alone")
        return jax.tree.unflatten(tree, graph(acc, *captured))
    return jax.tree.unflatten(tree, op(inputs))


def _why_not_fused(op: Gemm, inputs: GemmInputs) -> str | None:
    try:
        op.kernel_call(jax.tree.map(jax.typeof, inputs), on_mesh=False)
    except Unsupported as error:
        return str(error)
    return None
