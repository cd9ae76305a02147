"""An op's arrays as a kernel takes them, and how that call is cut into one for each device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.reference.norm import compute_dtype_of

NO_MESH = AbstractMesh((), ())

Split = Mapping[str, tuple[Any, ...]]  # the mesh axes that shard each factor, from the major to the minor
Launch = Callable[..., Sequence[jax.Array]]  # from the operands to the results, on one device


class Buffer(NamedTuple):
    """An operand or a result. As in `einsum`, axes with the same factor are sharded alike.

    An axis that is broadcast has no factor. A result that lacks a factor is a sum over it, and the shards'
    parts are added up after the kernel, unless it is `complete` already. Where an operand only splits the
    axes of the op's own array, `runs` tells into how many it splits each. A sum that `is_widened` is added up
    in float32 at least.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    factors: tuple[str | None, ...]
    complete: bool = False
    runs: tuple[int, ...] | None = None
    is_widened: bool = True

    def spec(self, split: Split) -> PartitionSpec:
        return PartitionSpec(*((factor and split.get(factor)) or None for factor in self.factors))

    def summed_axes(self, split: Split) -> tuple[Any, ...]:
        lacking = [] if self.complete else [axes for f, axes in split.items() if f not in self.factors]
        return sum(lacking, ())

    def widened(self, split: Split) -> "Buffer":
        """The result as the shards give it."""
        is_sum = self.is_widened and self.summed_axes(split)
        return self._replace(dtype=compute_dtype_of(self.dtype)) if is_sum else self


class Shard(NamedTuple):
    """One device's part of a call."""

    operands: Sequence[Type]
    results: Sequence[Type]
    split: Split  # collectives may name these mesh axes
    devices: int  # If this is above 1, XLA may still cut the shard that many ways, and does not tell us how.
    automatic: bool  # whether "auto" chose the back end, which then declines what XLA does faster
    # For each operand, whether XLA gathers it along its last axis. That axis is then outermost in memory.
    arrives_transposed: Sequence[bool] = ()


class KernelCall(ABC):
    """Made from the types of the whole arrays. Its methods are traced with no sharding in the types."""

    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    # The factors that a kernel needs whole, each with the words that `explain` uses where it is sharded.
    whole: Mapping[str, str]
    # The split that the types give. Raise `Unsupported` if they shard a factor that must stay whole.
    explicit: Split
    key: str  # all that the kernel depends on beside its buffers' types, the same in every process
    is_worth_gathering = False  # whether it beats XLA even after an Auto mesh has gathered its operands

    def before(self, inputs: Any) -> Sequence[jax.Array]:
        """XLA's work before the kernel: from the op's inputs to the operands."""
        return jax.tree.leaves(inputs)

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> Any:
        """XLA's work after it: from the kernel's results to the op's."""
        return results

    def shard_reference(self, shard: Shard) -> Launch:
        """What one shard runs where no kernel serves it, if the op `has_shard_reference`."""
        raise NotImplementedError

    @abstractmethod
    def local(self, backend: Backend, shard: Shard) -> Launch:
        """The kernel for one shard, or `Unsupported` with the reason. Only tracing it compiles anything."""


class Plannable(ABC):
    """What planning and lowering need of an op."""

    backend: str  # the name that was asked for
    why_no_kernel: str | None = None  # set by an op that never has one
    # Whether its kernel call has a form in plain JAX, which runs on each shard where no kernel does.
    has_shard_reference: ClassVar[bool] = False

    @abstractmethod
    def kernel_call(self, types: Any, on_mesh: bool) -> KernelCall:
        """How inputs of these types reach a kernel. Raises `Unsupported` if no back end can take them."""


def per_shard(
    call: KernelCall,
    backend: Backend | None,
    split: Split,
    sizes: Mapping[Any, int],
    devices: int,
    automatic: bool,
    arrives_transposed: Sequence[bool] = (),
) -> Launch:
    """What each device runs when the mesh axes, of these `sizes`, shard the factors as `split` says.

    It leaves sums `widened`. With no cast after it, XLA can turn a sum into a reduce-scatter.
    """

    def shard(buffer: Buffer) -> Type:
        ways = (math.prod(sizes[axis] for axis in jax.tree.leaves(entry)) for entry in buffer.spec(split))
        shape = tuple(-(-n // w) if w > 1 else n for n, w in zip(buffer.shape, ways, strict=True))
        return Type(shape, buffer.dtype)

    results = [shard(result.widened(split)) for result in call.results]
    own = Shard(list(map(shard, call.operands)), results, split, devices, automatic, arrives_transposed)
    launch = call.shard_reference(own) if backend is None else call.local(backend, own)

    def run(*shards: jax.Array) -> list[jax.Array]:
        return [
            lax.psum(part, axes) if (axes := result.summed_axes(split)) else part
            for part, result in zip(launch(*shards), call.results, strict=True)
        ]

    return run


def over_explicit_axes(call: KernelCall, launch: Launch, mesh: AbstractMesh) -> Launch:
    """Runs `launch` on each shard that the mesh's Explicit axes make."""
    if not any(call.explicit.values()):
        return launch
    # With Auto axes in their place, `shard_map` gathers an FSDP weight instead of refusing it.
    kinds = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    loosened = AbstractMesh(mesh.axis_sizes, mesh.axis_names, kinds)
    mapped = jax.shard_map(
        launch,
        mesh=loosened,
        in_specs=tuple(operand.spec(call.explicit) for operand in call.operands),
        out_specs=[result.spec(call.explicit) for result in call.results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(loosened):
            return mapped(*operands)

    return run
