"""What the lowering of every operation shares."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxnorm.backends.choice import Choice
from jaxnorm.backends.custom_call import free_devices


class Plan(NamedTuple):
    """How one call runs on one platform. Making a plan compiles nothing; tracing `run` does."""

    operation: str  # what `explain` calls it
    choice: Choice
    run: Callable[..., Any]
    keeps_sharding: bool = False  # whether `run` needs the shardings in its operands' types


# (operand types, platform, devices, **parameters) -> a plan that runs on the flat operands
Planner = Callable[..., Plan]

PLANNERS: dict[Primitive, Planner] = {}
NO_MESH = AbstractMesh((), ())


def register_planner(primitive: Primitive, plan: Planner) -> None:
    """Lowers `primitive` as `plan` says for the platform being lowered for, and makes `explain` list it."""
    PLANNERS[primitive] = plan
    mlir.register_lowering(primitive, partial(_lower, plan))
    mlir.register_lowering(primitive, partial(_lower, plan), platform="cuda")  # a branch of its own in export


def _lower(planner: Planner, ctx: mlir.LoweringRuleContext, *operands: Any, **parameters: Any) -> list[Any]:
    platform = " or ".join(ctx.platforms or ctx.module_context.platforms)
    types: Any = ctx.avals_in
    with jax.sharding.use_abstract_mesh(NO_MESH):
        plan = planner(types, platform, free_devices(ctx), **parameters)
    rule = mlir.lower_fun(lambda *flat: jax.tree.leaves(plan.run(*flat)))
    if plan.keeps_sharding:
        return list(rule(ctx, *operands))
    # Traced without sharding in its types, the function may reshape freely. XLA propagates the
    # shardings through it, between the constraints on the operands and on the results.
    with jax.sharding.use_abstract_mesh(NO_MESH):
        results = rule(ctx.replace(avals_in=[ShapedArray(a.shape, a.dtype) for a in types]), *operands)
    return [
        lower_with_sharding_in_types(ctx, r, aval) for r, aval in zip(results, ctx.avals_out, strict=True)
    ]
