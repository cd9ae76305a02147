"""Common epilogues for `flex_gemm`. Each is plain `jax.numpy`, and they compose.

Example:
    q = jaxnorm.flex_gemm(x, w, lambda acc: epilogues.quantize(epilogues.swiglu(acc)))
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.backends.cuda.ptx.division import EXACT_DIVISION
from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.forms import rotate
from jaxnorm.backends.reference.rounding import divide_exactly, round_to
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.inline_ptx import inline_ptx
from jaxnorm.ops.quantized import Quantized
from jaxnorm.sharding import partitions, with_partitions
from jaxnorm.spec.fp8 import Fp8

__all__ = ["head_rms_norm", "quantize", "rotary", "softmax", "sum_of_squares", "swiglu"]

source_info_util.register_exclusion(__file__)  # errors name the caller's line, not ours


def head_rms_norm(
    acc: jax.Array, head_dim: int, weight: ArrayLike | None = None, *, eps: float = 1e-6
) -> jax.Array:
    """RMSNorm over each `head_dim` columns. `weight` is `(head_dim,)` or `(heads, head_dim)`."""
    heads = _grouped(acc, "head_dim", head_dim)
    checks.eps(eps)
    normalised = heads * lax.rsqrt(jnp.mean(heads * heads, -1, keepdims=True) + eps)
    if weight is not None:
        checks.not_an_eps("weight", weight)
        weight = checks.float_array("weight", weight)
        if weight.shape not in (heads.shape[-1:], heads.shape[-2:]):
            raise ValueError(
                f"weight must have shape {heads.shape[-1:]} or {heads.shape[-2:]}, got {weight.shape}."
            )
        normalised *= lax.broadcast_to_rank(weight, heads.ndim)
    return normalised.reshape(acc.shape)


def rotary(
    acc: jax.Array, head_dim: int, cos: ArrayLike, sin: ArrayLike, interleaved: bool = False
) -> jax.Array:
    """The rotary embedding of each `head_dim` columns, as in `rotary_rms_norm`.

    `cos` and `sin` are `(..., R)` and broadcast against the rows of `acc`, so all heads share them. For a
    `(batch, sequence, N)` product they are `(sequence, R)`. A `(K, heads, size)` weight makes the heads an
    axis of the rows, so they are then `(sequence, 1, R)`.

    The kernel needs `head_dim` and `R` to be powers of two, and `head_dim` to be at most 256.
    """
    heads = _grouped(acc, "head_dim", head_dim)
    cos, sin = checks.float_array("cos", cos), checks.float_array("sin", sin)
    has_head_axis = cos.ndim == heads.ndim  # as `rotary_rms_norm` would take them
    checks.rotary_tables(cos, sin, (heads if has_head_axis else acc).shape[:-1], head_dim)

    def for_heads(table: jax.Array) -> jax.Array:
        table = table if has_head_axis else jnp.expand_dims(table, -2)
        return lax.broadcast_to_rank(table, heads.ndim).astype(acc.dtype)

    interleaved = checks.switch("interleaved", interleaved)
    return rotate(heads, for_heads(cos), for_heads(sin), interleaved).reshape(acc.shape)


def swiglu(acc: jax.Array, *, interleaved: bool = False) -> jax.Array:
    """`silu(gate) * up`, half as wide. The gate is the first half of the columns, or the even ones."""
    if acc.shape[-1] % 2:
        raise ValueError(f"swiglu needs an even number of columns, got shape {acc.shape}.")
    if checks.switch("interleaved", interleaved):
        gate, up = jnp.unstack(_grouped(acc, "a pair", 2), axis=-1)
    else:
        gate, up = jnp.split(with_partitions(acc, (*partitions(acc)[:-1], None)), 2, axis=-1)
    return jax.nn.silu(gate) * up


def sum_of_squares(acc: jax.Array, group_size: int = 128) -> jax.Array:
    """The `(..., N / group_size)` partial sums of squares, from which a row's RMSNorm statistic follows."""
    groups = _grouped(acc, "group_size", group_size)
    return jnp.sum(groups * groups, -1)


def softmax(acc: jax.Array, group_size: int) -> jax.Array:
    """Softmax over each `group_size` columns."""
    groups = _grouped(acc, "group_size", group_size)
    weights = jnp.exp(groups - lax.stop_gradient(groups.max(-1, keepdims=True)))
    return (weights * (1 / weights.sum(-1, keepdims=True))).reshape(acc.shape)


def quantize(acc: jax.Array, spec: Fp8 | None = None, *, dtype: DTypeLike = jnp.bfloat16) -> Quantized:
    """FP8 groups of `acc` rounded to `dtype`, exactly as the norms' `quantize=` makes them.

    `dtype` is that of `unquantized`. float32 skips the rounding, and is a little faster.
    """
    spec = Fp8() if spec is None else spec
    if not isinstance(spec, Fp8):
        raise TypeError(f"spec must be a jaxnorm.Fp8, got {spec!r}.")
    spec.scales_shape(acc.shape)  # raises if the groups do not fit
    dtype = checks.float_dtype("dtype", dtype)
    y = round_to(acc, dtype)
    values, scales = fp8.quantize(y, spec, _divide)
    return Quantized(values, scales, acc.astype(dtype) if spec.keep_unquantized else None, spec)


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return inline_ptx(EXACT_DIVISION, a, b, reference=divide_exactly)


def _grouped(acc: jax.Array, name: str, size: Any) -> jax.Array:
    if not isinstance(size, numbers.Integral) or size < 1 or acc.shape[-1] % size:
        raise ValueError(
            f"{name} must be a positive integer that divides the last axis of {acc.shape}, got {size!r}."
        )
    return acc.reshape(*acc.shape[:-1], acc.shape[-1] // size, size)
