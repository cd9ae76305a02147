"""`jaxnorm.fuse` for functions that change the state of NNX modules."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
from flax import nnx

from jaxnorm.fusion import api

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_TAG = "jaxnorm.fuse"  # names the NNX context that pairs the caller's modules with their copies


@overload
def fuse(
    fn: Callable[Parameters, Result], backend: str | None = None, *, fp8: bool = False
) -> Callable[Parameters, Result]: ...
@overload
def fuse(
    *, backend: str | None = None, fp8: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def fuse(fn: Any = None, backend: str | None = None, *, fp8: bool = False) -> Any:
    """`jaxnorm.fuse`, for a function that changes NNX state, such as dropout's keys, caches or statistics.

    As with `nnx.jit`, `fn` runs on copies of the modules among its arguments, and their changes are written
    back. It may also be a module, a module's method, or a `functools.partial` that holds modules. It must
    not change a module that it only closes over.

    Example:
        loss, gradients = nnx.value_and_grad(fuse(loss_fn))(model, batch)
    """
    api.fuse(fn, backend, fp8=fp8)  # raises for a bad argument
    if fn is None:
        return functools.partial(fuse, backend=backend, fp8=fp8)
    call_fused = api.fuse(operator.call, backend, fp8=fp8)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(_TAG):
            states = _split((_with_modules_as_leaves(fn), args, kwargs))
            _, result = _merged(call_fused(functools.partial(_call_on_copies, states)), is_inner=False)
        return result

    return fused


def _call_on_copies(states: Any) -> Any:
    """A pure function, from the states of a call's modules to their new states and its result."""
    fn, args, kwargs = call = _merged(states, is_inner=True)
    stateful = [leaf for leaf in jax.tree.leaves(call, is_leaf=_is_stateful) if _is_stateful(leaf)]
    before = [jax.tree.flatten(nnx.split(node)) for node in stateful]
    result = fn(*args, **kwargs)
    # NNX refuses any write to a module from outside the current transform, such as a frozen one under `grad`.
    changed = [node for node, old in zip(stateful, before, strict=True) if _has_changed(node, *old)]
    return _split((changed, result))


def _split(tree: Any) -> Any:
    """The states are bare arrays and `Ref`s. A copy of a variable would have a `Ref` of its own."""

    def split(context: Any, path: Any, prefix: Any, node: Any) -> Any:
        return nnx.NodeStates.from_split(*context.flatten(node, with_paths=False))

    return nnx.to_tree(tree, split_fn=split, ctxtag=_TAG)


def _merged(tree: Any, is_inner: bool) -> Any:
    def merge(context: Any, path: Any, prefix: Any, node: Any) -> Any:
        return context.unflatten(node.graphdef, *node.states)

    return nnx.from_tree(tree, merge_fn=merge, ctxtag=_TAG, is_inner=is_inner)


def _has_changed(node: Any, old_leaves: list[Any], old_structure: Any) -> bool:
    leaves, structure = jax.tree.flatten(nnx.split(node))
    return structure != old_structure or not all(map(operator.is_, leaves, old_leaves))


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Variable) or nnx.graph.is_graph_node(node)


def _with_modules_as_leaves(fn: Any) -> Any:
    """`fn` as a pytree, so that the modules that are bound to it count as arguments."""
    if inspect.ismethod(fn) and _is_stateful(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    if isinstance(fn, functools.partial):
        return jax.tree_util.Partial(operator.call, _with_modules_as_leaves(fn.func), *fn.args, **fn.keywords)
    return fn
