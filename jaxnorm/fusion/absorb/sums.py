"""Makes a sum of matrix products into one GEMM, so that no partial sum goes through memory.

The backward pass has such a sum wherever several layers read one input, as q, k and v do.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, is_sum, type_of, variables
from jaxnorm.core.op import calls_op, inputs_of
from jaxnorm.errors import Unsupported
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb import norms
from jaxnorm.fusion.absorb.factors import Factors, fits_kernel, is_thin
from jaxnorm.fusion.absorb.pins import evaluate
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import CASTS
from jaxnorm.ops.gemm.op import Gemm, fused_gemm
from jaxnorm.sharding import mesh_axes
from jaxnorm.spec.gemm import Term

# All the terms must be in memory at once. A sum over the layers of a model would hold each one's too long.
# Each may have an adapter's thin term beside it.
_MOST_TERMS = 4


def absorb(body: Body, planner: GroupPlanner) -> Body:
    """Takes each whole sum. `gemms` then gives it the cheap work that follows, as it does a product."""
    in_memory = storage.read_from_memory(body)
    # A value that something else reads must be stored, so it cannot stay in the accumulator.
    private = {
        v: eqn for v, eqn in body.makers.items() if len(body.readers_of(v)) == 1 and v not in in_memory
    }
    replacements, inner = list[JaxprEqn](), set[JaxprEqn]()
    for last in reversed(body.eqns):
        if is_sum(last) and last not in inner and (eqns := _sum_of_products(last, private)):
            inner.update(eqns)
            dots = list(filter(fits_kernel, eqns))
            if all(planner.why_slower(_factors(dot).work(dot)) for dot in dots):
                continue
            is_few = len(dots) <= 2 * _MOST_TERMS and sum(not is_thin(dot) for dot in dots) <= _MOST_TERMS
            if is_few and len(set(map(_form, dots))) == 1 and not _factors(dots[0]).b_batch:
                factors = dict.fromkeys(var for dot in dots for var in variables(dot.invars))
                group = Body(list(factors), last.outvars, eqns)
                answer = planner.group(group, dots[-1], functools.partial(_summed, group, planner))
                replacements += [] if isinstance(answer, str) else [answer]
    return body.pruned(replacements) if replacements else body


def is_summed(eqn: JaxprEqn) -> bool:
    """Whether an equation is a GEMM that `absorb` made."""
    return calls_op(eqn, Gemm) and eqn.params["op"].term_dtype is not None


def with_epilogue(summed: JaxprEqn, group: Body, *arrays: jax.Array) -> list[jax.Array]:
    """Computes a group that starts with such a GEMM."""
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))
    op, rest = summed.params["op"], Body([], group.outvars, [eqn for eqn in group.eqns if eqn is not summed])

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        return evaluate(rest, values | {summed.outvars[0]: op.epilogue(acc)[0]}, norms.bind_reference)

    inputs = inputs_of(summed, [values[var] for var in summed.invars])
    return fused_gemm(inputs.terms, epilogue, op.backend, op.term_dtype)


def _sum_of_products(last: JaxprEqn, private: Mapping[Any, JaxprEqn]) -> list[JaxprEqn] | None:
    """The equations that lead to `last`, if they are all products, sums, and casts to float32."""
    found, stack = [], [last]
    while stack:
        found.append(eqn := stack.pop())
        if fits_kernel(eqn):
            continue
        is_widening = eqn in CASTS and eqn.params["new_dtype"] == "float32"
        if not (is_sum(eqn) or is_widening) or not all(
            isinstance(v, Var) and v in private for v in eqn.invars
        ):
            return None
        stack += (private[var] for var in eqn.invars)
    return found[::-1]


def _factors(dot: JaxprEqn) -> Factors:
    """The sum reads the product as it is, so the operands never swap."""
    return Factors.of(dot, readers=())


def _form(dot: JaxprEqn) -> tuple[Any, ...]:
    """What the products of one GEMM must have in common."""
    factors, dtypes = _factors(dot), (type_of(atom).dtype for atom in (*dot.invars, *dot.outvars))
    return len(factors.rows), len(factors.b_batch), *dtypes


def _sharding(term: Term) -> tuple[Any, ...]:
    """The Explicit axes of the rows and of the columns, and those of K in each factor."""
    a, b = (mesh_axes(factor.values[0]) for factor in term)
    own = (*a[: -len(term.a.axes("k"))], *(b[axis] for axis in term.b.axes("n")))
    return own, *(sum((axes[i] for i in f.axes("k")), ()) for f, axes in zip(term, (a, b), strict=True))


def _summed(group: Body, planner: GroupPlanner, *arrays: jax.Array) -> list[jax.Array]:
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))
    dots, result = list(filter(fits_kernel, group.eqns)), type_of(group.outvars[0])
    if reason := next(filter(None, (_factors(dot).why_not() for dot in dots)), None):
        raise Unsupported(reason)
    terms = [_factors(dot).term([values[var] for var in dot.invars]) for dot in dots]
    if len(set(map(_sharding, terms))) > 1:
        raise Unsupported("its terms are sharded differently")
    term_dtype = type_of(dots[0].outvars[0]).dtype.name
    (total,) = fused_gemm(terms, lambda acc: [acc.astype(result.dtype)], planner.backend, term_dtype)
    return [total.reshape(result.shape)]
