"""Finds a head followed by softmax cross-entropy, and computes it with `linear_cross_entropy`."""

from collections.abc import Iterator

from jax import lax
from jax.extend.core import Var

from jaxnorm.core.body import Body, variables
from jaxnorm.core.calls import equations
from jaxnorm.fusion.trace.recognise.axes import can_restore
from jaxnorm.fusion.trace.recognise.head import Head, find_head, heads_on
from jaxnorm.fusion.trace.recognise.loss_call import LossCall, Reading
from jaxnorm.fusion.trace.recognise.match import Match, NearMiss
from jaxnorm.fusion.trace.recognise.search import (
    FLOATS,
    Atom,
    Equation,
    ancestors,
    before_casts,
    hoisted,
    unused_without,
)
from jaxnorm.fusion.trace.recognise.softmax import ARGMAXES, SoftmaxWalk, is_masking, library_call
from jaxnorm.jax_internals import CUSTOM_CALLS, CUSTOM_JVPS, body_of, library_name

_NAME = "linear_cross_entropy"
_CUSTOM_DERIVATIVE = (
    "it has a custom derivative, which is kept; in place of it and its head, call "
    "jaxnorm.linear_cross_entropy(hidden, weight, labels), with return_lse=True for a z-loss"
)
_MASKED = (
    "`where=` or `where` gives its softmax a mask that may differ between classes; mask tokens with an "
    "array that has no axis of classes, and classes with a bias of minus infinity"
)


def find_losses(body: Body) -> Iterator[Match | NearMiss]:
    """One result for each matrix product that is followed by the logarithm of a softmax's sum."""
    logs: dict[tuple[Var, int], Equation] = {}
    for eqn in body.eqns:
        if reason := _why_hidden(body, eqn):
            yield NearMiss(_NAME, eqn.source_info, reason)
        if found := _logits(body, eqn):
            logs.setdefault(found, eqn)
    seen = set()
    for (logits, classes), log in logs.items():
        if isinstance(head := find_head(body, logits, classes), str):
            # With neither labels nor a head, it is some other use of logsumexp.
            if SoftmaxWalk(body, [logits], classes).labels:
                yield NearMiss(_NAME, log.source_info, head)
        elif head.dot not in seen:
            seen.add(head.dot)
            heads = {logits: (head, classes)} | heads_on(body, head.dot, head.classes)
            match = _match(body, heads, [var for var, _ in logs if var in heads], log)
            yield NearMiss(_NAME, log.source_info, match) if isinstance(match, str) else match


def _why_hidden(body: Body, eqn: Equation) -> str | None:
    """The reason for `explain`, if a custom rule seems to hide a head's loss here."""
    if eqn not in CUSTOM_CALLS or library_call(eqn) or not _reads_logits(body, eqn):
        return None
    jaxpr = body_of(eqn).jaxpr
    steps = {step.primitive for step, _ in equations(jaxpr)}
    if not {lax.exp_p, lax.reduce_sum_p, lax.log_p} <= steps or lax.dot_general_p in steps:  # or attention
        return None
    return "its `logsumexp` has options that the kernel lacks" if library_name(jaxpr) else _CUSTOM_DERIVATIVE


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
    exp = body.maker_of(_unmasked(body, total.invars[0]))
    if call := library_call(total):
        logits, axes = total.invars[0], [call.classes]
    elif total.primitive.name == "reduce_sum" and exp and exp.primitive.name == "exp":
        logits, axes = exp.invars[0], total.params["axes"]
    else:
        return None
    shape, dtype = logits.aval.shape, logits.aval.dtype
    while (eqn := body.maker_of(logits := _unmasked(body, logits))) and eqn.primitive.name == "sub":
        if eqn.invars[0].aval.shape != shape:
            break
        logits = eqn.invars[0]  # A user's own shift may come before the one in `log_softmax`.
    if len(axes) != 1 or not isinstance(logits, Var) or dtype not in FLOATS:
        return None
    return (logits, int(axes[0])) if isinstance(shape[axes[0]], int) and shape[axes[0]] > 1 else None


def _unmasked(body: Body, atom: Atom) -> Atom:
    while (eqn := body.maker_of(atom := before_casts(body, atom))) and is_masking(body, eqn):
        atom = eqn.invars[2]
    return atom


def _walks(
    body: Body, heads: dict[Var, tuple[Head, int]], normalised: list[Var]
) -> Iterator[tuple[Head, SoftmaxWalk]]:
    """Walks that reach all the logits of one product. Each of those under a softmax starts its own."""

    def equals(var: Var) -> list[Var]:
        return [other for other in heads if heads[other] == heads[var] and other not in reached]

    reached: set[Var] = set()
    starts = {var for start in normalised for var in equals(start)}
    for var in (*normalised, *heads):
        if var not in reached:
            walk = SoftmaxWalk(body, equals(var), heads[var][1], reached | starts)
            reached |= {*walk.values, *walk.totals}
            yield heads[var][0], walk


def _match(
    body: Body, heads: dict[Var, tuple[Head, int]], normalised: list[Var], log: Equation
) -> Match | str:
    walks = list(_walks(body, heads, normalised))
    if any(walk.masks_classes for _, walk in walks):
        return _MASKED
    if not any(walk.labels for _, walk in walks):
        return "its targets are not integer labels, or a one-hot array made from them in the same body"
    readings = []
    for head, walk in sorted(walks, key=lambda pair: pair[1].labels is None):
        if isinstance(results := walk.results(heads), str):
            return results
        if results or walk.labels:
            readings.append(Reading(head, walk, results))
    if reason := _why_not(readings):
        return reason

    outvars = [var for reading in readings for var in reading.results]
    atoms = [*readings[0].head.inputs, *(atom for reading in readings for atom in reading.inputs)]
    position = min(body.positions[var] for var in outvars)
    inputs = hoisted(body, atoms, position) if len(variables(atoms)) == len(atoms) else None
    if inputs is None or any(var in w.values or var in outvars for var in inputs.readers for _, w in walks):
        return "its labels or its mask are not ready when its first result is needed"
    replaces = unused_without(body, outvars, inputs.invars)
    if readings[0].head.dot not in replaces:
        return "its logits are also used elsewhere"
    call = LossCall(inputs, readings)
    return Match(_NAME, tuple(inputs.invars), tuple(outvars), position, replaces, call, log.source_info)


def _why_not(readings: list[Reading]) -> str | None:
    """Why one call of the op cannot serve all the readings. The first has the labels."""
    head = readings[0].head
    for other in readings[1:]:
        if other.walk.labels:
            return "it has labels for two different selections of its logits"
        if not head.ranks_like(other.head) or (
            not other.symbols.issubset(ARGMAXES) and head.scale != other.head.scale
        ):
            return "its logits are also read with another scale, bias or softcap"
    if len({name for reading in readings for name in reading.head.names}) > 1:
        return "its logits have several checkpoint names, and the kernel's one stored array can have only one"
    if head.softcap and any("mean" in reading.symbols for reading in readings):
        return "it has both label smoothing and a softcap"
    if not all(can_restore(var.aval) for reading in readings for var in reading.results):
        return "its result is unreduced or weakly typed"
    if any(atom.aval.sharding.spec.reduced for atom in (*head.inputs, *head.dot.invars)):
        return "its weight has the type `reduced`, and the kernel would sum the gradient over devices at once"
    return None
