"""The two passes of a norm, as ops."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.backends.reference import norm as reference
from jaxnorm.backends.reference.tangents import refuse_fp8_gradient
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.norm.kernel_call import BackwardCall, ForwardCall
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.norm import (
    BackwardInputs,
    BackwardOutputs,
    ForwardInputs,
    ForwardOutputs,
    Gradients,
    NormSpec,
)


@dataclass(frozen=True)
class Norm(Op):
    """From `ForwardInputs` of one rank to `ForwardOutputs`."""

    spec: NormSpec
    backend: str
    statistics: bool = False  # whether it returns them too

    def reference(self, inputs: ForwardInputs[jax.Array]) -> ForwardOutputs[jax.Array]:
        return reference.forward(inputs, self.spec, self.statistics)

    def describe(self, types: ForwardInputs[Any]) -> tuple[str, str]:
        return self.spec.name if types.residual is None else f"fused_add_{self.spec.name}", ""

    def kernel_call(self, types: ForwardInputs[Any], on_mesh: bool) -> ForwardCall:
        return ForwardCall(self.spec, types, self.reference, on_mesh)

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> tuple[Op, Any]:
        return self, _with_batch_axis(inputs, mapped, broadcast, shared=("weight", "bias"))

    def forward(self, inputs: ForwardInputs[jax.Array], wanted: Any) -> tuple[Any, Any]:
        """It saves the value that was normalised, the weight and the row statistics."""
        spec = dataclasses.replace(self.spec, residual_dtype=self._saved_dtype(inputs))
        outputs = Norm(spec, self.backend, statistics=True)(inputs)
        prenorm = inputs.x if outputs.new_residual is None else outputs.new_residual
        returned = None if inputs.residual is None else prenorm.astype(self.spec.residual_dtype)
        saved = (prenorm, outputs.mean, outputs.rstd, inputs.weight, _Dtype(inputs.x.dtype))
        return outputs._replace(new_residual=returned, mean=None, rstd=None), saved

    def backward(self, saved: Any, cotangents: ForwardOutputs[Any], wanted: ForwardInputs[Any]) -> Any:
        prenorm, mean, rstd, weight, x = saved
        dy, dnew_residual, _, _, dvalues, dscales = cotangents
        if dvalues is not None or (dscales is not None and jnp.issubdtype(dscales.dtype, jnp.floating)):
            refuse_fp8_gradient()
        if dy is None:
            dx = None if dnew_residual is None else dnew_residual.astype(rstd.dtype) * self.spec.x_scale
            return ForwardInputs(dx, dx, dnew_residual)

        asked: ForwardInputs[Any] = ForwardInputs._make(aval and aval.dtype for aval in wanted)
        dx_dtype = None if asked.x is None and asked.x2 is None else x.dtype
        # Without a scale, x and the residual have one gradient, and one buffer serves both.
        is_shared = (
            self.spec.x_scale == 1 and asked.residual is not None and str(dx_dtype) == str(asked.residual)
        )
        dtypes = BackwardOutputs(dx_dtype, None if is_shared else asked.residual, asked.weight, asked.bias)
        bias_axes = reference.broadcast_axes(wanted.bias.shape) if wanted.bias else ()
        op = NormBackward(self.spec, self.backend, Gradients(dtypes, x.dtype, bias_axes))
        dx, dresidual, dweight, dbias = op(BackwardInputs(prenorm, dy, rstd, mean, dnew_residual, weight))
        return ForwardInputs(dx, dx, dx if is_shared else dresidual, dweight, dbias)

    def _saved_dtype(self, inputs: ForwardInputs[jax.Array]) -> np.dtype | None:
        """The dtype in which the normalised value is saved, or None where that value is `x` itself."""
        spec = self.spec
        if inputs.residual is None:
            return inputs.x.dtype if inputs.x2 is not None or spec.x_scale != 1 else None
        assert spec.residual_dtype is not None
        dtypes = {spec.residual_dtype, inputs.x.dtype, inputs.residual.dtype}
        # The forward normalises the unrounded sum. Saved in float16, that sum could overflow, and saved in
        # less than an input's dtype, it would cost that input's gradient its precision.
        if spec.round_residual or (len(dtypes) == 1 and spec.residual_dtype != np.float16):
            return spec.residual_dtype
        return max(np.dtype(np.float32), *dtypes, key=lambda dtype: dtype.itemsize)


@dataclass(frozen=True)
class NormBackward(Op):
    """From `BackwardInputs` of one rank to `BackwardOutputs`."""

    spec: NormSpec
    backend: str
    wanted: Gradients

    def reference(self, inputs: BackwardInputs[jax.Array]) -> BackwardOutputs[jax.Array]:
        return reference.backward(inputs, self.spec, self.wanted)

    def describe(self, types: Any) -> tuple[str, str]:
        prefix = "" if self.spec.residual_dtype is None else "fused_add_"
        return f"{prefix}{self.spec.name}_backward", ""

    def kernel_call(self, types: BackwardInputs[Any], on_mesh: bool) -> BackwardCall:
        return BackwardCall(self.spec, types, self.reference, self.wanted)

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> tuple[Op, Any]:
        # Each example needs a weight gradient of its own, so the weight must be mapped too.
        shared = ("weight",) if self.wanted.dtypes.dweight is None else ()
        return self, _with_batch_axis(inputs, mapped, broadcast, shared)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Dtype:
    dtype: np.dtype


def _with_batch_axis(inputs: Any, mapped: Any, broadcast: Broadcast, shared: tuple[str, ...]) -> Any:
    """The mapped axis is one more axis of rows. Unmapped inputs that are named in `shared` stay one copy."""
    return varying_alike(
        inputs._make(
            array if array is None or is_mapped else array[None] if name in shared else broadcast(array)
            for name, array, is_mapped in zip(inputs._fields, inputs, mapped, strict=True)
        )
    )
