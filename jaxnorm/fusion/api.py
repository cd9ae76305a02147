"""The public `fuse`."""

import functools
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary

import jax

from jaxnorm import jax_internals
from jaxnorm.backends.choice import automatic_backend, requested_backend, use_backend
from jaxnorm.core import planning
from jaxnorm.core.body import Body, replacement
from jaxnorm.core.calls import equations
from jaxnorm.core.contexts import explaining
from jaxnorm.core.notes import note
from jaxnorm.fusion import skipped
from jaxnorm.fusion.absorb import lowering  # noqa: F401  They give regions their rules.
from jaxnorm.fusion.differentiate import rules  # noqa: F401  They give regions their rules.
from jaxnorm.fusion.planner import GroupPlanner, Remark
from jaxnorm.fusion.sealed import sealed
from jaxnorm.fusion.trace.call import trace_call
from jaxnorm.fusion.trace.closures import StaleClosure
from jaxnorm.fusion.trace.permissions import Permissions
from jaxnorm.fusion.trace.recognise import recognise
from jaxnorm.fusion.trace.regions import RegionCutter
from jaxnorm.fusion.trace.routing import routed
from jaxnorm.fusion.trace.simplify import simplified
from jaxnorm.jax_internals import is_plain_call
from jaxnorm.ops import checks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_INSIDE_DERIVATIVE = (
    "the function differentiates inside, and norms and losses are only found inside the derivative; "
    "write jax.grad(jaxnorm.fuse(loss)), not jaxnorm.fuse(jax.grad(loss))"
)
_NEEDS_NEWER_JAX = (
    "jaxnorm.fuse leaves this function as it is, because it has arrays of the type `reduced` or `unreduced`. "
    "Fusing those safely needs JAX 0.12.1 or later."
)


@overload
def fuse(
    fn: Callable[Parameters, Result], backend: str | None = None, *, fp8: bool = False
) -> Callable[Parameters, Result]: ...
@overload
def fuse(
    *, backend: str | None = None, fp8: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def fuse(fn: Any = None, backend: str | None = None, *, fp8: bool = False) -> Any:
    """`fn`, with its norms, its loss and the cheap work around its GEMMs handed to jaxnorm's kernels.

    The result computes the same function with the same derivatives, up to rounding: it may keep float32
    where `fn` rounds, as XLA may. What it cannot fuse, or XLA does as fast, it leaves as it is.
    `jaxnorm.explain` lists both. Put it inside `jax.grad` and `jax.jit`.

    Args:
        fn: Any function that `jax.jit` could trace, with any arguments. Without it, this is a decorator.
        backend: `"auto"` fuses what should be faster, `"cuda"` all that a kernel can do, and `"reference"`
            nothing. `None` takes the ambient choice.
        fp8: Lets it round the factors of large GEMMs to `float8_e4m3fn`, in both passes, with scales that it
            computes from the data. The head, attention, narrow GEMMs and those with `precision="highest"`
            stay in 16 bits.

    Example:
        step = jax.jit(jax.value_and_grad(jaxnorm.fuse(loss)))
    """
    if backend is not None:
        requested_backend(backend)  # A misspelt name fails here, and not at the first call.
    fp8 = checks.switch("fp8", fp8)
    if fn is None:
        return functools.partial(fuse, backend=backend, fp8=fp8)
    if not callable(fn):
        raise TypeError(
            f"fuse takes a function, got {type(fn).__name__}. Write fuse(fn)(*args), not fuse(fn(*args))."
        )

    if jax_internals.has_compiler_options(fn):  # Such a `jit` must stay outermost.
        return jax_internals.jitted_like(fn, functools.partial(fuse, backend=backend, fp8=fp8))

    jitted: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
    permissions = Permissions() if fp8 else None

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        name = requested_backend(backend)
        if name == "reference" or not (explaining.value or _has_kernels(name)):
            return fn(*args, **kwargs)
        try:
            closed, as_result = trace_call(fn, args, kwargs)
        except StaleClosure as error:
            if permissions:
                permissions.warn_if_unused(str(error))
            return _with_note(fn(*args, **kwargs), str(error))
        jaxpr = _rewritten(closed.jaxpr, name, jitted, permissions)
        if permissions:
            permissions.warn_if_unused()
        return as_result(jax.core.eval_jaxpr(jaxpr, closed.consts))

    return fused


def _with_note(result: Any, reason: str) -> Any:
    """The result of a function that was left as it is."""
    leaves, tree = jax.tree.flatten(result)
    if (first := next((i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)), None)) is not None:
        leaves[first] = note(leaves[first], "fuse", reason)
    return jax.tree.unflatten(tree, leaves)


def _rewritten(
    jaxpr: Any, backend: str, jitted: MutableMapping[Any, dict[str, Any]], permissions: Permissions | None
) -> Any:
    """A function that is jitted stays so. `jitted` keeps its new body, so that it compiles only once."""
    is_jitted = len(jaxpr.eqns) == 1 and jaxpr.eqns[0] in jax_internals.JITS
    bodies = jitted.setdefault(jaxpr.eqns[0].params["jaxpr"], {}) if is_jitted else {}
    # A kept body has passed this check already.
    if backend not in bodies and jax_internals.MISCOUNTS_PARTIAL_SUMS and _has_partial_sums(jaxpr):
        warnings.warn(_NEEDS_NEWER_JAX, stacklevel=3)
        return jaxpr
    cutter = RegionCutter(backend, functools.partial(_recognised, backend=backend, permissions=permissions))
    if not is_jitted:
        return cutter.jaxpr(jaxpr)
    (call,) = jaxpr.eqns
    if backend not in bodies:
        bodies[backend] = cutter.equation(call).params["jaxpr"]
    return jaxpr.replace(eqns=[call.replace(params=call.params | {"jaxpr": bodies[backend]})])


def _has_partial_sums(jaxpr: Any) -> bool:
    """Whether any array is `unreduced`, or is `reduced` and so has an `unreduced` gradient."""
    types = (atom.aval for eqn, _ in equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    specs = (aval.sharding.spec for aval in types if isinstance(aval, jax.core.ShapedArray))
    return any(spec.reduced or spec.unreduced for spec in specs)


def _has_kernels(backend: str) -> bool:
    return backend != "auto" or automatic_backend(planning.likely_target().platform) is not None


def _recognised(body: Body, backend: str, permissions: Permissions | None) -> tuple[Body, list[Remark]]:
    """The body with jaxnorm's ops in place of the hand-written norms and losses that a kernel would serve."""
    planner, replacements = GroupPlanner(backend, planning.likely_target()), []
    matches, misses = recognise(sealed(body))
    for match in matches:
        like = body.eqns[match.position].replace(source_info=match.source_info)
        with use_backend(backend):
            answer = planner.trace(match.compute, match.invars, match.outvars, like)
        if isinstance(answer, str):
            planner.remarks.append(Remark(match.name, match.invars[0].aval, answer, match.source_info))
        else:
            replacements.append(replacement(answer, match.invars, match.outvars, like))
    by_source = {id(eqn.source_info): eqn for eqn in body.eqns}
    for miss in misses:
        is_differentiated = "jvp(" in str(miss.source_info.name_stack)
        reason = _INSIDE_DERIVATIVE if is_differentiated else miss.reason
        operand = by_source[id(miss.source_info)].invars[0]
        planner.remarks.append(Remark(miss.name, operand.aval, reason, miss.source_info))
    if explaining.value:
        planner.remarks += skipped.inside_custom_calls(body.eqns)
    body = simplified(routed(body.pruned(replacements).inlined(is_plain_call)))
    return permissions.granted(body, planner) if permissions else body, planner.remarks
