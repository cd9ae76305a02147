"""The algebra of softmax cross-entropy, as a walk that starts at the logits.

Sums and gathers along the classes leave polynomials in these symbols, each of which is one number a row:

    loss, lse        the two results of `linear_cross_entropy`, for labels clipped into range
    mean             the mean logit, which label smoothing needs
    valid            1 if the label is in range, else 0. Spellings differ only where it is 0.
    nan N            what a gather returns for a label that is out of range
    shift N          whatever is subtracted to keep `exp` finite. It must cancel.
    stopped NAME     the symbol NAME, with no gradient
"""

import math
from typing import NamedTuple

from jax import lax
from jax.extend.core import Var

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.axes import Axes, Operand
from jaxnorm.fusion.trace.recognise.labels import dropped_dimension, gathered_labels, one_hot_labels
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial, number, symbol
from jaxnorm.fusion.trace.recognise.search import FLOATS, Equation
from jaxnorm.fusion.trace.recognise.walk import Value, Walk
from jaxnorm.jax_internals import CUSTOM_JVPS, body_of, library_name, name_of

X, HOT, LOSS, LSE, MEAN, VALID = map(symbol, ("x", "hot", "loss", "lse", "mean", "valid"))
LABEL_LOGIT = LSE - LOSS

_SHIFT_STEPS = ("max", "is_finite", "select_n", "stop_gradient")


class Result(NamedTuple):
    """A value with no axis of classes that the rest of the program reads."""

    if_valid: Polynomial
    if_invalid: Polynomial
    axes: Axes
    summed: tuple[int, ...]  # the axes of rows that were summed together with the classes


class SoftmaxWalk(Walk):
    pointwise = ("exp", "log", "abs")

    def __init__(self, body: Body, logits: Var, classes: int) -> None:
        super().__init__(body, logits, [classes])
        self.classes = classes
        self.labels: Operand | None = None
        self.totals: dict[Var, tuple[Value, tuple[int, ...]]] = {}  # sums over classes and rows at once
        self._exponents: dict[str, Polynomial] = {}  # the symbol "exp N" is `exp` of this
        self.run()

    def results(self) -> dict[Var, Result] | str:
        """Every value that is read outside the walk, or why `linear_cross_entropy` cannot give them all."""
        outputs = dict(self.totals)
        for var, value in self.values.items():
            for reader in (*self.body.readers_of(var), *([None] if var in self.body.results else [])):
                if reader and any(out in self.values or out in self.totals for out in reader.outvars):
                    continue
                if self.classes in value.axes:
                    use = f"read by `{name_of(reader)}`" if reader else "returned"
                    return f"its logits or probabilities are also {use}"
                outputs[var] = (value, ())
        results = {}
        for var, (value, summed) in outputs.items():
            if_valid, if_invalid = (value.polynomial.substitute({"valid": number(v)}) for v in (1, 0))
            if any(name.startswith("nan") for name in if_invalid.symbols):  # A NaN hides the shift.
                hidden = (name for name in if_invalid.symbols if name.startswith("stopped shift"))
                if_invalid = if_invalid.substitute(dict.fromkeys(hidden, number(0)))
            if any("shift" in name or "exp" in name for name in if_valid.symbols | if_invalid.symbols):
                return "its result depends on the maximum or the sum inside its softmax"
            results[var] = Result(if_valid, if_invalid, value.axes, summed)
        return results

    def step(self, eqn: Equation) -> Value | None:
        name, first = eqn.primitive.name, self.value(eqn.invars[0])
        if name in _SHIFT_STEPS and (shift := self._changed_shift(eqn)):
            return shift
        if first and name == "gather":
            return self._gather(eqn, first)
        if first and name == "reduce_max" and first.polynomial == X:
            axes = tuple(axis for d, axis in enumerate(first.axes) if d not in eqn.params["axes"])
            return None if self.classes in axes else Value(self._new_symbol("shift", eqn), axes)
        if first and (call := library_call(eqn)) and first.axes[call.classes] == self.classes:
            rest = first.polynomial - X
            result = self._exp(eqn, X - LSE) if call.is_softmax else LSE + rest
            axes = tuple(None if d is None else first.axes[d] for d in call.axes)
            return Value(result, axes) if self._is_per_row(rest) else None
        return super().step(eqn)

    def admit(self, operand: Operand, axes: Axes) -> Polynomial | None:
        if self.classes not in axes:
            return None  # Once the classes are summed, masks and weights stay the user's.
        if self.classes not in operand.axes:
            return self.new_operand(operand) if operand.atom.aval.dtype in FLOATS else None
        labels = one_hot_labels(self.body, operand, self.classes, self.width)
        return HOT if labels and self._accept(labels) else None

    def apply(self, eqn: Equation, operands: list[Polynomial], axes: Axes) -> Polynomial | None:
        exponents = [self.exponent(operand) for operand in operands]
        match eqn.primitive.name, exponents:
            case "exp", _:
                return self._exp(eqn, operands[0]) if self.classes in axes else None
            case "log", [exponent]:
                return exponent
            case "abs", [Polynomial()]:
                return operands[0]
            case "div", [Polynomial() as above, Polynomial() as below]:
                return self._exp(eqn, above - below)
        result = super().apply(eqn, operands, axes)
        is_linear = eqn.primitive.name in ("add", "sub", "neg", "div") or (
            eqn.primitive.name == "mul" and not all(operand.symbols for operand in operands)
        )
        return result if is_linear or self.classes in axes else None

    def sum(self, eqn: Equation, polynomial: Polynomial, summed: set[int], axes: Axes) -> Value | None:
        if self.classes not in summed:
            return None
        rows = tuple(sorted(summed - {self.classes}))
        if (exponent := self.exponent(polynomial)) is not None:
            is_softmax = not rows and self._is_per_row(exponent - X)
            return Value(self._exp(eqn, exponent - X + LSE), axes) if is_softmax else None
        picked, unpicked = polynomial.divide("hot")
        parts = (*picked.divide("x"), *unpicked.divide("x"))
        if not all(map(self._is_per_row, parts)):
            return None
        total = VALID * (parts[0] * LABEL_LOGIT + parts[1]) + (parts[2] * MEAN + parts[3]) * self.width
        if rows:
            self.totals[eqn.outvars[0]] = (Value(total, axes), rows)
        return None if rows else Value(total, axes)

    def exponent(self, polynomial: Polynomial) -> Polynomial | None:
        """The logarithm of a polynomial that is one "exp" symbol."""
        return self._exponents.get(polynomial.lone_symbol or "")

    def _gather(self, eqn: Equation, value: Value) -> Value | None:
        if (dropped := dropped_dimension(self.body, eqn)) is not None:
            return Value(value.polynomial, value.axes[:dropped] + value.axes[dropped + 1 :])
        exponent = self.exponent(value.polynomial)
        factor, rest = (value.polynomial if exponent is None else exponent).divide("x")
        gathered = gathered_labels(self.body, eqn, value.axes, self.classes)
        if not (gathered and self._is_per_row(factor) and self._is_per_row(rest)):
            return None
        picked = factor * LABEL_LOGIT + rest
        mode, fill = eqn.params["mode"], eqn.params["fill_value"]
        if mode == lax.GatherScatterMode.CLIP:
            otherwise = picked
        elif mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:  # XLA clips, and the gradient's scatter drops.
            moving = (name for name in picked.symbols if not name.startswith("stopped"))
            otherwise = picked.substitute({name: symbol(f"stopped {name}") for name in moving})
        elif mode == lax.GatherScatterMode.FILL_OR_DROP and math.isnan(fill):
            otherwise = self._new_symbol("nan", eqn)
        elif mode == lax.GatherScatterMode.FILL_OR_DROP and math.isfinite(fill) and exponent is None:
            otherwise = number(float(fill))
        else:
            return None
        if not self._accept(gathered.labels):
            return None
        picked = otherwise + VALID * (picked - otherwise)
        return Value(picked if exponent is None else self._exp(eqn, picked), gathered.axes)

    def _changed_shift(self, eqn: Equation) -> Value | None:
        """Softmax is the same for any shift, so a function of a shift is just another one."""
        values = [self.value(atom) for atom in eqn.invars if self.body.constants.number(atom) is None]
        names = [(value and value.polynomial.lone_symbol) or "" for value in values]
        if not all("shift" in name for name in names) or len({value and value.axes for value in values}) != 1:
            return None
        if not values[0] or len(values[0].axes) != eqn.outvars[0].aval.ndim:
            return None
        is_stopped = eqn.primitive.name == "stop_gradient" or all("stopped" in name for name in names)
        return Value(self._new_symbol("stopped shift" if is_stopped else "shift", eqn), values[0].axes)

    def _accept(self, labels: Operand) -> bool:
        """One call of the op has one set of labels."""
        self.labels = self.labels or labels
        return self.labels.atom is labels.atom and self.labels.axes == labels.axes

    def _is_per_row(self, polynomial: Polynomial) -> bool:
        return not polynomial.symbols & {"x", "hot", *self._exponents}

    def _exp(self, eqn: Equation, exponent: Polynomial) -> Polynomial:
        result = self._new_symbol("exp", eqn)
        self._exponents[str(result.lone_symbol)] = exponent
        return result

    def _new_symbol(self, kind: str, eqn: Equation) -> Polynomial:
        return symbol(f"{kind} {self.body.positions[eqn.outvars[0]]}")


class LibraryCall(NamedTuple):
    is_softmax: bool  # or else logsumexp
    classes: int
    axes: Axes  # of the result


def library_call(eqn: Equation) -> LibraryCall | None:
    """`eqn` as `jax.nn.softmax` or `jax.nn.logsumexp` along one axis. In newer JAX each is a `custom_jvp`.

    A user's own `custom_jvp` may have any derivative, so the function must be JAX's.
    """
    if eqn not in CUSTOM_JVPS or (len(eqn.invars), len(eqn.outvars)) != (1, 1):
        return None
    closed = body_of(eqn)
    jaxpr = closed.jaxpr
    sums = [inner.params["axes"] for inner in jaxpr.eqns if inner.primitive.name == "reduce_sum"]
    if len(sums) != 1 or len(sums[0]) != 1 or not library_name(jaxpr):
        return None
    walk = SoftmaxWalk(Body.of(closed), jaxpr.invars[0], int(sums[0][0]))
    if (result := walk.value(jaxpr.outvars[0])) is None:
        return None
    is_softmax = walk.exponent(result.polynomial) == X - LSE
    return (
        LibraryCall(is_softmax, walk.classes, result.axes) if is_softmax or result.polynomial == LSE else None
    )
