"""Keeps the sharding constraints that lie between the steps of one kernel.

A kernel cannot reshard between its steps. But its arrays of one shape are all sharded alike, so a
constraint inside it can be put on the results that are computed from the constrained value. If no
result has that shape, it still guides XLA through the op's reference, from which the kernel takes its shards.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, type_of, variables
from jaxnorm.jax_internals import CONSTRAINTS, bind


def moved_to_results(group: Body, has_reference: bool) -> dict[Var, JaxprEqn] | None:
    """The constraint for each result that gets one, or None if that would lose a constraint.

    `has_reference` tells whether XLA will see the op's reference while it propagates shardings.
    """
    moved: dict[Var, JaxprEqn] = {}
    for constraint in (eqn for eqn in group.eqns if eqn in CONSTRAINTS):
        later = set(constraint.outvars)
        for eqn in group.eqns:
            later.update(() if later.isdisjoint(variables(eqn.invars)) else eqn.outvars)
        shape = type_of(constraint.outvars[0]).shape
        results = [var for var in group.outvars if var in later and type_of(var).shape == shape]
        if not (results or has_reference) or any(
            moved.setdefault(var, constraint).params != constraint.params for var in results
        ):
            return None
    return moved


def constrained(group: Body, results: Sequence[jax.Array], moved: dict[Var, JaxprEqn]) -> list[jax.Array]:
    pairs = zip(group.outvars, results, strict=True)
    return [bind(moved[var], [result])[0] if var in moved else result for var, result in pairs]
