"""Finds hand-written norms and losses in a jaxpr, before it is differentiated.

Nothing here matches a template. `walk.py` follows an array through the equations that read it and writes
each result as a polynomial. `norm.py` and `loss.py` say what the polynomial's symbols are, and which
polynomials a jaxnorm op computes.
"""

from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.loss import find_losses
from jaxnorm.fusion.trace.recognise.match import Match, NearMiss
from jaxnorm.fusion.trace.recognise.norm import find_norms

__all__ = ["Match", "NearMiss", "recognise"]


def recognise(body: Body) -> tuple[list[Match], list[NearMiss]]:
    """The parts of a body that jaxnorm's ops can compute, and the parts that they nearly can.

    The body has its `jit`s inlined and its dead equations removed. Any subset of the matches may be applied.
    """
    matches: list[Match] = []
    misses: list[NearMiss] = []
    read: set[Var] = set()
    removed: set[Var] = set()
    replaced: set[JaxprEqn] = set()
    for found in (*find_norms(body), *find_losses(body)):
        if isinstance(found, NearMiss):
            misses.append(found)
            continue
        interior = {var for eqn in found.replaces for var in eqn.outvars} - set(found.outvars)
        if replaced & found.replaces or read & interior or removed.intersection(found.invars):
            reason = "it shares steps with another fused operation"
            misses.append(NearMiss(found.name, found.source_info, reason))
            continue
        matches.append(found)
        read.update(found.invars)
        removed |= interior
        replaced |= found.replaces
    return matches, misses
