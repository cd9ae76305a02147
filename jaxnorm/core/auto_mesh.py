"""Chooses between the kernel and the reference while XLA partitions a program for an Auto mesh.

Only then are the shardings known. So the program holds both, and selects one by a flag. A callback of
`custom_partitioning` sees the shardings, builds the kernel for one shard if that adds no traffic, and
makes the flag a constant. XLA then removes the other side. Since the reference takes part in sharding
propagation, the rest of the model is sharded as it would be without jaxnorm.
"""

import dataclasses
import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxnorm.backends import cache, choice
from jaxnorm.backends.choice import Choice
from jaxnorm.core.callbacks import Keepalives
from jaxnorm.core.contexts import explaining
from jaxnorm.core.kernel_call import NO_MESH, Buffer, KernelCall, Launch, Plannable, Split, per_shard
from jaxnorm.core.reshaped import Reshaped
from jaxnorm.errors import Unsupported

logger = logging.getLogger("jaxnorm")

UNDECIDED = "on an Auto mesh, that is settled for each shard when XLA partitions the program"
PARTLY_MANUAL = "XLA does not tell how it shards the Auto axes that a partial shard_map leaves"

Axes = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh axes that shard it


def why_hidden(ctx: mlir.LoweringRuleContext | None = None) -> str | None:
    """Why XLA cannot call us back with the shardings: in this process, or in the program being lowered."""
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return "an Auto mesh's shardings can be asked for only with jax_use_shardy_partitioner=True"
    if ctx is None:
        return None
    context: Any = ctx.module_context.axis_context
    if ctx.module_context.lowering_parameters.for_export:
        return "an export cannot ask for an Auto mesh's shardings; use Explicit axes or shard_map"
    if not isinstance(context, mlir.ShardingContext):
        return PARTLY_MANUAL
    return (
        "the mesh's devices are not attached to this process"
        if len(_devices(ctx)) < context.num_devices
        else None
    )


class Decision:
    """One call's kernel, which runs where XLA's shardings suit it.

    A back end that was asked for by name always runs, after XLA has gathered what the kernel needs whole.
    """

    def __init__(
        self, op: Plannable, call: KernelCall, planned: Choice, mesh: AbstractMesh, site: str | None
    ) -> None:
        self._op, self._call, self._planned, self._sizes = op, call, planned, mesh.axis_sizes
        self._backend = None if planned.name == "reference" else choice.load(planned.name)
        self._automatic = op.backend == "auto"
        self._site, self._inquiry = site, explaining.value
        self._operands = list(map(Reshaped, call.operands))
        self._outer = [operand.outer for operand in self._operands]
        # The results' types are fixed before the split is known, so each is wide enough for any.
        every_split = dict.fromkeys(_cuttable(call), ("any",))
        self._results = [result.widened(every_split) for result in call.results]

    def lower(self, ctx: mlir.LoweringRuleContext, tree: Any, rule: Callable[..., Any]) -> Any:
        """Runs `rule(context)`, which must lower `either` once. `tree` is that of the op's inputs.

        JAX gives the devices only to programs that hold `custom_partitioning` when they are traced. Any
        will do, since XLA's shardings name devices by their position.
        """
        context: Any = ctx.module_context.axis_context
        devices = tuple(_devices(ctx)[: context.num_devices])
        # XLA may shard by a part of a mesh axis, so each axis is cut into its prime factors.
        sizes = self._sizes if math.prod(self._sizes) == len(devices) else [len(devices)]
        primes = [prime for size in sizes for prime in _prime_factors(size)]
        self._mesh = Mesh(np.reshape(np.array(devices), primes), [f"axis{i}" for i in range(len(primes))])
        context = dataclasses.replace(context, device_assignment=devices)
        if self._backend and not self._inquiry:  # After a hit in JAX's cache, XLA never calls back.
            self._backend.register()
        # The callback depends on these, and may serve an equal call in another program.
        setting = (tree, ctx.avals_in, ctx.avals_out, primes, ctx.module_context.platforms)
        keepalives = Keepalives((self._op, self._planned, self._inquiry, setting))
        ctx.module_context.add_keepalive(keepalives)
        module_context = ctx.module_context.replace(axis_context=context, keepalives=keepalives)
        results = rule(ctx.replace(module_context=module_context))
        keepalives.rename(f"{self._fingerprint().tolist()} {setting}")
        return results

    def either(
        self, with_kernel: Callable[[Launch], Any], of_reference: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """The op's results: those that `with_kernel` makes with a launch, or else the reference's."""
        results, flags = [*self._results, _FLAG], []
        partitioned = custom_partitioning(lambda *_: [jnp.zeros(r.shape, r.dtype) for r in results])
        rule = _sharding_rule([*self._outer, _FINGERPRINT], results)
        partitioned.def_partition(self._partition, decode_shardings=False, sharding_rule=rule)

        def launch(*operands: jax.Array) -> Sequence[jax.Array]:
            outer = (array.reshape(like.shape) for array, like in zip(operands, self._outer, strict=True))
            *arrays, uses_kernel = partitioned(*outer, self._fingerprint())
            flags.append(uses_kernel)
            return arrays

        pairs = zip(jax.tree.leaves(with_kernel(launch)), of_reference, strict=True)
        return [lax.select(flags[0], *pair) for pair in pairs]

    def _fingerprint(self) -> np.ndarray:
        """An operand that stands for the kernel, which is built only after JAX has hashed the program."""
        source = cache.source_digest(Path(__file__).parents[1])
        parts = (
            self._call.key,
            self._automatic,
            self._backend and self._backend.fingerprint(),
            source,
            self._site,
        )
        return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), _FINGERPRINT.dtype)

    def _partition(self, _: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """XLA's callback. It returns the mesh, one device's function, and the shardings that this needs."""
        call, mesh = self._call, self._mesh
        try:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                pairs = zip(self._operands, operands[:-1], strict=True)
                found = [operand.inner_axes(_axes(array, mesh)) for operand, array in pairs]
                chosen, split, launch = self._kernel([*found, *(_axes(a, mesh) for a in results[:-1])])
        except Unsupported as error:
            chosen, launch = Choice("reference", str(error)), None
            wanted = [[array.sharding for array in side[:-1]] for side in (operands, results)]
        else:
            wanted = [
                [NamedSharding(mesh, b.spec(split)) for b in side] for side in (self._outer, call.results)
            ]
        logger.info("a call on %s takes %s: %s", [array.shape for array in operands[:-1]], *chosen)
        if self._inquiry:
            self._inquiry.choices[self._site].append(chosen)

        def on_one_device(*shards: jax.Array) -> list[jax.Array]:
            runs = launch is not None and not self._inquiry
            with jax.sharding.use_abstract_mesh(NO_MESH):  # JAX would trace this under the user's mesh
                inner = map(Reshaped.inner_shard, self._operands, shards[:-1])
                arrays = launch(*inner) if launch and runs else map(_zeros, self._results, wanted[1])
                pairs = zip(arrays, self._results, strict=True)
                return [*(array.astype(result.dtype) for array, result in pairs), jnp.bool_(runs)]

        replicated = NamedSharding(mesh, PartitionSpec())
        return mesh, on_one_device, [*wanted[1], replicated], (*wanted[0], replicated)

    def _kernel(self, found: Sequence[Axes | None]) -> tuple[Choice, Split, Launch | None]:
        """How to split the call, given how XLA has sharded its operands and then its results."""
        call, backend, sizes, chosen = self._call, self._backend, self._mesh.shape, self._planned
        if backend is not None:
            chosen = choice.served_by(chosen.name, "each shard of this call")
        split = None
        try:
            split = _split(call, found, sizes, strict=self._automatic and not call.is_worth_gathering)
            gathered = [_gathers_last_axis(*pair, split) for pair in zip(call.operands, found, strict=False)]
            return chosen, split, per_shard(call, backend, split, sizes, 1, self._automatic, gathered)
        except Unsupported as error:
            if not self._automatic:
                return chosen, {}, per_shard(call, backend, {}, sizes, 1, False)
            if split is None or not self._op.has_shard_reference:
                raise
            return Choice("reference", str(error)), split, per_shard(call, None, split, sizes, 1, True)


def _split(call: KernelCall, found: Sequence[Axes | None], sizes: Any, strict: bool) -> Split:
    """Splits the call as its results are. If `strict`, raises where the kernel would need more traffic."""
    known = [axes for axes in found if axes is not None]
    if len(known) < len(found):
        raise Unsupported("its arrays are sharded over different meshes")
    arrays = list(zip((*call.operands, *call.results), known, strict=True))
    operands, results = arrays[: len(call.operands)], arrays[len(call.operands) :]
    cuttable = _cuttable(call)
    # A sum, such as a weight's gradient, is sharded like that weight and says nothing about the rows.
    leaders = [result for result in results if cuttable <= set(result[0].factors)]

    def rank(array: tuple[Buffer, Axes]) -> tuple[bool, int]:
        return cuttable <= set(array[0].factors), math.prod(array[0].shape)

    split: dict[str, tuple[str, ...]] = {}
    groups = {outer: inner for buffer in call.operands for outer, inner in Reshaped(buffer).groups.items()}
    for side in (leaders, operands):
        for buffer, sharded in sorted(side, key=rank, reverse=True):
            for factor, extent, axes in zip(buffer.factors, buffer.shape, sharded, strict=True):
                # The padding of uneven shards holds garbage, which must stay out of sums.
                is_summed = any(factor not in result.factors for result in call.results)
                is_uneven = (is_summed or factor in groups) and extent % math.prod(
                    sizes[axis] for axis in axes
                )
                if factor in cuttable and not is_uneven:
                    split.setdefault(factor, () if set(axes) & set(sum(split.values(), ())) else axes)
                elif axes and strict and (side is leaders or factor in cuttable):
                    cut = groups.get(factor, factor) if factor in cuttable else factor
                    raise Unsupported(call.whole.get(cut or "", "it is sharded unevenly"))

    if strict:
        _check_operands(call, operands, split)
    return split


def _check_operands(call: KernelCall, operands: Sequence[tuple[Buffer, Axes]], split: Split) -> None:
    """Raises if the split would move an operand in a way that XLA alone would not."""
    for operand, sharded in operands:
        # As with an FSDP weight, XLA too gathers an operand that all of the result's shards need.
        gathered = {axis for factor, axes in split.items() if factor not in operand.factors for axis in axes}
        for factor, axes in zip(operand.factors, sharded, strict=True):
            kept = tuple(axis for axis in axes if axis not in gathered)
            if kept != split.get(factor or "", ())[: len(kept)]:
                raise Unsupported(call.whole.get(factor or "", "an operand is sharded unlike the result"))


def _gathers_last_axis(operand: Buffer, sharded: Axes | None, split: Split) -> bool:
    """Whether XLA gathers the last axis of the op's own array, which may be several axes of the buffer."""
    last = -operand.runs[-1] if operand.runs else -1
    axes = zip(operand.factors[last:], (sharded or ())[last:], strict=True)
    return any(set(own) - set(split.get(factor or "", ())) for factor, own in axes)


def _cuttable(call: KernelCall) -> set[str]:
    buffers = (*call.operands, *call.results)
    return {factor for buffer in buffers for factor in buffer.factors if factor} - set(call.whole)


def _axes(array: Any, mesh: Mesh) -> Axes | None:
    """The mesh axes that shard each axis of the array, or None if the mesh cannot express its sharding."""
    blocks = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps: list[dict[int, str]] = [{} for _ in array.shape]
    for position, name in enumerate(mesh.axis_names):
        neighbour = mesh.devices[tuple(int(i == position) for i in range(mesh.devices.ndim))]
        for own, block in zip(steps, blocks[neighbour], strict=True):
            if block.start:
                own[block.start] = name
                break
    axes = tuple(tuple(own[start] for start in sorted(own, reverse=True)) for own in steps)
    decoded = NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))
    return axes if decoded.devices_indices_map((mesh.size,) * array.ndim) == blocks else None


def _zeros(buffer: Buffer, sharding: Any) -> jax.Array:
    """Zeros for one shard of the buffer.

    XLA rounds an uneven shard up, where `Sharding.shard_shape` would refuse it.
    """
    devices = sharding.num_devices
    ways = (devices // part for part in sharding.shard_shape((devices,) * len(buffer.shape)))
    return jnp.zeros(
        [math.ceil(n / count) for n, count in zip(buffer.shape, ways, strict=True)], buffer.dtype
    )


def _sharding_rule(operands: Sequence[Buffer], results: Sequence[Buffer]) -> SdyShardingRule:
    """A rule in which only the results share factors.

    The call then propagates no sharding that the reference would not. The results share theirs so that one
    which the reference lacks, such as partial sums, is sharded like the others.
    """
    fresh = (f"own{i}" for i in itertools.count())
    return SdyShardingRule(
        tuple(ArrayMapping(*(next(fresh) for _ in operand.shape)) for operand in operands),
        tuple(ArrayMapping(*(factor or next(fresh) for factor in result.factors)) for result in results),
    )


def _devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    context: Any = ctx.module_context.axis_context
    return context.device_assignment or (ctx.module_context.backend or jax).devices()


def _prime_factors(number: int) -> Iterator[int]:
    for candidate in range(2, number + 1):
        while number % candidate == 0:
            number //= candidate
            yield candidate


_FINGERPRINT = Buffer((8,), np.dtype(np.uint32), (None,))
_FLAG = Buffer((), np.dtype(bool), ())
