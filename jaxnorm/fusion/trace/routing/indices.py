"""Proves that an array of indices is `order // k`, where `order` is the result of an `argsort`.

Whatever its keys, an `argsort` gives each of `0 .. M - 1` once. An array that is computed from it element by
element is `table[order]`, for a table that does not depend on the keys. Running the same steps on
`arange(M)` gives that table, so every spelling is checked on all of its values.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxnorm.core.body import Atom, Body, is_by_rows, size, type_of
from jaxnorm.jax_internals import BROADCASTS, CASTS, IDENTITIES, RESHAPES

_DEPTH = 48  # An index is a few steps from its sort, and `//` alone takes ten.
_STEPS: dict[Primitive, Callable[..., Any]] = {
    lax.add_p: np.add,
    lax.sub_p: np.subtract,
    lax.mul_p: np.multiply,
    lax.div_p: lambda a, b: (a - np.fmod(a, b)) // b if np.all(b > 0) else None,
    lax.rem_p: lambda a, b: np.fmod(a, b) if np.all(b > 0) else None,
    lax.sign_p: np.sign,
    lax.max_p: np.maximum,
    lax.min_p: np.minimum,
    lax.and_p: np.bitwise_and,
    lax.ne_p: np.not_equal,
    lax.lt_p: np.less,
    lax.select_n_p: lambda which, *cases: np.where(which, *cases[::-1]) if which.dtype == bool else None,
}


class Permutation(NamedTuple):
    order: Var  # the result of an `argsort`
    is_inverse: bool = False

    def inverse(self) -> "Permutation":
        return Permutation(self.order, not self.is_inverse)


class Lookup(NamedTuple):
    """An array whose elements, in order, are `table[permutation]`. Without a permutation it is `table`."""

    table: np.ndarray
    permutation: Permutation | None = None


class Indices:
    """What is known about the integers of a body. `given` has what is known about its inputs."""

    def __init__(self, body: Body, given: Mapping[Var, Lookup | None] | None = None) -> None:
        self._body, self._given = body, given or {}

    def permutation(self, atom: Atom, k: int) -> Permutation | None:
        """The `order` for which the atom's elements are `order // k`."""
        found = self.lookup(atom)
        return found.permutation if found and _counts(found.table, k) else None

    def lookup(self, wanted: Atom) -> Lookup | None:
        known = dict(self._given)

        def visit(atom: Any, depth: int) -> Lookup | None:
            aval = type_of(atom)
            if not (jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype == bool):
                return None
            if not all(isinstance(extent, int) for extent in aval.shape) or not 0 < aval.size <= size(wanted):
                return None
            if (array := self._body.constants.array(atom)) is not None:
                return Lookup(np.asarray(array, aval.dtype))
            if atom not in known and depth < _DEPTH and (eqn := self._body.maker_of(atom)):
                known[atom] = _step(eqn, atom, lambda operand: visit(operand, depth + 1))
            return known.get(atom)

        return visit(wanted, 0)


def _counts(table: np.ndarray, k: int = 1) -> bool:
    return np.array_equal(table.ravel(), np.arange(table.size) // k)


def _step(eqn: JaxprEqn, result: Var, visit: Callable[[Atom], Lookup | None]) -> Lookup | None:
    aval = type_of(result)
    if eqn.primitive is lax.iota_p:
        return Lookup(np.indices(aval.shape)[eqn.params["dimension"]].astype(aval.dtype))
    if eqn.primitive is lax.sort_p:
        return _sorted(eqn, result, visit)
    if eqn.primitive is lax.gather_p and is_by_rows(eqn) and type_of(eqn.invars[0]).ndim == 1:
        source, index = map(visit, eqn.invars)
        if not (source and index and index.permutation) or source.permutation:
            return None
        is_inside = index.table.min() >= 0 and index.table.max() < source.table.size
        return Lookup(source.table[index.table], index.permutation) if is_inside else None
    if eqn in RESHAPES or eqn in IDENTITIES or eqn in BROADCASTS:
        return _reshaped(eqn, aval.shape, found) if (found := visit(eqn.invars[0])) else None
    if not (function := np.asarray if eqn in CASTS else _STEPS.get(eqn.primitive)):
        return None
    operands = [found for found in map(visit, eqn.invars) if found]
    return _pointwise(function, operands, aval) if len(operands) == len(eqn.invars) else None


def _sorted(sort: JaxprEqn, result: Var, visit: Callable[[Atom], Lookup | None]) -> Lookup | None:
    places = visit(sort.invars[sort.outvars.index(result)])
    if not places or places.permutation or places.table.ndim != 1 or not _counts(places.table):
        return None
    keys = visit(sort.invars[0])
    if keys and keys.permutation and _counts(keys.table):  # Sorting a permutation inverts it.
        return Lookup(places.table, keys.permutation.inverse())
    return Lookup(places.table, Permutation(result))


def _reshaped(eqn: JaxprEqn, shape: tuple[int, ...], found: Lookup) -> Lookup | None:
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    if axes != sorted(axes) or (eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None):
        return None
    if found.permutation:
        return found if found.table.size == size(eqn.outvars[0]) else None
    if eqn not in BROADCASTS:
        return Lookup(found.table.reshape(shape))
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return Lookup(np.broadcast_to(np.expand_dims(found.table, new_axes), shape))


def _pointwise(function: Callable[..., Any], operands: list[Lookup], aval: Any) -> Lookup | None:
    """Beside a permuted array, a constant must be the same everywhere."""
    permutation = next((found.permutation for found in operands if found.permutation), None)
    tables = []
    for table, own in operands:
        if permutation is None or (own == permutation and table.size == aval.size):
            tables.append(table)
        elif own is None and table.min() == table.max():
            tables.append(table.flat[0])
        else:
            return None
    with np.errstate(all="ignore"):
        table = function(*tables)
    return None if table is None else Lookup(np.asarray(table).astype(aval.dtype), permutation)
