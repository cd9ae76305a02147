"""Follows one array through the equations that read it, and writes each result as a polynomial."""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxnorm.core.body import Body, variables
from jaxnorm.fusion.trace.recognise.axes import (
    Axes,
    Operand,
    before_moves,
    is_placed,
    moved_dimensions,
    named,
    own_axes,
)
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial, number, symbol
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Atom,
    Equation,
)

# No spelling comes near these limits. They bound the work for each source, whatever the program does.
_MAX_STEPS = 64
_MAX_TERMS = 16
_MAX_OPERAND_DEPTH = 5

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "select_n")


class Value(NamedTuple):
    polynomial: Polynomial
    axes: Axes
    steps: int = 0  # the longest chain of equations from the source


class Walk:
    """The algebra that norms and losses share: arithmetic, casts, broadcasts and transposes.

    An equation with no rule ends the walk along that path. So `stop_gradient`, `custom_vjp`, sharding
    constraints and checkpoint names are never part of a match unless a subclass asks for them.

    Attributes:
        source: The array that is followed. Its element is the symbol "x".
        reduced: The axes of the source that sums may run along.
        values: What each variable that was reached is.
        operands: The other arrays that appear in the polynomials, by symbol.
        stops: The equations that read a value and have no rule, in order.
    """

    pointwise: tuple[str, ...] = ()  # the primitives, besides arithmetic, that `apply` has rules for

    def __init__(self, body: Body, source: Atom, reduced: Sequence[int]) -> None:
        self.body, self.source = body, source
        self.shape = source.aval.shape
        self.reduced = {axis for axis in reduced if self.shape[axis] != 1}
        self.width = math.prod(self.shape[axis] for axis in reduced)
        self.values = {source: Value(symbol("x"), own_axes(self.shape))}
        self.operands: dict[str, Operand] = {}
        self.stops: list[Equation] = []
        self._names: dict[tuple[int, Axes], str] = {}

    def run(self) -> None:
        readers = (eqn for var in self.values for eqn in self.body.readers_of(var))
        queue, last = sorted(self.body.positions[eqn] for eqn in readers), -1
        while queue:
            if (index := heapq.heappop(queue)) == last:
                continue
            last, eqn = index, self.body.eqns[index]
            steps = 1 + max(self.values[var].steps for var in variables(eqn.invars) if var in self.values)
            value = self.step(eqn) if len(eqn.outvars) == 1 and steps <= _MAX_STEPS else None
            if value is None or len(value.polynomial.terms) > _MAX_TERMS:
                self.stops.append(eqn)
                continue
            self.values[eqn.outvars[0]] = value._replace(steps=steps)
            for reader in self.body.readers_of(eqn.outvars[0]):
                heapq.heappush(queue, self.body.positions[reader])

    def value(self, atom: Atom) -> Value | None:
        return self.values.get(atom) if isinstance(atom, Var) else None

    def step(self, eqn: Equation) -> Value | None:
        name, first = eqn.primitive.name, self.value(eqn.invars[0])
        if first and (origins := moved_dimensions(eqn)) is not None:
            return Value(first.polynomial, tuple(None if d is None else first.axes[d] for d in origins))
        if name == "select_n" and (which := self.body.constants.number(eqn.invars[0])) is not None:
            return self.value(eqn.invars[1 + int(which)])  # `jnp.var` checks its constant divisor
        if name == "reduce_sum" and first:
            return self._sum(eqn, first, eqn.params["axes"])
        if name == "dot_general":
            return self._dot(eqn)
        if name in _ARITHMETIC or name in self.pointwise:
            placements = [range(atom.aval.ndim) for atom in eqn.invars]
            if joined := self._join(eqn.invars, placements, eqn.outvars[0].aval.shape):
                result = self.apply(eqn, *joined)
                return None if result is None else Value(result, joined[1])
        return None

    def apply(self, eqn: Equation, operands: list[Polynomial], axes: Axes) -> Polynomial | None:
        """The result of a pointwise equation."""
        return _arithmetic(eqn, operands)

    def sum(self, eqn: Equation, polynomial: Polynomial, summed: set[int], axes: Axes) -> Value | None:
        """The sum of a polynomial along the source's axes `summed`. The result has `axes`."""
        raise NotImplementedError

    def admit(self, operand: Operand, axes: Axes) -> Polynomial | None:
        """The polynomial for another array, if it may be combined with a value that has these axes."""
        raise NotImplementedError

    def new_operand(self, operand: Operand) -> Polynomial:
        name = self._names.setdefault((id(operand.atom), operand.axes), f"operand {len(self._names)}")
        self.operands[name] = operand
        return symbol(name)

    def _sum(self, eqn: Equation, value: Value, dimensions: Sequence[int]) -> Value | None:
        summed = {axis for d in dimensions if (axis := value.axes[d]) is not None}
        terms = math.prod(eqn.invars[0].aval.shape[d] for d in summed_dimensions(eqn))
        if terms != math.prod(self.shape[axis] for axis in summed):
            return None  # It also adds up copies that a broadcast made.
        axes = tuple(axis for d, axis in enumerate(value.axes) if d not in dimensions)
        return self.sum(eqn, value.polynomial, summed, axes)

    def _dot(self, eqn: Equation) -> Value | None:
        """An einsum is a product followed by a sum, or with no contraction only a product."""
        contracted, batch = eqn.params["dimension_numbers"]
        shape = eqn.outvars[0].aval.shape
        summed = range(len(shape), len(shape) + len(contracted[0]))
        shape += tuple(eqn.invars[0].aval.shape[d] for d in contracted[0])
        free = iter(range(len(batch[0]), summed.start))
        placements = []
        for side, atom in enumerate(eqn.invars):
            shared = {d: at for at, d in enumerate(batch[side])} | dict(
                zip(contracted[side], summed, strict=True)
            )
            placements.append([shared[d] if d in shared else next(free) for d in range(atom.aval.ndim)])
        if eqn.outvars[0].aval.dtype not in FLOATS or not (
            joined := self._join(eqn.invars, placements, shape)
        ):
            return None
        (left, right), axes = joined
        product = Value(left * right, axes)
        return self._sum(eqn, product, summed) if summed else product

    def _join(
        self, atoms: Sequence[Atom], placements: Sequence[Sequence[int]], shape: Sequence[Any]
    ) -> tuple[list[Polynomial], Axes] | None:
        """The operands of one equation as polynomials, and the axes of the shape that they broadcast to."""
        joint: list[int | None] = [None] * len(shape)
        values = [self.value(atom) for atom in atoms]
        for value, placement in zip(values, placements, strict=True):
            for axis, at in zip(value.axes, placement, strict=True) if value else ():
                if axis is not None and joint[at] not in (None, axis):
                    return None
                joint[at] = joint[at] if axis is None else axis
        if len(shape) == len(self.shape):
            # In `rstd * weight` no operand has the columns of x yet. Suppose that they are in their usual
            # place. If they are not, the product with x will disagree.
            for value, atom in zip(values, atoms, strict=True):
                for at in named(own_axes(atom.aval.shape)) if value is None else ():
                    if (
                        joint[at] is None
                        and shape[at] == self.shape[at]
                        and self.body.constants.number(atom) is None
                    ):
                        joint[at] = at
        axes = tuple(joint)
        if len(set(named(axes))) != len(named(axes)):
            return None
        operands = []
        for value, atom, placement in zip(values, atoms, placements, strict=True):
            own = tuple(axes[at] for at in placement)
            polynomial = value.polynomial if value else self._outside(atom, own, axes, _MAX_OPERAND_DEPTH)
            if polynomial is None:
                return None
            operands.append(polynomial)
        return operands, axes

    def _outside(self, atom: Atom, own: Axes, axes: Axes, depth: int) -> Polynomial | None:
        """The polynomial for an array that the walk did not reach, such as `1 + weight`."""
        if (constant := self.body.constants.number(atom)) is not None:
            return number(constant) if math.isfinite(constant) else None
        operand = before_moves(self.body, atom, own)
        eqn = self.body.maker_of(operand.atom)

        def whole() -> Polynomial | None:
            return self.admit(operand, axes) if is_placed(operand) else None

        def expanded() -> Polynomial | None:
            if not (eqn and depth and eqn.primitive.name in _ARITHMETIC and atom.aval.dtype in FLOATS):
                return None
            parts = [self._outside(a, operand.axes[: a.aval.ndim], axes, depth - 1) for a in eqn.invars]
            known = [part for part in parts if part is not None]
            return _arithmetic(eqn, known) if len(known) == len(parts) else None

        # Constants are taken into the polynomial. Other arithmetic stays the user's where it can.
        is_affine = eqn and eqn.primitive.name in ("add", "sub", "mul", "div", "neg")
        if eqn and is_affine and sum(self.body.constants.number(a) is None for a in eqn.invars) == 1:
            return expanded() or whole()
        return whole() or expanded()


def summed_dimensions(total: Equation) -> Sequence[int]:
    """The dimensions of its first operand that a sum or an einsum runs along."""
    is_einsum = total.primitive.name == "dot_general"
    return [int(d) for d in (total.params["dimension_numbers"][0][0] if is_einsum else total.params["axes"])]


def exponent(eqn: Equation, operands: Sequence[Polynomial]) -> float | None:
    """The constant power to which `eqn` raises its first operand."""
    match eqn.primitive.name:
        case "integer_pow":
            return eqn.params["y"]
        case "pow" if not operands[1].symbols:
            return operands[1].coefficient()
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(eqn.primitive.name)


def _arithmetic(eqn: Equation, operands: list[Polynomial]) -> Polynomial | None:
    match eqn.primitive.name, operands:
        case _ if eqn.outvars[0].aval.dtype not in FLOATS:
            return None
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a - b
        case "mul", [a, b]:
            return a * b
        case "div", [a, b] if b and not b.symbols:
            return a * (1 / b.coefficient())
        case "neg", [a]:
            return a * -1.0
        case "select_n", [which, if_false, if_true] if eqn.invars[0].aval.dtype == bool:
            return if_false + which * (if_true - if_false)
    return operands[0] * operands[0] if exponent(eqn, operands) == 2 else None
