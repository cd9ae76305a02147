"""Which calls the quantising kernels serve, and their launches."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.cuda import device
from jaxnorm.spec.cast import Casts, CastSpec
from jaxnorm.spec.fp8 import MAX_SCALE_BYTES, VALUES_DTYPE, Fp8
from jaxnorm.spec.norm import Normalisation, NormSpec

_BAND = 4  # of `CastKernel`


def why_not(x: Any, spec: Fp8) -> str | None:
    gpu = device.target()
    if not gpu.has_fp8:
        return f"{gpu.arch} has no FP8 conversion"
    if x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the kernel takes bfloat16, float16 and float32, not {x.dtype}"
    if math.prod(spec.scales_shape(x.shape)) * spec.scales_dtype.itemsize > MAX_SCALE_BYTES:
        return "the scales take 2 GiB or more"
    return None


def launch(x: jax.Array, spec: Fp8) -> list[jax.Array]:
    """The values and scales of `x`, of shape (batch, sequences, S, N)."""
    from jaxnorm.backends.cuda import runtime
    from jaxnorm.backends.cuda.quantize.kernel import QuantizeKernel

    gpu = device.target()
    kernel = QuantizeKernel(spec, *_tile(x.shape[-1], spec), gpu.uses_pdl)
    results = [
        jax.ShapeDtypeStruct(x.shape, VALUES_DTYPE),
        jax.ShapeDtypeStruct(spec.scales_shape(x.shape), spec.scales_dtype),
    ]
    return runtime.launch(kernel, gpu.arch, [x], results)


def why_no_cast(x: Any, spec: CastSpec) -> str | None:
    gpu = device.target()
    if not gpu.has_fp8:
        return f"{gpu.arch} has no FP8 conversion"
    if reason := spec.why_no_rounding(x.dtype):
        return reason
    if x.shape[1] % 8:
        return f"the kernel needs a width that is a multiple of 8, got {x.shape[1]}"
    if max(x.shape) > 2**30:
        return "the kernel serves at most 2^30 rows and columns"
    return None


def launch_cast(x: jax.Array, spec: CastSpec) -> Casts:
    return launch_normalised_cast(x, None, spec, None)


def launch_normalised_cast(
    x: jax.Array, by: Normalisation[jax.Array] | None, spec: CastSpec, norm: NormSpec | None
) -> Casts:
    from jaxnorm.backends.cuda import runtime
    from jaxnorm.backends.cuda.quantize.cast_kernel import CastKernel

    gpu, band = device.target(), _BAND if spec.transposed else 1
    return runtime.launch(CastKernel(spec, norm, band, gpu.uses_pdl), gpu.arch, (x, by), spec.types(*x.shape))


def _tile(width: int, spec: Fp8) -> tuple[int, int, int]:
    """A thread block's rows, columns and threads. Long pieces of rows stream 4% faster than short ones."""
    if spec.block_rows > 1:
        return spec.block_rows, 128, 256
    cols = max(128, math.gcd(width, 1024))
    return 4096 // cols, cols, 128
