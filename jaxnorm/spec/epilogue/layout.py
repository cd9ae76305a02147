"""Which element of the accumulator each element of an array belongs to.

Number an array's elements in row-major order and write that number in mixed radix. A *layout* gives,
for each digit from the most significant down, its size and its stride in the flattened accumulator.
A reshape keeps the layout as it is, and a broadcast adds digits of stride 0.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from jaxnorm.spec.epilogue.program import Bits


class Unsupported(Exception):
    """A kernel cannot do this. The message says why, and what it can do."""


class Digit(NamedTuple):
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size


Layout = tuple[Digit, ...]
Shape = Sequence[int]

_STRADDLES = (
    "its axes cut across the accumulator's rows, halves or groups; reshape to (M, N // g, g) or "
    "(M // g, g, N)"
)


def size(layout: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in layout)


def concatenated(parts: Iterable[Iterable[Digit]]) -> Layout:
    """One layout from consecutive parts, in as few digits as possible."""
    digits: list[Digit] = []
    for digit in itertools.chain.from_iterable(parts):
        if digits and digits[-1].stride == digit.end:
            digits[-1] = Digit(digit.stride, digits[-1].size * digit.size)
        elif digit.size > 1:
            digits.append(digit)
    return tuple(digits)


def by_axis(layout: Layout, shape: Shape) -> list[Layout]:
    """The digits of each axis of an array of this shape."""
    rest, axes = list(layout), list[Layout]()
    for extent in reversed(shape):
        digits: Layout = ()
        while extent > 1:
            digit = rest.pop()
            taken = min(digit.size, extent)
            if digit.size % taken or extent % taken:
                raise Unsupported(_STRADDLES)
            if taken < digit.size:
                rest.append(Digit(digit.stride * taken, digit.size // taken))
            digits, extent = (Digit(digit.stride, taken), *digits), extent // taken
        axes.insert(0, digits)
    return axes


def broadcast(layout: Layout, shape: Shape, target: Shape, axes: Sequence[int]) -> Layout:
    """The layout after `lax.broadcast_in_dim`."""
    if _is_reshape(shape, target, axes):
        return layout
    own = dict(zip(axes, by_axis(layout, shape), strict=True))
    return concatenated(own.get(axis) or [Digit(0, extent)] for axis, extent in enumerate(target))


def unbroadcast(layout: Layout, shape: Shape, target: Shape, axes: Sequence[int]) -> Layout:
    """The layout before it, given that after."""
    if _is_reshape(shape, target, axes):
        return layout
    if math.prod(shape) == 1:
        return ()
    digits = by_axis(layout, target)
    return concatenated(digits[axis] for axis, extent in zip(axes, shape, strict=True) if extent > 1)


def unified(layouts: Sequence[Layout]) -> Layout:
    """The layout of a pointwise result. Where one argument is broadcast, another decides."""
    ends = sorted({size(layout[i:]) for layout in layouts for i in range(len(layout) + 1)})
    sizes = _ratios(ends)[::-1]
    digits = []
    for candidates in zip(*(by_axis(layout, sizes) for layout in layouts), strict=True):
        placed = {digit for (digit,) in candidates if digit.stride}
        if len(placed) > 1:
            raise Unsupported("its arguments come from unrelated positions of the accumulator")
        digits.append(placed.pop() if placed else candidates[0][0])
    return _distinct(digits)


def anchored(layout: Layout, total: int) -> Layout:
    """Place each broadcast digit just below the digit before it: a statistic spreads over its group."""
    digits: list[Digit] = []
    for digit in layout:
        above = digits[-1].stride if digits else total
        if not digit.stride and above % digit.size:
            raise Unsupported("it broadcasts a value beyond the group that it came from")
        digits.append(digit if digit.stride else Digit(above // digit.size, digit.size))
    return _distinct(digits)


def cut(layout: Iterable[Digit], strides: Iterable[int]) -> Layout:
    """The same layout, with a digit starting at each of `strides` that falls within one."""
    strides, digits = set(strides), list[Digit]()
    for digit in layout:
        if not digit.stride:
            digits.append(digit)
            continue
        starts = sorted({digit.stride, digit.end, *(s for s in strides if digit.stride < s < digit.end)})
        digits += reversed(list(map(Digit, starts, _ratios(starts))))
    return tuple(digits)


def edges(layout: Iterable[Digit]) -> set[int]:
    return {edge for digit in layout for edge in (digit.stride, digit.end)}


def _is_reshape(shape: Shape, target: Shape, axes: Sequence[int]) -> bool:
    """A broadcast whose axes are out of order transposes."""
    return math.prod(shape) == math.prod(target) and list(axes) == sorted(axes)


def _ratios(ascending: Sequence[int]) -> list[int]:
    if any(high % low for low, high in itertools.pairwise(ascending)):
        raise Unsupported(_STRADDLES)
    return [high // low for low, high in itertools.pairwise(ascending)]


def _distinct(digits: Sequence[Digit]) -> Layout:
    placed = sorted(digit for digit in digits if digit.stride)
    if any(high.stride % low.end for low, high in itertools.pairwise(placed)):
        raise Unsupported("it pairs elements of a group with one another")
    return concatenated([digits])


class Frame(NamedTuple):
    """The accumulator's extents, in the order of the fields of `Bits`."""

    rows: int
    halves: int
    cols: int  # of one half

    @property
    def size(self) -> int:
        return self.rows * self.halves * self.cols

    @property
    def axes(self) -> tuple[Digit, Digit, Digit]:
        return Digit(self.halves * self.cols, self.rows), Digit(self.cols, self.halves), Digit(1, self.cols)

    def within_axes(self, layout: Layout) -> list[tuple[str, Digit]]:
        """Each digit's axis, and the digit in that axis's own units."""
        digits = cut(layout, edges(self.axes))
        # A group that does not divide the row, or its half, would start at other columns in the next.
        _ratios(sorted(edges((*digits, *self.axes)) - {0}))
        return [
            (name, Digit(digit.stride // axis.stride, digit.size))
            for digit in digits
            for name, axis in zip(Bits._fields, self.axes, strict=True)
            if axis.stride <= digit.stride < axis.end
        ]

    def mask(self, layout: Layout) -> Bits:
        """The fewest bits that tell all of the layout's elements apart."""
        bits, extents = Bits(), dict(zip(Bits._fields, self, strict=True))
        for name, digit in self.within_axes(layout):
            lowest = digit.stride & -digit.stride
            is_bounded = digit.end.bit_count() == 1 and (digit.end < extents[name] or name == "half")
            bits |= Bits(**{name: digit.end - lowest if is_bounded else -lowest})
        return bits

    def layouts(self, mask: Bits) -> list[Layout]:
        """The digits of the rows, halves and columns of a `Matrix` that varies over `mask`."""
        layouts = []
        for axis, bits in zip(self.axes, mask, strict=True):
            width = (bits if bits >= 0 else ~bits).bit_length()
            digits = [Digit(axis.stride << width, axis.size >> width)] if bits < 0 else []
            digits += [Digit(axis.stride << i, 2) for i in reversed(range(width)) if bits >> i & 1]
            layouts.append(concatenated([digits]))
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
        """`target` has every digit of `source`. The array is broadcast along the others."""
        strides = edges(source + target)
        source, target = cut(source, strides), cut(target, strides)
        places = [target.index(digit) for digit in source]
        order = sorted(range(len(source)), key=places.__getitem__)
        sizes = (tuple(digit.size for digit in layout) for layout in (source, target))
        return cls(next(sizes), tuple(order), next(sizes), tuple(sorted(places)), tuple(shape))

    def __call__(self, array: jax.Array) -> jax.Array:
        ordered = array.reshape(self.source).transpose(self.order)
        return lax.broadcast_in_dim(ordered, self.target, self.axes).reshape(self.shape)
