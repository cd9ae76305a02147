"""Casts a weight to FP8 before a `scan` that does not change it. XLA moves no kernel out of a loop."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jaxnorm.core.body import Body, renamed, rewritten, size, type_of, variables
from jaxnorm.core.calls import equations
from jaxnorm.core.op import calls_op
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.region import region_p
from jaxnorm.jax_internals import (
    BARRIERS,
    CHECKPOINTS,
    SCANS,
    annotation,
    behind_barrier,
    body_of,
    constant_count,
    recomputes_apart,
)
from jaxnorm.ops.cast import Cast

Absorb = Callable[[JaxprEqn], Body]  # from a region to the equations that run in its place


def hoisted(body: Body, absorb: Absorb) -> Body:
    """No transform may follow, since this lowers the regions of the loops that it changes."""
    eqns = [_hoisted_from(eqn, absorb) for eqn in body.eqns]
    return body if eqns == body.eqns else body.replace(eqns=eqns).inlined(lambda _: False)


def _hoisted_from(scan: JaxprEqn, absorb: Absorb) -> JaxprEqn:
    """The `scan` with its constants' casts moved before it. Any other equation is returned as it is."""
    if scan not in SCANS or annotation(scan) or not _may_have_constant_factor(scan):
        return scan
    body = _opened(Body.of(body_of(scan)), absorb)
    before = _constant_casts(body, body.invars[: constant_count(scan)])
    step = body.replace(invars=[*before.outvars, *body.invars]).pruned()
    return rewritten(functools.partial(_loop, scan, before, step), scan.invars, scan.outvars, scan)


def _may_have_constant_factor(scan: JaxprEqn) -> bool:
    """A quick test that spares a `scan` over layers. A factor may be a part of a packed weight."""
    products = (eqn for eqn, _ in equations(body_of(scan).jaxpr) if fp8.is_permitted(eqn))
    sizes = {size(factor) for dot in products for factor in dot.invars}
    return any(size(atom) >= own for atom in scan.invars[: constant_count(scan)] for own in sizes)


def _opened(body: Body, absorb: Absorb) -> Body:
    """The body with its regions and checkpoints written out in place, so that their casts can be seen."""
    eqns = []
    for eqn in body.eqns:
        if eqn.primitive is region_p:
            inner, operands = absorb(eqn), eqn.invars
        elif eqn in CHECKPOINTS and not (recomputes_apart(eqn) or annotation(eqn)):
            hidden = {var: Var(var.aval) for var in variables(compress(eqn.invars, behind_barrier(eqn)))}
            inner, operands = Body.of(body_of(eqn)), renamed(eqn.invars, hidden)
            if hidden:
                eqns.append(eqn.replace([*hidden], [*hidden.values()], lax.optimization_barrier_p, {}, set()))
        else:
            eqns.append(eqn)
            continue
        params = {"call_jaxpr": _opened(inner, absorb).closed()}
        eqns.append(eqn.replace(operands, primitive=region_p, params=params))
    return body.replace(eqns=eqns).inlined(lambda eqn: eqn.primitive is region_p)


def _constant_casts(body: Body, constants: list[Var]) -> Body:
    """From a loop's constants to their casts. A weight that the loop gathers is still cast inside it."""
    fixed, names, eqns = {*constants, *body.consts}, dict[Var, Any](), []
    for eqn in body.eqns:
        operands = renamed(eqn.invars, names)
        if eqn in BARRIERS:
            names.update(zip(eqn.outvars, operands, strict=True))
        elif fixed.issuperset(variables(operands)) and (calls_op(eqn, Cast) or storage.is_fused_by_xla(eqn)):
            fixed.update(eqn.outvars)
            eqns.append(eqn.replace(operands))
    casts = [var for eqn in eqns if calls_op(eqn, Cast) for var in eqn.outvars]
    return Body(constants, casts, eqns, body.consts).pruned()


def _loop(scan: JaxprEqn, before: Body, step: Body, *operands: jax.Array) -> list[jax.Array]:
    count, pairs = len(before.invars), zip(scan.outvars, step.outvars, strict=True)
    carried = sum(type_of(outer).ndim == type_of(inner).ndim for outer, inner in pairs)
    constants, first, stacks = operands[:count], operands[count:][:carried], operands[count + carried :]
    casts = jaxpr_as_fun(before.closed())(*constants)

    def run(carry: Any, items: Any) -> tuple[Any, Any]:
        results = jaxpr_as_fun(step.closed())(*casts, *constants, *carry, *items)
        return tuple(results[:carried]), results[carried:]

    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return jax.tree.leaves(lax.scan(run, first, stacks, **options))
