"""RMSNorm folded into the linear layers on either side of it. See docs/folding.md."""

from jaxnorm.ops.fold.api import linear_norm_linear, norm_linear
from jaxnorm.ops.fold.gated import Gated
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.ops.fold.projections import Fused, HeadNorm, SwiGLU

__all__ = ["Fused", "Gated", "HeadNorm", "Linear", "SwiGLU", "linear_norm_linear", "norm_linear"]
