"""Gives every ragged dot to the GEMM kernel, with the cheap work that follows it as its epilogue.

XLA multiplies each row by the weights of all groups, so the kernel is faster even with no epilogue.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Body, has_types, is_sum, size, type_of, variables
from jaxnorm.errors import Unsupported
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb import gemms, norms
from jaxnorm.fusion.absorb.groups import Grouping
from jaxnorm.fusion.absorb.pins import evaluate
from jaxnorm.fusion.absorb.ragged_factors import RaggedAxes, fits_kernel, why_not, without_transposes
from jaxnorm.fusion.planner import GroupPlanner, Remark
from jaxnorm.jax_internals import RAGGED_DOTS
from jaxnorm.ops.gemm.op import fused_gemm


def absorb(body: Body, planner: GroupPlanner) -> Body:
    if not any(eqn in RAGGED_DOTS for eqn in body.eqns):
        return body
    body = without_transposes(body)
    grouping = Grouping(body, fits_kernel, _is_recomputable)
    function = functools.partial(_fused, planner.backend)
    replacements, alone = list[JaxprEqn](), list[JaxprEqn]()
    for dot in grouping.anchors():
        partners = [other for other in alone if _share_kernel(other, dot, body)]
        answer = gemms.offer(dot, partners, function, grouping, planner)
        if isinstance(answer, str):
            alone.append(dot)
        else:
            grouping.take(answer[0])
            replacements.append(answer[1])
            alone = [other for other in alone if other not in answer[0].eqns]
    for dot in (eqn for eqn in body.eqns if eqn in RAGGED_DOTS and (eqn in alone or why_not(eqn))):
        group = Body(list(dict.fromkeys(variables(dot.invars))), dot.outvars, [dot])
        found = why_not(dot) or planner.group(group, dot, functools.partial(function, group))
        if isinstance(found, str):
            planner.remarks.append(Remark("ragged_dot", dot.invars[0].aval, found, dot.source_info))
        else:
            replacements.append(found)
    return body.pruned(replacements)


def _is_recomputable(eqn: JaxprEqn) -> bool:
    """An epilogue reads `table[index]`, such as each expert's bias, from the table itself."""
    is_lookup = eqn.primitive is lax.gather_p and size(eqn.invars[0]) * storage.COMPACT <= size(
        eqn.outvars[0]
    )
    return is_lookup or storage.is_recomputable_in_kernel(eqn)


def _share_kernel(first: JaxprEqn, second: JaxprEqn, body: Body) -> bool:
    """Whether two products lie side by side, like gate and up, or are summed, like their gradients."""
    dtypes = [[type_of(atom).dtype for atom in (*dot.invars, *dot.outvars)] for dot in (first, second)]
    if first.invars[2] is not second.invars[2] or dtypes[0] != dtypes[1] or first.params != second.params:
        return False
    is_pair = first.invars[0] is second.invars[0] and first.invars[1].aval == second.invars[1].aval
    return RaggedAxes.of(first).cuts_rows and (is_pair or _sum_of([first, second], body) is not None)


def _sum_of(dots: Sequence[JaxprEqn], body: Body) -> JaxprEqn | None:
    """The addition of two products that nothing else reads."""
    products = [dot.outvars[0] for dot in dots]
    readers = [reader for var in products for reader in body.readers_of(var)]
    is_shared = len(products) == len(readers) == 2 and readers[0] is readers[1] and is_sum(readers[0])
    return (
        readers[0]
        if is_shared and body.results.isdisjoint(products) and set(readers[0].invars) == set(products)
        else None
    )


def _fused(backend: str, group: Body, *arrays: jax.Array) -> list[jax.Array]:
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))
    dots = [eqn for eqn in group.eqns if eqn in RAGGED_DOTS]
    axes, total = RaggedAxes.of(dots[0]), _sum_of(dots, group)
    lefts, weights, (sizes, *_) = zip(*([values[var] for var in dot.invars] for dot in dots), strict=True)
    assert total or dots[0].invars[0] is dots[-1].invars[0], "a pair shares its rows"
    terms = list(map(axes.term, lefts, weights)) if total else [axes.term(lefts[0], *weights)]
    made = total.outvars if total else [dot.outvars[0] for dot in dots]
    rest = Body([], group.outvars, [eqn for eqn in group.eqns if eqn not in (*dots, total)])

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        parts = jnp.unstack(acc, axis=-2) if len(made) > 1 else [acc]
        products = {var: axes.product(part, var.aval) for var, part in zip(made, parts, strict=True)}
        if not has_types(map(jax.typeof, products.values()), products):
            raise Unsupported("its out_sharding is not the sharding that the kernel gives a product")
        return evaluate(rest, values | products, norms.bind_reference)

    batch = terms[0].a.shape[:-2]
    sizes = jnp.broadcast_to(sizes.astype(jnp.int32), (*batch, sizes.shape[-1]))
    return fused_gemm(terms, epilogue, backend, groups=sizes)
