"""A norm that gives the casts of FP8 training in place of its result.

A transposed scale spans 128 rows, which are more than a thread block holds. So the norm's kernel writes only
the statistics, and the cast kernel applies them to each tile that it reads. If no scale spans rows, the
norm's kernel does it all.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.reference.cast import cast
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import Unsupported
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.norm.op import Norm
from jaxnorm.sharding import mesh_axes, reshaped_by_rows
from jaxnorm.spec.cast import GROUPS, TILE, Casts
from jaxnorm.spec.norm import ForwardInputs, ForwardOutputs, Normalisation, Rows


@dataclass(frozen=True)
class CastingNorm(Op):
    """From `ForwardInputs` to the `ForwardOutputs` without `y`, and the `Casts` of `y` as a matrix.

    It is for one device, or for an Explicit mesh that shards its first axis in whole tiles.
    """

    norm: Norm  # over the last axis, and with no `quantize`
    cast: Cast
    backend: str

    def reference(self, inputs: ForwardInputs[jax.Array]) -> tuple[ForwardOutputs[jax.Array], Casts]:
        outputs: Any = self.norm.reference(inputs)
        return outputs._replace(y=None), cast(
            reshaped_by_rows(outputs.y, (-1, inputs.x.shape[-1])), self.cast
        )

    def describe(self, types: ForwardInputs[Any]) -> tuple[str, str]:
        return self.norm.describe(types)[0], f"to FP8, {self.cast.describe(types.x)[1]}"

    def kernel_call(self, types: ForwardInputs[Any], on_mesh: bool) -> KernelCall:
        x, spec = types.x, self.norm.spec
        if not all(isinstance(extent, int) for extent in x.shape):
            raise Unsupported("the shapes are symbolic")
        row = (*[1] * (x.ndim - 1), x.shape[-1])
        if row[-1] % TILE or any(p.shape != row for p in jax.tree.leaves(types.parameters)):
            raise Unsupported("the width is not whole groups, or the rows differ in their parameters")
        is_changed = types.x2 is not None or types.residual is not None or spec.x_scale != 1
        dtypes = {x.dtype, spec.out_dtype, spec.residual_dtype if is_changed else x.dtype}
        if set(map(str, dtypes)) != {self.cast.dtype} or (is_changed and not spec.round_residual):
            raise Unsupported("the value to normalise is not stored in the dtype of the result")
        return _Call(self, jax.tree.map(lambda t: Type(t.shape, t.dtype), types), mesh_axes(x)[0])

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> None:
        return None


class _Call(KernelCall):
    """The kernels get each array as a matrix."""

    def __init__(self, op: CastingNorm, types: ForwardInputs[Type], row_axes: tuple[Any, ...]) -> None:
        self._op, self.key, self.whole, self.explicit = op, repr(op), {}, {"rows": row_axes}
        outputs, casts = jax.eval_shape(op.reference, types)
        self._trees = jax.tree.structure(types), jax.tree.structure((outputs, casts))
        self.operands = _buffers(types, 0)
        self.results = _buffers((outputs, casts.plain), 0) + _buffers(casts.transposed, 1)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        given, (shaped, cast_types) = map(jax.tree.unflatten, self._trees, (shard.operands, shard.results))
        types, wanted = jax.tree.map(_as_matrix, (given, shaped))
        spec, casts = self._op.norm.spec, self._op.cast.spec
        cast_kernel = backend.normalised_cast(types.x, casts, spec)
        if casts.spans_rows:
            statistic = Type((types.x.shape[0], 1), np.float32)
            wanted = wanted._replace(mean=statistic if spec.center else None, rstd=statistic)
        else:
            values, scales = cast_types.plain
            wanted = wanted._replace(values=values, scales=scales)
        # With `quantize` in both cases, the kernel adds up a row in one order. So the two runs of a
        # checkpoint get the same bits, although only the second needs the transposed cast.
        norm_kernel = backend.norm_forward(dataclasses.replace(spec, quantize=GROUPS), Rows(), types, wanted)

        def launch(*operands: jax.Array) -> Sequence[jax.Array]:
            matrices = [operand.reshape(-1, operand.shape[-1]) for operand in operands]
            inputs = jax.tree.unflatten(jax.tree.structure(types), matrices)
            outputs: Any = norm_kernel(inputs)
            results = Casts((outputs.values, outputs.scales), None)
            if casts.spans_rows:
                x = inputs.x if outputs.new_residual is None else outputs.new_residual
                results = cast_kernel(x, Normalisation(outputs.mean, outputs.rstd, *inputs.parameters))
            pairs = zip(outputs, shaped, strict=True)
            kept = [array.reshape(like.shape) for array, like in pairs if like is not None]
            return [*kept, *jax.tree.leaves(results)]

        return launch


def _buffers(types: Any, axis: int) -> list[Buffer]:
    """The rows are along this axis of each array, except of one that they all share."""
    return [
        Buffer(
            t.shape, t.dtype, tuple("rows" if i == axis and n > 1 else None for i, n in enumerate(t.shape))
        )
        for t in jax.tree.leaves(types)
    ]


def _as_matrix(array: Type) -> Type:
    return Type((math.prod(array.shape[:-1]), array.shape[-1]), array.dtype)
