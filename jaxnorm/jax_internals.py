"""What jaxnorm knows about JAX's primitives, and all that differs between JAX's versions or is private to it.

JAX is moving checkpoints and custom derivatives to classes that share one primitive, behind the flags
`jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`. Outside this module they look like the classic ones.
"""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import pjit, xla_metadata_lib
from jax._src.interpreters import remat
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.core import primitives as p
from jax.extend.mlir import ir
from jax.interpreters import partial_eval

_VERSION = jax.__version_info__
# An older JAX takes whatever comes just before an `unreduced` type for a partial sum. If that is a kernel's
# finished sum, it is counted once for each device.
MISCOUNTS_PARTIAL_SUMS = _VERSION < (0, 12, 1)

_TPU_HINTS = ("ragged_dot_tiling", "mosaic_fusion_group")  # MaxText sets them on every platform.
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

    @property
    def names(self) -> set[str]:
        return set(map(str, self._members))


# Calls and loops

CHECKPOINTS = Kind(p.remat_p)
CUSTOM_VJPS = Kind(p.custom_vjp_call_p)
CUSTOM_JVPS = Kind(p.custom_jvp_call_p)
CUSTOM_CALLS = Kind(CUSTOM_JVPS, CUSTOM_VJPS)
CUSTOM_PULLBACKS = Kind(p.custom_lin_p)  # A `custom_vjp`'s tangent, whose transpose is the backward rule.
JITS = Kind(p.jit_p)
SCANS = Kind(p.scan_p)
WHILES = Kind(p.while_p)
SHARD_MAPS = Kind("shard_map")
_BARE_CALLS = Kind(p.closed_call_p, "eval_jaxpr")
CALLS = Kind(_BARE_CALLS, JITS, CHECKPOINTS, CUSTOM_CALLS)  # They run their one body once.
# A new body of the same type may replace any of theirs. A custom call's would not match its rules.
REBUILDABLE = Kind(_BARE_CALLS, JITS, CHECKPOINTS, SCANS, WHILES, p.cond_p, SHARD_MAPS)

# Steps that move elements

NAMES = Kind(p.name_p)
COPIES = Kind(p.copy_p, p.stop_gradient_p, NAMES)
RESHAPES = Kind(p.reshape_p, p.squeeze_p)
TRANSPOSES = Kind(p.transpose_p)
VIEWS = Kind(COPIES, RESHAPES, TRANSPOSES)  # Their result holds each element once.
BROADCASTS = Kind(p.broadcast_in_dim_p)
SLICES = Kind(p.slice_p, lax.split_p, lax.unstack_p)
REGROUPINGS = Kind(BROADCASTS, SLICES, p.concatenate_p, lax.stack_p)
CONSTRAINTS = Kind(p.sharding_constraint_p)
VARYING_CASTS = Kind("pvary")  # Under `shard_map`, they change only an array's type.
MOVES = Kind(VIEWS, REGROUPINGS, VARYING_CASTS, p.pad_p, p.rev_p)
IDENTITIES = Kind(COPIES, CONSTRAINTS, VARYING_CASTS, "reshard")
BARRIERS = Kind(lax.optimization_barrier_p)
METADATA_TAGS = Kind("xla_metadata_value")  # `set_xla_metadata(x)`, which tags the operation that made x

# Pointwise steps

CASTS = Kind(p.convert_element_type_p)
SUMS = Kind(p.add_p, p.add_jaxvals_p)
ARITHMETIC = Kind(SUMS, p.sub_p, p.mul_p, p.div_p, p.square_p, p.integer_pow_p)
COMPARISONS = Kind(p.eq_p, p.ne_p, p.lt_p, p.le_p, p.gt_p, p.ge_p)
CLAMPS = Kind(p.max_p, p.min_p, p.clamp_p)
ROUNDINGS = Kind(p.floor_p, p.ceil_p, p.round_p, p.sign_p)
LOGIC = Kind(p.and_p, p.or_p, p.xor_p, p.not_p)
SHIFTS = Kind(p.shift_left_p, p.shift_right_logical_p, p.shift_right_arithmetic_p)
FUNCTIONS = Kind(
    *(p.sqrt_p, p.rsqrt_p, p.cbrt_p, p.pow_p, p.logistic_p, p.erf_p, p.erfc_p),
    *(p.exp_p, p.exp2_p, p.expm1_p, p.log_p, p.log1p_p, "log2"),
    *(p.sin_p, p.cos_p, p.tan_p, p.asin_p, p.acos_p, p.atan_p, p.atan2_p),
    *(p.sinh_p, p.cosh_p, p.tanh_p, p.asinh_p, p.acosh_p, p.atanh_p),
)
# Their results are the same bits on any hardware.
EXACT_STEPS = Kind(CLAMPS, ROUNDINGS, BARRIERS, p.select_n_p, p.neg_p, p.abs_p, p.reduce_precision_p)
# Those that the kernels have. The rare ones, such as `lgamma` and `rem`, are left to XLA.
POINTWISE = Kind(
    *(CASTS, ARITHMETIC, COMPARISONS, LOGIC, SHIFTS, FUNCTIONS, EXACT_STEPS),
    *(p.is_finite_p, p.bitcast_convert_type_p, "one_minus_square"),
)

# Steps that combine elements

REDUCTIONS = Kind(
    p.reduce_sum_p, p.reduce_prod_p, p.reduce_max_p, p.reduce_min_p, p.reduce_and_p, p.reduce_or_p
)
EXTREMA = Kind(
    *(p.reduce_max_p, p.reduce_min_p, p.cummax_p, p.cummin_p, p.pmax_p, p.pmin_p),
    *(p.reduce_window_max_p, p.reduce_window_min_p),
)
RANKINGS = Kind(p.argmax_p, p.argmin_p, p.top_k_p, p.approx_top_k_p, p.sort_p)
DOTS = Kind(p.dot_general_p)
RAGGED_DOTS = Kind("ragged_dot_general")
OTHER_PRODUCTS = Kind(p.conv_general_dilated_p, "scaled_dot", "scaled_matmul_wrapper")

# Equations and their bodies


def name_of(eqn: JaxprEqn) -> str:
    """What a message calls an equation."""
    primitive = primitive_of(eqn)
    return type(eqn.params["_prim"]).__name__ if primitive.name == _CLASS_CALL else primitive.name


def checkpoint_name_of(eqn: JaxprEqn) -> str:
    """The name that one of the `NAMES` gives."""
    return eqn.params.get("_prim", eqn).params["name"]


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


def is_reshape(eqn: JaxprEqn | None) -> bool:
    """Whether it is a `reshape` that keeps the elements in their order."""
    return eqn is not None and eqn.primitive is p.reshape_p and eqn.params["dimensions"] is None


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


def recomputes_apart(eqn: JaxprEqn) -> bool:
    """Whether it is a checkpoint whose second run and backward pass will not share one body."""
    return eqn in CHECKPOINTS and "_prim" in eqn.params


def behind_barrier(checkpoint: JaxprEqn) -> Sequence[bool]:
    """For each operand of a classic checkpoint, whether JAX hides it from XLA while it lowers the call."""
    flags = checkpoint.params["differentiated"] and checkpoint.params["prevent_cse"]
    return flags if isinstance(flags, tuple) else [flags] * len(checkpoint.invars)


def annotation(eqn: JaxprEqn) -> str | None:
    """The user's instruction to XLA about this equation, if it has one that the code around it lacks."""
    if getattr(eqn.ctx, "compute_type", None):  # After JAX 0.10, `compute_on` is a call.
        return "compute_on"
    metadata = {key: value for key, value in (eqn.ctx.xla_metadata or {}).items() if key not in _TPU_HINTS}
    if metadata and not metadata.items() <= (xla_metadata_lib.current_xla_metadata() or {}).items():
        return "set_xla_metadata"
    return None


def constant_count(scan: JaxprEqn) -> int:
    """How many of a scan's first operands are the same in every step."""
    params = scan.params  # JAX 0.11 replaced the count with a tree of the inputs.
    return params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])


def residual_count(pullback: JaxprEqn) -> int:
    """How many operands of one of the `CUSTOM_PULLBACKS` come before the tangents."""
    params = pullback.params
    return params["num_res"] if "num_res" in params else params["residuals_tree"].num_leaves


def library_name(jaxpr: Any) -> str | None:
    """The name of the function that this open jaxpr was traced from, if that is one of JAX's own."""
    origin = jaxpr.debug_info
    return origin.func_name if (origin.func_filename or "").startswith(jax.__path__[0] + os.sep) else None


def plainer_body_of(call: JaxprEqn) -> Any:
    """JAX 0.12 spells parts of the derivatives of `erf` and `ndtr` more exactly than a kernel could."""
    closed = body_of(call)
    if not (factor := {"exp_neg_sq": -1.0, "exp_neg_half_sq": -0.5}.get(library_name(closed.jaxpr) or "")):
        return closed
    (operand,) = closed.in_avals
    return jax.make_jaxpr(lambda x: lax.exp(factor * (x * x)))(
        jax.ShapeDtypeStruct(operand.shape, operand.dtype)
    )


# Rules for our own primitives


def register_pruning(primitive: Primitive, prune: Callable[[JaxprEqn, list[bool]], JaxprEqn]) -> None:
    """`prune(eqn, used)` may drop results that nothing reads. An equation with no used result is removed."""

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
        return [any(used)] * len(eqn.invars), (eqn if all(used) else prune(eqn, used)) if any(used) else None

    partial_eval.dce_rules[primitive] = rule


def register_call(primitive: Primitive, repeated: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Lets JAX remove dead code from a call's `call_jaxpr`, and apply a checkpoint's policy inside it.

    A checkpoint splits the call into a first run and a second one. `repeated` changes their parameters.
    """

    def classic_rule(saveable: Any, unknown: Any, instantiated: Any, eqn: JaxprEqn) -> Any:
        rule = partial_eval.partial_eval_jaxpr_custom_rules[p.closed_call_p]
        return rule(saveable, unknown, instantiated, eqn.replace(params=repeated(eqn.params)))

    def rule(trace: Any, *operands: Any, call_jaxpr: Any, **params: Any) -> Any:
        split: Any = remat.remat_jaxpr  # JAX 0.10 passes only the policy, and not its trace.
        options = (trace.policy, trace.custom_vjp_rules, False) if _VERSION >= (0, 11) else (trace,)
        first, second, _ = split(call_jaxpr, *options)
        call, count = functools.partial(primitive.bind, **repeated(params)), len(call_jaxpr.out_avals)
        outputs = call(*operands, call_jaxpr=first)

        def again(saved: Sequence[Any], *operands: Any) -> Any:
            return call(*saved, *operands, call_jaxpr=second)

        results, saved = outputs[:count], outputs[count:]
        return (results, saved, again) if _VERSION >= (0, 12) else (results, functools.partial(again, saved))

    partial_eval.dce_rules[primitive] = partial_eval.dce_rules[p.closed_call_p]
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = classic_rule
    remat.rules[primitive] = rule


# Tracers and jitted functions


def atom_of(value: Any, trace: Any) -> Any:
    """The variable or literal that `value` stands for, if it is a tracer of this jaxpr's trace."""
    return value.val if isinstance(value, jax.core.Tracer) and value._trace is trace else None


def is_inside_vmap() -> bool:
    """Whether a `vmap` surrounds the code that is being traced. A `jit` between the two may hide it."""
    trace: Any = core.find_top_trace(())
    while trace is not None and type(trace).__name__ != "BatchTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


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


def is_partitioning_callback(ctx: Any) -> bool:
    """Whether a lowering rule is building what a `custom_partitioning` callback will hand to XLA."""
    return (
        ir.StringAttr(ctx.module_context.module.operation.attributes["sym_name"]).value
        == "tmp_xla_computation"
    )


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
