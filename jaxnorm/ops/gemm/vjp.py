"""The gradient: the epilogue's own, from the saved product, and then two of XLA's GEMMs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxnorm.backends.reference.gemm import product
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops.gemm.primitive import flex_gemm_p

CHECKPOINT_NAME = "flex_gemm"


class Options(NamedTuple):
    """The primitive's parameters beside the epilogue."""

    transpose_b: bool
    precision: str | None
    backend: str


def bare_gemm(epilogue: Graph, options: Options, *operands: Any) -> list[jax.Array]:
    """The operands are `a`, `b` and the captured arrays. Its derivatives are the reference's."""
    return flex_gemm_p.bind(*operands, epilogue=epilogue, **options._asdict())


def _forward(epilogue: Graph, options: Options, *primals: CustomVJPPrimal) -> Any:
    """The kernel stores the product too. Under `jit` that is dropped if the gradient does not read it."""
    operands = [primal.value for primal in primals]
    saving = Graph(lambda acc, *captured: [acc, *epilogue(acc, *captured)], *epilogue.jaxpr.in_avals)
    acc, *results = bare_gemm(saving, options, *operands)
    perturbed = {i: () for i, primal in enumerate(primals) if primal.perturbed}  # static, having no leaves
    return results, (checkpoint_name(acc, CHECKPOINT_NAME), operands, perturbed)


def _backward(epilogue: Graph, options: Options, saved: Any, cotangents: Sequence[Any]) -> Any:
    acc, operands, perturbed = saved
    a, b = operands[:2]
    # Results without a cotangent stay out of it: differentiating a quantised one would raise.
    live = {i: cotangent for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, SymbolicZero)}

    def live_results(acc: jax.Array, varied: dict[int, jax.Array]) -> dict[int, jax.Array]:
        results = epilogue(acc, *(varied.get(i, operands[i]) for i in range(2, len(operands))))
        return {i: results[i] for i in live}

    dacc, gradients = jax.vjp(live_results, acc, {i: operands[i] for i in perturbed if i >= 2})[1](live)
    dacc = dacc.astype(a.dtype)  # as for an unfused layer; in float32 the GEMMs would run at half speed
    dot = partial(product, transpose_b=options.transpose_b, dtype=a.dtype, precision=options.precision)
    if 0 in perturbed:
        (gradients[0],) = jax.linear_transpose(lambda a: dot(a, b), a)(dacc)
    if 1 in perturbed:
        (gradients[1],) = jax.linear_transpose(lambda b: dot(a, b), b)(dacc)
    return tuple(gradients.get(i) for i in range(len(operands)))


differentiable_gemm = jax.custom_vjp(bare_gemm, nondiff_argnums=(0, 1))
differentiable_gemm.defvjp(_forward, _backward, symbolic_zeros=True)
