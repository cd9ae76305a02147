"""Makes the cheap work before and after each norm part of its kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Body, is_sum, replacement, traced, type_of
from jaxnorm.core.op import calls_op, inputs_of
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.groups import Grouping, Reach
from jaxnorm.fusion.absorb.pins import evaluate
from jaxnorm.fusion.planner import Function, GroupPlanner, Remark
from jaxnorm.jax_internals import (
    CONSTRAINTS,
    COPIES,
    REGROUPINGS,
    RESHAPES,
    Kind,
    bind,
    is_plain_call,
)
from jaxnorm.ops.forms.row_op import map_rows
from jaxnorm.ops.norm.op import Norm, NormBackward
from jaxnorm.spec.work import NormWork

_REGROUPINGS = Kind(REGROUPINGS, COPIES, RESHAPES, jax.lax.pad_p)


def is_forward_norm(eqn: JaxprEqn) -> bool:
    return calls_op(eqn, Norm)


def is_norm(eqn: JaxprEqn) -> bool:
    return calls_op(eqn, Norm | NormBackward)


def is_plain(norm: JaxprEqn) -> bool:
    """Whether a norm may become part of another kernel: it is over the last axis, and has no FP8 result."""
    op = norm.params["op"]
    return op.spec.axes == (-1,) and op.spec.quantize is None and op.backend != "reference"


def bind_reference(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation, with a norm written out in plain JAX."""
    if not is_norm(eqn):
        return bind(eqn, operands)
    return jax.tree.leaves(eqn.params["op"].reference(inputs_of(eqn, operands)))


def absorb(body: Body, planner: GroupPlanner) -> Body:
    body = _without_small_norms(body, planner)
    grouping = Grouping(body, lambda eqn: is_norm(eqn) and is_plain(eqn), _is_recomputable)
    replacements = []
    for norm in grouping.anchors():
        for reach in _reaches(norm):
            group = grouping.group(norm, reach)
            if group.eqns == [norm]:
                break
            own_form = _with_residual if is_forward_norm(norm) else _with_cotangent
            function = own_form(group, norm) or _as_row_program(group, norm, planner.backend)
            if function and not isinstance(answer := planner.group(group, norm, function), str):
                grouping.take(group)
                replacements.append(answer)
                break
    return body.pruned(replacements)


def _without_small_norms(body: Body, planner: GroupPlanner) -> Body:
    """Writes out in plain JAX the norms that are too small for a kernel."""
    replacements = []
    for eqn in filter(is_norm, body.eqns):
        op, x = eqn.params["op"], eqn.invars[0]
        work = NormWork(type_of(x).size)
        if op.backend == "auto" and is_plain(eqn) and (reason := planner.why_slower(work)):
            closed = traced(lambda *arrays, eqn=eqn: bind_reference(eqn, arrays), eqn.invars, eqn)
            replacements.append(replacement(closed, eqn.invars, eqn.outvars, eqn))
            planner.remarks.append(Remark(_name(eqn), x.aval, reason, eqn.source_info))
    return body.pruned(replacements).inlined(is_plain_call) if replacements else body


def _reaches(norm: JaxprEqn) -> list[Reach]:
    """From the most to the least. The translator has the last word on what a kernel can do."""
    rows = type_of(norm.invars[0]).shape[:-1]

    def has_rows(atoms: Sequence[Any]) -> bool:
        return all(type_of(atom).shape[: len(rows)] == rows for atom in atoms)

    def is_float_step(eqn: JaxprEqn) -> bool:
        is_float = all(jnp.issubdtype(type_of(var).dtype, jnp.floating) for var in eqn.outvars)
        return is_float and has_rows(eqn.outvars) and is_pointwise(eqn)

    def is_within_row(eqn: JaxprEqn) -> bool:
        if is_norm(eqn):
            return is_plain(eqn) and type_of(eqn.invars[0]).shape == type_of(norm.invars[0]).shape
        if eqn.primitive is jax.lax.reduce_sum_p:
            # A bias's gradient is summed down the rows, and that of a row's or a token's scale along them.
            axes = tuple(eqn.params["axes"])
            is_along_row = len(rows) in axes or min(axes, default=0) > len(rows)
            return has_rows(eqn.invars) and (axes == tuple(range(len(rows))) or is_along_row)
        if eqn in _REGROUPINGS:
            return has_rows([eqn.invars[0], *eqn.outvars])
        return has_rows(eqn.outvars) and (is_pointwise(eqn) or eqn in CONSTRAINTS)

    def is_prologue(eqn: JaxprEqn) -> bool:
        return not is_norm(eqn) and is_within_row(eqn)

    sums = Reach(lambda _: False, is_sum) if is_forward_norm(norm) else Reach(is_sum)
    return [Reach(is_within_row, is_prologue), Reach(is_float_step, is_float_step), sums]


def _as_row_program(group: Body, norm: JaxprEqn, backend: str) -> Function | None:
    """Any other group runs on the kernel that takes a program. Its first operand tells it what a row is."""
    shape = type_of(norm.invars[0]).shape
    first = next((var for var in group.invars if type_of(var).shape == shape), None)
    if first is None:
        return None
    order = [first, *(var for var in group.invars if var is not first)]
    name = f"fused_{_name(norm)}"

    def of_rows(*arrays: jax.Array) -> list[jax.Array]:
        return evaluate(group, dict(zip(order, arrays, strict=True)), bind_reference)

    def fused(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(group.invars, arrays, strict=True))
        return map_rows(of_rows, [values[var] for var in order], name=name, backend=backend, fast_math=True)

    return fused


def _with_residual(group: Body, norm: JaxprEqn) -> Function | None:
    """`norm(x + residual)`, as the fused add that the norm's own kernel has."""
    add, op, inputs = group.eqns[0], norm.params["op"], inputs_of(norm, norm.invars)
    if group.eqns != [add, norm] or not is_sum(add) or add.outvars != [inputs.x]:
        return None
    if inputs.x2 is not None or inputs.residual is not None or op.spec.x_scale != 1:
        return None
    spec = dataclasses.replace(op.spec, residual_dtype=type_of(inputs.x).dtype, round_residual=True)

    def fused(*arrays: jax.Array) -> list[jax.Array]:
        read: Any = dict(zip(group.invars, arrays, strict=True)).__getitem__
        given = jax.tree.map(read, inputs._replace(x=add.invars[0], residual=add.invars[1]))
        outputs = dataclasses.replace(op, spec=spec).bare(given)
        values = dict(zip(norm.outvars, jax.tree.leaves(outputs._replace(new_residual=None)), strict=True))
        return [outputs.new_residual if var is inputs.x else values[var] for var in group.outvars]

    return fused


def _with_cotangent(group: Body, norm: JaxprEqn) -> Function | None:
    """`dx + cotangent`, where the cotangent is that of the residual stream."""
    add, op, inputs, dx = group.eqns[-1], norm.params["op"], inputs_of(norm, norm.invars), norm.outvars[0]
    if group.eqns != [norm, add] or not is_sum(add) or add.invars.count(dx) != 1 or dx in group.outvars:
        return None
    dtypes = op.wanted.dtypes
    if (
        inputs.dnew_residual is not None
        or dtypes.dx is None
        or dtypes.dresidual is not None
        or op.spec.x_scale != 1
    ):
        return None
    (other,) = (var for var in add.invars if var is not dx)

    def fused(*arrays: jax.Array) -> list[jax.Array]:
        read: Any = dict(zip(group.invars, arrays, strict=True)).__getitem__
        outputs = op.bare(jax.tree.map(read, inputs._replace(dnew_residual=other)))
        values = dict(zip([*add.outvars, *norm.outvars[1:]], jax.tree.leaves(outputs), strict=True))
        return [values[var] for var in group.outvars]

    return fused


def _is_recomputable(eqn: JaxprEqn) -> bool:
    return storage.is_recomputable_in_kernel(eqn) and eqn not in RESHAPES


def _name(norm: JaxprEqn) -> str:
    return norm.params["op"].spec.name + ("" if is_forward_norm(norm) else "_backward")
