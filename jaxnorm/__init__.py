"""Fused normalization and GEMM-epilogue kernels for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxnorm.backends.cache import cache_info
from jaxnorm.backends.choice import use_backend
from jaxnorm.core import contexts as _contexts  # noqa: F401 (they must exist before any trace)
from jaxnorm.errors import BackendError
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.stored import export_checks, register_kernels

if TYPE_CHECKING:
    from jaxnorm import epilogues, fold
    from jaxnorm.core.explain import explain
    from jaxnorm.fusion.api import fuse
    from jaxnorm.ops.forms.api import gated_rms_norm, rms_norm_add, rotary_rms_norm, sandwich_rms_norm
    from jaxnorm.ops.gemm.api import flex_gemm
    from jaxnorm.ops.gemm.inline_ptx import inline_ptx
    from jaxnorm.ops.loss.api import linear_cross_entropy
    from jaxnorm.ops.norm.api import (
        fused_add_layer_norm,
        fused_add_rms_norm,
        gemma_fused_add_rms_norm,
        gemma_rms_norm,
        layer_norm,
        rms_norm,
    )
    from jaxnorm.ops.quantize import quantize
    from jaxnorm.ops.quantized import Quantized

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
    "fold",
    "fuse",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "gated_rms_norm",
    "gemma_fused_add_rms_norm",
    "gemma_rms_norm",
    "inline_ptx",
    "layer_norm",
    "linear_cross_entropy",
    "quantize",
    "register_kernels",
    "rms_norm",
    "rms_norm_add",
    "rotary_rms_norm",
    "sandwich_rms_norm",
    "use_backend",
]

# The operations load on first use. They need `jax.extend`, which alone takes longer than all of the above.
_MODULES = {
    "Quantized": "ops.quantized",
    "epilogues": "epilogues",
    "explain": "core.explain",
    "flax": "flax",  # not in __all__, since it needs an extra
    "flex_gemm": "ops.gemm.api",
    "fold": "fold",
    "fuse": "fusion.api",
    "inline_ptx": "ops.gemm.inline_ptx",
    "linear_cross_entropy": "ops.loss.api",
    "quantize": "ops.quantize",
}
_MODULES |= {name: "ops.norm.api" for name in __all__ if name.endswith("_norm")}
_MODULES |= dict.fromkeys(
    ("gated_rms_norm", "rms_norm_add", "rotary_rms_norm", "sandwich_rms_norm"), "ops.forms.api"
)

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'jaxnorm' has no attribute {name!r}")
        module = importlib.import_module(f"jaxnorm.{_MODULES[name]}")
        globals()[name] = module if name == _MODULES[name] else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
