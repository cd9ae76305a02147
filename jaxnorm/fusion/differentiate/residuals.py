"""Splits a body's derivative into a forward and a linear part, and chooses what passes between them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler import decisions
from jaxnorm.compiler.translate import MAX_GROUP_COLS
from jaxnorm.core.body import Body, of_some, size, traced, type_of, variables
from jaxnorm.core.op import calls_op
from jaxnorm.core.planning import likely_target
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb import joins
from jaxnorm.fusion.differentiate.fp8_factors import check_differentiable, with_fp8_factors
from jaxnorm.fusion.dispatch import TRANSPOSED
from jaxnorm.fusion.fp8 import Restore
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.fusion.precision import with_casts
from jaxnorm.fusion.region import Settings
from jaxnorm.jax_internals import CUSTOM_PULLBACKS, NAMES, bind, is_plain_call, is_pure, residual_count
from jaxnorm.ops.norm.op import Norm

_SHRINKING = 4  # A part of a packed projection is still computed again.


class Linearized(NamedTuple):
    forward: Body  # from the inputs to the results, and then the residuals that are not inputs
    linear: Body  # from the residuals and the tangents to the tangents of the results that have one
    has_tangent: list[bool]


def linearized(closed: Any, tangent_types: dict[int, Any], settings: Settings) -> Linearized | None:
    """`tangent_types` has an entry for the position of each input that is differentiated.

    The result is None if a custom rule has side effects, or computes its result together with its tangent.
    """

    def both(primals: Sequence[Any], tangents: dict[int, Any]) -> Any:
        results, derivative = jax.linearize(of_some(closed, primals), {i: primals[i] for i in tangents})
        return results, derivative(tangents)

    check_differentiable(closed)
    try:
        joint = Body.of(jax.make_jaxpr(both)(closed.in_avals, tangent_types))
    except (ValueError, NotImplementedError):  # Forward mode may still work, or raise its own error.
        return None
    if not all(map(is_pure, joint.eqns)):
        return None
    joint = joint.inlined(is_plain_call).pruned()
    primals, tangents = joint.invars[: len(closed.in_avals)], joint.invars[len(closed.in_avals) :]
    results, result_tangents = joint.outvars[: len(closed.out_avals)], joint.outvars[len(closed.out_avals) :]

    varying = set(tangents)
    for eqn in joint.eqns:
        varying.update(() if varying.isdisjoint(variables(eqn.invars)) else eqn.outvars)
    joint = with_fp8_factors(
        with_casts(joint, varying), varying, settings
    )  # A factor is kept after its cast.

    def is_linear(eqn: JaxprEqn) -> bool:
        return calls_op(eqn, Restore) or not varying.isdisjoint(variables(eqn.invars))

    forward_eqns = [eqn for eqn in joint.eqns if not is_linear(eqn)]
    linear_eqns = list(filter(is_linear, joint.eqns))
    has_tangent = [isinstance(atom, Var) and atom in varying for atom in result_tangents]
    result_tangents = [atom for atom, has in zip(result_tangents, has_tangent, strict=True) if has]

    forward = Body(primals, results, forward_eqns, joint.consts)
    recomputed = _recomputed(forward, Body(tangents, result_tangents, linear_eqns), settings)
    stored = [*primals, *(var for eqn in forward_eqns for var in eqn.outvars if var not in recomputed)]
    linear = Body([*stored, *tangents], result_tangents, joint.eqns, joint.consts).pruned()
    residuals = [var for var in stored if var in linear.readers]
    returned = {*primals, *variables(results)}
    forward = forward.replace(outvars=[*results, *(var for var in residuals if var not in returned)])
    return Linearized(forward.pruned(), linear.replace(invars=[*residuals, *tangents]), has_tangent)


def _recomputed(forward: Body, linear: Body, settings: Settings) -> set[Var]:
    """The forward values that the linear part computes again.

    The operand of a GEMM is in memory anyway, so it is kept for that GEMM's gradient. A loop would have to
    copy it to a stack and back, which takes longer than to compute it again, even through a norm or a
    checkpoint name.
    """
    needed, is_looped = linear.readers, settings.is_looped
    free, in_memory = {*forward.invars, *forward.consts}, storage.read_from_memory(forward)
    with_views = linear.replace(eqns=[*filter(storage.is_view, forward.eqns), *linear.eqns])
    kept = set() if is_looped else in_memory & storage.read_from_memory(with_views)
    kept -= {eqn.invars[0] for eqn in forward.eqns if _normalises_float32_heads(eqn)}
    for join in joins.find(forward, GroupPlanner(settings.backend, likely_target())):
        for values in (in_memory, kept):  # This concatenation will never be made. Its pieces take its place.
            values.update(() if values.isdisjoint(join.views) else join.pieces)
            values.difference_update(join.views)

    def is_recomputable(eqn: JaxprEqn, var: Var) -> bool:
        if eqn.primitive in TRANSPOSED:  # A dispatch holds each token several times.
            return size(var) >= size(eqn.invars[0])
        # A second view of a norm's weight is free on one device, but a mesh would gather it again.
        if var in kept and (not storage.is_view(eqn) or type_of(eqn.invars[0]).ndim == 1):
            return False
        # A statistic, or a small slice of a loop's carry, is less to keep than what it came from.
        if any(size(var) * _SHRINKING < size(operand) for operand in eqn.invars):
            return False
        return is_looped if calls_op(eqn, Norm) or eqn in NAMES else storage.is_repeatable(eqn)

    def price(var: Var) -> int:
        return 0 if var in free else storage.byte_size(var) * (1 if var in in_memory else 2)

    def choose(decided_on: Collection[Var]) -> set[Var]:
        once = decisions.computed_once(forward.eqns + linear.eqns, decided_on)
        return storage.recomputed_values(forward, is_recomputable, price, once, needed)

    recomputed = choose(())
    rules = (eqn for eqn in linear.eqns if eqn in CUSTOM_PULLBACKS)
    decided_on = [
        var
        for rule in rules
        if not recomputed.isdisjoint(variables(rule.invars)) and _backward_decides(rule)
        for var in variables(rule.invars[: residual_count(rule)])
    ]
    return choose(decided_on) if decided_on else recomputed


def _normalises_float32_heads(eqn: JaxprEqn) -> bool:
    """Such a norm joins the kernel that makes its operand, so that operand is not in memory anyway."""
    if not calls_op(eqn, Norm):
        return False
    heads = type_of(eqn.invars[0])
    return heads.dtype == "float32" and heads.shape[-1] in range(MAX_GROUP_COLS + 1)


def _backward_decides(pullback: JaxprEqn) -> bool:
    """Whether the backward rule of a `custom_vjp` holds a decision. Only transposing shows that rule."""
    count = residual_count(pullback)
    # An integer operand or result has a tangent too, which takes no part in the transpose.
    inputs, results = (
        {i: atom for i, atom in enumerate(atoms) if i >= start and type_of(atom).dtype != jax.dtypes.float0}
        for atoms, start in ((pullback.invars, count), (pullback.outvars, 0))
    )

    def backward(*operands: Any) -> Any:
        def linear(tangents: dict[int, Any]) -> list[Any]:
            found = bind(pullback, [tangents.get(i, operands[i]) for i in range(len(pullback.invars))])
            return [found[i] for i in results]

        cotangents = list(operands[len(pullback.invars) :])
        return jax.linear_transpose(linear, {i: operands[i] for i in inputs})(cotangents)

    closed = traced(backward, [*pullback.invars, *results.values()], pullback)
    return any(map(decisions.decides, closed.eqns))
