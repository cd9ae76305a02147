"""Traces logits back to their matrix product, through a bias, scales, a softcap and changes to the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxnorm.core.body import Body
from jaxnorm.fusion.precision import factor_dtype
from jaxnorm.fusion.trace.recognise.axes import Operand, before_moves, is_placed, named
from jaxnorm.fusion.trace.recognise.polynomial import fit_float32, tidy
from jaxnorm.fusion.trace.recognise.rows import RowStep, classes_before
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Atom,
    Equation,
    is_cast,
)
from jaxnorm.jax_internals import NAMES, checkpoint_name_of, name_of
from jaxnorm.ops.loss.arguments import SplitScale

_MAX_STEPS = 32


@dataclass(frozen=True)
class Head:
    """Logits that are `softcap * tanh((x @ weight + bias * bias_factor) * scale / softcap)`.

    Attributes:
        dot: The matrix product.
        classes: The dimension of the product that holds the classes.
        features: The dimension of `x` that the product contracts.
        weight: As it was before any cast or transpose. Axis 0 is the features, and axis 1 the classes.
        scalars: The traced factors of the scale, such as a temperature, each with its power of 1 or -1.
        row_steps: What happens to the rows after the product.
        is_stopped: Whether the logits have passed through `stop_gradient`.
        names: Their checkpoint names.
    """

    dot: Equation
    classes: int
    x: Atom
    features: int
    weight: Operand
    bias: Atom | None
    bias_factor: float
    scale: float
    softcap: float | None
    scalars: tuple[tuple[Atom, int], ...]
    row_steps: tuple[RowStep, ...]
    is_stopped: bool
    names: tuple[str, ...] = field(compare=False)

    @property
    def inputs(self) -> list[Atom]:
        return [self.x, self.weight.atom, *([] if self.bias is None else [self.bias]), *dict(self.scalars)]

    def ranks_like(self, other: "Head") -> bool:
        """Whether two heads on one product differ by a positive factor at most, whatever their rows."""
        if (self.bias, self.bias_factor, self.scalars) != (other.bias, other.bias_factor, other.scalars):
            return False
        if self.softcap is None or other.softcap is None:
            return self.softcap == other.softcap
        return tidy(self.scale * other.softcap / (self.softcap * other.scale)) == 1

    def arguments(self, values: dict[Var, Any], row_steps: Sequence[RowStep]) -> dict[str, Any]:
        """The head as keyword arguments of `linear_cross_entropy`, for the rows that these steps leave."""
        # The op casts the weight to the dtype of x, so x must have the wider of the two factors' dtypes.
        left, right = (factor.aval.dtype for factor in self.dot.invars)
        dtype = factor_dtype(self.dot) or (left if left == right else jnp.float32)
        x = jnp.moveaxis(values[self.x].astype(dtype), self.features, -1)
        weight, is_transposed = values[self.weight.atom], self.weight.axes == (1, 0)
        if self.dot.params["out_sharding"] is not None:
            row_steps = [RowStep.of(self.dot, self.classes), *row_steps]
        for step in row_steps:
            x, weight = step.on_factors(x, weight, is_transposed)
        for step in self.row_steps:
            weight = step.constrained_weight(weight, is_transposed, x.dtype)
        # The bias keeps its own size, since a mask of `finfo.min` would overflow.
        scale: Any = tidy(self.scale * self.bias_factor)
        for atom, power in self.scalars:
            scalar = jnp.asarray(values[atom], jnp.float32).reshape(())
            scale = scale * scalar if power == 1 else scale / scalar
        bias = None if self.bias is None else values[self.bias].reshape(-1)
        return dict(
            x=x,
            weight=weight,
            transpose_weight=is_transposed,
            bias=bias,
            logit_scale=SplitScale(tidy(1 / self.bias_factor), scale),
            softcap=self.softcap,
        )


def find_head(body: Body, logits: Atom, classes: int) -> Head | str:
    """The head behind `logits`, whose dimension `classes` holds the classes, or why there is none."""
    scale, softcap, bias, bias_scale = 1.0, None, None, 1.0
    scalars, row_steps, names, is_stopped = list[tuple[Atom, int]](), list[RowStep](), list[str](), False
    for _ in range(_MAX_STEPS):
        if (eqn := body.maker_of(logits)) is None:
            break
        name, operands = eqn.primitive.name, list(eqn.invars)
        constants = [body.constants.number(atom) for atom in operands]
        if name == "dot_general":
            if isinstance(factors := _factors(body, eqn, classes), str):
                return factors
            logit_scale = tidy(scale * (softcap or 1.0))
            bias_factor = 1.0 if bias is None else tidy(bias_scale / scale)
            if not fit_float32(logit_scale, bias_factor, logit_scale * bias_factor, softcap or 0.0):
                return "its constant factors multiply to a number outside float32's normal range"
            return Head(
                eqn,
                classes,
                *factors,
                bias=bias,
                bias_factor=bias_factor,
                scale=logit_scale,
                softcap=softcap,
                scalars=tuple(scalars),
                row_steps=tuple(row_steps[::-1]),
                is_stopped=is_stopped,
                names=tuple(names),
            )
        is_outermost = bias is None and not scalars  # No other array joins the logits after this step.
        if is_cast(eqn):
            pass
        elif eqn in NAMES:
            names.append(checkpoint_name_of(eqn))
        elif name == "stop_gradient" and is_outermost:
            is_stopped = True
        elif name in ("mul", "div") and (factor := constants[1]) and 0 < factor < math.inf:
            scale *= factor if name == "mul" else 1 / factor
        elif name == "mul" and (factor := constants[0]) and 0 < factor < math.inf:
            scale *= factor
            operands.reverse()
        elif name in ("mul", "div") and (found := _scalar(body, eqn)):
            if bias is not None:
                return "it adds a bias after a traced scale, where the kernel adds it before"
            operands[0] = found[0]
            scalars.append((found[1], 1 if name == "mul" else -1))
        elif name == "tanh" and scalars:
            return "it applies a traced scale after its softcap, where the kernel applies it before"
        elif name == "tanh" and softcap is None and bias is None:
            scale, softcap = 1.0, scale
        elif name == "add" and bias is None and (found := _bias(body, eqn, classes)):
            (operands[0], bias), bias_scale = found, scale
        elif name == "pad" and is_outermost and constants[1] == 0 and _pads_rows(eqn, classes):
            row_steps.append(RowStep.of(eqn, classes))
            logits = operands[0]
            continue
        elif (before := classes_before(eqn, classes)) is not None:
            row_steps.append(RowStep.of(eqn, classes))
            logits, classes = operands[0], before
            continue
        else:
            return f"its logits pass through `{name_of(eqn)}` after their matrix product"
        if operands[0].aval.shape != logits.aval.shape:
            break
        logits = operands[0]
    return "its logits are not computed by a matrix product in the same function body"


def heads_on(body: Body, dot: Equation, product_classes: int) -> dict[Var, tuple[Head, int]]:
    """The logits that are made of one product, each with its head and its dimension of classes."""
    found: dict[Var, tuple[Head, int]] = {}
    queue = [dot]
    while queue and len(found) < _MAX_STEPS:
        var = queue.pop(0).outvars[0]
        for classes in reversed(range(var.aval.ndim)) if var not in found else ():
            head = find_head(body, var, classes)
            if isinstance(head, Head) and (head.dot, head.classes) == (dot, product_classes):
                found[var] = head, classes
                queue += (eqn for eqn in body.readers_of(var) if len(eqn.outvars) == 1)
                break
    return found


def _factors(body: Body, dot: Equation, classes: int) -> tuple[Atom, int, Operand] | str:
    contracted, batch = dot.params["dimension_numbers"]
    side = 0 if classes < dot.invars[0].aval.ndim - 1 else 1
    weight, x = dot.invars[side], dot.invars[1 - side]
    if batch[0] or len(contracted[0]) != 1 or weight.aval.ndim != 2:
        return "its head's weight is not a matrix"
    if any(atom.aval.dtype not in FLOATS for atom in (x, weight, *dot.outvars)):
        return "its head is not in bfloat16, float16 or float32"
    is_mixed = factor_dtype(dot) is jnp.dtype(jnp.bfloat16)
    if dot.params["precision"] not in (None, (lax.Precision.DEFAULT,) * 2) and not is_mixed:
        return "its head asks for a `precision` of its own"
    axes = (0, 1) if contracted[side][0] == 0 else (1, 0)
    stored = before_moves(body, weight, axes)
    if stored.axes not in ((0, 1), (1, 0)):
        stored = Operand(weight, axes)
    is_narrow = all(atom.aval.dtype.itemsize == 2 for atom in (x, weight, stored.atom))
    if is_narrow and dot.outvars[0].aval.dtype == jnp.float32:
        # The op keeps probabilities in 16 bits, which gave this gradient up to 1.55 times the error.
        return (
            "it asks for float32 logits, which give a 16-bit weight a more exact gradient than the kernel "
            "does; cast the logits after the product, or call jaxnorm.linear_cross_entropy"
        )
    return x, int(contracted[1 - side][0]), stored


def _bias(body: Body, add: Equation, classes: int) -> tuple[Atom, Atom] | None:
    """`(logits, bias)`, if one term of the sum varies along the classes alone."""
    found = []
    for logits, term in (add.invars, add.invars[::-1]):
        bias = before_moves(body, term, tuple(d if d == classes else None for d in range(term.aval.ndim)))
        if is_placed(bias) and named(bias.axes) == [classes]:
            found.append((logits, bias.atom))
    return min(found, key=lambda pair: pair[1].aval.ndim, default=None)  # With one row, both terms qualify.


def _scalar(body: Body, eqn: Equation) -> tuple[Atom, Atom] | None:
    """`(logits, scalar)`, if a product or a quotient has a traced scalar for its factor or its divisor."""
    for logits, factor in (eqn.invars, eqn.invars[::-1])[: 1 if eqn.primitive is lax.div_p else 2]:
        scalar = before_moves(body, factor, (None,) * factor.aval.ndim).atom
        if scalar.aval.size == 1 and scalar.aval.dtype in FLOATS and body.constants.number(scalar) is None:
            return logits, scalar
    return None


def _pads_rows(pad: Equation, classes: int) -> bool:
    return tuple(pad.params["padding_config"][classes]) == (0, 0, 0)
