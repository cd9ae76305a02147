"""Tracks which axis of one array, the source, each dimension of another array runs along.

Shapes cannot tell: in a square matrix, a row statistic that is broadcast the wrong way has the right shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.search import (
    Atom,
    Equation,
    is_cast,
)
from jaxnorm.jax_internals import BROADCASTS, RESHAPES, TRANSPOSES, VARYING_CASTS, Kind
from jaxnorm.sharding import partitions, squeezed, with_partitions

# For each dimension, an axis of the source. None marks a dimension along which the array does not vary.
Axes = tuple[int | None, ...]

_DIMENSION_MOVES = Kind(BROADCASTS, TRANSPOSES, RESHAPES)


class Operand(NamedTuple):
    """An array that is combined with the source, such as a weight."""

    atom: Atom
    axes: Axes


def own_axes(shape: Sequence[Any]) -> Axes:
    return tuple(None if extent == 1 else axis for axis, extent in enumerate(shape))


def named(axes: Axes) -> list[int]:
    return [axis for axis in axes if axis is not None]


def moved_dimensions(eqn: Equation) -> Axes | None:
    """If `eqn` only moves, adds or drops dimensions: the operand's dimension behind each of the result's."""
    name = eqn.primitive.name
    if len(eqn.invars) != 1:
        return None
    if is_cast(eqn) or eqn in VARYING_CASTS:
        return own_axes(eqn.invars[0].aval.shape)
    if eqn not in _DIMENSION_MOVES:
        return None
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    own = own_axes(before)
    if name == "transpose":
        return tuple(own[dimension] for dimension in eqn.params["permutation"])
    if name == "broadcast_in_dim":
        origins = dict(zip(eqn.params["broadcast_dimensions"], own, strict=True))
    elif eqn.params["dimensions"] is not None and name == "reshape":
        return None
    elif [n for n in before if n != 1] == [n for n in after if n != 1]:
        origins = dict(zip(named(own_axes(after)), named(own), strict=True))
    else:
        return None
    return tuple(origins.get(dimension) for dimension in range(len(after)))


def before_moves(body: Body, atom: Atom, axes: Axes) -> Operand:
    """What `atom` was before it was cast, broadcast or transposed."""
    while (eqn := body.maker_of(atom)) and (origins := moved_dimensions(eqn)) is not None:
        atom, moved = eqn.invars[0], dict(zip(origins, axes, strict=True))
        axes = tuple(moved.get(dimension) for dimension in range(atom.aval.ndim))
    return Operand(atom, tuple(None if n == 1 else a for a, n in zip(axes, atom.aval.shape, strict=True)))


def is_placed(operand: Operand) -> bool:
    """Whether every dimension along which the operand may vary is an axis of the source."""
    return len(named(operand.axes)) == len(named(own_axes(operand.atom.aval.shape)))


def to_source(array: jax.Array, axes: Axes, rank: int) -> jax.Array:
    """An operand's value, arranged to broadcast against a source of this rank."""
    order = named(axes)
    array = squeezed(jnp.asarray(array), [d for d, axis in enumerate(axes) if axis is None])
    array = lax.transpose(array, sorted(range(len(order)), key=order.__getitem__))
    return lax.expand_dims(array, [axis for axis in range(rank) if axis not in order])


def from_source(array: jax.Array, axes: Axes, aval: Any) -> jax.Array:
    """The inverse of `to_source`, with the type that the user's code gave this value."""
    order = named(axes)
    if axes != own_axes(array.shape):
        array = squeezed(array, [axis for axis in range(array.ndim) if axis not in order])
        array = lax.transpose(array, [sorted(order).index(axis) for axis in order])
        array = lax.expand_dims(array, [d for d, axis in enumerate(axes) if axis is None])
    array = jnp.broadcast_to(array.astype(aval.dtype), aval.shape)
    array = with_partitions(array, partitions(aval), aval.sharding.mesh)
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def can_restore(aval: Any) -> bool:
    """Whether `from_source` can give an array this type."""
    kinds = (aval.sharding.spec, aval.manual_axis_type)
    return not aval.weak_type and not any(kind.unreduced or kind.reduced for kind in kinds)
