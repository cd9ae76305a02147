"""Traces a call of the user's function, whose arguments and results may be any pytrees."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, find_top_trace

from jaxnorm import jax_internals
from jaxnorm.core.body import size
from jaxnorm.fusion.trace.closures import with_explicit_closures
from jaxnorm.jax_internals import CALLS, IDENTITIES, REBUILDABLE, TRANSPOSES, Kind

_CHANGES_STATE = (
    "jaxnorm.fuse cannot keep changes to NNX state, such as dropout's keys, caches or batch statistics. "
    "Use jaxnorm.flax.nnx.fuse, and pass it the modules that change."
)
_WITH_BODIES = Kind(CALLS, REBUILDABLE)


class Traced(NamedTuple):
    closed: Any  # a jaxpr with no inputs, since the arrays among the arguments are its constants
    as_result: Callable[[Sequence[Any]], Any]  # from that jaxpr's results to the function's


def trace_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    """As under `jit`, `fn` gets copies of its arguments' containers. Their leaves stay as they are."""
    traces, results, replaced = list[Any](), list[Any](), list[Any]()

    def of_arrays() -> list[Any]:
        traces.append(find_top_trace(()))
        own_args, own_kwargs = arguments = _copied((args, kwargs))
        modules = _nnx_objects(arguments)
        old_leaves, old_structure = cast(Any, jax.tree.flatten(modules))
        try:
            leaves, tree = jax.tree.flatten(fn(*own_args, **own_kwargs))
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # NNX's own, for a module that is closed over
                error.add_note(_CHANGES_STATE)
            raise
        new_leaves, new_structure = cast(Any, jax.tree.flatten(modules))
        if new_structure != old_structure:
            raise ValueError(_CHANGES_STATE)
        changes = [(old, new) for old, new in zip(old_leaves, new_leaves, strict=True) if new is not old]
        replaced.extend(old for old, _ in changes)
        results.extend((tree, [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]))
        return [*(new for _, new in changes), *(leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer))]

    def as_result(arrays: Sequence[Any]) -> Any:
        (tree, leaves), found = results, iter(arrays)
        return tree.unflatten([next(found) if leaf is None else leaf for leaf in leaves])

    closed = jax.make_jaxpr(of_arrays)()
    if replaced:
        if not _hands_back(closed, replaced):
            raise ValueError(_CHANGES_STATE)
        closed = closed.replace(jaxpr=closed.jaxpr.replace(outvars=closed.jaxpr.outvars[len(replaced) :]))
    return Traced(with_explicit_closures(closed, traces[0], of_arrays.__code__), as_result)


def _copied(tree: Any) -> Any:
    """An NNX module works only in the trace that made it. JAX's own copy of a dict would sort its keys."""

    def copy(node: Any) -> Any:
        return {key: _copied(value) for key, value in node.items()} if type(node) is dict else node

    return jax.tree.map(copy, tree, is_leaf=lambda node: type(node) is dict)


def _nnx_objects(tree: Any) -> list[Any]:
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Pytree, nnx.Variable) if nnx else ()
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _hands_back(closed: Any, values: Sequence[Any]) -> bool:
    """Whether a jaxpr's first results are these of its constants, unchanged.

    A transform such as `nnx.remat` returns all of a module's arrays, and writes them back into the module.
    """
    consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    for value, atom in zip(values, _origins(closed.jaxpr), strict=False):
        found = consts.get(atom) if isinstance(atom, Var) else atom.val
        is_traced = isinstance(found, jax.core.Tracer) or isinstance(value, jax.core.Tracer)
        if found is not value and (found is None or is_traced or not np.array_equal(found, value)):
            return False
    return True


def _origins(jaxpr: Any) -> list[Any]:
    """For each result, the earliest variable or literal that is known to hold the same array."""
    found: dict[Any, tuple[Any, tuple[int, ...]]] = {}  # with the order in which its axes are taken

    def origin(atom: Any) -> tuple[Any, tuple[int, ...]]:
        own = atom, tuple(range(getattr(atom.aval, "ndim", 0)))
        return found.get(atom, own) if isinstance(atom, Var) else own

    for eqn in jaxpr.eqns:
        if eqn in IDENTITIES:
            found[eqn.outvars[0]] = origin(eqn.invars[0])
        elif eqn in TRANSPOSES:  # `nnx.scan` moves the axis of layers to the front, and back
            atom, axes = origin(eqn.invars[0])
            found[eqn.outvars[0]] = atom, tuple(axes[axis] for axis in eqn.params["permutation"])
        elif eqn in _WITH_BODIES:
            found.update((var, origin(operand)) for var, operand in _handed_on(eqn))
    pairs = zip(jaxpr.outvars, map(origin, jaxpr.outvars), strict=True)
    return [atom if list(axes) == sorted(axes) else own for own, (atom, axes) in pairs]


def _handed_on(eqn: JaxprEqn) -> Iterator[tuple[Var, Any]]:
    """The results that every body of an equation takes from the same operand, each with that operand."""
    choices = []
    for body in jax_internals.bodies(eqn):
        if len(body.outvars) == len(eqn.outvars):  # The test of a `while` has no say in its results.
            operands = dict(zip(body.invars[::-1], eqn.invars[::-1], strict=False))
            choices.append([operands.get(x) if isinstance(x, Var) else None for x in _origins(body)])
    for var, first, *others in zip(eqn.outvars, *choices, strict=True):
        if first is not None and all(other is first for other in others) and size(first) == size(var):
            yield var, first
