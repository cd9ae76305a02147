"""What the NNX and linen layers do once they have their parameters."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen.dtypes import canonicalize_dtype

from jaxnorm.backends.choice import requested_backend
from jaxnorm.core.notes import mark_reference
from jaxnorm.ops import checks
from jaxnorm.ops.norm import api

Result = Any  # y, or with a residual (y, new_residual)


def apply_norm(
    layer: Any,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    center: bool,
    mask: jax.Array | None,
    residual: jax.Array | None,
) -> Result:
    """Flax's result for `layer`, whose NNX and linen forms name their settings alike."""
    residual = None if residual is None else _checked_residual(residual, x)
    offset = checks.switch("zero_centered_scale", layer.zero_centered_scale)
    features = _axes(layer, "feature_axes", x)
    shape = [extent if axis in features else 1 for axis, extent in enumerate(x.shape)]
    weight, bias = jax.tree.map(lambda parameter: _shaped(parameter, shape, x), (scale, bias))
    dtype = canonicalize_dtype(x, residual, scale, bias, dtype=layer.dtype)
    arrays = [a for a in (x, residual, scale, bias) if a is not None]
    if reason := _why_flax(layer, arrays, dtype, mask):
        name = "layer_norm" if center else "rms_norm"
        x = mark_reference(x, name, requested_backend(layer.backend), reason)
        return _with_flax(layer, x, scale, bias, center, mask, residual, dtype)

    options: dict[str, Any] = {
        "eps": layer.epsilon,
        "axis": _axes(layer, "reduction_axes", x),
        "weight_offset": float(offset),
        "out_dtype": dtype,
        "backend": layer.backend,
    }
    if residual is None:
        return (api.layer_norm if center else api.rms_norm)(x, weight, bias, **options)
    fused = api.fused_add_layer_norm if center else api.fused_add_rms_norm
    return fused(x, residual, weight, bias, **options)


def feature_shape(layer: Any, x: jax.Array) -> list[int]:
    return [x.shape[axis] for axis in _axes(layer, "feature_axes", x)]


def _axes(layer: Any, name: str, x: jax.Array) -> tuple[int, ...]:
    """A setting as ascending positive axes. Flax takes repeated axes, in any order."""
    axes = getattr(layer, name)
    listed = axes if isinstance(axes, Iterable) else (axes,)
    if not all(-x.ndim <= axis < x.ndim for axis in listed):
        raise ValueError(f"{name} must lie in [{-x.ndim}, {x.ndim}) for x of shape {x.shape}, got {axes!r}.")
    return tuple(sorted({axis % x.ndim for axis in listed}))


def _shaped(parameter: jax.Array, shape: list[int], x: jax.Array) -> jax.Array:
    if parameter.size != (features := math.prod(shape)):
        raise ValueError(
            f"x must have the layer's {parameter.size} features on its feature_axes, got {features} in "
            f"shape {x.shape}."
        )
    return parameter.reshape(shape)


def _checked_residual(residual: Any, x: jax.Array) -> jax.Array:
    array = jnp.asarray(residual)
    checks.same_shape("residual", array, x.shape)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(f"residual must be floating point, since the sum takes its dtype, got {array.dtype}.")
    return array


def _why_flax(layer: Any, arrays: list[jax.Array], dtype: Any, mask: jax.Array | None) -> str | None:
    """Why only Flax's own arithmetic gives this layer's result."""
    x = arrays[0]
    if mask is not None:
        return "the layer is given a mask"
    if layer.axis_name is not None:
        return f"the layer averages its statistics over axis_name={layer.axis_name!r}"
    if isinstance(layer.epsilon, jax.core.Tracer | nnx.Variable) or jnp.ndim(layer.epsilon):
        return "the layer's epsilon is traced, a variable or an array"
    if not _axes(layer, "reduction_axes", x):
        return "the layer has no reduction axes"
    for other in (dtype, *(a.dtype for a in arrays)):
        if other not in checks.FLOATS:
            return f"the layer computes with {jnp.dtype(other)}"
    statistics = jnp.dtype(layer.dtype or x.dtype)
    if not getattr(layer, "force_float32_reductions", True) and statistics.itemsize < 4:
        return f"force_float32_reductions=False asks for statistics in {statistics}"
    return None


def _with_flax(
    layer: Any,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    center: bool,
    mask: jax.Array | None,
    residual: jax.Array | None,
    dtype: Any,
) -> Result:
    def widened(array: jax.Array) -> jax.Array:
        return array.astype(checks.promoted(array.dtype, jnp.float32))

    if residual is not None:
        x = widened(x) + widened(residual)
    if scale is not None and layer.zero_centered_scale:
        scale = 1 + widened(scale)
    shape = feature_shape(layer, x)
    parameters = {name: p.reshape(shape) for name, p in (("scale", scale), ("bias", bias)) if p is not None}

    names = ("epsilon", "dtype", "param_dtype", "reduction_axes", "feature_axes", "use_fast_variance")
    settings = {name: getattr(layer, name) for name in (*names, "axis_name", "axis_index_groups")}
    settings["force_float32_reductions"] = getattr(layer, "force_float32_reductions", True)
    settings.update(use_scale=scale is not None, parent=None)
    own = linen.LayerNorm(use_bias=bias is not None, **settings) if center else linen.RMSNorm(**settings)
    y = jnp.asarray(own.apply({"params": parameters}, x, mask=mask), dtype)
    return y if residual is None else (y, x.astype(residual.dtype))
