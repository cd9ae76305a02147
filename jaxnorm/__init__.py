"""Fused normalization and GEMM-epilogue kernels for JAX."""

from jaxnorm import epilogues
from jaxnorm.backends.base import BackendError
from jaxnorm.backends.cache import cache_info
from jaxnorm.backends.choice import use_backend
from jaxnorm.backends.export import export_checks, register_kernels
from jaxnorm.ops.explain import explain
from jaxnorm.ops.gemm.api import flex_gemm
from jaxnorm.ops.gemm.inline_ptx import inline_ptx
from jaxnorm.ops.norm.api import (
    fused_add_layer_norm,
    fused_add_rms_norm,
    gemma_fused_add_rms_norm,
    gemma_rms_norm,
    layer_norm,
    rms_norm,
)
from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.fp8 import Fp8

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Fp8",
    "Quantized",
    "cache_info",
    "epilogues",
    "explain",
    "export_checks",
    "flex_gemm",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "gemma_fused_add_rms_norm",
    "gemma_rms_norm",
    "inline_ptx",
    "layer_norm",
    "register_kernels",
    "rms_norm",
    "use_backend",
]
