"""Hands a dispatch to the ragged GEMMs that read it, so that the tokens' copies are never stored."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, size, type_of, variables
from jaxnorm.core.op import calls_op, inputs_of
from jaxnorm.fusion.dispatch import dispatch_p
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import BROADCASTS
from jaxnorm.ops.gemm.op import Gemm
from jaxnorm.spec.gemm import Factor, GemmInputs, Term
from jaxnorm.spec.work import GatherWork


class _Rows(NamedTuple):
    """A dispatch that has not been carried out."""

    table: jax.Array
    places: jax.Array


def absorb(body: Body, planner: GroupPlanner) -> Body:
    """If one reader needs the copies in memory, the others may as well load them from there."""
    replacements: dict[JaxprEqn, Any] = {}
    for eqn in (eqn for eqn in body.eqns if eqn.primitive is dispatch_p):
        steps = [eqn, *_mask_of(eqn.outvars[0], body)]
        readers = body.readers_of(rows := steps[-1].outvars[0])
        if replacements.keys().isdisjoint(readers) and _pays(rows, body, planner):
            groups = {gemm: _group([*steps, gemm]) for gemm in readers}
            found = {e: planner.group(g, e, functools.partial(_gathering, g)) for e, g in groups.items()}
            if not any(isinstance(answer, str) for answer in found.values()):
                replacements |= found
    return body.pruned(list(replacements.values())) if replacements else body


def ragged_inputs(eqn: JaxprEqn) -> GemmInputs | None:
    """The atoms that a call of a ragged GEMM reads."""
    inputs = inputs_of(eqn, eqn.invars) if calls_op(eqn, Gemm) else None
    return None if inputs is None or inputs.groups is None else inputs


def _mask_of(rows: Var, body: Body) -> list[JaxprEqn]:
    """The only reader, if it sets whole rows to zero, as for other devices' experts. An index can do that."""
    readers = body.readers_of(rows)
    if [reader.primitive for reader in readers] != [lax.select_n_p] or rows in body.results:
        return []
    mask, *cases = readers[0].invars
    spread = body.maker_of(mask)
    if spread is None or spread not in BROADCASTS:
        return []
    axes = [i for i, axis in enumerate(spread.params["broadcast_dimensions"]) if axis]
    is_zero = (body.constants.number(case) == 0 for case in cases if case is not rows)
    return readers if size(spread.invars[0], axes) == 1 and all(is_zero) else []


def _pays(rows: Var, body: Body, planner: GroupPlanner) -> bool:
    """Whether every reader is a ragged GEMM with the rows as just one factor, and gathering is faster."""
    columns = 0
    if rows in body.results or type_of(rows).ndim != 2:
        return False
    for gemm in body.readers_of(rows):
        inputs = ragged_inputs(gemm)
        sides = [pair for term in inputs.terms for pair in (term, term[::-1])] if inputs else []
        others = [other for own, other in sides if own.values == (rows,)]
        if len(others) != 1 or gemm.invars.count(rows) != 1:
            return False
        other = jax.tree.map(type_of, others[0])
        columns += len(other.values) * other.extent("n")
    return planner.why_slower(GatherWork(size(rows), columns)) is None


def _group(eqns: list[JaxprEqn]) -> Body:
    made = {var for eqn in eqns for var in eqn.outvars}
    read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)
    return Body(list(read), eqns[-1].outvars, eqns)


def _gathering(group: Body, *arrays: jax.Array) -> list[jax.Array]:
    def with_index(factor: Factor) -> Factor:
        rows = factor.values[0]
        if not isinstance(rows, _Rows):
            return factor
        return dataclasses.replace(factor, values=(rows.table,), index=rows.places)

    def apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        if eqn.primitive is dispatch_p:
            tokens, order = operands
            return [_Rows(tokens.astype(eqn.params["dtype"]), order.astype(jnp.int32) // eqn.params["k"])]
        if eqn.primitive is lax.select_n_p:
            mask, *cases = operands
            rows = next(case for case in cases if isinstance(case, _Rows))
            places = (rows.places if case is rows else jnp.full_like(rows.places, -1) for case in cases)
            return [rows._replace(places=lax.select_n(mask[:, 0], *places))]
        inputs = inputs_of(eqn, operands)
        terms = [Term(*map(with_index, term)) for term in inputs.terms]
        return eqn.params["op"].bare(inputs._replace(terms=terms))

    return group.evaluate(dict(zip(group.invars, arrays, strict=True)), apply)
