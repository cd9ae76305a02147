"""Lowers a region: its cheap work joins the GEMMs and the norms, and XLA gets the rest."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun
from jax.interpreters import mlir

from jaxnorm.backends import choice
from jaxnorm.fusion import gemms, norms
from jaxnorm.fusion.body import Body, is_plain_call, replacement, traced
from jaxnorm.fusion.offers import Offers, Remark
from jaxnorm.fusion.region import Settings, region_p
from jaxnorm.fusion.residuals import with_forward_mode
from jaxnorm.fusion.walk import Walk
from jaxnorm.ops import calls, lowering, planning
from jaxnorm.ops.notes import note
from jaxnorm.ops.planning import Target

# The GEMMs go first, since a kernel that is busy multiplying has memory bandwidth to spare.
PASSES = (gemms.absorb, norms.absorb)


def absorbed(closed: Any, settings: Settings, target: Target) -> tuple[Body, list[Remark]]:
    if settings.backend != "auto":  # This raises if the back end that was asked for is not there.
        choice.choose(settings.backend, target.platform, lambda backend: backend)
    offers = Offers(settings.backend, target)
    offers.remarks += settings.remarks

    def is_inlined(eqn: JaxprEqn) -> bool:
        """No derivative can follow, so custom ones have done their work."""
        if eqn.primitive is region_p:
            offers.remarks += eqn.params["settings"].remarks
            return True
        return is_plain_call(eqn) or eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")

    body = with_forward_mode(Body.of(closed).inlined(is_inlined).pruned())
    for absorb in PASSES:
        body = absorb(body, offers).inlined(lambda _: False)
    # A checkpoint's recomputation and its backward pass are two regions by now. As one, they fuse better.
    walk = Walk(settings.backend)
    body.eqns = [walk.equation(eqn) for eqn in body.eqns]
    return body, offers.remarks


def _run(*arrays: jax.Array, call_jaxpr: Any, settings: Settings) -> list[jax.Array]:
    """Outside `jit` the equations run one by one, as the user's would."""
    return jaxpr_as_fun(absorbed(call_jaxpr, settings, planning.likely_target())[0].closed())(*arrays)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, call_jaxpr: Any, settings: Settings
) -> Sequence[Any]:
    if operands:
        call_jaxpr = absorbed(call_jaxpr, settings, lowering.target_of(ctx))[0].closed()
    return mlir.lower_fun(jaxpr_as_fun(call_jaxpr))(ctx, *operands)


def _explain(region: JaxprEqn, target: Target) -> Any:
    with region.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        devices = max(1, target.devices // math.prod(mesh.shape[axis] for axis in mesh.manual_axes))
        body, remarks = absorbed(
            *map(region.params.get, ("call_jaxpr", "settings")), target._replace(devices=devices)
        )
    for remark in remarks:
        body.invars = [*body.invars, operand := Var(remark.operand_type)]
        like = region.replace(source_info=remark.source_info)
        closed = traced(lambda x, r=remark: [note(x, r.operation, r.reason, r.sizes)], [operand], like)
        body.eqns.append(replacement(closed, [operand], [Var(operand.aval)], like))
    return body.inlined(lambda _: False).closed().jaxpr


region_p.def_impl(_run)
mlir.register_lowering(region_p, _lower)
mlir.register_lowering(region_p, _lower, platform="cuda")  # It is a branch of its own in an export.
calls.EXPANSIONS[region_p] = _explain
