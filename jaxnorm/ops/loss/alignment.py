"""Pads each device's tokens to a multiple of 8, which cuBLAS wants of every axis of a GEMM.

`logits[:, :-1]` rarely leaves such a number. XLA would then pad the stored exponentials, a copy that doubles
the scratch memory. Padding `x` costs far less.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax

from jaxnorm.backends import choice
from jaxnorm.backends.cuda import costs
from jaxnorm.core import planning
from jaxnorm.ops.loss.head import extended
from jaxnorm.sharding import shard_counts
from jaxnorm.spec.loss import NO_LABEL, LossInputs, LossSpec

_MULTIPLE = 8
_MOST_GROWTH = 1 / 8


@jax.tree_util.register_static
@dataclass(frozen=True)
class TokenPadding:
    """Each of the equal `blocks` of one axis of the tokens gets `extra` more at its end."""

    axis: int = 0
    blocks: int = 1
    extra: int = 0

    @classmethod
    def of(cls, inputs: LossInputs, spec: LossSpec) -> "TokenPadding":
        """The least padding that aligns the tokens. A head with few classes gets none."""
        x, shape, target = inputs.x, inputs.labels.shape, planning.likely_target()
        is_known = all(isinstance(extent, int) and extent for extent in (*x.shape, spec.vocabulary))
        on_cublas = choice.automatic_backend(target.platform) == "cuda" and x.dtype == "bfloat16"
        if not (shape and is_known and on_cublas) or costs.has_few_classes(x.shape[-1], spec.vocabulary):
            return cls()
        # An Auto mesh is taken to shard the first axis as finely as it can. Coarser shards are aligned too.
        mesh, blocks = planning.mesh_of([jax.typeof(x)]), shard_counts(inputs.labels)
        blocks[0] *= math.gcd(shape[0] // blocks[0], math.prod(mesh.shape[axis] for axis in mesh.auto_axes))
        own = [extent // count for extent, count in zip(shape, blocks, strict=True)]

        def along(axis: int) -> "TokenPadding":
            step = _MULTIPLE // math.gcd(_MULTIPLE, math.prod(own) // own[axis])
            return cls(axis, blocks[axis], -own[axis] % step)

        # The leading axes that `vmap` gives the weight cannot grow.
        paddings = map(along, range(inputs.weight.ndim - 2, len(shape)))
        affordable = [p for p in paddings if p.extra <= _MOST_GROWTH * own[p.axis]]
        return min(affordable, key=lambda p: p.extra / own[p.axis], default=cls())

    def pad_inputs(self, inputs: LossInputs) -> LossInputs:
        x, scale = self.pad((inputs.x, inputs.scale))
        return inputs._replace(x=x, scale=scale, labels=self.pad(inputs.labels, NO_LABEL))

    def pad(self, arrays: Any, fill: int = 0) -> Any:
        return self._on_blocks(arrays, lambda blocks: extended(blocks, self.extra, self.axis + 1, fill))

    def unpad(self, arrays: Any) -> Any:
        return self._on_blocks(arrays, lambda b: jax.lax.slice_in_dim(b, 0, -self.extra, axis=self.axis + 1))

    def _on_blocks(self, arrays: Any, function: Any) -> Any:
        def changed(array: jax.Array) -> jax.Array:
            before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
            if self.blocks == 1:
                return function(jax.lax.expand_dims(array, [self.axis])).squeeze(self.axis)
            return function(array.reshape(*before, self.blocks, -1, *after)).reshape(*before, -1, *after)

        return jax.tree.map(changed, arrays) if self.extra else arrays
