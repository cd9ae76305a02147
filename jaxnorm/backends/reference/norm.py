"""The arithmetic of every norm. Kernels compute exactly these steps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.spec.norm import (
    BackwardInputs,
    BackwardOutputs,
    ForwardInputs,
    ForwardOutputs,
    Gradients,
    NormSpec,
)


def forward(
    inputs: ForwardInputs[jax.Array], spec: NormSpec, statistics: bool = False
) -> ForwardOutputs[jax.Array]:
    dtype, computed_in = inputs.x.dtype, compute_dtype(inputs, spec)
    x, x2, residual, weight, bias = jax.tree.map(lambda a: a.astype(computed_in), inputs)

    v = x
    if x2 is not None:
        v = round_to(v + x2, dtype)
    if spec.x_scale != 1:
        v = round_to(v * spec.x_scale, dtype)
    if residual is not None:
        v = v + residual
    new_residual = None if spec.residual_dtype is None else v.astype(spec.residual_dtype)
    if spec.round_residual:
        v = round_to(v, spec.residual_dtype)

    if spec.center:
        v, mean, variance = _centre(v, spec.axes)
    else:
        mean, variance = None, (v * v).mean(spec.axes, keepdims=True)
    rstd = lax.rsqrt(variance + spec.eps)
    h = v * rstd
    if spec.round_before_weight:
        h = round_to(h, dtype)

    y = h * _effective_weight(weight, spec)
    if bias is not None:
        y = y + bias

    outputs = ForwardOutputs(y.astype(spec.out_dtype) if spec.returns_y else None, new_residual)
    if statistics:
        outputs = outputs._replace(mean=mean, rstd=rstd)
    if spec.quantize is not None:
        values, scales = fp8.quantize(round_to(y, spec.out_dtype), spec.quantize)
        outputs = outputs._replace(values=values, scales=scales)
    return outputs


def backward(
    inputs: BackwardInputs[jax.Array], spec: NormSpec, wanted: Gradients
) -> BackwardOutputs[jax.Array]:
    v, dy, rstd, mean, dnew_residual, weight = jax.tree.map(lambda a: a.astype(inputs.rstd.dtype), inputs)

    h = (v if mean is None else v - mean) * rstd
    dh = dy * _effective_weight(weight, spec)
    dv = dh - h * (dh * h).mean(spec.axes, keepdims=True)
    if spec.center:
        dv = dv - dh.mean(spec.axes, keepdims=True)
    dv = dv * rstd
    if dnew_residual is not None:
        dv = dv + dnew_residual

    dweight = None
    if weight is not None:
        weighted = round_to(h, wanted.x_dtype) if spec.round_before_weight else h
        dweight = (dy * weighted).sum(broadcast_axes(weight.shape), keepdims=True) * spec.out_scale
    gradients: Any = (dv * spec.x_scale, dv, dweight, dy.sum(wanted.bias_axes, keepdims=True))
    return BackwardOutputs._make(
        None if dtype is None else g.astype(dtype) for g, dtype in zip(gradients, wanted.dtypes, strict=True)
    )


def broadcast_axes(shape: tuple[Any, ...]) -> tuple[int, ...]:
    """The negative axes along which a parameter of this shape is broadcast."""
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)


def _centre(v: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The centred rows, their means and their variances.

    The first mean is a few roundings off, which `rstd` would magnify in a nearly constant row. So the
    pass that sums the squares also sums the deviations from it, and their mean corrects it.
    """
    count = jnp.asarray(math.prod(v.shape[axis] for axis in axes), v.dtype)
    rough_mean = lax.stop_gradient(v).mean(axes, keepdims=True)
    deviation = v - rough_mean
    total, squares = (terms.sum(axes, keepdims=True) for terms in (deviation, deviation * deviation))

    # XLA divides through the reciprocal, which leaves a constant row not quite zero. Such a row's
    # correction is a whole number of the mean's last places, so that part is taken out before dividing.
    whole = (rough_mean + lax.stop_gradient(total) / count) - rough_mean
    correction = whole + (total - whole * count) / count
    squares = squares - correction * total
    return deviation - correction, rough_mean + correction, jnp.where(squares < 0, 0, squares) / count


def _effective_weight(weight: jax.Array | None, spec: NormSpec) -> jax.Array | float:
    if weight is None:
        return spec.out_scale
    return (weight + spec.weight_offset if spec.weight_offset else weight) * spec.out_scale


def compute_dtype(inputs: ForwardInputs[jax.Array], spec: NormSpec) -> np.dtype:
    return compute_dtype_of(spec.out_dtype, spec.residual_dtype, *(a.dtype for a in jax.tree.leaves(inputs)))


def compute_dtype_of(*dtypes: np.dtype | None) -> np.dtype:
    return np.dtype(np.float64 if any(d is not None and d.itemsize == 8 for d in dtypes) else np.float32)
