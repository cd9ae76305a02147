"""Float64 values that carry a bound on the error of computing them in float32.

This is where every tolerance comes from. A result passes if it is the correct rounding of some number
within the bound, so most bfloat16 and float16 elements have exactly one right value.
"""

import math
from dataclasses import dataclass

import numpy as np

UNIT = 2.0**-24  # the relative error of one float32 rounding
_RSQRT_ERROR = 4 * UNIT  # GPUs approximate it to two units in the last place


def rounded(value, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(np.float32).astype(dtype).astype(np.float64)


@dataclass(frozen=True)
class Bounded:
    value: np.ndarray
    error: np.ndarray | float = 0.0

    @classmethod
    def of(cls, exact):
        return exact if isinstance(exact, cls) else cls(np.asarray(exact).astype(np.float64))

    def __add__(self, other):
        other = Bounded.of(other)
        return _float32(self.value + other.value, self.error + other.error)

    def __sub__(self, other):
        other = Bounded.of(other)
        return self + Bounded(-other.value, other.error)

    def __mul__(self, other):
        other = Bounded.of(other)
        error = np.abs(self.value) * other.error + (np.abs(other.value) + other.error) * self.error
        return _float32(self.value * other.value, error)

    def rsqrt(self):
        value = self.value**-0.5
        return Bounded(value, value * (self.error / self.value / 2 + _RSQRT_ERROR))

    def sigmoid(self):
        """Of exact values. `exp` is good to two units in the last place, after its argument is scaled."""
        value = 1 / (1 + np.exp(-self.value))
        return Bounded(value, value * UNIT * (8 + 2 * np.abs(self.value)))

    def moved(self, move):
        """`move` indexes or reshapes an array."""
        return Bounded(move(self.value), move(self.error + np.zeros_like(self.value)))

    def sum_to(self, shape, repeats=1):
        """The gradient of an array of this shape that was broadcast."""
        aligned = (1,) * (self.value.ndim - len(shape)) + shape
        total = self.sum(tuple(axis for axis, extent in enumerate(aligned) if extent == 1), repeats)
        return total.moved(lambda array: array.reshape(shape))

    def sum(self, axes, repeats=1):
        """In any reasonable order: twice the depth of a tree. Each term counts `repeats` times."""
        terms = np.broadcast_to(repeats, self.value.shape).sum(axes).max(initial=1)
        depth = 4 + 2 * math.log2(terms)
        error = self.error + depth * UNIT * np.abs(self.value)
        return Bounded(*((part * repeats).sum(axes, keepdims=True) for part in (self.value, error)))

    def mean(self, axes):
        return self.sum(axes) * (1 / math.prod(self.value.shape[axis] for axis in axes))

    def rounded(self, dtype):
        """Where the error could not change the rounding, the result is exact."""
        if dtype == np.float32:  # no rounding at all, so a fused multiply-add may span it
            return self
        value, (low, high) = rounded(self.value, dtype), self.interval(dtype)
        return Bounded(value, np.maximum(value - low, high - value))

    def interval(self, dtype):
        return rounded(self.value - self.error, dtype), rounded(self.value + self.error, dtype)

    def admits(self, name, actual, select=lambda bound: bound):
        """Asserts that `actual` lies within the bound, after `select` has expanded that to its shape."""
        low, high = (select(bound.astype(np.float32)) for bound in self.interval(actual.dtype))
        assert actual.shape == low.shape, name
        actual = np.asarray(actual).astype(np.float32)
        wrong = ~((low <= actual) & (actual <= high))
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise AssertionError(
                f"{name}: {wrong.sum()} of {wrong.size} elements are wrong. The first, at {at}, is "
                f"{actual[at]:.9g}, outside [{low[at]:.9g}, {high[at]:.9g}]."
            )


def _float32(value, error):
    return Bounded(value, error + UNIT * np.abs(value))
