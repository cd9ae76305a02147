"""Makes the cheap work that follows each `dot_general` into the epilogue of a GEMM kernel."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler.translate import MAX_GROUP_COLS
from jaxnorm.fusion import norms, storage
from jaxnorm.fusion.body import Body, evaluate, type_of
from jaxnorm.fusion.constraints import is_constraint
from jaxnorm.fusion.factors import Factors, without_transposes
from jaxnorm.fusion.groups import Grouping, Reach, is_long_reduction
from jaxnorm.fusion.offers import Offers, Remark
from jaxnorm.ops.gemm.api import flex_gemm

_HALF_TYPES = (jnp.bfloat16, jnp.float16)


def _is_pointwise(eqn: JaxprEqn) -> bool:
    return storage.is_elementwise(eqn) or eqn.primitive.name in storage.VIEWS or is_constraint(eqn)


def _is_within_tile(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in storage.REDUCTIONS:
        return not is_long_reduction(eqn)
    if norms.is_forward_norm(eqn):
        return norms.is_plain(eqn) and type_of(eqn.invars[0]).shape[-1] in range(MAX_GROUP_COLS + 1)
    return _is_pointwise(eqn) or eqn.primitive.name in storage.REGROUPINGS


# From the most to the least. The translator has the last word on what a kernel can do.
REACHES = (
    Reach(lambda eqn: _is_within_tile(eqn) or eqn.primitive.name == "reduce_sum"),
    Reach(_is_within_tile),
    Reach(_is_pointwise),
)


def absorb(body: Body, offers: Offers) -> Body:
    makers = body.makers()
    eqns = [without_transposes(eqn, makers) if _is_candidate(eqn) else eqn for eqn in body.eqns]
    body = dataclasses.replace(body, eqns=eqns).pruned()
    grouping = Grouping(body, _is_candidate, storage.is_recomputable_in_kernel)
    replacements = []
    for dot in body.eqns:
        if _is_gemm(dot):
            factors = Factors.of(dot, grouping.readers.get(dot.outvars[0], ()))
            answer = _why_not(dot) or factors.why_not(dot) or _offer(dot, factors, grouping, offers)
            if isinstance(answer, str):
                a, sizes = factors.describe(dot)
                offers.remarks.append(Remark("dot_general", a, answer, dot.source_info, sizes))
            else:
                replacements.append(answer)
    return body.pruned(replacements)


def _offer(dot: JaxprEqn, factors: Factors, grouping: Grouping, offers: Offers) -> JaxprEqn | str:
    reasons = []
    for reach in REACHES:
        group = grouping.group(dot, reach)
        if group.eqns == [dot]:
            break
        answer = offers.group(group, dot, functools.partial(_fused, group, dot, factors, offers.backend))
        if not isinstance(answer, str):
            grouping.take(group)
            return answer
        reasons.append(answer)
    return reasons[-1] if reasons else "no cheap work follows it, or a later kernel takes that work in"


def _fused(group: Body, dot: JaxprEqn, factors: Factors, backend: str, *arrays: jax.Array) -> list[jax.Array]:
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))
    rest = Body([], group.outvars, [eqn for eqn in group.eqns if eqn is not dot])

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        (product,) = dot.outvars
        return evaluate(rest, values | {product: factors.product(acc, product.aval)}, norms.bind_reference)

    a, b = factors.matrices([values[operand] for operand in dot.invars])
    options: dict[str, Any] = {"transpose_b": factors.transpose_b, "batch_dims": len(factors.b_batch)}
    return flex_gemm(a, b, epilogue, **options, fast_math=True, backend=backend)


def _why_not(dot: JaxprEqn) -> str | None:
    (a, b), (_, (batch, _)) = map(type_of, dot.invars), dot.params["dimension_numbers"]
    if tuple(batch) != tuple(range(len(batch))):
        return "its batch axes are not the first ones, as in attention"
    if a.dtype != b.dtype or a.dtype not in _HALF_TYPES:
        return f"the GEMM kernel takes two bfloat16 or two float16 factors, not {a.dtype} and {b.dtype}"
    if type_of(dot.outvars[0]).dtype not in (a.dtype, jnp.float32):
        return f"its result is {type_of(dot.outvars[0]).dtype}"
    # Every `lax.Precision` multiplies 16-bit factors exactly and sums in float32, as the kernel does.
    if isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "its precision names an algorithm"
    if not all(isinstance(operand, Var) for operand in dot.invars):
        return "a factor is a constant"
    return None


def _is_candidate(eqn: JaxprEqn) -> bool:
    return _is_gemm(eqn) and _why_not(eqn) is None


def _is_gemm(eqn: JaxprEqn) -> bool:
    """A `dot_general` that contracts no axis is only a product of elements."""
    return eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][0][0])
