"""Traces logits back to their matrix product, through a bias, a scale, a softcap and changes to the rows."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxnorm.backends.reference.tangents import straight_through
from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.axes import Operand, before_moves, is_placed, moved_dimensions, named
from jaxnorm.fusion.trace.recognise.polynomial import fit_float32, tidy
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Atom,
    Equation,
    is_cast,
)
from jaxnorm.jax_internals import name_of
from jaxnorm.sharding import explicit_sharding, partitions, with_partitions

_MAX_STEPS = 32
_LARGEST_LOGIT = float(jnp.finfo(jnp.float32).max) * (1 - 2.0**-20)  # with room for a few roundings


@dataclass(frozen=True)
class Head:
    """Logits that are `softcap * tanh((x @ weight + bias * bias_factor) * scale / softcap)`.

    Attributes:
        dot: The matrix product.
        classes: The dimension of the product that holds the classes.
        features: The dimension of `x` that the product contracts.
        weight: As it was before any cast or transpose. Axis 0 is the features, and axis 1 the classes.
        row_steps: The slices, reshapes and transposes after the product, each with the dimension of its
            result that holds the classes. They are applied to `x` instead.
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
    row_steps: tuple[tuple[Equation, int], ...]

    @property
    def inputs(self) -> list[Atom]:
        return [self.x, self.weight.atom, *([] if self.bias is None else [self.bias])]

    def arguments(self, values: dict[Var, Any]) -> dict[str, Any]:
        """The head as keyword arguments of `linear_cross_entropy`."""
        # The op casts the weight to the dtype of x, so x must have the wider of the two factors' dtypes.
        left, right = (factor.aval.dtype for factor in self.dot.invars)
        dtype = left if left == right else jnp.float32
        x = jnp.moveaxis(values[self.x].astype(dtype), self.features, -1)
        weight, is_transposed = values[self.weight.atom], self.weight.axes == (1, 0)
        if self.dot.params["out_sharding"] is not None:
            x, weight = self._sharded_like_product(x, weight, is_transposed)
        for eqn, classes in self.row_steps:
            x = _on_rows(x, eqn, classes)
        bias = None if self.bias is None else values[self.bias].reshape(-1)
        if bias is not None and self.bias_factor != 1:
            bias = self._before_scale(bias.astype(jnp.float32))
        return dict(
            x=x,
            weight=weight,
            transpose_weight=is_transposed,
            bias=bias,
            logit_scale=self.scale,
            softcap=self.softcap,
        )

    def _before_scale(self, bias: jax.Array) -> jax.Array:
        """The op adds its bias before it scales, so a bias that was added afterwards is divided by the scale.

        A mask of `finfo.min` would overflow on the way there or back, so it is held at a finite value.
        """
        limit = _LARGEST_LOGIT / max(1.0, self.bias_factor, self.bias_factor * self.scale)
        is_held = jnp.isfinite(bias) & (jnp.abs(bias) > limit)
        held = straight_through(jnp.where(is_held, jnp.sign(bias) * limit, bias), bias)
        return held * self.bias_factor

    def _sharded_like_product(
        self, x: jax.Array, weight: jax.Array, is_transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The op has no `out_sharding`. It shards the logits' rows as in `x`, and classes as in `weight`."""
        product = self.dot.outvars[0].aval
        rows = list(partitions(product))
        columns = rows.pop(self.classes)

        def unless_taken(features: Any, others: Any) -> Any:
            return None if set(jax.tree.leaves(features)) & set(jax.tree.leaves(others)) else features

        mesh, order = product.sharding.mesh, -1 if is_transposed else 1
        of_weight = (unless_taken(partitions(weight)[::order][0], columns), columns)[::order]
        of_x = (*rows, unless_taken(partitions(x)[-1], rows))
        return with_partitions(x, of_x, mesh), with_partitions(weight, of_weight, mesh)


def find_head(body: Body, logits: Atom, classes: int) -> Head | str:
    """The head behind `logits`, whose dimension `classes` holds the classes, or why there is none."""
    scale, softcap, bias, bias_scale = 1.0, None, None, 1.0
    row_steps: list[tuple[Equation, int]] = []
    for _ in range(_MAX_STEPS):
        if (eqn := body.maker_of(logits)) is None:
            break
        name, operands = eqn.primitive.name, list(eqn.invars)
        constants = [body.constants.number(atom) for atom in operands]
        if name == "dot_general":
            if isinstance(factors := _factors(body, eqn, classes), str):
                return factors
            logit_scale, bias_factor = tidy(scale * (softcap or 1.0)), tidy(bias_scale / scale)
            if not fit_float32(logit_scale, bias_factor, softcap or 0.0):
                return "its constant factors multiply to a number outside float32's normal range"
            return Head(
                eqn, classes, *factors, bias, bias_factor, logit_scale, softcap, tuple(row_steps[::-1])
            )
        if is_cast(eqn):
            pass
        elif name in ("mul", "div") and (factor := constants[1]) and 0 < factor < math.inf:
            scale *= factor if name == "mul" else 1 / factor
        elif name == "mul" and (factor := constants[0]) and 0 < factor < math.inf:
            scale *= factor
            operands.reverse()
        elif name == "tanh" and softcap is None and bias is None:
            scale, softcap = 1.0, scale
        elif name == "add" and bias is None and (found := _bias(body, eqn, classes)):
            (operands[0], bias), bias_scale = found, scale
        elif (before := _classes_before(eqn, classes)) is not None:
            row_steps.append((eqn, classes))
            logits, classes = operands[0], before
            continue
        else:
            return f"its logits pass through `{name_of(eqn)}` after their matrix product"
        if operands[0].aval.shape != logits.aval.shape:
            break
        logits = operands[0]
    return "its logits are not computed by a matrix product in the same function body"


def _factors(body: Body, dot: Equation, classes: int) -> tuple[Atom, int, Operand] | str:
    contracted, batch = dot.params["dimension_numbers"]
    side = 0 if classes < dot.invars[0].aval.ndim - 1 else 1
    weight, x = dot.invars[side], dot.invars[1 - side]
    if batch[0] or len(contracted[0]) != 1 or weight.aval.ndim != 2:
        return "its head's weight is not a matrix"
    if any(atom.aval.dtype not in FLOATS for atom in (x, weight, *dot.outvars)):
        return "its head is not in bfloat16, float16 or float32"
    if dot.params["precision"] not in (None, (lax.Precision.DEFAULT,) * 2):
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


def _classes_before(eqn: Equation, classes: int) -> int | None:
    """If `eqn` only rearranges or selects rows: the dimension of its operand that holds the classes."""
    if len(eqn.invars) != 1:
        return None
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if eqn.primitive.name == "slice":
        return classes if before[classes] == after[classes] else None
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
        place = (math.prod(after[:classes]), after[classes])
        return next((d for d, n in enumerate(before) if (math.prod(before[:d]), n) == place), None)
    origins = moved_dimensions(eqn)
    return origins[classes] if origins and math.prod(before) == math.prod(after) else None


def _on_rows(x: jax.Array, eqn: Equation, classes: int) -> jax.Array:
    """Does to the rows of `x` what `eqn` does to the rows of the logits."""

    def rows(entries: Any) -> list[Any]:
        return [entry for d, entry in enumerate(entries) if d != classes]

    result = eqn.outvars[0].aval
    if eqn.primitive.name == "slice":
        starts, limits = rows(eqn.params["start_indices"]), rows(eqn.params["limit_indices"])
        strides = eqn.params["strides"] and [*rows(eqn.params["strides"]), 1]
        return lax.slice(x, [*starts, 0], [*limits, x.shape[-1]], strides)
    if eqn.primitive.name == "transpose":
        order = rows(eqn.params["permutation"])
        return lax.transpose(x, [*map(sorted(order).index, order), x.ndim - 1])
    sharding = explicit_sharding((*rows(partitions(result)), None), x)
    return lax.reshape(x, (*rows(result.shape), x.shape[-1]), out_sharding=sharding)
