"""RMSNorm folded into the linear layers on either side of it. See docs/folding.md."""

from jaxnorm.fold.chain import linear_norm_linear, norm_linear
from jaxnorm.fold.linear import Gated, Linear
from jaxnorm.fold.projections import Fused, HeadNorm, SwiGLU

__all__ = ["Fused", "Gated", "HeadNorm", "Linear", "SwiGLU", "linear_norm_linear", "norm_linear"]
