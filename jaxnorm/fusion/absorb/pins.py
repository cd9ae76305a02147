"""Applies the rule of compiler/decisions.py to a body, so that XLA and the kernels both keep it.

XLA drops a cast to 16 bits and back, so each rounding is written as a `reduce_precision`, which it keeps.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler import decisions
from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Atom, Body, renamed, type_of, variables
from jaxnorm.core.op import op_p
from jaxnorm.fusion import storage
from jaxnorm.fusion.sealed import seal
from jaxnorm.spec.program import HALF_TYPES


def rounded(body: Body, is_repeated: bool) -> Body:
    """The body, with each pinned value spelled once and rounded before it is read.

    A checkpoint repeats a body, and nothing may be stored for the second run. Both runs must still decide
    alike. So if `is_repeated`, all that leads to a decision is rounded, whatever each run stores. The last
    steps before it are sealed, and so left to XLA, if a kernel would give other bits.
    """
    steps = decisions.steps_of(body.eqns)
    if not (values := decisions.pinned(steps)):
        return body
    names = {var: first for var, first in decisions.first_spellings(steps).items() if var in values}
    eqns = [eqn.replace(renamed(eqn.invars, names)) for eqn in body.eqns]
    body = body.replace(eqns=eqns, outvars=renamed(body.outvars, names)).pruned()
    if not is_repeated:
        return _with_roundings(body, values, hidden=())
    earlier = decisions.leading_to(decisions.steps_of(body.eqns), values, lambda _: True)
    return _with_roundings(body, values | (earlier - set(body.invars)), _before_branches(body))


def evaluate(body: Body, known: Mapping[Var, Any], apply: Callable[..., Sequence[Any]]) -> list[Any]:
    """The results of a kernel's body, with each equation applied by `apply(eqn, operands)`.

    Code outside `fuse` may decide on any result. So the kernel's own steps read a result as it is stored.
    """
    reread = {var for var in body.results & body.readers.keys() if type_of(var).dtype.itemsize == 2}

    def as_stored(var: Var, value: Any) -> Any:
        return lax.optimization_barrier(value.astype(type_of(var).dtype)) if var in reread else value

    return body.evaluate(known, apply, as_stored)


def _with_roundings(body: Body, values: set[Var], hidden: Collection[JaxprEqn]) -> Body:
    """Each rounding comes as late as it can. A view needs none, and a GEMM reads rounded factors anyway."""
    unrounded = {var for var in values if type_of(var).dtype.name in HALF_TYPES}
    eqns, names = list[JaxprEqn](), dict[Var, Var]()

    def round_all(atoms: Iterable[Atom], like: JaxprEqn) -> list[Atom]:
        for var in variables(atoms):
            if var in unrounded and var not in names:
                names[var], info = Var(var.aval), jnp.finfo(type_of(var).dtype)
                params = {"exponent_bits": info.nexp, "mantissa_bits": info.nmant}
                eqns.append(like.replace([var], [names[var]], lax.reduce_precision_p, params, set()))
        return renamed(atoms, names)

    def is_lone_relu(eqn: JaxprEqn) -> bool:
        """It gives the same whether it comes before a rounding or after, and cuBLAS can only do it before."""
        operands = variables(eqn.invars)
        is_alone = (
            len(operands) == 1 and body.readers[operands[0]] == [eqn] and operands[0] not in body.results
        )
        return eqn.primitive is lax.max_p and is_alone

    for eqn in body.eqns:
        moved = eqn
        if eqn.primitive is lax.reduce_precision_p:
            unrounded.difference_update(eqn.outvars)
        elif storage.is_view(eqn):
            is_rounded = unrounded.isdisjoint(variables(eqn.invars))
            (unrounded.difference_update if is_rounded else unrounded.update)(eqn.outvars)
        elif decisions.is_exact(eqn) and not is_lone_relu(eqn):
            unrounded.difference_update(eqn.outvars)
            moved = eqn.replace(round_all(eqn.invars, eqn))
        elif not decisions.is_exact(eqn) and (storage.is_fused_by_xla(eqn) or eqn.primitive is op_p):
            moved = eqn.replace(round_all(eqn.invars, eqn))
        eqns.append(seal(moved) if eqn in hidden else moved)
    outvars = round_all(body.outvars, body.eqns[-1])
    return body.replace(eqns=eqns, outvars=outvars)


def _before_branches(body: Body) -> Collection[JaxprEqn]:
    """The pointwise steps before a branch, from the first on which a kernel and XLA could disagree."""

    def is_cheap(eqn: JaxprEqn) -> bool:
        return is_pointwise(eqn) or decisions.is_exact(eqn)

    steps = decisions.steps_of(body.eqns)
    values = decisions.leading_to(steps, decisions.read_by(steps, decisions.branches), is_cheap)
    differing, found = set[Var](), set[JaxprEqn]()
    for eqn in body.eqns:
        may_differ = not decisions.is_reproducible(eqn) or not differing.isdisjoint(variables(eqn.invars))
        if may_differ and is_cheap(eqn) and not values.isdisjoint(eqn.outvars):
            differing.update(eqn.outvars)
            found.add(eqn)
    return found
