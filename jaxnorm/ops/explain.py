"""Lists the jaxnorm calls of a function, with the back end that lowering will give each."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxnorm.backends.base import BackendError
from jaxnorm.backends.choice import Choice, explaining
from jaxnorm.ops.lowering import NO_MESH, PLANNERS, Plan, register_planner

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Call(NamedTuple):
    operation: str  # such as "rms_norm" or "layer_norm_backward"
    shape: tuple[Any, ...]  # of the first operand
    dtype: np.dtype
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operation} of {self.dtype}{list(self.shape)}: {self.backend} ({self.reason})"


class Explanation(list[Call]):
    """The calls in program order. It prints one a line."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jaxnorm calls"


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Each jaxnorm call in `fn(*args)`, with its back end and the reason. Nothing is compiled or run.

    A call in a loop body is listed once. Explain `jax.grad(fn)` to see the backward passes too.

    Args:
        args: Pytrees of arrays or of `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
        platform: Such as `"cuda"` or `"cpu"`. By default where `jax.jit(fn)(*args)` would run.

    Raises:
        BackendError: As running would, if a back end asked for by name cannot serve a call.

    Example:
        print(jaxnorm.explain(jax.grad(loss), parameters, batch))
    """
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}

    def of_arrays(given: dict[int, Any]) -> None:
        fn(*jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)]))

    with explaining(True):
        traced = jax.make_jaxpr(of_arrays)(arrays)
    equations = list(_equations(traced.jaxpr))
    placed: list[Any] = [a for a in (*arrays.values(), *traced.consts) if _is_placed(a)]
    settings = jax.tree.leaves([list(equation.params.values()) for equation in equations])
    placements = [*(a.sharding for a in placed), *settings, jax.sharding.get_abstract_mesh()]
    devices = max(map(_device_count, placements))
    platform = "cuda" if platform == "gpu" else platform or _platform(placements)

    calls = Explanation()
    for equation in equations:
        if planner := PLANNERS.get(equation.primitive):
            types = [operand.aval for operand in equation.invars]
            mesh = types[0].sharding.mesh
            manual = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
            with jax.sharding.use_abstract_mesh(NO_MESH):
                plan = planner(types, platform, max(1, devices // manual), **equation.params)
            calls.append(Call(plan.operation, types[0].shape, types[0].dtype, *plan.choice))
    return calls


def mark_reference(array: jax.Array, operation: str, requested: str, reason: str = "") -> jax.Array:
    """Passes on the first operand of a call that goes straight to plain JAX, so that `explain` lists it.

    Args:
        requested: The back end asked for. If it is a kernel's, this raises.
        reason: Why no kernel serves the call, unless the reference was asked for.
    """
    if requested == "reference":
        reason = "backend='reference' was asked for"
    elif requested != "auto":
        raise BackendError(f"backend={requested!r} cannot serve this call: {reason}.")
    return _marker_p.bind(array, operation=operation, reason=reason) if explaining.value else array


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from _equations(body)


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
        (device,) = jax.device_put(np.float32(0)).devices()
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


def _plan_marker(*_: Any, operation: str, reason: str) -> Plan:
    return Plan(operation, Choice("reference", reason), lambda array: array)


_marker_p = Primitive("jaxnorm_reference_marker")
_marker_p.def_impl(lambda array, **_: array)
_marker_p.def_abstract_eval(lambda array, **_: array)
ad.defjvp(_marker_p, lambda tangent, array, **_: tangent)
ad.primitive_transposes[_marker_p] = lambda cotangent, array, **_: [cotangent]
batching.defvectorized(_marker_p)
register_planner(_marker_p, _plan_marker)
