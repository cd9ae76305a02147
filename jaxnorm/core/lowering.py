"""Lowers an op as its plan says."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir

from jaxnorm.core import auto_mesh, planning, stacks
from jaxnorm.core.contexts import explaining
from jaxnorm.core.kernel_call import NO_MESH, Plannable


def lower(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    op: Plannable,
    tree: Any,
    reference: Callable[..., list[jax.Array]],
    site: str | None,
    stacked: stacks.Stacked,
) -> Sequence[Any]:
    """`tree` is that of the op's inputs, and `reference` takes and returns leaves."""
    inquiry, types = explaining.value, list[Any](ctx.avals_in)
    chosen, call, launch = planning.plan(op, tree.unflatten(types), target_of(ctx))
    if call is None or (inquiry and launch):  # `explain` builds no kernel
        return mlir.lower_fun(reference)(ctx, *operands)

    def untyped(function: Callable[..., Any], ctx: Any, values: Sequence[Any], avals: Sequence[Any]) -> Any:
        """Lowers a function with no sharding in its types, so it may reshape freely. XLA propagates them."""
        with jax.sharding.use_abstract_mesh(NO_MESH):
            plain = ctx.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in avals])
            return mlir.lower_fun(lambda *flat: jax.tree.leaves(function(*flat)))(plain, *values)

    def with_kernel(launch: Callable[..., Any], flat: Sequence[jax.Array]) -> Any:
        inputs = tree.unflatten(flat)
        pairs = zip(launch(*call.before(inputs)), call.results, strict=True)
        return call.after(inputs, [result.astype(buffer.dtype) for result, buffer in pairs])

    if launch is not None:
        results = untyped(
            stacks.in_place(lambda *flat: with_kernel(launch, flat), stacked), ctx, operands, types
        )
    else:
        decision = auto_mesh.Decision(op, call, chosen, planning.mesh_of(types), site)
        fallback = mlir.lower_fun(reference)(ctx.replace(), *operands)

        def either(*flat: jax.Array) -> list[jax.Array]:
            return decision.either(lambda launch: with_kernel(launch, flat[: len(types)]), flat[len(types) :])

        values, avals = [*operands, *fallback], [*types, *ctx.avals_out]
        results = decision.lower(ctx, tree, lambda context: untyped(either, context, values, avals))
    return [
        lower_with_sharding_in_types(ctx, r, aval) for r, aval in zip(results, ctx.avals_out, strict=True)
    ]


def target_of(ctx: mlir.LoweringRuleContext) -> planning.Target:
    inquiry, devices = explaining.value, _free_devices(ctx)
    platform = inquiry.platform if inquiry else " or ".join(ctx.platforms or ctx.module_context.platforms)
    return planning.Target(platform, devices, auto_mesh.why_hidden(ctx) if devices > 1 else None)


def _free_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many ways an operation may still be split: 1 on one device, and under a full `shard_map`."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        operand: Any = ctx.avals_in[0]
        manual = {*context.manual_axes, *operand.sharding.mesh.manual_axes}
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in manual)
    return getattr(context, "num_devices", 1)
