"""The one planner. Lowering, `explain` and the ops that choose between forms all ask `plan`."""

import contextlib
import math
import os
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxnorm.backends import choice
from jaxnorm.backends.base import Backend
from jaxnorm.backends.choice import Choice
from jaxnorm.core import auto_mesh
from jaxnorm.core.kernel_call import NO_MESH, KernelCall, Launch, Plannable, over_explicit_axes, per_shard
from jaxnorm.errors import Unsupported


class Target(NamedTuple):
    """Where a call will run."""

    platform: str
    # How many devices the call may be split over. The manual axes of a `shard_map` do not count.
    devices: int = 1
    why_hidden: str | None = None  # why XLA cannot be asked how it shards Auto axes, if it cannot


class Plan(NamedTuple):
    """How one call runs. Making a plan compiles nothing."""

    choice: Choice
    call: KernelCall | None = None  # None: the reference runs
    # None, together with a `call`, means that each shard's kernel is chosen while XLA partitions.
    launch: Launch | None = None


def plan(op: Plannable, types: Any, target: Target) -> Plan:
    """The plan for inputs of these types. Raises `BackendError` if a named back end cannot serve them."""
    leaves = jax.tree.leaves(types)
    if op.why_no_kernel:
        return Plan(Choice("reference", op.why_no_kernel))
    if any(extent == 0 for extent in leaves[0].shape):  # An empty call is no error for any back end.
        return Plan(Choice("reference", "its first operand is empty"))
    mesh = mesh_of(leaves)
    # Explicit axes are known. XLA may use the other devices as it likes.
    unnamed = target.devices // math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    free = max(unnamed, math.prod(mesh.shape[axis] for axis in mesh.auto_axes))
    why_hidden = target.why_hidden or (auto_mesh.PARTLY_MANUAL if mesh.manual_axes else None)
    automatic = op.backend == "auto"

    def attempt(backend: Backend | None) -> tuple[KernelCall, Launch | None]:
        call = op.kernel_call(types, free > 1 or bool(mesh.explicit_axes))
        is_split = free > 1 or any(call.explicit.values())
        if is_split and not all(isinstance(n, int) for buffer in call.operands for n in buffer.shape):
            raise Unsupported("a symbolic shape cannot be split over devices")
        if free > 1 and not why_hidden:
            # This raises if no sharding would give the call a kernel.
            per_shard(call, backend, call.explicit, mesh.shape, 1, automatic)
            return call, None
        try:
            launch = per_shard(call, backend, call.explicit, mesh.shape, free, automatic)
        except Unsupported as error:
            raise Unsupported(f"{error}; {why_hidden}") if free > 1 else error from None
        return call, over_explicit_axes(call, launch, mesh)

    with jax.sharding.use_abstract_mesh(NO_MESH):
        chosen, found = choice.choose(op.backend, target.platform, attempt)
        if found is None and op.has_shard_reference:
            with contextlib.suppress(Unsupported):
                return Plan(chosen, *attempt(None))
    if found is None:
        return Plan(chosen)
    if free > 1:
        caveat = f"a sharded hidden axis would be gathered for it, since {why_hidden}"
        chosen = chosen._replace(reason=f"{chosen.reason}; {caveat if why_hidden else auto_mesh.UNDECIDED}")
    return Plan(chosen, *found)


def likely_target() -> Target:
    """A guess at the target, for an op that must choose between equally correct forms while tracing.

    It is the GPU that `JAXNORM_CUDA_ARCH` names, or else JAX's default device.
    """
    default = jax.default_device.value or jax.default_backend()
    platform = getattr(default, "platform", default)
    if (platform == "gpu" or os.environ.get("JAXNORM_CUDA_ARCH")) and not choice.load("cuda").unavailable():
        platform = choice.KERNEL_BACKENDS["cuda"].platforms[0]
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return Target(platform, devices, auto_mesh.why_hidden())


def mesh_of(types: list[Any]) -> AbstractMesh:
    """The first mesh that these types name. A host array has none."""
    return next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), NO_MESH)
