"""Arranges operands of any rank and broadcasting into the rows that kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.errors import Unsupported
from jaxnorm.spec.norm import Rows

Shape = tuple[Any, ...]  # extents may be symbolic

# Unless the parameters have that many rows already, their slots may be at most this share of the rows.
_MAX_SLOT_SHARE = 1 / 4
_FEW_SLOTS = 1024


@dataclass(frozen=True)
class RowLayout:
    """The leading axes of activations and of parameters, as a kernel gets them."""

    rows: Rows
    width: Any
    activation_axes: Shape
    parameter_axes: Shape
    expanded: Shape  # what a parameter is broadcast to, at the rank of x, before it is reshaped

    def activation(self, last: Any = None) -> Shape:
        return (*self.activation_axes, self.width if last is None else last)

    @property
    def parameter(self) -> Shape:
        return (*self.parameter_axes, self.width)

    def spread(self, parameter: jax.Array) -> jax.Array:
        return jnp.broadcast_to(parameter, self.expanded).reshape(self.parameter)

    def collect(self, gradient: jax.Array, shape: Shape) -> jax.Array:
        """The transpose of `spread`. Over slots, XLA turns this sum into the gradient's all-reduce."""
        axes = [axis for axis, extent in enumerate(shape) if extent != self.expanded[axis]]
        return gradient.reshape(self.expanded).sum(axes, keepdims=True, promote_integers=False)


def arrange(shape: Shape, normalised_rank: int, parameters: Sequence[Shape], devices: int) -> RowLayout:
    """For an array that XLA may still split over `devices` as it likes. Raises `Unsupported` if it cannot."""
    lead, normalised = shape[:-normalised_rank], shape[-normalised_rank:]
    start, stop = _shared_run(lead, parameters)
    if devices == 1 or not lead:
        outer, shared, inner = (math.prod(part) for part in (lead[:start], lead[start:stop], lead[stop:]))
        before, after = ((extent,) if extent != 1 else () for extent in (outer, inner))
        expanded = (*lead[:start], *[1] * (stop - start), *lead[stop:], *normalised)
        rows = Rows(len(before), 1, len(after))
        return RowLayout(
            rows, math.prod(normalised), (*before, shared, *after), (*before, 1, *after), expanded
        )
    return _arrange_with_slots(lead, normalised, start, stop, devices)


def _shared_run(lead: Shape, parameters: Sequence[Shape]) -> tuple[int, int]:
    """The run of leading axes with the most rows along which no parameter varies."""

    def rows_in(run: tuple[int, int]) -> tuple[float, int]:
        extents = lead[run[0] : run[1]]
        return math.prod(n if isinstance(n, int) else math.inf for n in extents), len(extents)

    runs = [
        (start, stop)
        for stop in range(len(lead), -1, -1)
        for start in range(stop + 1)
        if all(extent == 1 for shape in parameters for extent in shape[start:stop])
    ]
    return max(runs, key=rows_in)


def _arrange_with_slots(lead: Shape, normalised: Shape, start: int, stop: int, devices: int) -> RowLayout:
    """XLA splits a custom call only along axes that every operand has.

    So the parameters are broadcast to one copy, a slot, for each shard that XLA could make.
    """
    slots = list(lead)
    for axis in range(start, stop):
        slots[axis] = math.gcd(lead[axis], devices)

    # The last axis can be cut into (slots, rest), of which XLA sees only the slots.
    cut = start < stop == len(lead)
    extents = (*lead[:-1], slots[-1], lead[-1] // slots[-1]) if cut else lead

    # An axis whose shards could mix real rows with padding gets a parameter of its own for each index.
    own_rows = math.prod(lead[:start]) * math.prod(lead[stop:])
    for axis in range(start, stop):
        if _may_mix_padding(extents[axis], slots[axis], devices):
            slots[start : axis + 1] = extents[start : axis + 1]
            start = axis + 1
    if math.prod(slots) > max(_FEW_SLOTS, own_rows, _MAX_SLOT_SHARE * math.prod(lead)):
        raise Unsupported(
            f"splitting rows of shape {lead} over {devices} devices needs too many copies of the parameters"
        )

    rows = Rows(start, stop - start + cut, len(lead) - stop, batch_rank=len(lead), devices=devices)
    parameter_axes = (*slots, 1) if cut else tuple(slots)
    return RowLayout(rows, math.prod(normalised), extents, parameter_axes, (*slots, *normalised))


def _may_mix_padding(extent: int, slots: int, devices: int) -> bool:
    """Whether some device could hold both real and padding rows of an axis.

    Auto mesh axes may shard unevenly, and padding rows hold garbage. XLA masks padding slots out of a
    gradient's sum, which is enough only if each device has either real rows and slots alone, or none.
    """
    splits = [ways for ways in range(2, devices + 1) if devices % ways == 0 and extent % ways]
    return any(slots != extent or extent % math.ceil(extent / ways) for ways in splits)
