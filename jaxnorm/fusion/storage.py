"""Which values go through memory, and which are computed again wherever they are needed.

One rule serves two choices: what a kernel writes for later ones, and what the forward pass keeps for the
backward pass. For a gated MLP it finds "keep gate and up" without knowing the activation.
"""

from collections.abc import Callable, Collection

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Body, size, type_of, variables
from jaxnorm.jax_internals import BROADCASTS, MOVES, NAMES, REDUCTIONS, VIEWS, Kind

COMPACT = 16  # A value counts as small beside another that has this many times as many elements.

# XLA computes the operands of these as it goes, so it needs none of them in memory.
_FUSED_BY_XLA = Kind(MOVES, REDUCTIONS, lax.iota_p, lax.argmax_p, lax.argmin_p, primitives.random_bits_p)
_MAX_SOURCES = 6  # Without a limit, each layer's residual would be summed again from all earlier layers.
_SLACK = 1.125  # So that a small source, such as a bias, does not tip the scales.


def is_view(eqn: JaxprEqn) -> bool:
    """Whether an equation's result holds the same numbers as its operand."""
    if eqn.primitive is lax.reduce_precision_p:  # `jax.checkpoint` rounds what it saves to its own dtype.
        info = jnp.finfo(type_of(eqn.invars[0]).dtype)
        return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (info.nexp, info.nmant)
    if eqn in BROADCASTS:
        return size(eqn.invars[0]) == size(eqn.outvars[0])
    return eqn in VIEWS


def is_recomputable_in_kernel(eqn: JaxprEqn) -> bool:
    """Sines do not count, since XLA computes their table once and a kernel would do so in every tile."""
    if eqn.primitive in (lax.sin_p, lax.cos_p, lax.tan_p, lax.transpose_p):
        return False
    return is_pointwise(eqn) or is_view(eqn) or eqn in BROADCASTS


def is_repeatable(eqn: JaxprEqn) -> bool:
    """Whether the backward pass may run an equation again, in place of keeping its results.

    A value that has passed a checkpoint name or a sharding constraint is kept as it is. A policy then saves
    what it saved before, and no collective runs twice.
    """
    return is_pointwise(eqn) or eqn.primitive is lax.iota_p or (eqn in MOVES and eqn not in NAMES)


def is_fused_by_xla(eqn: JaxprEqn) -> bool:
    return is_pointwise(eqn) or eqn in _FUSED_BY_XLA


def read_from_memory(body: Body) -> set[Var]:
    """The body's results, and the operands of GEMMs and the like, which cannot compute them on the way."""
    found = set(variables(body.outvars))
    for eqn in reversed(body.eqns):
        if not is_fused_by_xla(eqn) or (is_view(eqn) and eqn.outvars[0] in found):
            found.update(variables(eqn.invars))
    return found


def recomputed_values(
    body: Body,
    is_recomputable: Callable[[JaxprEqn, Var], bool],
    price: Callable[[Var], int],
    once: Collection[Var],
    needed: Collection[Var] = (),
) -> set[Var]:
    """The values that cost no less to store than the values they are made of.

    Args:
        is_recomputable: Whether an equation may run again to give one of its results.
        price: What it costs to store a value and to read it back.
        once: What `decisions.computed_once` gives. These are never computed again.
        needed: Values that will certainly be read. What is stored for one of them is free for later ones.
    """
    sources: dict[Var, frozenset[Var]] = {}
    stored: set[Var] = set()
    for eqn in body.eqns:
        for var in eqn.outvars:
            if var not in once and is_recomputable(eqn, var):
                found = frozenset().union(*(sources.get(v, {v}) for v in variables(eqn.invars)))
                if len(found) <= _MAX_SOURCES and sum(map(price, found - stored)) <= _SLACK * price(var):
                    sources[var] = found
            if var in needed:
                stored.update(sources.get(var, {var}))
    return set(sources)


def byte_size(var: Var) -> int:
    return size(var) * getattr(getattr(var.aval, "dtype", None), "itemsize", 0)
