"""Finds hand-written norms and losses in a jaxpr, before it is differentiated.

Nothing here matches a template. `walk.py` follows an array through the equations that read it and writes
each result as a polynomial. `norm.py` and `loss.py` say what the polynomial's symbols are, and which
polynomials a jaxnorm op computes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxnorm.fusion.recognise.body import Atom, Body
from jaxnorm.fusion.recognise.loss import find_losses
from jaxnorm.fusion.recognise.match import Match, NearMiss
from jaxnorm.fusion.recognise.norm import find_norms

__all__ = ["Match", "NearMiss", "recognise"]


def recognise(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], known: Mapping[Var, Any] | None = None
) -> tuple[list[Match], list[NearMiss]]:
    """The parts of a body that jaxnorm's ops can compute, and the parts that they nearly can.

    Any subset of the matches may be applied.

    Args:
        eqns: In order, with nested `jit`s inlined and dead equations removed.
        outvars: The variables that are read after `eqns`.
        known: The values of the body's constants.
    """
    body = Body(eqns, outvars, known or {})
    matches: list[Match] = []
    misses: list[NearMiss] = []
    read: set[Var] = set()
    removed: set[Var] = set()
    replaced: set[int] = set()
    for found in (*find_norms(body), *find_losses(body)):
        if isinstance(found, NearMiss):
            misses.append(found)
            continue
        interior = {var for index in found.replaces for var in eqns[index].outvars} - set(found.outvars)
        if replaced & found.replaces or read & interior or removed.intersection(found.invars):
            reason = "it shares steps with another fused operation"
            misses.append(NearMiss(found.name, found.source_info, reason))
            continue
        matches.append(found)
        read.update(found.invars)
        removed |= interior
        replaced |= found.replaces
    return matches, misses
