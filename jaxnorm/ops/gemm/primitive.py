"""The primitive over `a`, `b` and the captured arrays. Its higher derivatives are the reference's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval, xla

from jaxnorm.backends.reference.gemm import product
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops.derivatives import jvp_of_live
from jaxnorm.ops.gemm.plan import meaning, plan_gemm
from jaxnorm.ops.lowering import register_planner
from jaxnorm.sharding import varying_alike

flex_gemm_p = Primitive("jaxnorm_flex_gemm")
flex_gemm_p.multiple_results = True


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    _, result_tangents = jvp_of_live(partial(meaning, **parameters), primals, tangents)
    return flex_gemm_p.bind(*primals, **parameters), result_tangents


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, epilogue: Graph, **options: Any
) -> Any:
    """The mapped axis becomes one more leading axis of `a`, and of `b` only if it must."""
    if all(dim is None for dim in dims):
        results = flex_gemm_p.bind(*operands, epilogue=epilogue, **options)
        return results, [None] * len(results)
    mapped = [True, dims[1] is not None or operands[1].ndim > 2, *(dim is not None for dim in dims[2:])]
    a, b, *captured = (
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else operand
        for operand, dim, is_mapped in zip(operands, dims, mapped, strict=True)
    )
    a, b = varying_alike((a, b))
    (acc,) = jax.make_jaxpr(partial(product, transpose_b=options["transpose_b"]))(a, b).out_avals
    in_axes = (0, *(0 if is_mapped else None for is_mapped in mapped[2:]))
    epilogue = Graph(jax.vmap(epilogue.__call__, in_axes), acc, *captured)
    results = flex_gemm_p.bind(a, b, *captured, epilogue=epilogue, **options)
    return results, [0] * len(results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """XLA cannot see into the kernel, so results that nothing reads are removed here."""
    equation = rest[-1]  # JAX 0.12 passes one more argument before it
    if not any(used):
        return [False] * len(equation.invars), None
    epilogue = equation.params["epilogue"]

    def kept(results: Sequence[Any]) -> list[Any]:
        return [result for result, is_used in zip(results, used, strict=True) if is_used]

    if not all(used):
        pruned = Graph(lambda *inputs: kept(epilogue(*inputs)), *epilogue.jaxpr.in_avals)
        equation = equation.replace(
            outvars=kept(equation.outvars), params=equation.params | {"epilogue": pruned}
        )
    return [True] * len(equation.invars), equation


flex_gemm_p.def_impl(partial(xla.apply_primitive, flex_gemm_p))
flex_gemm_p.def_abstract_eval(lambda *_, epilogue, **__: epilogue.jaxpr.out_avals)
register_planner(flex_gemm_p, plan_gemm)
ad.primitive_jvps[flex_gemm_p] = _jvp
batching.fancy_primitive_batchers[flex_gemm_p] = _batch
partial_eval.dce_rules[flex_gemm_p] = _drop_unused
