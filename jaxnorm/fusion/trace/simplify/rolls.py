"""Spells the rotary embedding that selects between two rolls as a swap of neighbouring columns.

A roll moves columns between threads and tiles. Only the mask shows that each stays within its pair.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Atom, Body, rewritten, type_of
from jaxnorm.jax_internals import BROADCASTS, CASTS, RESHAPES, VARYING_CASTS, Kind
from jaxnorm.sharding import mesh_axes

_REPEATS = Kind(BROADCASTS, RESHAPES, CASTS, VARYING_CASTS, "tile")
_FOLDS: dict[Any, Any] = {  # all that `jnp.arange(n) % 2 == 0` is made of
    lax.rem_p: np.fmod,
    lax.add_p: np.add,
    lax.and_p: np.bitwise_and,
    lax.eq_p: np.equal,
    lax.ne_p: np.not_equal,
    lax.lt_p: np.less,
    lax.select_n_p: lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
_MAX_DEPTH = 24


def as_swaps(body: Body) -> Iterator[JaxprEqn]:
    for eqn in body.eqns:
        if eqn.primitive is not lax.select_n_p or len(eqn.invars) != 3:
            continue
        mask, *cases = eqn.invars
        (x, first), (same, second) = (_rolled(case, body) for case in cases)
        if x is not None and x is same and not mesh_axes(x.aval)[-1]:
            width = type_of(x).shape[-1]
            if width % 2 == 0 and {first, second} == {1, width - 1}:
                # An even column takes the next one, and an odd column the one before.
                wanted = (np.arange(width) + (first != 1)) % 2
                if np.array_equal(_known_row(mask, width, body), wanted):
                    yield rewritten(_with_pairs_swapped, [x], eqn.outvars, eqn)


def _with_pairs_swapped(x: jax.Array) -> list[jax.Array]:
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return [jnp.stack([odd, even], -1).reshape(x.shape)]


def _rolled(atom: Atom, body: Body) -> tuple[Any, int]:
    """`x` and `start`, if the atom is `concatenate([x[..., start:], x[..., :start]], -1)`."""
    join, shape = body.maker_of(atom), type_of(atom).shape
    if join and join.primitive is lax.concatenate_p and join.params["dimension"] == len(shape) - 1:
        cuts = [body.maker_of(piece) for piece in join.invars]
        if len(cuts) == 2 and all(cut and cut.primitive is lax.slice_p for cut in cuts):
            x, start = cuts[0].invars[0], type_of(join.invars[1]).shape[-1]
            starts = [cut.params["start_indices"][-1] for cut in cuts]
            is_plain = all(cut.invars[0] is x and set(cut.params["strides"] or [1]) == {1} for cut in cuts)
            if is_plain and type_of(x).shape == shape and starts == [start, 0] and isinstance(shape[-1], int):
                return x, start
    return None, 0


def _known_row(mask: Atom, width: int, body: Body) -> Any:
    """The row that a mask repeats, if it is made of constants and column numbers. A scalar is a row too."""

    @functools.cache
    def made(var: Var, depth: int) -> Any:
        eqn, aval = body.maker_of(var), type_of(var)
        if not eqn or not depth:
            return None
        if eqn.primitive is lax.iota_p:
            return np.arange(aval.shape[-1]) if eqn.params["dimension"] == aval.ndim - 1 else None
        fold: Any = (lambda row: row) if _repeats_rows(eqn) else _FOLDS.get(eqn.primitive)
        rows = [row(atom, depth - 1) for atom in eqn.invars] if fold else [None]
        return None if any(own is None for own in rows) else np.asarray(fold(*rows)).astype(aval.dtype)

    def row(atom: Any, depth: int) -> Any:
        aval, array = type_of(atom), body.constants.array(atom)
        if aval.dtype not in (bool, np.int32, np.int64) or aval.shape[-1:] not in ((), (1,), (width,)):
            return None
        if array is None:
            return made(atom, depth) if aval.shape[-1:] == (width,) or aval.size == 1 else None
        return np.ravel(array) if aval.size == max(aval.shape[-1:], default=1) else None

    with np.errstate(all="ignore"):
        return row(mask, _MAX_DEPTH)


def _repeats_rows(eqn: JaxprEqn) -> bool:
    """Whether each row of the result is a row of the operand, or its one element."""
    if eqn not in _REPEATS or (eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None):
        return False
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    keeps_last = eqn not in BROADCASTS or eqn.params["broadcast_dimensions"][-1:] == (after.ndim - 1,)
    return before.size == 1 or (keeps_last and before.shape[-1:] == after.shape[-1:])
