"""The primitives of a norm and of its two passes. Their types and higher derivatives are the reference's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla
from jax.tree_util import PyTreeDef

from jaxnorm.backends.choice import Choice
from jaxnorm.backends.reference import norm as reference
from jaxnorm.ops.derivatives import jvp_of_live, of_some
from jaxnorm.ops.lowering import Plan, register_planner
from jaxnorm.ops.norm.plan import plan_backward, plan_forward
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.norm import (
    BackwardInputs,
    BackwardOutputs,
    ForwardInputs,
    ForwardOutputs,
    Gradients,
    NormSpec,
)


def forward(
    inputs: ForwardInputs[jax.Array], spec: NormSpec, statistics: bool, backend: str
) -> ForwardOutputs[jax.Array]:
    """Without statistics this is a user's call; with them, the first half of its derivative."""
    flat, tree = jax.tree.flatten(inputs)
    primitive = forward_p if statistics else norm_p
    results = iter(primitive.bind(*flat, tree=tree, backend=backend, spec=spec, statistics=statistics))
    quantized = spec.quantize is not None
    present = (spec.returns_y, spec.residual_dtype is not None, statistics and spec.center, statistics)
    return ForwardOutputs._make(next(results) if p else None for p in (*present, quantized, quantized))


def backward(
    inputs: BackwardInputs[jax.Array], spec: NormSpec, wanted: Gradients, backend: str
) -> BackwardOutputs[jax.Array]:
    flat, tree = jax.tree.flatten(inputs)
    results = iter(backward_p.bind(*flat, tree=tree, backend=backend, spec=spec, wanted=wanted))
    return BackwardOutputs._make(None if dtype is None else next(results) for dtype in wanted.dtypes)


def _primitive(name: str, meaning: Callable[..., Any], plan: Callable[..., Any]) -> Primitive:
    """A primitive over the leaves of a named tuple `tree`, which computes `meaning` the way `plan` says."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def operation(spec: NormSpec) -> str:
        return f"{spec.name}_backward" if plan is plan_backward else spec.name

    def flat_meaning(*flat: Any, tree: PyTreeDef, backend: str, **options: Any) -> list[jax.Array]:
        return jax.tree.leaves(meaning(tree.unflatten(flat), **options))

    def flat_plan(
        types: Sequence[Any], platform: str, devices: int, *, tree: PyTreeDef, **options: Any
    ) -> Plan:
        if any(extent == 0 for extent in types[0].shape):  # no back end fails at this
            empty = Choice("reference", "there are no rows")
            return Plan(operation(options["spec"]), empty, partial(flat_meaning, tree=tree, **options))
        chosen, run = plan(tree.unflatten(types), platform, devices, **options)
        return Plan(operation(options["spec"]), chosen, lambda *flat: run(tree.unflatten(flat)))

    def result_types(*types: Any, **parameters: Any) -> list[Any]:
        traced = jax.make_jaxpr(partial(flat_meaning, **parameters))(*types)
        return [aval.update(weak_type=False) for aval in traced.out_avals]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
        _, result_tangents = jvp_of_live(partial(flat_meaning, **parameters), primals, tangents)
        return primitive.bind(*primals, **parameters), result_tangents

    def transpose(cotangents: Sequence[Any], *operands: Any, **parameters: Any) -> Any:
        linear = {i: a.aval for i, a in enumerate(operands) if ad.is_undefined_primal(a)}
        of_linear = of_some(partial(flat_meaning, **parameters), operands, list(linear))
        transposed = jax.linear_transpose(of_linear, *linear.values())
        results = dict(zip(linear, transposed([ad.instantiate_zeros(c) for c in cotangents]), strict=True))
        return [results.get(i) for i in range(len(operands))]

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    register_planner(primitive, flat_plan)
    return primitive


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **parameters: Any
) -> Any:
    """The mapped axis becomes one more leading axis."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results)
    inputs = parameters["tree"].unflatten(operands)
    names = [name for name, operand in inputs._asdict().items() if operand is not None]
    # An unmapped parameter stays shared, unless each example is owed a gradient of its own.
    wanted = parameters.get("wanted")
    shared = ("weight", "bias") if wanted is None or wanted.dtypes.dweight is None else ()
    fronted = [
        operand[None]
        if dim is None and name in shared
        else batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for name, operand, dim in zip(names, operands, dims, strict=True)
    ]
    results = primitive.bind(*varying_alike(fronted), **parameters)
    return results, [0] * len(results)


norm_p = _primitive("jaxnorm_norm", reference.forward, plan_forward)  # vjp.py gives it its derivative
forward_p = _primitive("jaxnorm_norm_forward", reference.forward, plan_forward)
backward_p = _primitive("jaxnorm_norm_backward", reference.backward, plan_backward)
