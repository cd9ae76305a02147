"""Finds RMSNorm and LayerNorm: x, perhaps centred, over the root of its variance, with weight and bias."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxnorm.core.body import Body, variables
from jaxnorm.fusion.trace.recognise.axes import (
    Axes,
    Operand,
    can_restore,
    from_source,
    named,
    own_axes,
    to_source,
)
from jaxnorm.fusion.trace.recognise.match import Match, NearMiss
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial, fit_float32, number, symbol, tidy
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Atom,
    Equation,
    ancestors,
    before_casts,
    is_cast,
    rounds,
    unused_without,
)
from jaxnorm.fusion.trace.recognise.walk import Value, Walk, exponent, summed_dimensions
from jaxnorm.jax_internals import name_of
from jaxnorm.ops.norm.api import layer_norm, rms_norm

X, ABS, MEAN, MEAN_SQUARE = map(symbol, ("x", "abs", "mean", "mean square"))
VARIANCE = MEAN_SQUARE - MEAN * MEAN

# A weight for each head or each sample joins the norm only if this many rows share it. With fewer, its
# gradient is nearly as large as x, and XLA fuses the product as well as a kernel does.
_MIN_SHARING_ROWS = 32


class _Root(NamedTuple):
    """`sqrt(variance + eps)`. In polynomials it is the symbol "std N", and its reciprocal is "rstd N"."""

    center: bool
    eps: float


class _Norm(NamedTuple):
    """`normalised * weight + bias`. Each polynomial is a number plus a multiple of at most one operand."""

    weight: Polynomial
    bias: Polynomial


class _NormWalk(Walk):
    pointwise = ("abs", "max", "sqrt", "rsqrt")

    def __init__(self, body: Body, source: Var, reduced: Sequence[int]) -> None:
        super().__init__(body, source, reduced)
        self.roots: dict[int, _Root] = {}  # by the position of the equation
        self.run()
        self.uses: dict[str, list[Var]] = defaultdict(list)  # the values in which each symbol appears
        for var, value in self.values.items():
            for name in value.polynomial.symbols:
                self.uses[name].append(var)

    def admit(self, operand: Operand, axes: Axes) -> Polynomial | None:
        aval, varying = operand.atom.aval, set(named(operand.axes))
        sharing = math.prod(extent for axis, extent in enumerate(self.shape) if axis not in varying)
        is_shared = not isinstance(sharing, int) or sharing >= _MIN_SHARING_ROWS
        is_column = varying <= self.reduced or (varying > self.reduced and is_shared)
        return self.new_operand(operand) if is_column and aval.dtype in FLOATS else None

    def sum(self, eqn: Equation, polynomial: Polynomial, summed: set[int], axes: Axes) -> Value | None:
        if summed != self.reduced:
            return None
        once, rest = polynomial.divide("x")
        twice, once = once.divide("x")
        if not (twice.symbols | once.symbols | rest.symbols) <= {"mean", "mean square"}:
            return None
        return Value((twice * MEAN_SQUARE + once * MEAN + rest) * self.width, axes)

    def apply(self, eqn: Equation, operands: list[Polynomial], axes: Axes) -> Polynomial | None:
        name, power = eqn.primitive.name, exponent(eqn, operands)
        if name == "abs":
            return ABS if operands[0] == X else None
        if name == "max":  # a guard against a variance that rounding has made negative
            guarded, floor = operands if operands[0] else operands[::-1]
            return guarded if not floor and _as_variance(guarded) else None
        if power == 2 and operands[0] == ABS:
            return X * X
        if power in (0.5, -0.5):
            return self._root(eqn, operands[0], "std" if power > 0 else "rstd")
        if power == -1:
            return _reciprocal(operands[0])
        if name == "div" and operands[1].symbols:
            inverse = _reciprocal(operands[1])
            return inverse and operands[0] * inverse
        return super().apply(eqn, operands, axes)

    def _root(self, eqn: Equation, radicand: Polynomial, kind: str) -> Polynomial | None:
        """`sqrt(a * variance + b)` is `sqrt(a) * sqrt(variance + b / a)`, which covers sums and N - 1."""
        if not (found := _as_variance(radicand)):
            return None
        factor, root = found
        position = self.body.positions[eqn.outvars[0]]
        self.roots[position] = root
        return symbol(f"{kind} {position}") * factor ** (0.5 if kind == "std" else -0.5)

    def as_norm(self, var: Atom, position: int) -> _Norm | None:
        """`var` as a norm that divides by the root at `position`."""
        value, producer = self.values[var], self.body.maker_of(var)
        if var.aval.shape != self.shape or value.axes != own_axes(self.shape) or not can_restore(var.aval):
            return None
        if producer and is_cast(producer) and not rounds(producer):
            return None  # the reader can widen the result, which is half the bytes to store
        scaled, bias = value.polynomial.divide(f"rstd {position}")
        weight, _ = scaled.divide("x")
        if not weight or scaled != weight * (X - MEAN if self.roots[position].center else X):
            return None
        for part in (weight, bias):
            if len(part.symbols) > 1 or not part.symbols <= self.operands.keys():
                return None
            if any(len(monomial) > 1 for monomial in part.terms):
                return None
        return _Norm(weight, bias)


def find_norms(body: Body) -> Iterator[Match | NearMiss]:
    """One result for each square root of a sum of squares along rows."""
    walks: dict[tuple[Var, tuple[int, ...]], _NormWalk] = {}
    for position, root in enumerate(body.eqns):
        if not _is_root(body, root):
            continue
        sums = (eqn for eqn in ancestors(body, root.invars[0], _is_sum) if _is_sum(eqn))
        total, squared = next(((eqn, a) for eqn in sums if (a := _squared(body, eqn))), (None, None))
        if total is None or squared is None:
            continue
        rank, axes = squared.aval.ndim, tuple(sorted(summed_dimensions(total)))
        if len(axes) == rank > 1:
            continue  # the norm of a whole array, as in gradient clipping
        sources = _sources(body, squared)
        reason = _unsupported(squared, axes)
        for source in () if reason else sources:
            if (source, axes) not in walks:
                walks[source, axes] = _NormWalk(body, source, axes)
            found = _match(walks[source, axes], position, total, axes)
            if isinstance(found, Match):
                yield found
                break
            reason = reason or found
        else:
            if rank > 1:
                yield NearMiss("layer_norm" if sources[1:] else "rms_norm", root.source_info, str(reason))


def _match(walk: _NormWalk, position: int, total: Equation, axes: tuple[int, ...]) -> Match | str:
    """The longest norm around the root at `position` that needs none of its own steps kept."""
    body = walk.body
    if position not in walk.roots:
        return _why_no_root(walk, body.eqns[position])
    norms = [(var, norm) for var in walk.uses[f"rstd {position}"] if (norm := walk.as_norm(var, position))]
    for var, norm in reversed(norms):
        names = sorted(norm.weight.symbols | norm.bias.symbols)
        invars = (walk.source, *(walk.operands[name].atom for name in names))
        replaces = unused_without(body, [var], variables(invars))
        if {body.eqns[position], total} <= replaces and len(variables(invars)) == len(invars):
            root = walk.roots[position]
            if not fit_float32(root.eps, *_weight_options(norm.weight), *norm.bias.terms.values()):
                return "its eps for a mean of squares, or another constant, is outside float32's normal range"
            columns = {name: walk.operands[name].axes for name in names}
            call = _Call(root, norm, axes, columns, var.aval)
            name, source_info = "layer_norm" if root.center else "rms_norm", body.eqns[position].source_info
            return Match(name, invars, (var,), body.positions[var], replaces, call, source_info)
    return "its statistic is also used elsewhere" if norms else _why_no_norm(walk, position)


@dataclass(frozen=True)
class _Call:
    root: _Root
    norm: _Norm
    axes: tuple[int, ...]
    columns: dict[str, Axes]
    result: Any  # the type that the user's code gave it

    def __call__(self, x: jax.Array, *columns: jax.Array) -> list[jax.Array]:
        pairs = zip(self.columns.items(), columns, strict=True)
        arrays = {name: to_source(array, axes, x.ndim) for (name, axes), array in pairs}
        weight = _affine(self.norm.weight, arrays)[0]
        weight_offset, out_scale = _weight_options(self.norm.weight)
        bias, bias_factor, bias_constant = _affine(self.norm.bias, arrays)
        if bias is None:
            bias = jnp.float32(bias_constant) if bias_constant else None
        elif (bias_factor, bias_constant) != (1, 0):
            bias = bias.astype(jnp.float32) * bias_factor + bias_constant
        y = (layer_norm if self.root.center else rms_norm)(
            x,
            weight,
            bias,
            eps=self.root.eps,
            axis=self.axes,
            weight_offset=weight_offset,
            out_scale=out_scale,
            out_dtype=self.result.dtype,
        )
        return [from_source(y, own_axes(y.shape), self.result)]


def _weight_options(weight: Polynomial) -> tuple[float, float]:
    """The op's `weight_offset` and `out_scale`."""
    scale = weight.coefficient(*weight.symbols)
    return weight.coefficient() / scale if weight.symbols else 0.0, tidy(scale)


def _affine(polynomial: Polynomial, arrays: dict[str, jax.Array]) -> tuple[jax.Array | None, float, float]:
    """`(array, factor, constant)` such that the polynomial is `array * factor + constant`."""
    name = next(iter(polynomial.symbols), "")
    return arrays.get(name), polynomial.coefficient(name), polynomial.coefficient()


def _as_variance(polynomial: Polynomial) -> tuple[float, _Root] | None:
    """`(a, root)` such that the polynomial is `a * (variance + root.eps)`."""
    factor, constant = polynomial.coefficient("mean square"), polynomial.coefficient()
    for center, variance in ((False, MEAN_SQUARE), (True, VARIANCE)):
        if factor > 0 and constant >= 0 and polynomial == variance * factor + number(constant):
            return tidy(factor), _Root(center, constant / tidy(factor))
    return None


def _reciprocal(polynomial: Polynomial) -> Polynomial | None:
    match list(polynomial.terms.items()):
        case [((name,), factor)] if name.startswith("std "):
            return symbol("r" + name) * (1 / factor)
    return None


def _is_root(body: Body, eqn: Equation) -> bool:
    name = eqn.primitive.name
    return name in ("sqrt", "rsqrt") or (
        name == "pow" and body.constants.number(eqn.invars[1]) in (0.5, -0.5)
    )


def _is_sum(eqn: Equation) -> bool:
    return eqn.primitive.name in ("reduce_sum", "dot_general")


def _squared(body: Body, total: Equation) -> Atom | None:
    """The array whose squares `total` seems to add up. This only says where to start: the walk decides."""
    eqn = (
        total if total.primitive.name == "dot_general" else body.maker_of(before_casts(body, total.invars[0]))
    )
    if eqn and eqn.primitive.name in ("mul", "div"):  # the squares may be divided by N before the sum
        arrays = [atom for atom in eqn.invars if body.constants.number(atom) is None]
        eqn = body.maker_of(before_casts(body, arrays[0])) if len(arrays) == 1 else eqn
    if eqn is None:
        return None
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        left, right = (_sources(body, atom) for atom in eqn.invars)
        is_square = any(a is b for a in left for b in right)
    else:
        power = body.constants.number(eqn.invars[1]) if name == "pow" else eqn.params.get("y")
        is_square = name == "square" or power == 2
    return eqn.invars[0] if is_square and isinstance(eqn.invars[0], Var) else None


def _sources(body: Body, squared: Atom) -> list[Atom]:
    """The candidates for the input: first what was centred, if anything was, and then what is squared."""
    eqn = body.maker_of(before_casts(body, squared))
    if eqn and eqn.primitive.name == "abs":
        squared = eqn.invars[0]
        eqn = body.maker_of(before_casts(body, squared))
    sources = [before_casts(body, squared, exact=True)]
    if eqn and eqn.primitive.name == "sub" and eqn.invars[0].aval.shape == squared.aval.shape:
        sources[:0] = variables([before_casts(body, eqn.invars[0], exact=True)])
    return sources


def _unsupported(squared: Atom, axes: tuple[int, ...]) -> str | None:
    shape, dtype = squared.aval.shape, squared.aval.dtype
    if dtype not in FLOATS:
        return f"it is computed in {np.dtype(dtype).name}, and the kernels compute in float32"
    if axes != tuple(range(len(shape) - len(axes), len(shape))):
        return f"it normalises axes {axes} of shape {shape}, which are not the last ones"
    if not all(isinstance(shape[axis], int) for axis in axes):
        return "its width is symbolic"
    return "its rows have fewer than two elements" if math.prod(shape[axis] for axis in axes) < 2 else None


def _why_no_root(walk: _NormWalk, root: Equation) -> str:
    if value := walk.value(root.invars[0]):
        if value.polynomial.symbols & walk.operands.keys():
            return "its eps is a traced value, and the kernels need a Python number"
        return "what is under its root is not a variance plus a non-negative eps"
    stops = {id(eqn) for eqn in walk.stops}
    path = ancestors(walk.body, root.invars[0], lambda eqn: id(eqn) in stops)
    stop = next((eqn for eqn in path if id(eqn) in stops), None)
    return f"its statistic passes through `{name_of(stop)}`" if stop else "its statistic is not a variance"


def _why_no_norm(walk: _NormWalk, position: int) -> str:
    uses = dict.fromkeys((*walk.uses[f"std {position}"], *walk.uses[f"rstd {position}"]))
    if any(walk.values[var].polynomial.coefficient() for var in uses):
        return "its eps is added outside the root"
    if any("x" in walk.values[var].polynomial.symbols for var in uses):
        return "its result is not the normalised input times one weight plus one bias"
    readers = (eqn for var in uses for eqn in walk.body.readers_of(var))
    for eqn in sorted(readers, key=walk.body.positions.__getitem__):
        if eqn.outvars and eqn.outvars[0] not in walk.values:
            if eqn.primitive.name in ("mul", "div"):
                return "its statistic scales something other than the rows that it was taken from"
            return f"its statistic passes through `{name_of(eqn)}`"
    return "its statistic does not scale its input"
