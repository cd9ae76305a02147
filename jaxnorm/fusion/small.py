"""Asks the cost model about the size of a norm or a product."""

from jax.extend.core import JaxprEqn

from jaxnorm.core.body import type_of
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.spec.work import DotWork, NormWork


def why_not_norm(norm: JaxprEqn, planner: GroupPlanner) -> str | None:
    return planner.why_slower(NormWork(type_of(norm.invars[0]).size))


def why_not_shared_input(dot: JaxprEqn, rows: int, planner: GroupPlanner) -> str | None:
    return planner.why_slower(DotWork(_elements(dot), rows, shares_input=True))


def why_not_gemm(dot: JaxprEqn, planner: GroupPlanner) -> str | None:
    return planner.why_slower(DotWork(_elements(dot), 0))


def _elements(dot: JaxprEqn) -> int:
    return sum(type_of(atom).size for atom in (*dot.invars, *dot.outvars))
