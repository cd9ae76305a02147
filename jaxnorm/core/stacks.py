"""Lets a kernel inside a `scan` read and write the loop's stacked arrays in place.

XLA can hand a custom call a slice of a larger buffer. A kernel's buffers are behind barriers, because XLA
would also do so where the slice is misaligned, or overlaps another buffer of the call. A step of a loop's
stack is neither, so there the barrier would only cost a copy.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jaxnorm.core.body import Body, size, type_of, variables
from jaxnorm.jax_internals import BARRIERS, is_plain_call

_ALIGNMENT = 256  # bytes, as for XLA's own buffers


class Stacked(NamedTuple):
    """Which operands and which results of a call are steps of a loop's stacks."""

    operands: tuple[bool, ...] = ()
    results: tuple[bool, ...] = ()


NOT_STACKED = Stacked()


def in_place(function: Callable[..., Any], stacked: Stacked) -> Callable[..., Any]:
    """A function that launches kernels, without the barriers on those of its arrays that are `stacked`."""

    def without_barriers(*arrays: jax.Array) -> list[jax.Array]:
        body = Body.of(jax.make_jaxpr(function)(*arrays)).inlined(is_plain_call).pruned()
        steps = stacked_values(body, stacked)

        def is_needless(eqn: JaxprEqn) -> bool:
            if (
                eqn not in BARRIERS
                or len(eqn.invars) > 1
                or steps.isdisjoint(variables([*eqn.invars, *eqn.outvars]))
            ):
                return False
            return not any(_may_overwrite(call, eqn.outvars[0]) for call in body.readers_of(eqn.outvars[0]))

        eqns = [eqn.replace(primitive=jax.lax.copy_p) if is_needless(eqn) else eqn for eqn in body.eqns]
        return jaxpr_as_fun(body.replace(eqns=eqns).closed())(*arrays)

    return without_barriers if any(stacked.operands + stacked.results) else function


def stacked_values(body: Body, stacked: Stacked) -> set[Var]:
    """The values that can stay in a loop's stacks.

    They are the steps that the body reads, their reshapes, and the values that it only reshapes and stacks.
    """
    if (len(stacked.operands), len(stacked.results)) != (len(body.invars), len(body.outvars)):
        # JAX has removed operands or results since they were marked, so the positions are stale.
        return set()
    read = set(filter(_is_aligned, compress(body.invars, stacked.operands)))
    for eqn in body.eqns:
        if _keeps_bytes(eqn) and not read.isdisjoint(variables(eqn.invars)):
            read.update(eqn.outvars)
    written = set()
    for atom in compress(body.outvars, stacked.results):
        readers: Sequence[JaxprEqn] = []
        while (maker := body.maker_of(atom)) and body.readers_of(atom) == readers and _is_aligned(atom):
            if body.outvars.count(atom) > (not readers):
                break
            written.add(atom)
            if not _keeps_bytes(maker):
                break
            atom, readers = maker.invars[0], [maker]
    return read | written


def _keeps_bytes(eqn: JaxprEqn) -> bool:
    if eqn.primitive is jax.lax.transpose_p:
        return list(eqn.params["permutation"]) == sorted(eqn.params["permutation"])
    if eqn.primitive is jax.lax.broadcast_in_dim_p:
        axes = list(eqn.params["broadcast_dimensions"])
        return axes == sorted(axes) and size(eqn.invars[0]) == size(eqn.outvars[0])
    is_reshape = eqn.primitive is jax.lax.reshape_p and eqn.params["dimensions"] is None
    return is_reshape or eqn.primitive is jax.lax.squeeze_p


def _is_aligned(var: Var) -> bool:
    is_static = all(isinstance(extent, int) for extent in type_of(var).shape)
    return is_static and size(var) * type_of(var).dtype.itemsize % _ALIGNMENT == 0


def _may_overwrite(call: JaxprEqn, operand: Var) -> bool:
    return any(call.invars[index] is operand for index, _ in call.params.get("in_place", ()))
