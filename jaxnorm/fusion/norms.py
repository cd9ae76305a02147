"""Makes the cheap work before and after each norm part of its kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxnorm.fusion.body import Body, bind
from jaxnorm.fusion.groups import Grouping, Reach
from jaxnorm.fusion.offers import Function, Offers
from jaxnorm.ops.norm.op import Norm, NormBackward
from jaxnorm.ops.op import op_p


def is_forward_norm(eqn: JaxprEqn) -> bool:
    return eqn.primitive is op_p and isinstance(eqn.params["op"], Norm)


def is_norm(eqn: JaxprEqn) -> bool:
    return eqn.primitive is op_p and isinstance(eqn.params["op"], Norm | NormBackward)


def is_plain(norm: JaxprEqn) -> bool:
    """Whether a norm may become part of another kernel: it is over the last axis, and has no FP8 result."""
    op = norm.params["op"]
    return op.spec.axes == (-1,) and op.spec.quantize is None and op.backend != "reference"


def bind_reference(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation, with a norm written out in plain JAX."""
    if not is_norm(eqn):
        return bind(eqn, operands)
    return jax.tree.leaves(eqn.params["op"].reference(_inputs(eqn, operands)))


def absorb(body: Body, offers: Offers) -> Body:
    grouping = Grouping(body, lambda eqn: is_norm(eqn) and is_plain(eqn), lambda eqn: False)
    replacements = []
    for norm in grouping.anchors():
        reach = Reach(lambda _: False, _is_sum) if is_forward_norm(norm) else Reach(_is_sum)
        group = grouping.group(norm, reach)
        function = _with_residual(group, norm) if is_forward_norm(norm) else _with_cotangent(group, norm)
        if function and not isinstance(answer := offers.group(group, norm, function), str):
            grouping.take(group)
            replacements.append(answer)
    return body.pruned(replacements)


def _with_residual(group: Body, norm: JaxprEqn) -> Function | None:
    """`norm(x + residual)`, as the fused add that the norm's own kernel has."""
    add, op, inputs = group.eqns[0], norm.params["op"], _inputs(norm, norm.invars)
    if group.eqns != [add, norm] or add.outvars != [inputs.x]:
        return None
    if inputs.x2 is not None or inputs.residual is not None or op.spec.x_scale != 1:
        return None
    spec = dataclasses.replace(op.spec, residual_dtype=inputs.x.aval.dtype, round_residual=True)

    def fused(*arrays: jax.Array) -> list[jax.Array]:
        read = dict(zip(group.invars, arrays, strict=True)).__getitem__
        given = jax.tree.map(read, inputs._replace(x=add.invars[0], residual=add.invars[1]))
        outputs = dataclasses.replace(op, spec=spec).bare(given)
        values = dict(zip(norm.outvars, jax.tree.leaves(outputs._replace(new_residual=None)), strict=True))
        return [outputs.new_residual if var is inputs.x else values[var] for var in group.outvars]

    return fused


def _with_cotangent(group: Body, norm: JaxprEqn) -> Function | None:
    """`dx + cotangent`, where the cotangent is that of the residual stream."""
    add, op, inputs, dx = group.eqns[-1], norm.params["op"], _inputs(norm, norm.invars), norm.outvars[0]
    if group.eqns != [norm, add] or add.invars.count(dx) != 1 or dx in group.outvars:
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
        read = dict(zip(group.invars, arrays, strict=True)).__getitem__
        outputs = op.bare(jax.tree.map(read, inputs._replace(dnew_residual=other)))
        values = dict(zip([*add.outvars, *norm.outvars[1:]], jax.tree.leaves(outputs), strict=True))
        return [values[var] for var in group.outvars]

    return fused


def _is_sum(eqn: JaxprEqn) -> bool:
    types = {(operand.aval.shape, operand.aval.dtype) for operand in (*eqn.invars, *eqn.outvars)}
    return eqn.primitive.name in ("add", "add_any") and len(types) == 1


def _inputs(norm: JaxprEqn, leaves: Sequence[Any]) -> Any:
    return norm.params["binding"].tree.unflatten(leaves)
