"""Sees arrays as matrices with the same rows, for the rules that cut a GEMM by its columns or along K."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Atom, size, type_of
from jaxnorm.fusion import storage
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import BROADCASTS, COPIES, RESHAPES
from jaxnorm.sharding import mesh_axes

MOST_PARTS = 4


class Columns(NamedTuple):
    """All the axes that follow those of the rows."""

    rows: tuple[Any, ...]

    @property
    def axis(self) -> int:
        return len(self.rows)

    def width(self, atom: Atom) -> int:
        return size(atom, range(self.axis, type_of(atom).ndim))

    def has_rows(self, eqn: JaxprEqn) -> bool:
        shapes = (type_of(atom).shape for atom in (eqn.invars[0], *eqn.outvars))
        return all(shape[: self.axis] == self.rows and len(shape) > self.axis for shape in shapes)

    def is_regrouping(self, eqn: JaxprEqn) -> bool:
        """Whether an equation keeps each element in its row and its column."""
        if eqn in BROADCASTS:
            axes = list(eqn.params["broadcast_dimensions"])
            return storage.is_view(eqn) and axes == sorted(axes) and self.has_rows(eqn)
        is_transposing = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
        return (eqn in RESHAPES or eqn in COPIES) and not is_transposing and self.has_rows(eqn)

    def are_local(self, atom: Atom, planner: GroupPlanner) -> bool:
        return _is_local(atom, range(self.axis, type_of(atom).ndim), planner)

    def can_slice(self, atom: Atom, axes: Sequence[int], parts: Iterable[Atom]) -> bool:
        """Whether the first of an array's `axes` can be cut where these parts of the columns end."""
        return bool(axes) and all(self.width(part) % max(size(atom, axes[1:]), 1) == 0 for part in parts)

    @staticmethod
    def sliced(array: jax.Array, axes: Sequence[int], start: int, width: int) -> jax.Array:
        """Some of the columns that lie along `axes`."""
        inner = math.prod(array.shape[axis] for axis in axes[1:])
        return lax.slice_in_dim(array, start // inner, (start + width) // inner, axis=axes[0])


def is_replicated(weight: Atom, planner: GroupPlanner) -> bool:
    """XLA gathers a sharded weight once for both passes, but would gather a slice of it again."""
    return _is_local(weight, range(type_of(weight).ndim), planner)


def _is_local(atom: Atom, axes: Iterable[int], planner: GroupPlanner) -> bool:
    """Whether each device surely has these axes whole. On an Auto mesh, a slice might cross devices."""
    aval = type_of(atom)
    mesh = aval.sharding.mesh
    is_known = planner.target.devices <= math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    is_static = all(isinstance(extent, int) and extent for extent in aval.shape)
    return is_known and is_static and not any(mesh_axes(aval)[axis] for axis in axes)
