"""The searches through a body that recognition makes around a norm or a loss."""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxnorm.core.body import Body, variables
from jaxnorm.jax_internals import CASTS, VARYING_CASTS, Kind, bodies

# JAX's annotations give a variable's type no shape or dtype, so these two are left unchecked.
Atom = Any  # a Var or a Literal
Equation = Any  # a JaxprEqn

# The dtypes that a kernel's float32 arithmetic is at least as exact as.
FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))

_SEARCH_LIMIT = 32  # equations; a fixed limit keeps recognition linear in the size of the program
_CASTS = Kind(CASTS, VARYING_CASTS, lax.copy_p)


def before_casts(body: Body, atom: Atom, *, exact: bool = False) -> Atom:
    """What `atom` was cast from. With `exact`, only casts that do not round are undone."""
    while (eqn := body.maker_of(atom)) and is_cast(eqn) and not (exact and rounds(eqn)):
        atom = eqn.invars[0]
    return atom


def ancestors(body: Body, atom: Atom, stop: Callable[[Equation], bool]) -> Iterator[Equation]:
    """The nearest equations that `atom` depends on. The search yields a `stop` but does not pass it."""
    queue, seen = deque([atom]), set[Equation]()
    while queue and len(seen) < _SEARCH_LIMIT:
        eqn = body.maker_of(atom := queue.popleft())
        if eqn is None or eqn in seen or body.constants.number(atom) is not None:
            continue
        seen.add(eqn)
        yield eqn
        if not stop(eqn):
            queue.extend(eqn.invars)


def unused_without(body: Body, outvars: Collection[Var], invars: Collection[Var]) -> frozenset[Equation]:
    """The equations that nothing needs once `outvars` are computed from `invars` in another way."""
    unused = {body.makers[var] for var in outvars}
    queue = sorted(-body.positions[eqn] for eqn in unused)  # latest first, so that readers are decided before
    seen = set(unused)
    while queue:
        eqn = body.eqns[-heapq.heappop(queue)]
        is_needed = eqn not in unused and any(
            var in invars or var in body.results or not unused.issuperset(body.readers_of(var))
            for var in eqn.outvars
        )
        if is_needed or eqn.effects:
            continue
        unused.add(eqn)
        for maker in set(map(body.maker_of, eqn.invars)) - seen - {None}:
            seen.add(maker)
            heapq.heappush(queue, -body.positions[maker])
    return frozenset(unused)


def hoisted(body: Body, wanted: Sequence[Var], position: int) -> Body | None:
    """A few pure equations that compute `wanted` from what is known at `position`."""
    late, early, stack = set[Equation](), dict[Var, None](), list(reversed(wanted))
    while stack:
        if body.positions.get(var := stack.pop(), -1) < position:
            early[var] = None
        elif (eqn := body.makers[var]) not in late:
            if eqn.effects or bodies(eqn) or len(late) == _SEARCH_LIMIT:
                return None
            late.add(eqn)
            stack += variables(eqn.invars)
    return Body(list(early), list(wanted), sorted(late, key=body.positions.__getitem__))


def is_cast(eqn: Equation) -> bool:
    """Whether `eqn` returns its floating-point operand, up to rounding."""
    return eqn in _CASTS and all(atom.aval.dtype in FLOATS for atom in (*eqn.invars, *eqn.outvars))


def rounds(cast: Equation) -> bool:
    return cast.outvars[0].aval.dtype not in (cast.invars[0].aval.dtype, np.float32)
