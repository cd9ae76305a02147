"""An operand in the shape of the op's own array, which is how XLA must see it on an Auto mesh.

XLA gathers an array once for all its readers, but gathers a reshape of it again. An FSDP weight would then
cross the network for the forward pass's kernel, and a second time for the backward pass's GEMM.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxnorm.core.kernel_call import Buffer


class Reshaped:
    """Each axis of `outer` stands for several neighbouring axes of the buffer, which are called a run.

    It is sharded like the first axis of its run whose size is not 1. So the later axes of a run must stay
    whole, and if there are any, the first must divide evenly.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._runs = buffer, list[range]()
        for length in buffer.runs or [1] * len(buffer.shape):
            start = self._runs[-1].stop if self._runs else 0
            self._runs.append(range(start, start + length))
        self._leaders = [next((i for i in run if buffer.shape[i] != 1), run[0]) for run in self._runs]
        shape = tuple(math.prod(buffer.shape[i] for i in run) for run in self._runs)
        self.outer = Buffer(shape, buffer.dtype, tuple(buffer.factors[i] for i in self._leaders))
        # For a factor that counts groups, the factor within a group. An uneven split would cut that one.
        self.groups = {
            buffer.factors[leader]: buffer.factors[i]
            for leader, run in zip(self._leaders, self._runs, strict=True)
            for i in run
            if i > leader and buffer.shape[i] != 1
        }

    def inner_axes(self, sharded: Sequence[Any] | None) -> tuple[Any, ...] | None:
        """The mesh axes that shard each axis of the buffer, from those of `outer`."""
        if sharded is None:
            return None
        of_leaders = dict(zip(self._leaders, sharded, strict=True))
        return tuple(of_leaders.get(i, ()) for i in range(len(self._buffer.shape)))

    def inner_shard(self, shard: jax.Array) -> jax.Array:
        """One device's shard of the buffer, from its shard of `outer`."""
        shape = list(self._buffer.shape)
        for i, own, whole in zip(self._leaders, shard.shape, self.outer.shape, strict=True):
            shape[i] = shape[i] * own // whole
        return shard.reshape(shape)
