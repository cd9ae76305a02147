"""Runs a GEMM whose product is cut into parts, as packed q, k and v are, as one GEMM for each part.

Each part then has an epilogue and an array of its own. The weight's columns are copied in place of the
product's, which pays if there are many rows.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Atom, Body, rewritten, size, type_of, variables
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.columns import MOST_PARTS, Columns, is_replicated
from jaxnorm.fusion.absorb.factors import Factors, fits_kernel, is_gemm, is_plain_gemm
from jaxnorm.fusion.absorb.norms import is_norm
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import SLICES, TRANSPOSES, bind
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.spec.work import PartsWork


def absorb(body: Body, planner: GroupPlanner) -> Body:
    # Several products may lead to the same parts, as a weight's and its adapter's do.
    found: dict[tuple[Var, ...], set[JaxprEqn]] = {}
    for dot in body.eqns:
        if is_plain_gemm(dot) and fits_kernel(dot) and not Factors.of(dot, ()).why_not():
            parts, steps = _parts(dot.outvars[0], _columns(dot), body)
            if 1 < len(parts) <= MOST_PARTS:
                found.setdefault(tuple(parts), set()).update([dot, *steps])
    replacements = []
    for results, eqns in found.items():
        group = Body([], list(results), sorted(eqns, key=body.positions.__getitem__))
        group = group.replace(invars=[var for var in group.readers if var not in group.makers])
        dots = list(filter(is_gemm, group.eqns))
        saved = sum(size(part) for part in results if not _is_copied_anyway(part, body))
        work = PartsWork(saved, sum(size(dot.invars[1]) for dot in dots), min(map(size, results)))
        pays = saved > 0 and not planner.why_slower(work)
        if pays and _can_cut(group, dots, planner) and _has_kernel(dots[0], planner):
            function = functools.partial(_by_parts, group, _columns(dots[0]))
            replacements.append(rewritten(function, group.invars, group.outvars, dots[0]))
    return body.pruned(replacements) if replacements else body


def _columns(dot: JaxprEqn) -> Columns:
    return Columns(type_of(dot.outvars[0]).shape[: len(Factors.of(dot, ()).rows)])


def _parts(var: Var, columns: Columns, body: Body) -> tuple[list[Var], list[JaxprEqn]]:
    """The parts into which all of a value's readers cut it, and the steps on the way. A whole is one part."""
    whole, steps = var, []
    while var not in body.results and len(readers := body.readers_of(var)) == 1:
        is_elementwise = is_pointwise(readers[0]) and not readers[0].params.get("sharding")
        if not (is_elementwise or columns.is_regrouping(readers[0])) or size(readers[0].outvars[0]) != size(
            var
        ):
            break
        steps.append(readers[0])
        var = readers[0].outvars[0]
    cuts = body.readers_of(var)
    if var in body.results or not cuts or not all(_starts(cut, columns) for cut in cuts):
        return [whole], []
    starts = {part: start for cut in cuts for part, start in _starts(cut, columns).items()}
    parts = sorted(
        (part for part in starts if part in body.readers or part in body.results), key=starts.__getitem__
    )
    overlap = any(starts[a] + columns.width(a) > starts[b] for a, b in itertools.pairwise(parts))
    # Parts that meet again, as gate and up do, belong in one kernel.
    work = [_work_after(part, body) for part in parts]
    if overlap or any(a & b for a, b in itertools.combinations(work, 2)):
        return [whole], []
    inner = [_parts(part, columns, body) for part in parts]
    return [part for own, _ in inner for part in own], [*steps, *cuts, *(s for _, own in inner for s in own)]


def _starts(cut: JaxprEqn, columns: Columns) -> dict[Var, int]:
    """The first column of each result, if the equation takes runs of whole columns."""
    if cut not in SLICES or not columns.has_rows(cut):
        return {}
    if cut.primitive is not lax.slice_p:
        starts = itertools.accumulate(map(columns.width, cut.outvars), initial=0)
        return dict(zip(cut.outvars, starts, strict=False)) if cut.params["axis"] == columns.axis else {}
    before, after = (type_of(var).shape[columns.axis + 1 :] for var in (cut.invars[0], cut.outvars[0]))
    if before != after or set(cut.params["strides"] or [1]) != {1}:
        return {}
    return {cut.outvars[0]: cut.params["start_indices"][columns.axis] * math.prod(before)}


def _work_after(part: Var, body: Body) -> set[JaxprEqn]:
    """The cheap steps and the norms that follow a part, as far as they make large arrays."""
    found, stack = set[JaxprEqn](), [part]
    while stack:
        for eqn in body.readers_of(stack.pop()):
            large = [var for var in eqn.outvars if size(var) * storage.COMPACT > size(part)]
            if large and eqn not in found and (storage.is_fused_by_xla(eqn) or is_norm(eqn)):
                found.add(eqn)
                stack += large
    return found


def _is_copied_anyway(part: Var, body: Body) -> bool:
    """Whether XLA transposes a part, or sums it, in a pass that takes the slice and the cheap work along."""
    work = _work_after(part, body)
    if any(map(is_norm, work)):
        return False
    made = [part, *(var for eqn in work for var in eqn.outvars)]
    readers = [eqn for var in made for eqn in body.readers_of(var)]
    is_transposed = any(eqn in TRANSPOSES or (is_gemm(eqn) and not is_plain_gemm(eqn)) for eqn in readers)
    return is_transposed or (body.results.isdisjoint(made) and all(map(storage.is_fused_by_xla, readers)))


def _can_cut(group: Body, dots: Sequence[JaxprEqn], planner: GroupPlanner) -> bool:
    columns = _columns(dots[0])

    def is_small_row(atom: Atom, reader: JaxprEqn) -> bool:
        own, result = (type_of(a).shape[columns.axis :] for a in (atom, reader.outvars[0]))
        is_small = size(atom, range(columns.axis)) == 1 if type_of(atom).shape else True
        return math.prod(own) == 1 or (own == result and is_small and columns.are_local(atom, planner))

    def has_whole_slices(dot: JaxprEqn) -> bool:
        weight, axes = dot.invars[1], Factors.of(dot, ()).cols
        is_alike = _columns(dot) == columns
        return is_alike and columns.can_slice(weight, axes, group.outvars) and is_replicated(weight, planner)

    others = [(var, eqn) for eqn in group.eqns if eqn not in dots for var in variables(eqn.invars)]
    starts = (start for cut in group.eqns for start in _starts(cut, columns).values())
    inner = math.lcm(*(size(dot.invars[1], Factors.of(dot, ()).cols[1:]) for dot in dots))
    return (
        all(map(has_whole_slices, dots))
        and all(start % inner == 0 for start in starts)
        and all(columns.are_local(var, planner) for var in group.makers)
        and all(var in group.makers or is_small_row(var, eqn) for var, eqn in others)
    )


def _has_kernel(dot: JaxprEqn, planner: GroupPlanner) -> bool:
    """Whether a kernel would take the whole product with an activation, and so could take its parts."""
    factors = Factors.of(dot, ())

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        return [jnp.tanh(factors.product(acc, dot.outvars[0].aval))]

    def activated(*operands: jax.Array) -> list[jax.Array]:
        return fused_gemm([factors.term(operands)], epilogue, planner.backend)

    return not isinstance(planner.group(Body(variables(dot.invars), dot.outvars, [dot]), dot, activated), str)


def _by_parts(group: Body, columns: Columns, *arrays: jax.Array) -> list[jax.Array]:
    values: dict[Any, jax.Array] = dict(zip(group.invars, arrays, strict=True))

    def flat(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[: columns.axis], -1)

    def run(atom: Any, start: int, width: int) -> Any:
        """Those columns of a value, along one axis."""
        if not type_of(atom).shape:
            return values[atom] if isinstance(atom, Var) else atom.val
        if (eqn := group.maker_of(atom)) is None:
            row = flat(values[atom] if isinstance(atom, Var) else jnp.asarray(atom.val))
            return row if row.shape[-1] == 1 else row[..., start : start + width]
        if is_gemm(eqn):
            x, weight = (values[var] for var in eqn.invars)
            return flat(bind(eqn, [x, Columns.sliced(weight, Factors.of(eqn, ()).cols, start, width)])[0])
        if is_pointwise(eqn):
            return bind(eqn, [run(operand, start, width) for operand in eqn.invars])[0]
        return run(eqn.invars[0], start + _starts(eqn, columns).get(atom, 0), width)

    return [run(part, 0, columns.width(part)).reshape(type_of(part).shape) for part in group.outvars]
