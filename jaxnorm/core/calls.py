"""Finds the ops in a traced program, and plans each as lowering will."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

from jaxnorm.compiler.graph import trace
from jaxnorm.core import planning
from jaxnorm.core.op import Op, op_p
from jaxnorm.core.planning import Plan, Target
from jaxnorm.jax_internals import bodies

# Primitives that become ops only when lowered, with the jaxpr that an equation becomes on a target.
EXPANSIONS: dict[Primitive, Callable[[Any, Any], Any]] = {}


class PlannedCall(NamedTuple):
    op: Op
    types: Any  # of its inputs
    plan: Plan
    sources: tuple[Any, ...]  # JAX's `SourceInfo` of the call, and then of each equation around it
    site: str | None


def planned_calls(function: Callable[..., Any], *args: Any) -> list[PlannedCall]:
    """The calls in `function(*args)`, planned for the likely target. The arguments may be arrays or types."""
    jaxpr = trace(function, *args)[0].jaxpr
    return list(
        plan_all(without_dead_code(jaxpr), planning.likely_target(), jax.sharding.get_abstract_mesh())
    )


def plan_all(jaxpr: Any, target: Target, outer_mesh: Any) -> Iterator[PlannedCall]:
    """In program order. `target` counts the devices outside any `shard_map` that is not in `outer_mesh`."""
    for equation, sources in equations(jaxpr, target):
        if equation.primitive is op_p:
            op, binding = equation.params["op"], equation.params["binding"]
            avals = [operand.aval for operand in equation.invars]
            mesh, types = planning.mesh_of(avals), binding.tree.unflatten(avals)
            manual = math.prod(mesh.shape[a] for a in mesh.manual_axes if a not in outer_mesh.manual_axes)
            plan = planning.plan(op, types, target._replace(devices=max(1, target.devices // manual)))
            yield PlannedCall(op, types, plan, sources, binding.site)


def equations(jaxpr: Any, target: Target | None = None) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Every equation at any depth, with its source and those of the equations around it."""
    for equation in jaxpr.eqns:
        own = (equation.source_info,)
        yield equation, own
        is_expanded = target and equation.primitive in EXPANSIONS
        for body in [EXPANSIONS[equation.primitive](equation, target)] if is_expanded else bodies(equation):
            yield from ((inner, sources + own) for inner, sources in equations(body, target))


def without_dead_code(jaxpr: Any, used: Sequence[bool] | None = None) -> Any:
    """As `jit` removes it before lowering, which also drops the results of an op that nothing reads."""
    return partial_eval.dce_jaxpr(jaxpr, used or [True] * len(jaxpr.outvars), instantiate=True)[0]
