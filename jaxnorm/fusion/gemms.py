"""Makes the cheap work that follows each `dot_general` into the epilogue of a GEMM kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler.translate import MAX_GROUP_COLS
from jaxnorm.fusion import norms, storage
from jaxnorm.fusion.body import Body, evaluate
from jaxnorm.fusion.factors import Factors
from jaxnorm.fusion.groups import Grouping, Reach, is_long_reduction
from jaxnorm.fusion.offers import Offers
from jaxnorm.ops.gemm.api import flex_gemm

_HALF_TYPES = (jnp.bfloat16, jnp.float16)


def _is_pointwise(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return storage.is_elementwise(eqn) or name in storage.VIEWS or name == "sharding_constraint"


def _is_within_tile(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in storage.REDUCTIONS:
        return not is_long_reduction(eqn)
    if norms.is_forward_norm(eqn):
        return norms.is_plain(eqn) and eqn.invars[0].aval.shape[-1] in range(MAX_GROUP_COLS + 1)
    return _is_pointwise(eqn) or eqn.primitive.name in storage.REGROUPINGS


# From the most to the least. The translator has the last word on what a kernel can do.
REACHES = (
    Reach(lambda eqn: _is_within_tile(eqn) or eqn.primitive.name == "reduce_sum"),
    Reach(_is_within_tile),
    Reach(_is_pointwise),
)


def absorb(body: Body, offers: Offers) -> Body:
    grouping = Grouping(body, _is_candidate, _is_recomputable)
    replacements = []
    for dot in body.eqns:
        if dot.primitive.name == "dot_general" and dot.params["dimension_numbers"][0][0]:
            answer = _why_not(dot) or _offer(dot, grouping, offers)
            if isinstance(answer, str):
                offers.remark("dot_general", dot, answer, _sizes(dot))
            else:
                replacements.append(answer)
    return body.pruned(replacements)


def _offer(dot: JaxprEqn, grouping: Grouping, offers: Offers) -> JaxprEqn | str:
    factors = Factors.of(dot, grouping.readers.get(dot.outvars[0], ()))
    if reason := factors.why_not(dot):
        return reason
    reasons = []
    for reach in REACHES:
        group = grouping.group(dot, reach)
        if group.eqns == [dot]:
            break
        answer = _lost_constraint(group) or offers.group(
            group, dot, functools.partial(_fused, group, dot, factors, offers.backend)
        )
        if not isinstance(answer, str):
            grouping.take(group)
            return answer
        reasons.append(answer)
    return reasons[-1] if reasons else "no cheap work follows it, or a later kernel takes that work in"


def _fused(group: Body, dot: JaxprEqn, factors: Factors, backend: str, *arrays: jax.Array) -> list[jax.Array]:
    values = dict(zip(group.invars, arrays, strict=True))
    rest = Body([], group.outvars, [eqn for eqn in group.eqns if eqn is not dot])

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        (product,) = dot.outvars
        return evaluate(rest, values | {product: factors.product(acc, product.aval)}, norms.bind_reference)

    a, b = factors.matrices([values[operand] for operand in dot.invars])
    results = flex_gemm(a, b, epilogue, transpose_b=factors.transpose_b, fast_math=True, backend=backend)
    for constraint in _constraints(group):
        for i in _constrained_results(group, constraint):
            results[i] = constraint.primitive.bind(results[i], **constraint.params)
    return results


def _constraints(group: Body) -> list[JaxprEqn]:
    return [eqn for eqn in group.eqns if eqn.primitive.name == "sharding_constraint"]


def _constrained_results(group: Body, constraint: JaxprEqn) -> list[int]:
    """A kernel shards its arrays of one shape alike, so a constraint inside it can move to its results."""
    return [i for i, var in enumerate(group.outvars) if var.aval.shape == constraint.invars[0].aval.shape]


def _lost_constraint(group: Body) -> str | None:
    wanted: dict[Any, Any] = {}
    for constraint in _constraints(group):
        params = wanted.setdefault(constraint.invars[0].aval.shape, constraint.params)
        if params != constraint.params or not _constrained_results(group, constraint):
            return "a sharding constraint lies between it and the work that follows"
    return None


def _why_not(dot: JaxprEqn) -> str | None:
    (a, b), (_, (batch, _)) = (operand.aval for operand in dot.invars), dot.params["dimension_numbers"]
    if batch:
        return "it has batch axes"
    if a.dtype != b.dtype or a.dtype not in _HALF_TYPES:
        return f"the GEMM kernel takes two bfloat16 or two float16 factors, not {a.dtype} and {b.dtype}"
    if dot.outvars[0].aval.dtype not in (a.dtype, jnp.float32):
        return f"its result is {dot.outvars[0].aval.dtype}"
    # Every `lax.Precision` multiplies 16-bit factors exactly and sums in float32, as the kernel does.
    if isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "its precision names an algorithm"
    if not all(isinstance(operand, Var) for operand in dot.invars):
        return "a factor is a constant"
    return None


def _is_candidate(eqn: JaxprEqn) -> bool:
    is_gemm = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][0][0]
    return bool(is_gemm) and _why_not(eqn) is None


def _is_recomputable(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in storage.SLOW_FUNCTIONS or eqn.primitive.name == "transpose":
        return False
    return storage.is_elementwise(eqn) or storage.is_view(eqn) or eqn.primitive.name == "broadcast_in_dim"


def _sizes(dot: JaxprEqn) -> str:
    (_, contracted), (_, batch) = dot.params["dimension_numbers"]
    shape = dot.invars[1].aval.shape
    n = math.prod(extent for axis, extent in enumerate(shape) if axis not in (*contracted, *batch))
    return f"N = {n}, K = {math.prod(shape[axis] for axis in contracted)}"
