"""Lists the jaxnorm calls of a function, with the back end that lowering will give each."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxnorm.backends.choice import Choice
from jaxnorm.core import auto_mesh
from jaxnorm.core.calls import PlannedCall, equations, plan_all, without_dead_code
from jaxnorm.core.contexts import explaining
from jaxnorm.core.kernel_call import NO_MESH
from jaxnorm.core.planning import Target
from jaxnorm.core.report import Call, Explanation

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
# These provide layers or wrap a model's code, so a line in them is not the user's.
_LIBRARIES = ("jax", "jaxnorm", "flax", "optax", "equinox", "haliax", "haiku", "qwix", "aqt", "jaxtyping")
_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


class _Inquiry:
    """While `explain` runs, lowering plans for `platform`, and reports what an Auto mesh decides."""

    def __init__(self) -> None:
        self.platform = ""
        self.choices: dict[str | None, list[Choice]] = collections.defaultdict(list)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> Explanation:
    """Each jaxnorm call in `fn(*args, **kwargs)`, with its back end, the reason and its source line.

    The result is a list, which prints as a short report. Nothing is run, and no kernel is built. On an Auto
    mesh the answer depends on how XLA shards the program, so there the program is compiled to find that out.

    A call in a loop body is listed once, and one whose results nothing reads is left out. Explain
    `jax.grad(fn)` to see the backward passes too. If XLA shards two calls of one jitted function differently,
    their entry names both choices. If this host cannot compile the program, it says that the choice is open.

    Args:
        args: Pytrees of arrays or of `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
        platform: Such as `"cuda"` or `"cpu"`. By default where `jax.jit(fn)(*args)` would run.

    Returns:
        An entry for each call, with its `operation`, the `shape` and `dtype` of its first operand, its other
        `sizes`, the `backend` that will run it, the `reason`, and the `source` line in your code.

    Raises:
        BackendError: As running would, if a back end asked for by name cannot serve a call.

    Example:
        print(jaxnorm.explain(jax.grad(loss), parameters, batch))
    """
    if not callable(fn):
        raise TypeError(
            f"explain takes a function, got {type(fn).__name__}. "
            "Write explain(fn, *args), not explain(fn(*args))."
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}

    def of_arrays(tracers: dict[int, Any]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(tree, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)])
        # The arguments count as results, since a Flax NNX training step changes them in place.
        results = jax.tree.leaves((fn(*args, **kwargs), args, kwargs))
        return [leaf for leaf in results if isinstance(leaf, jax.core.Tracer)]

    with explaining(inquiry := _Inquiry()):
        traced = jax.jit(of_arrays).trace(arrays)
        jaxpr = without_dead_code(traced.jaxpr.jaxpr)
        placed: list[Any] = [a for a in (*arrays.values(), *traced.jaxpr.consts) if _is_placed(a)]
        settings = jax.tree.leaves([list(equation.params.values()) for equation, _ in equations(jaxpr)])
        placements = [*(a.sharding for a in placed), *settings, jax.sharding.get_abstract_mesh()]
        inquiry.platform = "cuda" if platform == "gpu" else platform or _platform(placements)
        target = Target(inquiry.platform, max(map(_device_count, placements)), auto_mesh.why_hidden())
        calls = list(plan_all(jaxpr, target, NO_MESH))
        if any(call.plan.call and not call.plan.launch for call in calls):
            # A program for another platform or an abstract mesh may not compile. Its calls stay undecided.
            with contextlib.suppress(NotImplementedError, RuntimeError, ValueError):
                traced.lower().compile(_QUICK_COMPILE)
    return Explanation(
        _entry(call, _merged(inquiry.choices[call.site] or [call.plan.choice])) for call in calls
    )


def _entry(call: PlannedCall, choice: Choice) -> Call:
    describe = call.op.describe_reference if choice.name == "reference" else call.op.describe
    (operation, sizes), first = describe(call.types), jax.tree.leaves(call.types)[0]
    entry = Call(operation, first.shape, first.dtype, *choice)
    entry.sizes, entry.source = sizes, _users_line(call.sources)
    return entry


def _merged(choices: list[Choice]) -> Choice:
    """A jitted function is traced once, and XLA may still shard each call of it differently."""
    if len(distinct := sorted(set(choices))) == 1:
        return distinct[0]
    each = "; ".join(f"{name} where {reason}" for name, reason in distinct)
    return Choice(" or ".join(dict(distinct)), f"the calls of this line are sharded differently: {each}")


def _users_line(sources: tuple[Any, ...]) -> str:
    """The innermost source line outside the libraries. Otherwise all Flax layers would show one line."""
    folders = [folder for name in _LIBRARIES if name in sys.modules for folder in sys.modules[name].__path__]
    ours = (*(os.path.join(folder, "") for folder in folders), contextlib.__file__)
    frames = (frame for source in sources if source.traceback for frame in source.traceback.frames)
    frame = next((frame for frame in frames if not frame.file_name.startswith(ours)), None)
    return f"{frame.file_name}:{frame.line_num} ({frame.function_name})" if frame else ""


def _is_placed(array: Any) -> bool:
    """Whether an argument decides where a computation runs."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.sharding is not None
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed


def _device_count(placement: Any) -> int:
    if isinstance(placement, Sharding):
        return placement.num_devices or 1
    return max(1, placement.size) if isinstance(placement, Mesh | AbstractMesh) else 1


def _platform(placements: list[Any]) -> str:
    """The platform of the first concrete device among these, else the default one."""
    for placement in placements:
        mesh = placement.mesh if isinstance(placement, NamedSharding) else placement
        if isinstance(mesh, Sharding) or (isinstance(mesh, Mesh) and not mesh.empty):
            device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else next(iter(mesh.device_set))
            break
    else:
        with jax.ensure_compile_time_eval():  # `explain` may be called inside a jitted function
            (device,) = jax.device_put(np.float32(0)).devices()
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version else "cuda"
