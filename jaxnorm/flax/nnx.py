"""jaxnorm for Flax NNX: `fuse`, drop-in norm layers, and folded chains of Flax's own layers."""

from jaxnorm.flax.folded import Fused, HeadNorm, LinearNormLinear, NormLinear, SwiGLU
from jaxnorm.flax.nnx_fuse import fuse
from jaxnorm.flax.nnx_norms import LayerNorm, RMSNorm, patch

__all__ = [
    "Fused",
    "HeadNorm",
    "LayerNorm",
    "LinearNormLinear",
    "NormLinear",
    "RMSNorm",
    "SwiGLU",
    "fuse",
    "patch",
]
