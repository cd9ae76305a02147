"""The call of `linear_cross_entropy` that replaces a loss and the metrics of its logits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var, jaxpr_as_fun

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.axes import Operand, from_source, to_source
from jaxnorm.fusion.trace.recognise.head import Head
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial
from jaxnorm.fusion.trace.recognise.rows import RowStep, after_steps, before_steps
from jaxnorm.fusion.trace.recognise.search import Atom
from jaxnorm.fusion.trace.recognise.softmax import ARGMAXES, Result, SoftmaxWalk
from jaxnorm.ops.loss.api import linear_cross_entropy, nan_where
from jaxnorm.sharding import partitions, with_partitions

Values = dict[Var, Any]
Rows = dict[str, jax.Array]  # one number a row, for each symbol


@dataclass(frozen=True)
class Reading:
    """What the program computes from one form of the logits, such as `logits[:, :-1] / temperature`."""

    head: Head
    walk: SoftmaxWalk
    results: dict[Var, Result]

    @property
    def symbols(self) -> set[str]:
        polynomials = (p for result in self.results.values() for p in (result.if_valid, result.if_invalid))
        return {name.removeprefix("stopped ") for polynomial in polynomials for name in polynomial.symbols}

    @property
    def operands(self) -> dict[str, Operand]:
        operands = {name: operand for name, operand in self.walk.operands.items() if name in self.symbols}
        others = {"labels": self.walk.labels, "mask": self.walk.mask}
        return operands | {name: operand for name, operand in others.items() if operand}

    @property
    def inputs(self) -> list[Atom]:
        return [operand.atom for operand in self.operands.values()]

    def per_row(self, name: str, values: Values) -> jax.Array:
        (atom, axes), walk = self.operands[name], self.walk
        array = to_source(values[atom], axes, len(walk.shape)).squeeze(walk.classes)
        if name == "labels":
            array = array.astype(jnp.int32) if array.dtype.itemsize < 4 else array
        elif name != "mask":
            array = array.astype(jnp.float32)
        return jnp.broadcast_to(array, walk.shape[: walk.classes] + walk.shape[walk.classes + 1 :])

    def outputs(self, rows: Rows, values: Values) -> Iterator[jax.Array]:
        """`rows` holds the op's results, arranged as these logits are."""
        rows = lax.stop_gradient(rows) if self.head.is_stopped else dict(rows)
        rows |= {name: self.per_row(name, values) for name in self.operands}
        # On an Explicit mesh, labels and masks may be sharded differently from the rows of the logits.
        wanted, mesh = partitions(rows["loss"]), jax.typeof(rows["loss"]).sharding.mesh
        rows = {name: with_partitions(row, wanted, mesh) for name, row in rows.items()}
        if "labels" in rows:
            is_valid = (rows["labels"] >= 0) & (rows["labels"] < self.walk.width)
            rows["nan"] = nan_where(~is_valid, jnp.zeros_like(rows["loss"]))
        for var, result in self.results.items():
            value = _evaluate(result.if_valid, rows)
            if result.if_invalid != result.if_valid:
                value = jnp.where(is_valid, value, _evaluate(result.if_invalid, rows))
            if result.fill is not None:
                value = jnp.where(rows["mask"], value, value.dtype.type(result.fill))
            value = jnp.expand_dims(value, self.walk.classes).sum(result.summed, keepdims=True)
            yield from_source(value, result.axes, var.aval)


@dataclass(frozen=True)
class LossCall:
    inputs: Body  # It computes the labels and masks, if the user's code does so too late.
    readings: Sequence[Reading]  # The first has the labels.

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(self.inputs.outvars, jaxpr_as_fun(self.inputs.closed())(*arrays), strict=True))
        first, shared = self.readings[0], self._shared_steps()
        head = first.head.arguments(values, shared)
        labels = jnp.clip(first.per_row("labels", values), 0, first.walk.width - 1).astype(jnp.int32)
        if own_steps := first.head.row_steps[len(shared) :]:
            labels = before_steps(own_steps, labels, head["x"])

        symbols = set().union(*(reading.symbols for reading in self.readings))
        symbols |= {"lse", "argmax"} if "argmax of softmax" in symbols else set()
        extras = [name for name in ("lse", "entropy", "argmax") if name in symbols]
        options: Any = {f"return_{name}": True for name in extras}
        options["checkpoint_name"] = next((name for r in self.readings for name in r.head.names), None)
        found = linear_cross_entropy(labels=labels, ignore_index=-1 if own_steps else None, **head, **options)
        rows = dict(zip(["loss", *extras], jax.tree.leaves(found), strict=True))
        if "argmax of softmax" in symbols:
            rows["argmax of softmax"] = jnp.where(jnp.isnan(rows["lse"]), 0, rows["argmax"])
        if "mean" in symbols:
            rows["mean"] = _mean_logit(**head)

        # These are the results for a row of zeros, which is what padding the logits adds.
        fills = dict.fromkeys(("loss", "lse", "entropy"), math.log(first.walk.width))
        outputs: list[jax.Array] = []
        for reading in self.readings:
            steps = reading.head.row_steps[len(shared) :]
            arranged = {name: after_steps(steps, row, fills.get(name, 0)) for name, row in rows.items()}
            outputs += reading.outputs(arranged, values)
        return outputs

    def _shared_steps(self) -> list[RowStep]:
        """The steps that `x` takes. Each reading applies the rest of its own to the op's results."""
        columns = zip(*(reading.head.row_steps for reading in self.readings), strict=False)
        shared = itertools.takewhile(lambda s: s.count(s[0]) == len(s) and s[0].name != "pad", columns)
        return [steps[0] for steps in shared]


def _evaluate(polynomial: Polynomial, rows: Rows) -> jax.Array:
    def read(name: str) -> Any:
        if name.startswith("stopped "):
            return lax.stop_gradient(read(name.removeprefix("stopped ")))
        return rows["nan" if name.startswith("nan") else name]

    if (name := polynomial.lone_symbol) and name in ARGMAXES:
        return rows[name]
    total = jnp.zeros_like(rows["loss"])
    for names, coefficient in polynomial.terms.items():
        total += math.prod(map(read, names), start=coefficient)
    return total


def _mean_logit(
    x: jax.Array, weight: jax.Array, transpose_weight: bool, bias: Any, logit_scale: Any, softcap: None
) -> jax.Array:
    """The product with the mean column. The op's own smoothing gives nothing for a label out of range."""
    column = weight.mean(0 if transpose_weight else 1, dtype=jnp.float32)
    column = with_partitions(column, partitions(x)[-1:], jax.typeof(x).sharding.mesh)
    mean = (x.astype(jnp.float32) * lax.expand_dims(column, range(x.ndim - 1))).sum(-1)
    mean *= logit_scale.before_bias
    if bias is not None:
        mean += (bias.astype(jnp.float32) / bias.size).sum()  # The sum of two masks would overflow.
    return mean * logit_scale.after_bias
