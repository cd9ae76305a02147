"""The GEMMs and the norm passes that a chain is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxnorm.backends.reference.gemm import product
from jaxnorm.core.notes import mark_reference, note
from jaxnorm.ops.fold.arrays import broadcastable, to_float32
from jaxnorm.ops.gemm.api import flex_gemm
from jaxnorm.ops.gemm.op import gemm_sizes
from jaxnorm.ops.norm.op import Norm, NormBackward
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, Gradients, NormSpec


@dataclass(frozen=True)
class Kernels:
    backend: str
    why_unfused: str | None = None  # if given, each GEMM is XLA's, and XLA runs its epilogue after it

    def dot(self, a: jax.Array, b: jax.Array, transpose_b: bool = False, dtype: Any = None) -> jax.Array:
        """XLA's GEMM, rounded to `dtype` or else to that of its factors."""
        if self.why_unfused:
            a = note(a, "dot_general", self.why_unfused, gemm_sizes(b, transpose_b))
        return product(a, b, transpose_b, dtype or a.dtype)

    def gemm(
        self, a: jax.Array, b: jax.Array, epilogue: Callable[..., Any], transpose_b: bool = False
    ) -> Any:
        if self.why_unfused is None:
            return flex_gemm(a, b, epilogue, transpose_b=transpose_b, backend=self.backend)
        # A float16 product could overflow where the epilogue does not.
        return epilogue(to_float32(self.dot(a, b, transpose_b, "float32" if a.dtype == "float16" else None)))

    def row_parallel_gemm(
        self, a: jax.Array, b: jax.Array, epilogue: Callable[..., Any], transpose_b: bool = False
    ) -> Any:
        """A GEMM whose K tensor parallelism would shard. Its shards' sums should then travel in 16 bits.

        With `fast_math` the reference rounds the product as written here, and the kernel does not.
        """
        if self.why_unfused or a.dtype != "bfloat16" or not jax.typeof(a).sharding.mesh.auto_axes:
            return self.gemm(a, b, epilogue, transpose_b)
        options: dict[str, Any] = {"transpose_b": transpose_b, "fast_math": True, "backend": self.backend}
        return flex_gemm(a, b, lambda acc: epilogue(to_float32(acc.astype(a.dtype))), **options)

    def norm(
        self, x: jax.Array, residual: jax.Array | None, weight: jax.Array, eps: float, dtype: Any
    ) -> tuple[Any, Any, Any]:
        """The normalised rows, the new residual and `rstd`."""
        inputs = ForwardInputs(x, residual=residual, weight=broadcastable(weight, x))
        op = Norm(_rms_norm(eps, dtype, None if residual is None else residual.dtype), self.backend, True)
        if self.backend == "reference":
            outputs = op.reference(inputs._replace(x=mark_reference(x, op.describe(inputs)[0], self.backend)))
        else:
            outputs = op.bare(inputs)
        return outputs.y, x if residual is None else outputs.new_residual, outputs.rstd

    def norm_backward(
        self, x: jax.Array, rstd: jax.Array, weight: jax.Array, dy: jax.Array, dresidual: jax.Array | None
    ) -> tuple[Any, Any, Any]:
        """The cotangent of `x`, in the dtype of `dy` and in its own, and that of the weight."""
        dtypes = BackwardOutputs(dy.dtype, None if x.dtype == dy.dtype else x.dtype, weight.dtype)
        spec = _rms_norm(0.0, dy.dtype, None)  # eps is in rstd
        op = NormBackward(spec, self.backend, Gradients(dtypes, dy.dtype, ()))
        dx, own, dweight, _ = op(BackwardInputs(x, dy, rstd, None, dresidual, broadcastable(weight, x)))
        return dx, dx if own is None else own, dweight.reshape(weight.shape)


def _rms_norm(eps: float, out_dtype: Any, residual_dtype: Any) -> NormSpec:
    return NormSpec(
        center=False,
        axes=(-1,),
        eps=eps,
        weight_offset=0.0,
        x_scale=1.0,
        out_scale=1.0,
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        round_before_weight=False,
        round_residual=residual_dtype is not None,
        quantize=None,
    )
