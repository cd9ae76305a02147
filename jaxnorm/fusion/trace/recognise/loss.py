"""Finds a head followed by softmax cross-entropy, and computes it with `linear_cross_entropy`."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var, jaxpr_as_fun

from jaxnorm.core.body import Body, variables
from jaxnorm.core.calls import equations
from jaxnorm.fusion.trace.recognise.axes import Operand, can_restore, from_source, to_source
from jaxnorm.fusion.trace.recognise.head import Head, find_head
from jaxnorm.fusion.trace.recognise.match import Match, NearMiss
from jaxnorm.fusion.trace.recognise.polynomial import Polynomial
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Equation,
    ancestors,
    before_casts,
    hoisted,
    unused_without,
)
from jaxnorm.fusion.trace.recognise.softmax import Result, SoftmaxWalk, library_call
from jaxnorm.jax_internals import CUSTOM_CALLS, CUSTOM_JVPS, body_of, library_name
from jaxnorm.ops.loss.api import linear_cross_entropy, nan_where
from jaxnorm.sharding import partitions, with_partitions

_NAME = "linear_cross_entropy"
_CUSTOM_DERIVATIVE = "it has a custom derivative, which is kept; call jaxnorm.linear_cross_entropy instead"
_MASKED = "its softmax has a mask, as `where=` gives it; to mask tokens, multiply their losses instead"


def find_losses(body: Body) -> Iterator[Match | NearMiss]:
    """One result for each array of logits whose normaliser's logarithm is taken."""
    seen = set()
    for eqn in body.eqns:
        if reason := _why_hidden(body, eqn):
            yield NearMiss(_NAME, eqn.source_info, reason)
        if (found := _logits(body, eqn)) is None or found in seen:
            continue
        seen.add(found)
        walk, head = SoftmaxWalk(body, *found), find_head(body, *found)
        if walk.labels is None and isinstance(head, str):
            continue  # With neither labels nor a head, it is some other use of logsumexp.
        match = head if isinstance(head, str) else _match(walk, head, eqn)
        yield NearMiss(_NAME, eqn.source_info, match) if isinstance(match, str) else match


def _why_hidden(body: Body, eqn: Equation) -> str | None:
    """If a custom rule or a mask seems to hide a head's loss here: why it stays. Only `explain` uses this."""
    if eqn in CUSTOM_CALLS and not library_call(eqn) and _reads_logits(body, eqn):
        jaxpr = body_of(eqn).jaxpr
        steps = {step.primitive for step, _ in equations(jaxpr)}
        if {
            lax.exp_p,
            lax.reduce_sum_p,
            lax.log_p,
        } <= steps and lax.dot_general_p not in steps:  # not attention
            return _MASKED if library_name(jaxpr) and len(eqn.invars) > 1 else _CUSTOM_DERIVATIVE
    if eqn.primitive is lax.log_p:
        total = next(filter(_is_sum, ancestors(body, eqn.invars[0], _is_sum)), None)
        terms = total and total.invars and body.maker_of(before_casts(body, total.invars[0]))
        if terms and terms.primitive is lax.select_n_p:
            steps = set(ancestors(body, terms.outvars[0], lambda step: step.primitive is lax.dot_general_p))
            has_exp = any(step.primitive is lax.exp_p for step in steps)
            return _MASKED if has_exp and any(_reads_logits(body, step) for step in steps) else None
    return None


def _reads_logits(body: Body, eqn: Equation) -> bool:
    matrices = (atom for atom in eqn.invars if atom.aval.ndim > 1)
    return any(isinstance(find_head(body, atom, atom.aval.ndim - 1), Head) for atom in matrices)


def _is_sum(eqn: Equation) -> bool:
    return eqn.primitive is lax.reduce_sum_p or eqn in CUSTOM_JVPS


def _logits(body: Body, log: Equation) -> tuple[Var, int] | None:
    """The logits and their axis of classes, if `log` seems to take the logarithm of a softmax's sum."""
    if log.primitive.name == "log":
        total = next(filter(_is_sum, ancestors(body, log.invars[0], _is_sum)), None)
    else:
        total = log if (call := library_call(log)) and not call.is_softmax else None
    if total is None or not total.invars:
        return None
    exp = body.maker_of(before_casts(body, total.invars[0]))
    if call := library_call(total):
        logits, axes = total.invars[0], [call.classes]
    elif total.primitive.name == "reduce_sum" and exp and exp.primitive.name == "exp":
        logits, axes = exp.invars[0], total.params["axes"]
    else:
        return None
    shape, dtype = logits.aval.shape, logits.aval.dtype
    while (eqn := body.maker_of(logits := before_casts(body, logits))) and eqn.primitive.name == "sub":
        if eqn.invars[0].aval.shape != shape:
            break
        logits = eqn.invars[0]  # A user's own shift may come before the one in `log_softmax`.
    if len(axes) != 1 or not isinstance(logits, Var) or dtype not in FLOATS:
        return None
    return (logits, int(axes[0])) if isinstance(shape[axes[0]], int) and shape[axes[0]] > 1 else None


def _match(walk: SoftmaxWalk, head: Head, log: Equation) -> Match | str:
    body, results = walk.body, walk.results()
    if walk.labels is None:
        return "its targets are not integer labels, or a one-hot array made from them in the same body"
    if isinstance(results, str):
        return results
    symbols = {name for r in results.values() for name in r.if_valid.symbols | r.if_invalid.symbols}
    if "mean" in symbols and head.softcap:
        return "it has both label smoothing and a softcap"
    if not all(can_restore(var.aval) for var in results):
        return "its result is unreduced or weakly typed"
    if any(atom.aval.sharding.spec.reduced for atom in (*head.inputs, *head.dot.invars)):
        return "its weight has the type `reduced`, and the kernel would sum the gradient over devices at once"

    operands = {name: operand for name, operand in walk.operands.items() if name in symbols}
    atoms = [*head.inputs, walk.labels.atom, *(operand.atom for operand in operands.values())]
    position = min(body.positions[var] for var in results)
    inputs = hoisted(body, atoms, position) if len(variables(atoms)) == len(atoms) else None
    if inputs is None or any(var in walk.values or var in results for var in inputs.readers):
        return "its labels or its mask are not ready when its first result is needed"
    replaces = unused_without(body, results, inputs.invars)
    if head.dot not in replaces:
        return "its logits are also used elsewhere"
    call = _Call(inputs, head, walk.shape, walk.classes, walk.labels, operands, results, symbols)
    return Match(_NAME, tuple(inputs.invars), tuple(results), position, replaces, call, log.source_info)


@dataclass(frozen=True)
class _Call:
    inputs: Body  # It computes the labels and masks, if the user's code does so too late.
    head: Head
    shape: tuple[Any, ...]  # of the logits
    classes: int
    labels: Operand
    operands: dict[str, Operand]
    results: dict[Var, Result]
    symbols: set[str]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(self.inputs.outvars, jaxpr_as_fun(self.inputs.closed())(*arrays), strict=True))
        head, last = self.head.arguments(values), self.shape[self.classes] - 1
        labels = self._per_row(self.labels, values)
        labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
        clipped = jnp.broadcast_to(jnp.clip(labels, 0, last).astype(jnp.int32), head["x"].shape[:-1])

        rows: dict[str, jax.Array] = {}
        loss = functools.partial(linear_cross_entropy, labels=clipped, ignore_index=None, **head)
        if self.symbols & {"lse", "stopped lse"}:
            rows["loss"], rows["lse"] = loss(return_lse=True)
        else:
            rows["loss"] = loss()
        if self.symbols & {"mean", "stopped mean"}:
            rows["mean"] = _mean_logit(**head)
        rows |= {name: self._per_row(o, values).astype(jnp.float32) for name, o in self.operands.items()}
        rows = {name: _like(row, rows["loss"]) for name, row in rows.items()}
        is_valid = _like((labels >= 0) & (labels <= last), rows["loss"])
        rows["nan"] = nan_where(~is_valid, jnp.zeros_like(rows["loss"]))

        outputs = []
        for var, result in self.results.items():
            value = _evaluate(result.if_valid, rows)
            if result.if_invalid != result.if_valid:
                value = jnp.where(is_valid, value, _evaluate(result.if_invalid, rows))
            value = jnp.expand_dims(value, self.classes).sum(result.summed, keepdims=True)
            outputs.append(from_source(value, result.axes, var.aval))
        return outputs

    def _per_row(self, operand: Operand, values: dict[Var, Any]) -> jax.Array:
        return to_source(values[operand.atom], operand.axes, len(self.shape)).squeeze(self.classes)


def _like(row: jax.Array, losses: jax.Array) -> jax.Array:
    """On an Explicit mesh, labels and masks may be sharded differently from the rows of the logits."""
    row = jnp.broadcast_to(row, losses.shape)
    return with_partitions(row, partitions(losses), jax.typeof(losses).sharding.mesh)


def _evaluate(polynomial: Polynomial, rows: dict[str, jax.Array]) -> jax.Array:
    def read(name: str) -> Any:
        if name.startswith("stopped "):
            return lax.stop_gradient(read(name.removeprefix("stopped ")))
        return rows["nan" if name.startswith("nan") else name]

    total = jnp.zeros_like(rows["loss"])
    for names, coefficient in polynomial.terms.items():
        total += math.prod(map(read, names), start=coefficient)
    return total


def _mean_logit(
    x: jax.Array, weight: jax.Array, transpose_weight: bool, bias: Any, logit_scale: float, softcap: None
) -> jax.Array:
    """The product with the mean column. The op's own smoothing gives nothing for a label out of range."""
    column = weight.mean(0 if transpose_weight else 1, dtype=jnp.float32)
    column = with_partitions(column, partitions(x)[-1:], jax.typeof(x).sharding.mesh)
    mean = (x.astype(jnp.float32) * lax.expand_dims(column, range(x.ndim - 1))).sum(-1)
    if bias is not None:
        mean += (bias.astype(jnp.float32) / bias.size).sum()  # The sum of two masks would overflow.
    return mean * logit_scale
