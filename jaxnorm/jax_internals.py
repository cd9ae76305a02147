"""What jaxnorm knows about JAX's primitives, and all that differs between JAX's versions or is private to it.

JAX is moving checkpoints and custom derivatives to classes that share one primitive, behind the flags
`jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`. Outside this module they look like the classic ones.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import pjit, xla_metadata_lib
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.core import primitives as p
from jax.extend.mlir import ir

_CLASS_CALL, _CLASS_DERIVATIVE = "call_hi_primitive", "call_hi_primitive_linearized"
_CLASSIC = {
    "RematTraced": p.remat_p,
    "CheckpointName": p.name_p,
    "CheckpointNameFwd": p.name_p,
    "CustomJVPTraced": p.custom_jvp_call_p,
    "CustomVJPTraced": p.custom_vjp_call_p,
    "PrimalLeftTangentRight": p.custom_jvp_call_p,  # gives a saved value the recomputed one's derivative
}


def primitive_of(eqn: JaxprEqn) -> Primitive:
    """An equation's primitive, or the classic one that it stands for."""
    if "_prim" not in eqn.params:
        return eqn.primitive
    classic = _CLASSIC.get(type(eqn.params["_prim"]).__name__, eqn.primitive)
    if eqn.primitive.name == _CLASS_DERIVATIVE:
        return p.custom_lin_p if classic is p.custom_vjp_call_p else eqn.primitive
    return classic


class Kind:
    """A set of primitives, to be asked `eqn in kind`. One that JAX does not export is given by its name."""

    def __init__(self, *members: Primitive | str | Kind) -> None:
        self._members: set[Primitive | str] = set()
        for member in members:
            self._members |= member._members if isinstance(member, Kind) else {member}

    def __contains__(self, eqn: JaxprEqn) -> bool:
        return primitive_of(eqn) in self._members or eqn.primitive.name in self._members


# Calls and loops

CHECKPOINTS = Kind(p.remat_p)
CUSTOM_VJPS = Kind(p.custom_vjp_call_p)
CUSTOM_CALLS = Kind(p.custom_jvp_call_p, CUSTOM_VJPS)
JITS = Kind(p.jit_p)
SCANS = Kind(p.scan_p)
WHILES = Kind(p.while_p)
SHARD_MAPS = Kind("shard_map")
_BARE_CALLS = Kind(p.closed_call_p, "eval_jaxpr")
CALLS = Kind(_BARE_CALLS, JITS, CHECKPOINTS, CUSTOM_CALLS)  # They run their one body once.
# A new body of the same type may replace any of theirs. A custom call's would not match its rules.
REBUILDABLE = Kind(_BARE_CALLS, JITS, CHECKPOINTS, SCANS, WHILES, p.cond_p, SHARD_MAPS)

# Steps

COPIES = Kind(p.copy_p, p.name_p, p.stop_gradient_p)
CONSTRAINTS = Kind(p.sharding_constraint_p)
BARRIERS = Kind(lax.optimization_barrier_p)
TRANSPOSES = Kind(p.transpose_p)
DOTS = Kind(p.dot_general_p)
OTHER_PRODUCTS = Kind(p.conv_general_dilated_p, "ragged_dot_general", "scaled_dot", "scaled_matmul_wrapper")
METADATA_TAGS = Kind("xla_metadata_value")  # `set_xla_metadata(x)`, which tags the operation that made x


def name_of(eqn: JaxprEqn) -> str:
    """What a message calls an equation."""
    primitive = primitive_of(eqn)
    return type(eqn.params["_prim"]).__name__ if primitive.name == _CLASS_CALL else primitive.name


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Applies an equation's primitive to arrays, with some parameters changed."""
    with source_info_util.user_context(eqn.source_info.traceback):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return results if eqn.primitive.multiple_results else [results]


def bodies(eqn: JaxprEqn) -> list[Any]:
    """The open jaxprs that an equation holds."""
    if eqn.primitive.name != _CLASS_CALL:
        return list(core.jaxprs_in_params(eqn.params))
    params = eqn.params["_prim"].params
    return list(core.jaxprs_in_params({"jaxpr": params["traced"].jaxpr} if "traced" in params else params))


def body_of(call: JaxprEqn) -> Any:
    """The closed jaxpr from a call's operands to its results."""
    params = call.params["_prim"].params if "_prim" in call.params else call.params
    if "traced" not in params:
        body = params.get("call_jaxpr") or params.get("jaxpr") or _first_operand(call)
        return body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, ())
    closed = params["traced"].jaxpr
    if not (extra := len(call.invars) - len(closed.in_avals)):
        return closed
    # Under a checkpoint, a `custom_vjp` has operands for its forward rule alone. They follow its constants.
    start, invars = len(jax.tree.leaves(call.params["_prim"].in_avals[0])), list(closed.jaxpr.invars)
    invars[start:start] = (Var(atom.aval) for atom in call.invars[start : start + extra])
    return core.ClosedJaxpr(closed.jaxpr.replace(invars=invars), closed.consts)


def _first_operand(eqn: JaxprEqn) -> Any:
    invars = [Var(atom.aval) for atom in eqn.invars]
    return core.Jaxpr([], invars, invars[:1], [], debug_info=core.DebugInfo("fuse", "fuse", None, None))


def with_bodies(eqn: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    """One of the `REBUILDABLE` equations, with `change` applied to each of its open jaxprs."""

    def changed(value: Any) -> Any:
        if isinstance(value, core.ClosedJaxpr):
            return core.ClosedJaxpr(change(value.jaxpr), value.consts)
        return change(value) if isinstance(value, core.Jaxpr) else value

    if instance := eqn.params.get("_prim"):
        params = {name: changed(value) for name, value in instance.params.items()}
        return eqn.replace(params={"_prim": type(instance)(**params)})
    params = {
        name: tuple(map(changed, value)) if name == "branches" else changed(value)
        for name, value in eqn.params.items()
    }
    return eqn.replace(params=params)


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call that means no more than its body, so that it can be inlined."""
    if eqn not in JITS:
        return eqn in _BARE_CALLS and not annotation(eqn)
    placements = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    is_placed = any(isinstance(placement, jax.sharding.Sharding) for placement in placements) or any(layouts)
    is_for_xla = getattr(eqn.params["inline"], "name", "").startswith("XLA")  # JAX 0.10 has only a bool.
    return not (is_placed or is_for_xla or annotation(eqn))


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether an equation may move: it works on arrays, and its only effect is to name a mapped axis."""
    return (
        all(type(atom.aval) is jax.core.ShapedArray for atom in (*eqn.invars, *eqn.outvars))
        and all(type(effect).__name__ == "NamedAxisEffect" for effect in eqn.effects)
        and not _needs_own_rules(eqn)
    )


def _needs_own_rules(eqn: JaxprEqn) -> bool:
    """Whether an equation holds something that JAX itself must differentiate, and expand before lowering.

    That is all that JAX calls high, except the classes that behave like their classic primitives. A
    checkpoint does not: once linearized, its second run would be taken for a part of the forward pass.
    """
    if not eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params):
        return False
    if primitive_of(eqn) is not eqn.primitive and eqn not in CHECKPOINTS:
        return False
    inner = [step for body in bodies(eqn) if body.is_high for step in body.eqns]
    return not inner or "_prim" in eqn.params or any(map(_needs_own_rules, inner))


def annotation(eqn: JaxprEqn) -> str | None:
    """The user's instruction to XLA about this equation, if it has one that the code around it lacks."""
    if getattr(eqn.ctx, "compute_type", None):  # After JAX 0.10, `compute_on` is a call.
        return "compute_on"
    metadata = eqn.ctx.xla_metadata
    if metadata and not metadata.items() <= (xla_metadata_lib.current_xla_metadata() or {}).items():
        return "set_xla_metadata"
    return None


def constant_count(scan: JaxprEqn) -> int:
    """How many of a scan's first operands are the same in every step."""
    params = scan.params  # JAX 0.11 replaced the count with a tree of the inputs.
    return params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])


# Tracers and jitted functions


def atom_of(value: Any, trace: Any) -> Any:
    """The variable or literal that `value` stands for, if it is a tracer of this jaxpr's trace."""
    return value.val if isinstance(value, jax.core.Tracer) and value._trace is trace else None


def disown(tracer: Any) -> None:
    """Lets a rule read a tracer of its own finished trace, which JAX 0.12 would otherwise refuse."""
    tracer._trace = copy.copy(tracer._trace)


def has_compiler_options(function: Any) -> bool:
    """Whether a function is jitted with options that keep it from being traced inside another."""
    return isinstance(function, jax.stages.Wrapped) and bool(
        hasattr(function, "_jit_info") and function._jit_info.compiler_options_kvs
    )


def jitted_like(jitted: Any, change: Callable[[Any], Any]) -> Any:
    """`jax.jit(change(f), **options)`, for `jitted = jax.jit(f, **options)`."""
    return pjit._cpp_pjit(change(jitted._fun), jitted._jit_info)


# Partitioning


def rename_partitioning_callback(own: Sequence[Any], name: str, served_by: Sequence[Any]) -> bool:
    """Has the `custom_partitioning` call that was just lowered find its callback under `name`.

    `own` is what its lowering kept alive, and `served_by` the same for the call whose callback it should
    use. Returns False, and changes nothing, if this JAX registers its callbacks in another way.
    """
    registry = getattr(sys.modules.get("jax._src.custom_partitioning"), "_sharding_callbacks", {})
    for operation in ir.InsertionPoint.current.block.operations:
        config = operation.attributes.get("backend_config")
        if own and isinstance(config, ir.StringAttr) and registry.get(config.value_bytes) is own[0]:
            registry[name.encode()] = served_by[0]
            operation.attributes["backend_config"] = ir.StringAttr.get(name)
            return True
    return False
