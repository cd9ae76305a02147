"""The algebra of softmax cross-entropy, as a walk that starts at the logits.

Sums and gathers along the classes leave polynomials in these symbols, each of which is one number a row:

    loss, lse        results of `linear_cross_entropy`, for labels clipped into range
    entropy, argmax  two more of them. The symbol "argmax of softmax" is 0 in a row that a NaN has filled.
    mean             the mean logit, which label smoothing needs
    valid            1 if the label is in range, else 0. Spellings differ only where it is 0.
    nan N            what a gather returns for a label that is out of range
    shift N          whatever is subtracted to keep `exp` finite. It must cancel.
    stopped NAME     the symbol NAME, with no gradient

On the way there are also these, and none may be left in a result:

    exp N            `exp` of a polynomial. A term holds at most one.
    zero exp N       1 where that has underflowed, else 0. It is what `where(p > 0, p * log(p), 0)` tests.

Under a mask of tokens, as `where=` gives, the polynomials describe the tokens that are kept. The others pass
through infinities, so a result is taken only if the user's code finally replaces them with a constant.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import Var

from jaxnorm.core.body import Body, variables
from jaxnorm.fusion.trace.recognise.axes import Axes, Operand, before_moves, moved_dimensions
from jaxnorm.fusion.trace.recognise.labels import (
    dropped_dimension,
    gathered_labels,
    one_hot_labels,
    token_mask,
)
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial, number, symbol
from jaxnorm.fusion.trace.recognise.search import FLOATS, Atom, Equation
from jaxnorm.fusion.trace.recognise.walk import Value, Walk
from jaxnorm.jax_internals import CUSTOM_JVPS, body_of, is_plain_call, library_name, name_of

X, HOT, LOSS, LSE, MEAN, VALID = map(symbol, ("x", "hot", "loss", "lse", "mean", "valid"))
ENTROPY, ARGMAXES = symbol("entropy"), ("argmax", "argmax of softmax")
LABEL_LOGIT = LSE - LOSS

_SHIFT_STEPS = ("max", "is_finite", "select_n", "stop_gradient")


class Result(NamedTuple):
    """A value with no axis of classes that the rest of the program reads."""

    if_valid: Polynomial
    if_invalid: Polynomial
    axes: Axes
    summed: tuple[int, ...]  # the axes of rows that were summed together with the classes
    fill: float | None  # its value for the tokens that the walk's mask leaves out, if it depends on that


class SoftmaxWalk(Walk):
    """It starts at `logits`, which are variables with one value, and enters no variable in `taken`."""

    pointwise = ("exp", "log", "abs", "gt", "lt", "eq", "ne")

    def __init__(self, body: Body, logits: Sequence[Var], classes: int, taken: Collection[Var] = ()) -> None:
        super().__init__(body, logits[0], [classes])
        self.values |= dict.fromkeys(logits, self.values[self.source])
        self.classes, self._taken = classes, {*taken, *logits}
        self.labels: Operand | None = None
        self.mask: Operand | None = None
        self.totals: dict[Var, tuple[Value, tuple[int, ...]]] = {}  # sums over classes and rows at once
        self._exponents: dict[str, Polynomial] = {}  # the symbol "exp N" is `exp` of this
        self._fills: dict[Var, float | None] = {}  # for all that depends on the mask; None if not constant
        self.run()

    @property
    def masks_classes(self) -> bool:
        """Whether the walk ended at a mask of the logits or their exponentials that is not one of tokens."""
        for eqn in self.stops:
            if is_masking(self.body, eqn):
                mask, value = eqn.invars[0], self.value(eqn.invars[2])
            elif len(eqn.invars) == 2 and library_call(eqn):
                mask, value = eqn.invars[1], self.value(eqn.invars[0])
            else:
                continue
            if (
                value
                and self.classes in value.axes
                and not self.value(mask)
                and not self._tokens(mask, value)
            ):
                return True
        return False

    def results(self, logits: Collection[Var]) -> dict[Var, Result] | str:
        """Every value that is read outside the walk, or why `linear_cross_entropy` cannot give them all.

        The steps to other `logits` do not count, since those have walks of their own.
        """
        outputs, followed = dict(self.totals), {*self.values, *self.totals, *logits}
        for var, value in self.values.items():
            for reader in (*self.body.readers_of(var), *([None] if var in self.body.results else [])):
                if reader and not followed.isdisjoint(reader.outvars):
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
            if _has_inner_symbols(if_valid) or _has_inner_symbols(if_invalid):
                return "its result depends on the maximum or the sum inside its softmax"
            if self._fills.get(var, 0) is None:
                return "a `where` masks tokens before its softmax, and none replaces their results after it"
            results[var] = Result(if_valid, if_invalid, value.axes, summed, self._fills.get(var))
        return results

    def step(self, eqn: Equation) -> Value | None:
        result, masked = eqn.outvars[0], [var for var in variables(eqn.invars) if var in self._fills]
        if result in self._taken or any(map(self._is_settled, masked)):
            return None
        if masked:
            keeps_zero = eqn.primitive.name in ("neg", "reduce_sum") or moved_dimensions(eqn) is not None
            self._fills[result] = 0.0 if keeps_zero and self._fills[masked[0]] == 0 else None
        return self._where(eqn) or self._of_kept_tokens(eqn)

    def _of_kept_tokens(self, eqn: Equation) -> Value | None:
        name, first = eqn.primitive.name, self.value(eqn.invars[0])
        if name in _SHIFT_STEPS and (shift := self._changed_shift(eqn)):
            return shift
        if first and name == "select_n" and not first.polynomial:  # `entr` tests for a negative probability.
            return self.value(eqn.invars[1])
        if first and name == "gather":
            return self._gather(eqn, first)
        if first and name in ("reduce_max", "argmax"):
            return self._largest(eqn, first)
        if first and (call := library_call(eqn)) and first.axes[call.classes] == self.classes:
            return self._library_call(eqn, first, call)
        if eqn in CUSTOM_JVPS and library_name(body_of(eqn).jaxpr) in ("xlogy", "_xlogx"):
            return self._times_logarithm(eqn)
        return super().step(eqn)

    def admit(self, operand: Operand, axes: Axes) -> Polynomial | None:
        if self.classes not in axes:
            return None  # Once the classes are summed, masks and weights stay the user's.
        if self.classes not in operand.axes:
            return self.new_operand(operand) if operand.atom.aval.dtype in FLOATS else None
        labels = one_hot_labels(self.body, operand, self.classes, self.width)
        return HOT if labels and self._accept(labels) else None

    def apply(self, eqn: Equation, operands: list[Polynomial], axes: Axes) -> Polynomial | None:
        name, exponents = eqn.primitive.name, [self.exponent(operand) for operand in operands]
        match name, exponents:
            case "exp", _:
                return self._exp(operands[0]) if self.classes in axes else None
            case "log", [exponent]:
                return exponent
            case "abs", [Polynomial()]:
                return operands[0]
            case "div", [_, Polynomial() as below]:
                return self._merged(operands[0] * self._exp(below * -1.0))
            case "gt" | "lt" | "eq" | "ne", [Polynomial() as exponent, _] if exponent and not operands[1]:
                is_zero = symbol(f"zero {operands[0].lone_symbol}")
                return {"lt": number(0), "eq": is_zero}.get(name, number(1) - is_zero)
        result = super().apply(eqn, operands, axes)
        is_linear = name in ("add", "sub", "neg", "div") or (
            name == "mul" and (any(exponents) or not all(operand.symbols for operand in operands))
        )
        return self._merged(result) if result is not None and (is_linear or self.classes in axes) else None

    def sum(self, eqn: Equation, polynomial: Polynomial, summed: set[int], axes: Axes) -> Value | None:
        if self.classes not in summed:
            return None
        rows, total = tuple(sorted(summed - {self.classes})), Polynomial()
        for name in sorted(polynomial.symbols & self._exponents.keys()):
            weight, polynomial = polynomial.divide(name)
            offset, (slope, rest) = self._exponents[name] - X, weight.divide("x")
            if not all(map(self._is_per_row, (offset, slope, rest))):
                return None
            # The mean of the logits under their own softmax is `lse - entropy`.
            total += self._exp(offset + LSE) * (slope * (LSE - ENTROPY) + rest)
        picked, unpicked = polynomial.divide("hot")
        parts = (*picked.divide("x"), *unpicked.divide("x"))
        if not all(map(self._is_per_row, parts)):
            return None
        total += VALID * (parts[0] * LABEL_LOGIT + parts[1]) + (parts[2] * MEAN + parts[3]) * self.width
        if rows:
            self.totals[eqn.outvars[0]] = (Value(total, axes), rows)
        return None if rows else Value(total, axes)

    def exponent(self, polynomial: Polynomial) -> Polynomial | None:
        """The logarithm of a polynomial that is one "exp" symbol, or is 1."""
        return Polynomial() if polynomial == number(1) else self._exponents.get(polynomial.lone_symbol or "")

    def _largest(self, eqn: Equation, value: Value) -> Value | None:
        """A maximum or an argmax over the classes, of anything that ranks them as the logits do."""
        is_argmax = eqn.primitive.name == "argmax"
        exponent = self.exponent(value.polynomial) if is_argmax else None
        slope, rest = (exponent or value.polynomial).divide("x")
        axes = tuple(axis for d, axis in enumerate(value.axes) if d not in eqn.params["axes"])
        if self.classes in axes or slope.symbols or slope.coefficient() <= 0:
            return None
        if not all("shift" in name or name == "lse" for name in rest.symbols):
            return None
        argmax = symbol("argmax of softmax" if rest.symbols else "argmax")
        return Value(argmax if is_argmax else self._new_symbol("shift", eqn), axes)

    def _library_call(self, eqn: Equation, value: Value, call: "LibraryCall") -> Value | None:
        rest = value.polynomial - X
        if not self._is_per_row(rest) or not all(self._accept_mask(m, value) for m in eqn.invars[1:]):
            return None
        if eqn.invars[1:]:
            self._fills[eqn.outvars[0]] = None
        axes = tuple(None if d is None else value.axes[d] for d in call.axes)
        return Value(self._exp(X - LSE) if call.is_softmax else LSE + rest, axes)

    def _times_logarithm(self, eqn: Equation) -> Value | None:
        """`xlogy(a, p)`, or the `p * log(p)` inside `entr`."""
        joined = self._join(eqn.invars, [range(a.aval.ndim) for a in eqn.invars], eqn.outvars[0].aval.shape)
        logarithm = self.exponent(joined[0][-1]) if joined and self.classes in joined[1] else None
        return Value(self._merged(joined[0][0] * logarithm), joined[1]) if joined and logarithm else None

    def _where(self, eqn: Equation) -> Value | None:
        """`where(mask, value, constant)` for a mask of tokens. After the loss it can stay the user's."""
        if not is_masking(self.body, eqn) or not (value := self.value(eqn.invars[2])):
            return None
        if self.value(eqn.invars[0]) or not (self.classes in value.axes or eqn.invars[2] in self._fills):
            return None
        if not self._accept_mask(eqn.invars[0], value):
            return None
        self._fills[eqn.outvars[0]] = self.body.constants.number(eqn.invars[1])
        return value

    def _tokens(self, mask: Atom, value: Value) -> Operand | None:
        """A mask may have fewer dimensions than the value that it masks."""
        return token_mask(self.body, mask, value.axes[len(value.axes) - mask.aval.ndim :], self.classes)

    def _accept_mask(self, atom: Atom, value: Value) -> bool:
        """One walk has one mask."""
        mask = self._tokens(atom, value)
        self.mask = self.mask or mask
        return mask is not None and mask == self.mask

    def _is_settled(self, var: Var) -> bool:
        """Whether a masked value could be a result, which later steps would only spoil."""
        value = self.value(var)
        if value is None or self._fills[var] is None:
            return False
        return self.classes not in value.axes and not _has_inner_symbols(value.polynomial)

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
        return Value(picked if exponent is None else self._exp(picked), gathered.axes)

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
        return not any(name in ("x", "hot") or "exp" in name for name in polynomial.symbols)

    def _exp(self, exponent: Polynomial) -> Polynomial:
        if not exponent:
            return number(1)
        known = (name for name, other in self._exponents.items() if other == exponent)
        name = next(known, f"exp {len(self._exponents)}")
        self._exponents.setdefault(name, exponent)
        return symbol(name)

    def _merged(self, polynomial: Polynomial) -> Polynomial:
        """With the exponentials of each term multiplied into one, and without the terms that are zero."""
        total = Polynomial()
        for names, coefficient in polynomial.terms.items():
            if not any(f"zero {name}" in names for name in names):
                exponent = sum((self._exponents.get(name, Polynomial()) for name in names), Polynomial())
                others = tuple(name for name in names if name not in self._exponents)
                total += Polynomial([(others, coefficient)]) * self._exp(exponent)
        return total

    def _new_symbol(self, kind: str, eqn: Equation) -> Polynomial:
        return symbol(f"{kind} {self.body.positions[eqn.outvars[0]]}")


def _has_inner_symbols(polynomial: Polynomial) -> bool:
    return any("shift" in name or "exp" in name for name in polynomial.symbols)


def is_masking(body: Body, eqn: Equation) -> bool:
    """Whether `eqn` is `where(mask, array, constant)`, with a mask that is not known while tracing."""
    if eqn.primitive is not lax.select_n_p or eqn.invars[0].aval.dtype != bool:
        return False
    return body.constants.number(eqn.invars[0]) is None and body.constants.number(eqn.invars[1]) is not None


class LibraryCall(NamedTuple):
    is_softmax: bool  # or else logsumexp
    classes: int
    axes: Axes  # of the result


class _LibraryWalk(SoftmaxWalk):
    def _accept_mask(self, atom: Atom, value: Value) -> bool:
        """Only the caller can tell whether its `where=` is a mask of tokens."""
        return before_moves(self.body, atom, (None,) * atom.aval.ndim).atom in self.body.invars[1:]


def library_call(eqn: Equation) -> LibraryCall | None:
    """`eqn` as `jax.nn.softmax` or `jax.nn.logsumexp` along one axis. In newer JAX each is a `custom_jvp`.

    A user's own `custom_jvp` may have any derivative, so the function must be JAX's.
    """
    if eqn not in CUSTOM_JVPS or len(eqn.outvars) != 1:
        return None
    logits, *masks = (atom.aval for atom in eqn.invars)
    jaxpr = (closed := body_of(eqn)).jaxpr
    sums = [inner.params["axes"] for inner in jaxpr.eqns if inner.primitive.name == "reduce_sum"]
    if len(sums) != 1 or len(sums[0]) != 1 or not library_name(jaxpr):
        return None
    if len(masks) > 1 or any(mask.dtype != bool or mask.ndim > logits.ndim for mask in masks):
        return None
    body = Body.of(closed).inlined(is_plain_call)
    walk = _LibraryWalk(body, body.invars[:1], int(sums[0][0]))
    if (result := walk.value(body.outvars[0])) is None:
        return None
    is_softmax = walk.exponent(result.polynomial) == X - LSE
    return (
        LibraryCall(is_softmax, walk.classes, result.axes) if is_softmax or result.polynomial == LSE else None
    )
