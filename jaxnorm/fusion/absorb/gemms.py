"""Makes the cheap work that follows each `dot_general` into the epilogue of a GEMM kernel."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Body, has_types, type_of, variables
from jaxnorm.errors import Unsupported
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb import fp8_gemms, norms, sums
from jaxnorm.fusion.absorb.factors import Factors, fits_kernel, is_gemm, why_not_kernel
from jaxnorm.fusion.absorb.groups import Grouping, Reach, is_long_reduction
from jaxnorm.fusion.absorb.pins import evaluate
from jaxnorm.fusion.fp8 import is_permitted
from jaxnorm.fusion.planner import GroupPlanner, Remark
from jaxnorm.jax_internals import CONSTRAINTS, REDUCTIONS, REGROUPINGS, VIEWS, name_of
from jaxnorm.ops.gemm.op import fused_gemm

# A head of 256 needs a tile whose epilogue cannot hide behind the main loop. In Gemma's layers that doubled
# the GEMM's time, which is more than the norm and RoPE take as a kernel of their own.
_WIDEST_HEAD = 128


def _is_pointwise(eqn: JaxprEqn) -> bool:
    return is_pointwise(eqn) or eqn in VIEWS or eqn in CONSTRAINTS


def _is_within_tile(eqn: JaxprEqn) -> bool:
    if eqn in REDUCTIONS:
        return not is_long_reduction(eqn)
    if norms.is_forward_norm(eqn):
        return norms.is_plain(eqn) and type_of(eqn.invars[0]).shape[-1] in range(_WIDEST_HEAD + 1)
    return _is_pointwise(eqn) or eqn in REGROUPINGS


# From the most to the least. The translator has the last word on what a kernel can do.
REACHES = (
    Reach(lambda eqn: _is_within_tile(eqn) or eqn.primitive is jax.lax.reduce_sum_p),
    Reach(_is_within_tile),
    Reach(_is_pointwise),
)


def absorb(body: Body, planner: GroupPlanner) -> Body:
    grouping = Grouping(
        body, lambda eqn: fits_kernel(eqn) or sums.is_summed(eqn), storage.is_recomputable_in_kernel
    )
    replacements, left = list[JaxprEqn](), dict[JaxprEqn, Remark]()

    def take(group: Body, replacement: JaxprEqn) -> None:
        grouping.take(group)
        replacements.append(replacement)
        for eqn in group.eqns:
            left.pop(eqn, None)

    for dot in body.eqns:
        if sums.is_summed(dot):
            found = offer(dot, [], functools.partial(sums.with_epilogue, dot), grouping, planner)
            if not isinstance(found, str):
                take(*found)
        if not is_gemm(dot):
            continue
        factors = Factors.of(dot, body.readers_of(dot.outvars[0]))
        siblings = [eqn for eqn in body.readers_of(factors.a(dot)) if is_gemm(eqn) and eqn is not dot]
        reason = (
            why_not_kernel(dot)
            or factors.why_not()
            or planner.why_slower(factors.work(dot, shares_input=bool(siblings)))
        )
        partners = [eqn for eqn in siblings if eqn in left and _can_pair(eqn, dot, factors)]
        answer = reason or offer(
            dot, partners, functools.partial(_fused, factors, planner.backend), grouping, planner
        )
        if isinstance(answer, str):
            left[dot] = Remark(
                "dot_general", factors.a(dot).aval, answer, dot.source_info, factors.sizes(dot)
            )
        else:
            take(*answer)
    for dot in list(filter(is_permitted, left)):
        if isinstance(lone := fp8_gemms.alone(dot, planner), str):
            left[dot] = left[dot]._replace(reason=lone)
        else:
            replacements.append(lone)
            del left[dot]
    planner.remarks += left.values()
    return body.pruned(replacements)


def offer(
    dot: JaxprEqn,
    partners: list[JaxprEqn],
    function: Callable[..., Any],
    grouping: Grouping,
    planner: GroupPlanner,
) -> tuple[Body, JaxprEqn] | str:
    """The largest group that a kernel takes and the equation for it, or why the smallest was declined."""
    answer: JaxprEqn | str = ""
    for group in _groups(dot, partners, grouping):
        answer = planner.group(group, dot, functools.partial(function, group))
        if not isinstance(answer, str):
            return group, answer
    return str(answer) or _why_alone(dot, grouping)


def _why_alone(dot: JaxprEqn, grouping: Grouping) -> str:
    """For a product whose kernel would store nothing but the product itself."""
    reader = grouping.end_of_work(dot, _is_pointwise)
    if reader is None or not storage.is_fused_by_xla(reader) or is_pointwise(reader):
        return "no cheap work follows it, or a later kernel takes that work in"
    return f"the cheap work after it leads to a `{name_of(reader)}`, and XLA does both in one pass"


def _groups(dot: JaxprEqn, partners: list[JaxprEqn], grouping: Grouping) -> Iterator[Body]:
    """From the most work to the least."""
    for reach in REACHES:
        if (group := grouping.group(dot, reach)).eqns == [dot]:
            return
        for partner in partners:
            # A pair saves something only if the epilogue would otherwise read the partner's product.
            is_read = not grouping.precedes(group.invars, partner)
            if is_read and grouping.precedes(variables(dot.invars), partner):
                pair = grouping.group(dot, reach, partner)
                if grouping.precedes(pair.invars, partner):
                    yield pair
        yield group


def _can_pair(first: JaxprEqn, second: JaxprEqn, factors: Factors) -> bool:
    """Whether two GEMMs, such as those of gate and up, may run as one, with their weights side by side."""
    types = [[type_of(atom) for atom in (*dot.invars, *dot.outvars)] for dot in (first, second)]
    return first.params == second.params and types[0] == types[1] and factors.a(first) is factors.a(second)


def _fused(factors: Factors, backend: str, group: Body, *arrays: jax.Array) -> list[jax.Array]:
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))
    dots = list(filter(is_gemm, group.eqns))
    rest = Body([], group.outvars, [eqn for eqn in group.eqns if eqn not in dots])
    term = factors.term(*([values[var] for var in dot.invars] for dot in dots))

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        parts = jnp.unstack(acc, axis=-1 - len(term.b.axes("n"))) if len(dots) > 1 else [acc]
        pairs = zip((dot.outvars[0] for dot in dots), parts, strict=True)
        products = {var: factors.product(part, var.aval) for var, part in pairs}
        if not has_types(map(jax.typeof, products.values()), products):
            raise Unsupported("its out_sharding is not the sharding that the kernel gives a product")
        return evaluate(rest, values | products, norms.bind_reference)

    return fused_gemm([term], epilogue, backend)
