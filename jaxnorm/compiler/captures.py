"""Brings the values that do not depend on the accumulator into a program.

A value's last broadcasts and pointwise steps are cheaper inside the kernel than in a pass over memory, so
the program repeats them, and loads what they start from.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.builder import Builder, is_pointwise, widened
from jaxnorm.compiler.graph import Operation, Value
from jaxnorm.compiler.layout import Frame, Layout
from jaxnorm.errors import Unsupported
from jaxnorm.spec.program import period


class Placed(NamedTuple):
    value: Value
    layout: Layout


def keeps_order(operation: Operation) -> bool:
    """Whether the result has the argument's elements in their order."""
    if operation.name == "reshape":
        return operation.params["dimensions"] is None
    return operation.name == "squeeze"


def _before_broadcast(value: Value, shape: Sequence[int], layout: Layout, axes: Sequence[int] = ()) -> Placed:
    return Placed(value, layouts.unbroadcast(layout, value.shape, shape, axes or range(len(value.shape))))


def _ingredients(value: Value, layout: Layout) -> list[Placed]:
    """What the kernel could compute the value from. Empty if it must be loaded."""
    if (operation := value.producer) is None or operation.name == "optimization_barrier":
        return []
    inputs = operation.inputs
    try:
        if keeps_order(operation):
            return [Placed(inputs[0], layout)]
        if operation.name == "broadcast_in_dim":
            axes = operation.params["broadcast_dimensions"]
            return [_before_broadcast(inputs[0], value.shape, layout, axes)]
        if is_pointwise(operation.equation) and all(source.size <= value.size for source in inputs):
            return [_before_broadcast(source, value.shape, layout) for source in inputs]
    except Unsupported:  # an ingredient's axes cut across the accumulator's
        pass
    return []


class Captures:
    """`operands[i]` is what the `load` step with detail `i` reads."""

    def __init__(self, builder: Builder, frame: Frame, max_row_period: int | None) -> None:
        self._builder, self._frame, self._max_row_period = builder, frame, max_row_period
        self._steps: dict[Placed, int | Unsupported] = {}
        self.operands: list[Placed] = []

    def step(self, value: Value, shape: Sequence[int], layout: Layout) -> int:
        """The step for a captured value that is broadcast to an array of this shape and layout."""
        wanted = _before_broadcast(value, shape, layout)
        pending = [wanted]  # a stack, since recursion along a long chain would exhaust Python's
        while pending:
            ingredients = _ingredients(*pending[-1])
            if missing := [placed for placed in ingredients if placed not in self._steps]:
                pending += reversed(missing)
            elif (placed := pending.pop()) not in self._steps:
                self._steps[placed] = self._make(placed, ingredients)
        return self._made(wanted)

    def _made(self, placed: Placed) -> int:
        step = self._steps[placed]
        if isinstance(step, Unsupported):
            raise step
        return step

    def _make(self, placed: Placed, ingredients: Sequence[Placed]) -> int | Unsupported:
        try:
            step = self._recompute(placed.value, ingredients)
            return self._load(placed) if step is None else step
        except Unsupported as error:  # XLA may still compute something from it that can be loaded
            return error

    def _recompute(self, value: Value, ingredients: Sequence[Placed]) -> int | None:
        if isinstance(value.literal, np.ndarray) and value.size == 1:
            return self._builder.constant(value.literal.reshape(()), value.dtype)
        if value.producer is None or not ingredients:
            return None
        try:
            args = [self._made(placed) for placed in ingredients]
            return (
                self._builder.operation(value.producer, args)
                if is_pointwise(value.producer.equation)
                else args[0]
            )
        except Unsupported:
            return None

    def _load(self, placed: Placed) -> int:
        dtype, varies = widened(placed.value.dtype), self._frame.mask(placed.layout)
        if self._max_row_period and period(varies.rows) > self._max_row_period:
            varies = varies._replace(rows=varies.rows | -self._max_row_period)  # XLA repeats the array
        self.operands.append(placed)
        return self._builder.add("load", dtype, detail=len(self.operands) - 1, varies=varies)
