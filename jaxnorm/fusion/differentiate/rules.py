"""What JAX's derivatives, `vmap` and checkpoint policies make of a region."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress, filterfalse
from typing import Any

import jax
from jax.extend.core import Var, jaxpr_as_fun, primitives
from jax.interpreters import ad, batching, partial_eval

from jaxnorm.core.body import Atom, Body, of_some, variables
from jaxnorm.fusion.differentiate.residuals import linearized
from jaxnorm.fusion.region import Settings, region_p
from jaxnorm.fusion.trace.regions import RegionCutter, invariant_part
from jaxnorm.jax_internals import is_plain_call, is_pure, register_call


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Any, settings: Settings) -> Any:
    live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    types = {i: jax.typeof(tangent) for i, tangent in live.items()}
    if (parts := linearized(call_jaxpr, types, settings)) is None:
        return jax.jvp(of_some(call_jaxpr, primals), [{i: primals[i] for i in live}], [live])
    forward, linear, has_tangent = parts
    linear_settings = Settings(settings.backend, is_linear=True, is_repeated=settings.is_repeated)

    def derivative(primals: Sequence[Any], outputs: Sequence[Any], live: dict[int, Any]) -> list[Any]:
        # An input goes to the linear part directly, so that `scan` sees that it need not stack a weight.
        pairs: list[tuple[Atom, Any]] = [*zip(forward.outvars, outputs, strict=True)]
        pairs += zip(forward.invars, primals, strict=True)
        values = {var: value for atom, value in pairs for var in variables([atom])}
        residuals = [values[var] for var in linear.invars[: len(linear.invars) - len(live)]]
        return _call(linear, linear_settings, [*residuals, *live.values()])

    def with_second_run(primals: Sequence[Any], live: dict[int, Any]) -> list[Any]:
        """In one region, a checkpoint's second run and its backward pass can share kernels."""
        return derivative(primals, _call(forward, settings, primals), live)

    outputs = _call(forward, settings, primals)
    results = outputs[: len(has_tangent)]
    if settings.is_repeated and settings.is_whole_checkpoint:  # `outputs` are then dead code.
        found = iter(_traced_call(with_second_run, linear_settings, primals, live))
    else:
        found = iter(derivative(primals, outputs, live))
    return results, [
        next(found) if has else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, has in zip(results, has_tangent, strict=True)
    ]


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
    function = jax.jit(jaxpr_as_fun(call_jaxpr), keep_unused=True)
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(function, axis_env=[(axis.name, axis.size)])(*call_jaxpr.in_avals).eqns
    result_dims = []

    def batched(*operands: Any) -> Any:
        rule = batching.fancy_primitive_batchers[primitives.jit_p]
        results, found = rule(axis, operands, dims, **call.params | {"jaxpr": call_jaxpr})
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


def _repeated(params: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint splits a region in two, and both parts must make the same decisions."""
    return params | {"settings": dataclasses.replace(params["settings"], is_repeated=True)}


def _traced_call(function: Callable[..., Any], settings: Settings, *arguments: Any) -> list[Any]:
    closed, operands = jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments)
    if all(map(is_pure, closed.eqns)):
        return _call(Body.of(closed).inlined(is_plain_call), settings, operands)
    # A custom rule has brought side effects, as one that prints a gradient does. They go between regions.
    return jax.core.eval_jaxpr(RegionCutter(settings.backend).jaxpr(closed.jaxpr), closed.consts, *operands)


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
register_call(region_p, _repeated)
