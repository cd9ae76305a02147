"""The primitive that marks a stretch of the user's function for absorbing.

A region is a call, and every transform turns it into other regions. Work is absorbed only when a region is
lowered (see absorb.py). By then the platform is known and no derivative or checkpoint policy can follow, so
those have all seen the user's own equations.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import ad, batching, partial_eval

from jaxnorm.fusion.body import Atom, Body, is_plain_call, variables
from jaxnorm.fusion.offers import Remark
from jaxnorm.fusion.residuals import linearized, with_forward_mode


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    backend: str
    is_looped: bool = False  # whether a `scan` stacks what the region keeps for its backward pass
    remarks: tuple[Remark, ...] = ()

    def __repr__(self) -> str:
        return self.backend


def as_region(
    body: Body, operands: Sequence[Any], results: Sequence[Any], settings: Settings, like: JaxprEqn
) -> JaxprEqn:
    closed = body.closed()
    params = {"call_jaxpr": closed, "settings": settings}
    return like.replace(list(operands), list(results), region_p, params, closed.effects)


def _call(body: Body, settings: Settings, arguments: Sequence[Any]) -> list[Any]:
    return region_p.bind(*arguments, call_jaxpr=body.closed(), settings=settings)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Any, settings: Settings) -> Any:
    live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    types = {i: jax.typeof(tangent) for i, tangent in live.items()}
    forward, linear, has_tangent = linearized(
        with_forward_mode(Body.of(call_jaxpr)).closed(), types, settings.is_looped
    )
    outputs = _call(forward, settings, primals)
    results = outputs[: len(has_tangent)]

    # An input goes to the linear part directly, so that `scan` sees that it need not stack a weight.
    pairs: list[tuple[Atom, Any]] = [*zip(forward.outvars, outputs, strict=True)]
    pairs += zip(forward.invars, primals, strict=True)
    values = {var: value for atom, value in pairs for var in variables([atom])}
    residuals = [values[var] for var in linear.invars[: len(linear.invars) - len(live)]]
    found = iter(_call(linear, Settings(settings.backend), [*residuals, *live.values()]))
    return results, [
        next(found) if has else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, has in zip(results, has_tangent, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, call_jaxpr: Any, settings: Settings) -> list[Any]:
    is_live = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    jaxpr, is_read = partial_eval.dce_jaxpr(call_jaxpr.jaxpr, is_live)
    read = dict(compress(enumerate(operands), is_read))
    linear = {i: operand.aval for i, operand in read.items() if ad.is_undefined_primal(operand)}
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
    (call,) = jax.make_jaxpr(function, axis_env=[(axis.name, axis.size)])(*closed.in_avals).eqns
    result_dims = []

    def batched(*operands: Any) -> Any:
        rule = batching.fancy_primitive_batchers[primitives.jit_p]
        results, found = rule(axis, operands, dims, **call.params | {"jaxpr": closed})
        result_dims.extend(found)
        return results

    return _traced_call(batched, settings, *operands), result_dims


def _traced_call(function: Callable[..., Any], settings: Settings, *arguments: Any) -> list[Any]:
    body = Body.of(jax.make_jaxpr(function)(*arguments)).inlined(is_plain_call)
    return _call(body, settings, jax.tree.leaves(arguments))


class _Region(Primitive):
    multiple_results = True

    def bind(self, *operands: Any, subfuns: Any = None, **params: Any) -> Any:
        """`checkify` binds a call with a checked function for its body. That runs in place, step by step."""
        return subfuns[0].call_wrapped(*operands) if subfuns else super().bind(*operands, **params)


region_p = _Region("jaxnorm_fuse")
region_p.def_effectful_abstract_eval(lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects))
ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.fancy_primitive_batchers[region_p] = _batch
# JAX's rules for a call remove its dead code, and let a checkpoint's policy look inside it.
partial_eval.dce_rules[region_p] = partial_eval.dce_rules[primitives.closed_call_p]
_policy_rules = partial_eval.partial_eval_jaxpr_custom_rules
_policy_rules[region_p] = _policy_rules[primitives.closed_call_p]
