"""Flax linen's norm layers, on jaxnorm's kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Initializer

from jaxnorm.flax.apply import Result, apply_norm, feature_shape

__all__ = ["LayerNorm", "RMSNorm"]


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, with all its arguments, the same parameters and the same result dtype.

    Attributes:
        scale_init: By default ones, or zeros with `zero_centered_scale`.
        zero_centered_scale: Multiply by `1 + scale`, as Gemma does.
        backend: As for `jaxnorm.rms_norm`.

    Example:
        y, stream = RMSNorm()(attention_output, residual=stream)
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    zero_centered_scale: bool = False
    backend: str | None = None

    @linen.compact
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> Result:
        """The norm of `x`; with a residual, `(norm(x + residual), x + residual)`."""
        x = jnp.asarray(x)
        return apply_norm(self, x, _scale(self, x), None, center=False, mask=mask, residual=residual)


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm`, with the additions of `RMSNorm`."""

    scale_init: Initializer | None = None  # type: ignore[assignment]
    zero_centered_scale: bool = False
    backend: str | None = None

    @linen.compact
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> Result:
        """The norm of `x`; with a residual, `(norm(x + residual), x + residual)`."""
        x = jnp.asarray(x)
        scale = _scale(self, x)  # before the bias, so that each draws the key it does in Flax
        bias = _parameter(self, "bias", self.bias_init, x) if self.use_bias else None
        return apply_norm(self, x, scale, bias, center=True, mask=mask, residual=residual)


def _scale(layer: RMSNorm | LayerNorm, x: jax.Array) -> jax.Array | None:
    default = linen.initializers.zeros if layer.zero_centered_scale else linen.initializers.ones
    return _parameter(layer, "scale", layer.scale_init or default, x) if layer.use_scale else None


def _parameter(layer: RMSNorm | LayerNorm, name: str, initializer: Any, x: jax.Array) -> jax.Array:
    return layer.param(name, initializer, feature_shape(layer, x), layer.param_dtype)
