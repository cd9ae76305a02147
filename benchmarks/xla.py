"""The norms as a careful user would write them in jax.numpy."""

import jax
import jax.numpy as jnp
from jax import lax

EPS = 1e-6


def rstd(x):
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + EPS)


def rms_norm(x, weight):
    return (x * rstd(x) * weight).astype(x.dtype)


def fused_add_rms_norm(x, residual, weight):
    stream = x + residual  # in bfloat16, which XLA runs faster than a float32 sum
    return rms_norm(stream, weight), stream


def layer_norm(x, weight, bias):
    centred = x - x.astype(jnp.float32).mean(-1, keepdims=True)
    return (centred * rstd(centred) * weight + bias).astype(x.dtype)


def one_pass_layer_norm(x, weight, bias):
    """Flax's default, which loses the variance under a large mean."""
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    variance = jnp.maximum(0, jnp.square(wide).mean(-1, keepdims=True) - jnp.square(mean))
    return ((wide - mean) * lax.rsqrt(variance + EPS) * weight + bias).astype(x.dtype)


def recomputing_backward(x, weight, dy):
    return jax.vjp(rms_norm, x, weight)[1](dy)


def save_rstd(x, weight, dy):
    return x, weight, dy, rstd(x)


def backward_from_rstd(x, weight, dy, saved):
    h, dh = x * saved, dy.astype(jnp.float32) * weight
    dx = (dh - h * (dh * h).mean(-1, keepdims=True)) * saved
    return dx.astype(x.dtype), (dy * h).sum(0).astype(weight.dtype)


def quantize(y, group_size=128):
    """FP8 values, and float32 scales in the row layout."""
    groups = y.astype(jnp.float32).reshape(*y.shape[:-1], -1, group_size)
    amax = jnp.maximum(jnp.abs(groups).max(-1, keepdims=True), 1e-4)
    values = jnp.clip(groups * (448 / amax), -448, 448).astype(jnp.float8_e4m3fn)
    return values.reshape(y.shape), amax[..., 0] / 448
