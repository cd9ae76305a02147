"""What JAX's derivatives, `vmap` and checkpoint policies make of a region."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress, filterfalse
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, primitives
from jax.interpreters import ad, batching, partial_eval

from jaxnorm.core.op import op_p
from jaxnorm.fusion.body import Atom, Body, is_plain_call, is_pure, of_some, variables
from jaxnorm.fusion.region import Settings, as_region, region_p
from jaxnorm.fusion.residuals import linearized, with_forward_mode
from jaxnorm.fusion.walk import Walk, invariant_part


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Any, settings: Settings) -> Any:
    live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    types = {i: jax.typeof(tangent) for i, tangent in live.items()}
    closed = with_forward_mode(Body.of(call_jaxpr)).closed()
    if (parts := linearized(closed, types, settings.is_looped)) is None:
        function = of_some(_with_ops_as_regions(closed, Settings(settings.backend)), primals)
        return jax.jvp(function, [{i: primals[i] for i in live}], [live])
    forward, linear, has_tangent = parts
    outputs = _call(forward, settings, primals)
    results = outputs[: len(has_tangent)]

    # An input goes to the linear part directly, so that `scan` sees that it need not stack a weight.
    pairs: list[tuple[Atom, Any]] = [*zip(forward.outvars, outputs, strict=True)]
    pairs += zip(forward.invars, primals, strict=True)
    values = {var: value for atom, value in pairs for var in variables([atom])}
    residuals = [values[var] for var in linear.invars[: len(linear.invars) - len(live)]]
    found = iter(_call(linear, Settings(settings.backend, is_linear=True), [*residuals, *live.values()]))
    return results, [
        next(found) if has else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, has in zip(results, has_tangent, strict=True)
    ]


def _with_ops_as_regions(closed: Any, settings: Settings) -> Any:
    """JAX differentiates the other equations itself. An op has a forward mode only inside a region."""

    def alone(eqn: JaxprEqn) -> JaxprEqn:
        operands = list(dict.fromkeys(variables(eqn.invars)))
        return as_region(Body(operands, eqn.outvars, [eqn]), operands, eqn.outvars, settings, eqn)

    body = Body.of(closed)
    if len(body.eqns) > 1:  # Otherwise this is such a region already.
        body.eqns = [alone(eqn) if eqn.primitive is op_p else eqn for eqn in body.eqns]
    return body.closed()


def _transpose(cotangents: Sequence[Any], *operands: Any, call_jaxpr: Any, settings: Settings) -> list[Any]:
    is_live = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    jaxpr, is_read = partial_eval.dce_jaxpr(call_jaxpr.jaxpr, is_live)
    read = dict(compress(enumerate(operands), is_read))
    # An undefined primal has its cotangent's type, which is `unreduced` where its own is `reduced`.
    linear = {i: call_jaxpr.in_avals[i] for i, operand in read.items() if ad.is_undefined_primal(operand)}
    if not linear:
        return [None] * len(operands)

    def transposed(fixed: dict[int, Any], live: list[Any]) -> Any:
        def of_linear(varied: dict[int, Any]) -> Any:
            return jax.core.eval_jaxpr(jaxpr, call_jaxpr.consts, *((fixed | varied)[i] for i in read))

        return jax.linear_transpose(of_linear, linear)(live)

    fixed = {i: operand for i, operand in read.items() if i not in linear}
    results = _traced_call(transposed, settings, fixed, list(compress(cotangents, is_live)))
    gradients = dict(zip(linear, results, strict=True))
    return [gradients.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Any], dims: Any, *, call_jaxpr: Any, settings: Settings) -> Any:
    """`jit`'s rule does the work. Unlike `jax.vmap`, it tells which results are not mapped."""
    closed = with_forward_mode(Body.of(call_jaxpr)).closed()
    function = jax.jit(jaxpr_as_fun(closed), keep_unused=True)
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(function, axis_env=[(axis.name, axis.size)])(*closed.in_avals).eqns
    result_dims = []

    def batched(*operands: Any) -> Any:
        rule = batching.fancy_primitive_batchers[primitives.jit_p]
        results, found = rule(axis, operands, dims, **call.params | {"jaxpr": closed})
        result_dims.extend(found)
        return results

    return _traced_call(batched, settings, *operands), result_dims


def _partial_eval(trace: Any, *tracers: Any, call_jaxpr: Any, settings: Settings) -> list[Any]:
    """Gives the values that the known operands decide. This is how a `scan` finds what no step changes."""

    def staged(closed: Any, operands: Sequence[Any]) -> list[Any]:
        params = {"call_jaxpr": closed, "settings": settings}
        return trace.default_process_primitive(region_p, operands, params)

    body = Body.of(call_jaxpr)
    known = {var: t.pval.get_known() for var, t in zip(body.invars, tracers, strict=True) if t.is_known()}
    if settings.is_linear or len(known) == len(tracers) or not (early := invariant_part(body, known)).outvars:
        return staged(call_jaxpr, tracers)
    given = _call(early, Settings(settings.backend), list(known.values()))
    values = dict(zip(early.outvars, given, strict=True))

    def is_given(atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in values

    late = Body([*body.invars, *values], list(filterfalse(is_given, body.outvars)), body.eqns, body.consts)
    results = iter(staged(late.pruned().closed(), [*tracers, *given]))
    return [values[atom] if is_given(atom) else next(results) for atom in body.outvars]


def _apply_policy(saveable: Any, unknown: Any, instantiated: Any, region: JaxprEqn) -> Any:
    """Splits a region as a checkpoint splits any call. Its two parts must then make the same decisions."""
    settings = dataclasses.replace(region.params["settings"], is_repeated=True)
    rule = partial_eval.partial_eval_jaxpr_custom_rules[primitives.closed_call_p]
    return rule(
        saveable, unknown, instantiated, region.replace(params=region.params | {"settings": settings})
    )


def _traced_call(function: Callable[..., Any], settings: Settings, *arguments: Any) -> list[Any]:
    closed, operands = jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments)
    if all(map(is_pure, closed.eqns)):
        return _call(Body.of(closed).inlined(is_plain_call), settings, operands)
    # A custom rule has brought side effects, as one that prints a gradient does. They go between regions.
    return jax.core.eval_jaxpr(Walk(settings.backend).jaxpr(closed.jaxpr), closed.consts, *operands)


def _call(body: Body, settings: Settings, arguments: Sequence[Any]) -> list[Any]:
    """A custom rule may close over tracers of a transform outside. A region must take those as operands."""
    tracers = {var: value for var, value in body.consts.items() if isinstance(value, jax.core.Tracer)}
    consts = {var: value for var, value in body.consts.items() if var not in tracers}
    closed = Body([*body.invars, *tracers], body.outvars, body.eqns, consts).closed()
    return region_p.bind(*arguments, *tracers.values(), call_jaxpr=closed, settings=settings)


ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.fancy_primitive_batchers[region_p] = _batch
partial_eval.custom_partial_eval_rules[region_p] = _partial_eval
# JAX's rule for a call removes its dead code.
partial_eval.dce_rules[region_p] = partial_eval.dce_rules[primitives.closed_call_p]
partial_eval.partial_eval_jaxpr_custom_rules[region_p] = _apply_policy
