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

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.rounding import divide_exactly, round_to
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.inline_ptx import inline_ptx
from jaxnorm.ops.quantized import Quantized
from jaxnorm.sharding import partitions, with_partitions
from jaxnorm.spec.fp8 import Fp8

__all__ = ["head_rms_norm", "quantize", "softmax", "sum_of_squares", "swiglu"]

source_info_util.register_exclusion(__file__)  # errors name the caller's line, not ours

# Correctly rounded for the operands that quantisation has, like div.rn but without its branch: a Newton
# step on the reciprocal, then one on the quotient. A huge divisor is scaled down first.
_EXACT_DIVISION = """
    .reg .f32 s, a, b, r, e, q; .reg .pred p;
    setp.gt.f32 p, $2, 0f5F800000; selp.f32 s, 0f1F800000, 0f3F800000, p;
    mul.rn.f32 a, $1, s; mul.rn.f32 b, $2, s; rcp.approx.ftz.f32 r, b; mul.rn.f32 s, a, r; neg.f32 b, b;
    fma.rn.f32 e, b, r, 0f3F800000; fma.rn.f32 r, r, e, r;
    mul.rn.f32 q, a, r; fma.rn.f32 e, b, q, a; fma.rn.f32 q, e, r, q;
    testp.finite.f32 p, q; selp.f32 $0, q, s, p;
"""


def head_rms_norm(
    acc: jax.Array, head_dim: int, weight: ArrayLike | None = None, *, eps: float = 1e-6
) -> jax.Array:
    """RMSNorm over each `head_dim` columns. `weight` is `(head_dim,)` or `(heads, head_dim)`."""
    heads = _grouped(acc, "head_dim", head_dim)
    checks.eps(eps)
    normalised = heads * lax.rsqrt(jnp.mean(heads * heads, -1, keepdims=True) + eps)
    if weight is not None:
        weight = checks.float_array("weight", weight)
        if weight.shape not in (heads.shape[-1:], heads.shape[-2:]):
            raise ValueError(
                f"weight must have shape {heads.shape[-1:]} or {heads.shape[-2:]}, got {weight.shape}."
            )
        normalised *= lax.broadcast_to_rank(weight, heads.ndim)
    return normalised.reshape(acc.shape)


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
    return inline_ptx(_EXACT_DIVISION, a, b, reference=divide_exactly)


def _grouped(acc: jax.Array, name: str, size: Any) -> jax.Array:
    if not isinstance(size, numbers.Integral) or size < 1 or acc.shape[-1] % size:
        raise ValueError(
            f"{name} must be a positive integer that divides the last axis of {acc.shape}, got {size!r}."
        )
    return acc.reshape(*acc.shape[:-1], acc.shape[-1] // size, size)
