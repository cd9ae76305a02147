"""Chooses the products that `fuse(..., fp8=True)` may round, while their purposes still show."""

import warnings
from collections.abc import Callable

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.backends import choice
from jaxnorm.core.body import Body, size, variables
from jaxnorm.core.calls import equations
from jaxnorm.core.op import calls_op
from jaxnorm.core.planning import likely_target
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.absorb import fp8_gemms
from jaxnorm.fusion.absorb.factors import Factors, is_plain_gemm, why_not_operands
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.fusion.sealed import sealed, unsealed
from jaxnorm.jax_internals import CASTS, RAGGED_DOTS, RANKINGS, bodies, is_inside_vmap
from jaxnorm.ops.gemm.op import Gemm
from jaxnorm.ops.loss.op import Loss

_NARROWEST = 512  # Routers and adapters are narrower, and are sensitive to rounding.


class Permissions:
    """Marks the products of one fused function, a body at a time, and warns if none will run in FP8."""

    def __init__(self) -> None:
        self._may_warn = True
        self._refusal = (0, "")  # the work of the largest product that stays in 16 bits, and the reason

    def warn_if_unused(self) -> None:
        """Only once, and not if an earlier call has used FP8."""
        if self._may_warn and (choice.automatic_backend(likely_target().platform) == "cuda"):
            reason = self._refusal[1]
            why = f"The largest stays in 16 bits, since {reason}." if reason else "It found none to round."
            warnings.warn(f"jaxnorm.fuse(..., fp8=True) runs no GEMM in FP8. {why}", stacklevel=3)
        self._may_warn = False

    def granted(self, body: Body, planner: GroupPlanner) -> Body:
        body, eqns = sealed(body), []
        why_not = _rules(body)
        dots = {eqn: why_not(eqn) for eqn in body.eqns if is_plain_gemm(eqn)}
        for eqn in body.eqns:
            if eqn in dots:
                alike = [dot for dot in body.readers_of(eqn.invars[0]) if dots.get(dot, "") is None]
                eqn = self._marked(eqn, dots[eqn], sum(map(_columns, alike)), planner)
            eqns.append(unsealed(eqn))
        return body.replace(eqns=eqns)

    def _marked(self, dot: JaxprEqn, reason: str | None, all_columns: int, planner: GroupPlanner) -> JaxprEqn:
        marked = fp8.with_precision(dot, fp8.Permission((_depth(dot), _columns(dot), all_columns)))
        if reason is None and isinstance(answer := fp8_gemms.alone(marked, planner), str):
            reason = f"no FP8 kernel takes it: {answer}"
        if reason:
            planner.remarks.append(fp8.remark(dot, reason))
        # Under a `vmap` a product has more tokens than it shows, so it may yet be large enough.
        if refusal := reason or (None if is_inside_vmap() else fp8.why_in_16_bits(marked, planner)):
            self._refusal = max(self._refusal, (size(dot.outvars[0]) * _depth(dot), refusal))
        else:
            self._may_warn = False
        return dot if reason else marked


def _rules(body: Body) -> Callable[[JaxprEqn], str | None]:
    """Why a product of this body must stay as it is, if it must."""
    computed, multiplied, chosen_by = set[Var](), set[Var](), set[Var]()
    for eqn in body.eqns:
        if _multiplies(eqn) or not computed.isdisjoint(variables(eqn.invars)):
            computed.update(eqn.outvars)
    for eqn in reversed(body.eqns):
        if _multiplies(eqn) or not multiplied.isdisjoint(eqn.outvars):
            multiplied.update(variables(eqn.invars))
        is_on_the_way = storage.is_fused_by_xla(eqn) and not chosen_by.isdisjoint(eqn.outvars)
        if is_on_the_way or eqn in RANKINGS or _is_softmax(eqn, body):
            chosen_by.update(variables(eqn.invars))

    def why_not(dot: JaxprEqn) -> str | None:
        precision, product = dot.params["precision"], dot.outvars[0]
        if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision:
            return 'it has precision="highest"'
        if reason := why_not_operands(dot):
            return reason
        if min(_depth(dot), _columns(dot)) < _NARROWEST:
            return f"its K or N is under {_NARROWEST}, as a router's or an adapter's is"
        if computed.issuperset(dot.invars):
            return "both its factors come from other products, as in attention"
        if product in chosen_by:
            return "a softmax or a ranking reads it, as in a head or a router"
        if product not in multiplied and _columns(dot) > _depth(dot):
            return "it widens its input and no later product reads it, as a head does"
        return None

    return why_not


def _multiplies(eqn: JaxprEqn) -> bool:
    """Whether an equation is a layer's product, or holds one."""
    inner = (own for jaxpr in bodies(eqn) for own, _ in equations(jaxpr))
    return any(is_plain_gemm(e) or e in RAGGED_DOTS or calls_op(e, Gemm | Loss) for e in (eqn, *inner))


def _is_softmax(eqn: JaxprEqn, body: Body) -> bool:
    """Whether an equation takes exponentials that are then summed."""
    if eqn.primitive is not lax.exp_p:
        return False
    readers = body.readers_of(eqn.outvars[0])
    readers = [*readers, *(later for r in readers if r in CASTS for later in body.readers_of(r.outvars[0]))]
    return any(reader.primitive is lax.reduce_sum_p for reader in readers)


def _depth(dot: JaxprEqn) -> int:
    return Factors.of(dot, ()).k(dot)


def _columns(dot: JaxprEqn) -> int:
    return size(dot.invars[1], Factors.of(dot, ()).cols)
