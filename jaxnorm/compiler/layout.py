"""Which element of the accumulator each element of an array belongs to.

As in CuTe, a *layout* is a list of *modes*, each with a size and a stride, here from the slowest to the
fastest. It maps the row-major index of an array's element to a position in the flattened accumulator. For
an (M, 256) accumulator, `acc[:, ::2]` has one mode, of size 128 M and stride 2. A reshape keeps the layout
as it is, and a broadcast adds modes of stride 0.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from jaxnorm.errors import Unsupported
from jaxnorm.spec.program import Bits


class Mode(NamedTuple):
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size


Layout = tuple[Mode, ...]
Shape = Sequence[int]

_STRADDLES = (
    "its axes cut across the accumulator's rows, halves or groups; reshape to (M, N // g, g) or "
    "(M // g, g, N)"
)


def size(layout: Iterable[Mode]) -> int:
    return math.prod(mode.size for mode in layout)


def concatenated(parts: Iterable[Iterable[Mode]]) -> Layout:
    """One layout from consecutive parts, in as few modes as possible."""
    modes: list[Mode] = []
    for mode in itertools.chain.from_iterable(parts):
        if modes and modes[-1].stride == mode.end:
            modes[-1] = Mode(mode.stride, modes[-1].size * mode.size)
        elif mode.size > 1:
            modes.append(mode)
    return tuple(modes)


def by_axis(layout: Layout, shape: Shape) -> list[Layout]:
    """The modes of each axis of an array of this shape."""
    rest, axes = list(layout), list[Layout]()
    for extent in reversed(shape):
        modes: Layout = ()
        while extent > 1:
            mode = rest.pop()
            taken = min(mode.size, extent)
            if mode.size % taken or extent % taken:
                raise Unsupported(_STRADDLES)
            if taken < mode.size:
                rest.append(Mode(mode.stride * taken, mode.size // taken))
            modes, extent = (Mode(mode.stride, taken), *modes), extent // taken
        axes.insert(0, modes)
    return axes


def broadcast(layout: Layout, shape: Shape, target: Shape, axes: Sequence[int]) -> Layout:
    """The layout after `lax.broadcast_in_dim`."""
    if _is_reshape(shape, target, axes):
        return layout
    own = dict(zip(axes, by_axis(layout, shape), strict=True))
    return concatenated(own.get(axis) or [Mode(0, extent)] for axis, extent in enumerate(target))


def unbroadcast(layout: Layout, shape: Shape, target: Shape, axes: Sequence[int]) -> Layout:
    """The layout of the operand of `lax.broadcast_in_dim`, given that of its result."""
    if _is_reshape(shape, target, axes):
        return layout
    if math.prod(shape) == 1:
        return ()
    modes = by_axis(layout, target)
    return concatenated(modes[axis] for axis, extent in zip(axes, shape, strict=True) if extent > 1)


def unified(layouts: Sequence[Layout]) -> Layout:
    """The layout of a pointwise result. Where one argument is broadcast, another decides."""
    ends = sorted({size(layout[i:]) for layout in layouts for i in range(len(layout) + 1)})
    sizes = _ratios(ends)[::-1]
    modes = []
    for candidates in zip(*(by_axis(layout, sizes) for layout in layouts), strict=True):
        placed = {mode for (mode,) in candidates if mode.stride}
        if len(placed) > 1:
            raise Unsupported("its arguments come from unrelated positions of the accumulator")
        modes.append(placed.pop() if placed else candidates[0][0])
    return _distinct(modes)


def anchored(layout: Layout, total: int) -> Layout:
    """Place each broadcast mode just below the mode before it: a statistic spreads over its group."""
    modes: list[Mode] = []
    for mode in layout:
        above = modes[-1].stride if modes else total
        if not mode.stride and above % mode.size:
            raise Unsupported("it broadcasts a value beyond the group that it came from")
        modes.append(mode if mode.stride else Mode(above // mode.size, mode.size))
    return _distinct(modes)


def cut(layout: Iterable[Mode], strides: Iterable[int]) -> Layout:
    """The same layout, with a mode starting at each of `strides` that falls within one."""
    strides, modes = set(strides), list[Mode]()
    for mode in layout:
        if not mode.stride:
            modes.append(mode)
            continue
        starts = sorted({mode.stride, mode.end, *(s for s in strides if mode.stride < s < mode.end)})
        modes += reversed(list(map(Mode, starts, _ratios(starts))))
    return tuple(modes)


def without(layout: Layout, modes: Layout) -> Layout:
    """What is left of a layout when the positions that `modes` run over are taken out."""
    return tuple(
        own for own in cut(layout, edges(modes)) if not any(m.stride <= own.stride < m.end for m in modes)
    )


def edges(layout: Iterable[Mode]) -> set[int]:
    return {edge for mode in layout for edge in (mode.stride, mode.end)}


def _cut_alike(first: Layout, second: Layout) -> tuple[Layout, Layout]:
    strides = edges(first + second)
    return cut(first, strides), cut(second, strides)


def _is_reshape(shape: Shape, target: Shape, axes: Sequence[int]) -> bool:
    """A broadcast whose axes are out of order transposes."""
    return math.prod(shape) == math.prod(target) and list(axes) == sorted(axes)


def _ratios(ascending: Sequence[int]) -> list[int]:
    if any(high % low for low, high in itertools.pairwise(ascending)):
        raise Unsupported(_STRADDLES)
    return [high // low for low, high in itertools.pairwise(ascending)]


def _distinct(modes: Sequence[Mode]) -> Layout:
    placed = sorted(mode for mode in modes if mode.stride)
    if any(high.stride % low.end for low, high in itertools.pairwise(placed)):
        raise Unsupported("it combines each element of a group with every other, as an outer product does")
    return concatenated([modes])


class Frame(NamedTuple):
    """The accumulator's extents, in the order of the fields of `Bits`."""

    rows: int
    halves: int
    cols: int  # of one half

    @property
    def size(self) -> int:
        return self.rows * self.halves * self.cols

    @property
    def axes(self) -> tuple[Mode, Mode, Mode]:
        return Mode(self.halves * self.cols, self.rows), Mode(self.cols, self.halves), Mode(1, self.cols)

    def within_axes(self, layout: Layout) -> list[tuple[str, Mode]]:
        """Each mode's axis, and the mode in that axis's own units."""
        modes = cut(layout, edges(self.axes))
        # A group that does not divide the row, or its half, would start at other columns in the next.
        _ratios(sorted(edges((*modes, *self.axes)) - {0}))
        return [
            (name, Mode(mode.stride // axis.stride, mode.size))
            for mode in modes
            for name, axis in zip(Bits._fields, self.axes, strict=True)
            if axis.stride <= mode.stride < axis.end
        ]

    def mask(self, layout: Layout) -> Bits:
        """The fewest bits that tell all of the layout's elements apart."""
        bits, extents = Bits(), dict(zip(Bits._fields, self, strict=True))
        for name, mode in self.within_axes(layout):
            lowest = mode.stride & -mode.stride
            is_bounded = mode.end.bit_count() == 1 and (mode.end < extents[name] or name == "half")
            bits |= Bits(**{name: mode.end - lowest if is_bounded else -lowest})
        return bits

    def layouts(self, mask: Bits) -> list[Layout]:
        """The modes of the rows, halves and columns of a `Matrix` that varies over `mask`."""
        layouts = []
        for axis, bits in zip(self.axes, mask, strict=True):
            width = (bits if bits >= 0 else ~bits).bit_length()
            modes = [Mode(axis.stride << width, axis.size >> width)] if bits < 0 else []
            modes += [Mode(axis.stride << i, 2) for i in reversed(range(width)) if bits >> i & 1]
            layouts.append(concatenated([modes]))
        return layouts


class Move(NamedTuple):
    """Rearranges an array from one layout to another. Mostly that is a reshape, which costs nothing."""

    source: tuple[int, ...]
    order: tuple[int, ...]
    target: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def between(cls, source: Layout, target: Layout, shape: Shape) -> Move:
        """`target` has every mode of `source`. The array is broadcast along the others."""
        try:  # Modes that stay apart keep their sharding.
            source, target = _cut_alike(source, target)
        except Unsupported:  # Groups of 3 rows and of 8 have no common cut, but all the rows together do.
            source, target = _cut_alike(concatenated([source]), concatenated([target]))
        places = [target.index(mode) for mode in source]
        order = sorted(range(len(source)), key=places.__getitem__)
        sizes = (tuple(mode.size for mode in layout) for layout in (source, target))
        return cls(next(sizes), tuple(order), next(sizes), tuple(sorted(places)), tuple(shape))

    def __call__(self, array: jax.Array) -> jax.Array:
        ordered = array.reshape(self.source).transpose(self.order)
        return lax.broadcast_in_dim(ordered, self.target, self.axes).reshape(self.shape)
