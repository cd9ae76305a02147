"""Flax NNX's norm layers, on jaxnorm's kernels."""

import warnings
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from jaxnorm.flax.apply import Result, apply_norm
from jaxnorm.ops.checks import FLOATS

Model = TypeVar("Model", bound=nnx.Module)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with all its arguments, the same parameters and the same result dtype.

    Args:
        zero_centered_scale: Multiply by `1 + scale`, as Gemma does. The scale then starts at zero.
        backend: As for `jaxnorm.rms_norm`.

    Example:
        norm = RMSNorm(4096, rngs=nnx.Rngs(0))
        y, stream = norm(attention_output, residual=stream)
    """

    def __init__(
        self,
        num_features: int,
        *,
        zero_centered_scale: bool = False,
        backend: str | None = None,
        **flax_arguments: Any,
    ) -> None:
        if zero_centered_scale:
            flax_arguments.setdefault("scale_init", nnx.initializers.zeros)
        super().__init__(num_features, **flax_arguments)
        self.zero_centered_scale = zero_centered_scale
        self.backend = backend

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, residual: jax.Array | None = None
    ) -> Result:
        """The norm of `x`; with a residual, `(norm(x + residual), x + residual)`."""
        x, scale = _promoted(self, x, residual, self.scale)
        return apply_norm(self, x, scale, None, center=False, mask=mask, residual=residual)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with the additions of `RMSNorm`."""

    # Not shared through a mixin: with a second base, Python would refuse `patch`'s change of class.
    def __init__(
        self,
        num_features: int,
        *,
        zero_centered_scale: bool = False,
        backend: str | None = None,
        **flax_arguments: Any,
    ) -> None:
        if zero_centered_scale:
            flax_arguments.setdefault("scale_init", nnx.initializers.zeros)
        super().__init__(num_features, **flax_arguments)
        self.zero_centered_scale = zero_centered_scale
        self.backend = backend

    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> Result:
        """The norm of `x`; with a residual, `(norm(x + residual), x + residual)`."""
        x, scale, bias = _promoted(self, x, residual, self.scale, self.bias)
        return apply_norm(self, x, scale, bias, center=True, mask=mask, residual=residual)


def patch(model: Model) -> Model:
    """Turns every `nnx.RMSNorm` and `nnx.LayerNorm` of `model` into jaxnorm's, in place, and returns it.

    Parameters stay the same objects, so optimizers and tied layers keep working. Subclasses of
    Flax's layers are left alone, since they may compute something else. It warns if it finds no layer.
    """
    replacements: dict[type, type] = {nnx.RMSNorm: RMSNorm, nnx.LayerNorm: LayerNorm}
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(model)]
    if not layers:
        raise TypeError(
            f"model must be or hold an nnx.Module, got {type(model).__name__}. In a linen model, use the "
            "layers of jaxnorm.flax.linen."
        )
    for layer in layers:
        if type(layer) in replacements:
            layer.zero_centered_scale, layer.backend = False, None
            object.__setattr__(layer, "__class__", replacements[type(layer)])
    if not any(isinstance(layer, RMSNorm | LayerNorm) for layer in layers):
        warnings.warn(
            f"patch changed nothing, because {type(model).__name__} holds no nnx.RMSNorm or nnx.LayerNorm "
            "(subclasses do not count). If its norms are a class of your own, call jaxnorm.rms_norm in that "
            "class, or wrap the loss in jaxnorm.flax.nnx.fuse, which finds norms by their arithmetic.",
            stacklevel=2,
        )
    return model


def _promoted(layer: Any, x: jax.Array, residual: jax.Array | None, *parameters: Any) -> tuple[Any, ...]:
    """Flax's casts of `x` and the parameters, less those that would only copy an activation.

    The kernel widens `x` as it reads it. With a residual, the sum is what gets normalised, in float32.
    """
    x = jnp.asarray(x)
    values = (None if parameter is None else parameter[...] for parameter in parameters)
    if layer.promote_dtype is not dtypes.promote_dtype:
        return layer.promote_dtype((x, *values), dtype=layer.dtype)
    is_float = x.dtype in FLOATS
    if is_float and layer.dtype is None:
        return x, *values
    if is_float and (residual is not None or jnp.dtype(layer.dtype).itemsize > x.dtype.itemsize):
        return x, *dtypes.promote_dtype(tuple(values), dtype=layer.dtype)
    return dtypes.promote_dtype((x, *values), dtype=layer.dtype)
