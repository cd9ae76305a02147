"""The public `quantize`, and its op."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference import fp8
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.core.notes import mark_reference
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import Unsupported
from jaxnorm.ops import checks
from jaxnorm.ops.quantized import Quantized, checked_spec
from jaxnorm.sharding import mesh_axes, partitions, shard_counts, with_partitions
from jaxnorm.spec.fp8 import VALUES_DTYPE, Fp8

_CUT = "elements that share a scale lie on different devices"


def quantize(x: ArrayLike, spec: Fp8 | None = None, *, backend: str | None = None) -> Quantized:
    """`x` as FP8 values with one scale for each group, in one pass. docs/fp8.md gives the arithmetic.

    Args:
        x: Of shape `(..., N)`, where `spec.group_size` divides `N`.
        spec: By default `Fp8()`. For the `(N, K)` weight of a `flex_gemm`, pass `Fp8(block_rows=128)`.
            With `keep_unquantized`, the result holds `x` itself, and gradients pass through to it.
        backend: `"auto"`, `"cuda"` or `"reference"`; `None` takes the ambient choice.

    Example:
        a, b = jaxnorm.quantize(x), jaxnorm.quantize(weight, jaxnorm.Fp8(block_rows=128))
        y = jaxnorm.flex_gemm(a, b, lambda acc: acc.astype(jnp.bfloat16), transpose_b=True)
    """
    x, spec, backend = checks.float_array("x", x), checked_spec(spec), requested_backend(backend)
    spec.scales_shape(x.shape)  # raises if the groups do not fit
    op = Quantize(spec, backend)
    values, scales = op.reference(mark_reference(x, "quantize", backend)) if backend == "reference" else op(x)
    return Quantized(values, scales, x if spec.keep_unquantized else None, spec)


@dataclass(frozen=True)
class Quantize(Op):
    """From an array to its values and scales. Their derivatives are the reference's, which refuses them."""

    spec: Fp8
    backend: str

    def reference(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, scales = fp8.quantize(x, self.spec)
        return with_partitions(values, partitions(x)), scales

    def describe(self, types: Any) -> tuple[str, str]:
        return "quantize", f"a scale for each {self.spec.block_rows} x {self.spec.group_size}"

    def kernel_call(self, x: Any, on_mesh: bool) -> KernelCall:
        if not all(isinstance(extent, int) for extent in x.shape):
            raise Unsupported("the shapes are symbolic")
        if not x.size:
            raise Unsupported("the array is empty")
        return QuantizeCall(x, self.spec, on_mesh)

    def batch(self, x: jax.Array, mapped: bool, broadcast: Broadcast) -> tuple[Op, jax.Array]:
        return self, x


class QuantizeCall(KernelCall):
    """`x` has the axes (*leading, blocks, rows of a block, groups, elements of a group).

    So a mesh may shard any axis of the user's, and cuts nothing that shares a scale. Rows that end in a
    short block count as one block. On a mesh the kernel writes the "row" layout, and XLA rearranges it.
    """

    def __init__(self, x: Any, spec: Fp8, on_mesh: bool) -> None:
        self._spec = spec
        self._written = dataclasses.replace(spec, scale_layout="row") if on_mesh else spec
        *lead, rows, width = (1,) * (2 - x.ndim) + x.shape
        blocks = 1 if rows % spec.block_rows else rows // spec.block_rows
        shape = (*lead, blocks, rows // blocks, width // spec.group_size, spec.group_size)
        names = (*(f"axis{i}" for i in range(len(lead))), "blocks", "block", "groups", "group")
        factors = tuple(name if extent > 1 else None for name, extent in zip(names, shape, strict=True))

        cuttable = [*range(len(lead) + 1), -2][-x.ndim :]  # where each of the user's axes went
        if any(shape[axis] % count for axis, count in zip(cuttable, shard_counts(x), strict=True)):
            raise Unsupported(_CUT)
        self.explicit = {names[axis]: axes for axis, axes in zip(cuttable, mesh_axes(x), strict=True)}
        self.whole, self.key = {"block": _CUT, "group": _CUT}, repr(self._written)

        if on_mesh:
            scales_shape = (*shape[:-3], spec.scale_rows(shape[-3]), shape[-2])
            scales_factors = (*factors[:-3], None, factors[-2])
        else:
            scales_shape = spec.scales_shape(x.shape)
            scales_factors = (None,) * len(scales_shape)
        self.operands = [Buffer(shape, x.dtype, factors)]
        self.results = [
            Buffer(shape, VALUES_DTYPE, factors),
            Buffer(scales_shape, self._written.scales_dtype, scales_factors, complete=True),
        ]

    def before(self, x: jax.Array) -> list[jax.Array]:
        return [x.reshape(self.operands[0].shape)]

    def after(self, x: jax.Array, results: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        values, scales = results[0].reshape(x.shape), results[1].reshape(self._written.scales_shape(x.shape))
        return values, scales if self._written == self._spec else fp8.arrange_scales(scales, self._spec)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        if shard.automatic and shard.devices > 1:
            raise Unsupported("XLA would gather the array for the kernel")
        spec, (x,) = self._written, shard.operands
        sequences, rows = math.prod(x.shape[:-4]), x.shape[-4] * x.shape[-3]
        if spec.scale_layout == "row" and spec.block_rows == 1:  # no tile need end where a sequence does
            sequences, rows = 1, sequences * rows
        matrices = Type((1, sequences, rows, x.shape[-2] * x.shape[-1]), x.dtype)
        kernel = backend.quantize(matrices, spec)

        def launch(array: jax.Array) -> list[jax.Array]:
            results = kernel(array.reshape(matrices.shape))
            return [result.reshape(like.shape) for result, like in zip(results, shard.results, strict=True)]

        return launch
