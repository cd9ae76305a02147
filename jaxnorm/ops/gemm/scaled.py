"""A GEMM whose factors are `Quantized`, as an op. Its `GemmInputs` hold those pytrees as `a` and `b`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.backends.base import Backend
from jaxnorm.backends.reference.fp8 import scale_of_each_row
from jaxnorm.backends.reference.gemm import product_type
from jaxnorm.backends.reference.tangents import refuse_fp8_gradient
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.kernel_call import Buffer, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm.kernel_call import GemmKernelCall
from jaxnorm.ops.gemm.op import Gemm, GemmInputs
from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.fp8 import MAX_SCALE_BYTES, Fp8
from jaxnorm.spec.gemm import SCALE_BLOCK


@dataclass(frozen=True)
class ScaledGemm(Gemm):
    """It means the GEMM of the dequantised factors, and its gradients go to their `unquantized`."""

    @staticmethod
    def product_type(a: Quantized, b: Quantized, transpose_b: bool) -> Any:
        left, right = jax.make_jaxpr(lambda: (a.dequantize(), b.dequantize()))().out_avals
        return product_type(left, right, transpose_b)

    def reference(self, inputs: GemmInputs) -> list[jax.Array]:
        return super().reference(_dequantized(inputs, jnp.float32))

    def describe(self, types: GemmInputs) -> tuple[str, str]:
        return super().describe(types._replace(b=types.b.values))

    def kernel_call(self, types: GemmInputs, on_mesh: bool) -> GemmKernelCall:
        if reason := _why_no_kernel(types.a, types.b, self.transpose_b):
            raise Unsupported(reason)
        return ScaledKernelCall(types.a, types.b, self.epilogue, self.fast_math, on_mesh)

    def backward(self, saved: Any, cotangents: Sequence[Any], wanted: GemmInputs) -> GemmInputs:
        """That of the same GEMM in bfloat16. The forward's scales do not suit its transposed products."""
        acc, inputs = saved
        if jax.tree.leaves([(factor.values, factor.scales) for factor in (wanted.a, wanted.b)]):
            refuse_fp8_gradient()
        carriers = GemmInputs(wanted.a.unquantized, wanted.b.unquantized, wanted.captured)
        da, db, dcaptured = super().backward((acc, _dequantized(inputs, jnp.bfloat16)), cotangents, carriers)
        no_gradient: Any = None
        return GemmInputs(
            Quantized(no_gradient, no_gradient, da, inputs.a.spec),
            Quantized(no_gradient, no_gradient, db, inputs.b.spec),
            dcaptured,
        )


def _dequantized(inputs: GemmInputs, dtype: Any) -> GemmInputs:
    return inputs._replace(a=inputs.a.dequantize(dtype), b=inputs.b.dequantize(dtype))


def _why_no_kernel(a: Quantized, b: Quantized, transpose_b: bool) -> str | None:
    if not transpose_b:
        return "the FP8 kernel needs b's groups along K; quantise b.T and pass transpose_b=True"
    if not a.spec.group_size == b.spec.group_size == SCALE_BLOCK:
        return (
            f"the FP8 kernel needs group_size={SCALE_BLOCK}, got {a.spec.group_size} and {b.spec.group_size}"
        )
    if b.spec.block_rows != SCALE_BLOCK:
        return f"the FP8 kernel needs b quantised with block_rows={SCALE_BLOCK}, got {b.spec.block_rows}"
    sizes = (factor.scales.size * factor.scales.dtype.itemsize for factor in (a, b))
    if any(isinstance(size, int) and size > MAX_SCALE_BYTES for size in sizes):
        return "the scales take 2 GiB or more"
    return None


class ScaledKernelCall(GemmKernelCall):
    """The factors' scales are the third and fourth operands.

    On one device the kernel reads them as they are. On a mesh XLA first gives each row of either factor
    its own float32 scales, which then have the axes of that factor and are sharded like it.
    """

    def __init__(self, a: Quantized, b: Quantized, epilogue: Graph, fast_math: bool, on_mesh: bool) -> None:
        super().__init__(a.values, b.values, epilogue, True, fast_math, on_mesh)
        self._on_mesh, self._cols = on_mesh, b.values.shape[-2]
        self._specs = (Fp8(), Fp8(block_rows=SCALE_BLOCK)) if on_mesh else (_stored_as(a), _stored_as(b))

        def scales(factor: Quantized, values: Buffer) -> Buffer:
            if not on_mesh:
                return Buffer(factor.scales.shape, factor.scales.dtype, (None,) * factor.scales.ndim)
            shape = (*values.shape[:-1], values.shape[-1] // SCALE_BLOCK)
            return Buffer(shape, np.dtype(np.float32), (*values.factors[:-1], "k_groups"))

        a_values, b_values, *rest = self.operands
        self.operands = [a_values, b_values, scales(a, a_values), scales(b, b_values), *rest]
        self.whole = {**self.whole, "k_groups": self.whole["k"]}
        self.key += repr(self._specs)

    def before(self, inputs: GemmInputs) -> list[jax.Array]:
        def scales(factor: Quantized, buffer: Buffer) -> jax.Array:
            if not self._on_mesh:
                return factor.scales
            return scale_of_each_row(factor.scales, factor.spec, factor.values.shape).reshape(buffer.shape)

        a, b, *rest = super().before(inputs._replace(a=inputs.a.values, b=inputs.b.values))
        return [a, b, *map(scales, (inputs.a, inputs.b), self.operands[2:4]), *rest]

    def local(self, backend: Backend, shard: Shard) -> Launch:
        """The kernel takes scales of shape (batch, sequences, *layout)."""
        a, b, a_scales, b_scales, *rest = shard.operands
        call = self._gemm_call(shard._replace(operands=[a, b, *rest]))
        call = dataclasses.replace(call, factor_specs=self._specs)
        cols = call.program.halves * call.cols
        if cols != self._cols and cols % SCALE_BLOCK:
            raise Unsupported(f"a block of {SCALE_BLOCK} rows of b would cross devices")
        b_shape = self._specs[1].scales_shape((call.batch, 1, cols, call.k))
        if self._specs[0].scale_layout == "row" and self._specs[0].block_rows == 1:
            a_shape = self._specs[0].scales_shape((call.batch, 1, call.rows, call.k))
        else:
            a_shape = (call.batch, math.prod(a_scales.shape[:-2]) // call.batch, *a_scales.shape[-2:])
        launch = self._launch(backend, call, shard, [*self._factor_shapes(call, call.k), a_shape, b_shape])
        if not self._on_mesh:
            return launch

        def with_one_scale_a_block(*arrays: jax.Array) -> Sequence[jax.Array]:
            blocks = arrays[3].reshape(-1, cols, b_scales.shape[-1])[:, ::SCALE_BLOCK]
            return launch(*arrays[:3], blocks, *arrays[4:])

        return with_one_scale_a_block


def _stored_as(factor: Quantized) -> Fp8:
    """The factor's spec, without what makes no difference to the kernel."""
    return dataclasses.replace(factor.spec, keep_unquantized=False)
