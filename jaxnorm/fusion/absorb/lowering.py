"""Lowers a region: its cheap work joins the GEMMs and the norms, and XLA gets the rest."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun
from jax.interpreters import mlir

from jaxnorm.backends import choice
from jaxnorm.core import calls, lowering, planning
from jaxnorm.core.body import Body, replacement, traced, type_of, variables
from jaxnorm.core.contexts import explaining
from jaxnorm.core.notes import note
from jaxnorm.core.planning import Target
from jaxnorm.fusion import fp8, skipped
from jaxnorm.fusion.absorb import (
    casts,
    dispatches,
    gates,
    gathers,
    gemms,
    hoisted_casts,
    joins,
    loops,
    norms,
    pins,
    ragged,
    scatters,
    splits,
    sums,
    tables,
    unmerged,
)
from jaxnorm.fusion.absorb.factors import without_transposes
from jaxnorm.fusion.planner import GroupPlanner, Remark
from jaxnorm.fusion.precision import with_casts
from jaxnorm.fusion.region import Settings, region_p
from jaxnorm.fusion.sealed import sealed, unsealed
from jaxnorm.fusion.trace.regions import RegionCutter, inside_shard_map
from jaxnorm.jax_internals import CUSTOM_CALLS, NAMES, annotation, is_plain_call

# The GEMMs go first, since a kernel that is busy multiplying has memory bandwidth to spare.
RAGGED_PASSES = (tables.absorb, ragged.absorb, gathers.absorb)
PASSES = (
    gates.absorb,
    joins.absorb,
    splits.absorb,
    sums.absorb,
    gemms.absorb,
    norms.absorb,
    casts.absorb,
    scatters.widen,
)


def absorbed(closed: Any, settings: Settings, target: Target) -> tuple[Body, list[Remark]]:
    if settings.backend != "auto":  # This raises if the back end that was asked for is not there.
        choice.choose(settings.backend, target.platform, lambda backend: backend)
    planner = GroupPlanner(settings.backend, target)
    merged = [settings]

    def is_inlined(eqn: JaxprEqn) -> bool:
        """No derivative can follow, so custom ones and checkpoint names have done their work."""
        if eqn.primitive is region_p:
            merged.append(eqn.params["settings"])
            return True
        return is_plain_call(eqn) or ((eqn in CUSTOM_CALLS or eqn in NAMES) and not annotation(eqn))

    body = Body.of(closed).inlined(is_inlined).pruned()
    if settings.backend != "auto" or choice.automatic_backend(target.platform):
        body = with_casts(body)
    body = fp8.settled(body, planner)
    is_repeated = any(part.is_repeated for part in merged)
    body = sealed(pins.rounded(without_transposes(body), is_repeated))
    if explaining.value:
        planner.remarks += (
            *(remark for part in merged for remark in part.remarks),
            *skipped.remarks(body.eqns),
        )
    for absorb in (*RAGGED_PASSES, lambda body, _: dispatches.arranged(body, is_repeated), *PASSES):
        body = absorb(body, planner).inlined(lambda _: False)
    body = unmerged.kept_apart(body, target.devices)
    body = loops.with_kernels_told(body, settings.stacked)
    # A checkpoint's recomputation and its backward pass are two regions by now. As one, they fuse better.
    cutter = RegionCutter(settings.backend)
    eqns = [cutter.equation(unsealed(eqn)) for eqn in body.eqns]
    if target.devices == 1:
        eqns = list(map(loops.with_stacks_named, eqns))

    def absorb_inner(region: JaxprEqn) -> Body:
        with region.ctx.manager:
            inner, remarks = absorbed(region.params["call_jaxpr"], region.params["settings"], target)
        planner.remarks += remarks
        return inner

    body = body.replace(eqns=eqns)
    if casts.can_share(target.devices, body.invars):
        body = hoisted_casts.hoisted(body, absorb_inner)
    return body, planner.remarks


def _run(*arrays: jax.Array, call_jaxpr: Any, settings: Settings) -> list[jax.Array]:
    """Outside `jit` the equations run one by one, as the user's would."""
    body = absorbed(call_jaxpr, settings, planning.likely_target())[0]
    if jax.sharding.get_abstract_mesh().empty and any(map(_enters_mesh, body.eqns)):
        with jax.disable_jit(False):  # With no `set_mesh`, only the other arrays of a `jit` name the devices.
            return jax.jit(jaxpr_as_fun(body.closed()), keep_unused=True)(*arrays)
    return jaxpr_as_fun(body.closed())(*arrays)


def _enters_mesh(eqn: JaxprEqn) -> bool:
    """Whether it makes an array on an Explicit mesh from none that is there, as for a constant."""

    def is_on_mesh(atoms: Sequence[Any]) -> bool:
        types = (var.aval for var in variables(atoms) if isinstance(var.aval, jax.core.ShapedArray))
        return bool(planning.mesh_of(list(types)).explicit_axes)

    return is_on_mesh(eqn.outvars) and not is_on_mesh(eqn.invars)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, call_jaxpr: Any, settings: Settings
) -> Sequence[Any]:
    if operands:  # The target is read from an operand, and XLA folds a region that has none.
        call_jaxpr = absorbed(call_jaxpr, settings, lowering.target_of(ctx))[0].closed()
    return mlir.lower_fun(jaxpr_as_fun(call_jaxpr))(ctx, *operands)


def _explain(region: JaxprEqn, target: Target) -> Any:
    """Unlike lowering, `explain` does not enter a `shard_map`, so a region inside one enters it here."""
    with region.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return _with_notes(region, target)
    devices = max(1, target.devices // math.prod(mesh.shape[axis] for axis in mesh.manual_axes))
    expand = functools.partial(_with_notes, region, target._replace(devices=devices))
    check_vma = any(type_of(atom).manual_axis_type.varying for atom in (*region.invars, *region.outvars))
    outer = mesh.update_axis_types(dict.fromkeys(mesh.manual_axes, jax.sharding.AxisType.Auto))
    with jax.sharding.use_abstract_mesh(outer):
        return inside_shard_map(expand, outer, frozenset(mesh.manual_axes), check_vma)


def _with_notes(region: JaxprEqn, target: Target) -> Any:
    with region.ctx.manager:
        body, remarks = absorbed(region.params["call_jaxpr"], region.params["settings"], target)
    notes = [_note(remark, region) for remark in remarks]
    invars = [*body.invars, *(var for eqn in notes for var in variables(eqn.invars))]
    # Each note goes where the equation that it speaks of is.
    positions = {id(eqn.source_info): i for i, eqn in enumerate(body.eqns)}
    placed = [*((positions.get(id(eqn.source_info), 0), eqn) for eqn in notes), *enumerate(body.eqns)]
    eqns = [eqn for _, eqn in sorted(placed, key=lambda pair: pair[0])]
    return body.replace(invars=invars, eqns=eqns).inlined(lambda _: False).closed().jaxpr


def _note(remark: Remark, region: JaxprEqn) -> JaxprEqn:
    """It reads an input of its own, so that it is in the way of nothing."""
    operand, like = Var(remark.operand_type), region.replace(source_info=remark.source_info)
    closed = traced(lambda x: [note(x, remark.operation, remark.reason, remark.sizes)], [operand], like)
    return replacement(closed, [operand], [Var(operand.aval)], like)


region_p.def_impl(_run)
mlir.register_lowering(region_p, _lower)
mlir.register_lowering(region_p, _lower, platform="cuda")  # It is a branch of its own in an export.
calls.EXPANSIONS[region_p] = _explain
