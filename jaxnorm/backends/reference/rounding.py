"""Arithmetic whose bits XLA cannot change."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to the values of `dtype` without changing type. The derivative is one.

    XLA may drop a cast there and back; it keeps `reduce_precision`.
    """
    info = jnp.finfo(dtype)
    if info.bits >= jnp.finfo(value.dtype).bits:
        return value
    rounded = lax.reduce_precision(value, info.nexp, info.nmant)
    if np.dtype(dtype) != np.float16:
        return rounded
    # reduce_precision flushes subnormals, which in float16 start as high as 6e-5.
    step = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(value) < float(info.tiny), jnp.round(value * (1 / step)) * step, rounded)


round_to.defjvp(lambda dtype, primals, tangents: (round_to(primals[0], dtype), tangents[0]))


def divide_exactly(a: jax.Array, b: jax.Array) -> jax.Array:
    """The correctly rounded float32 `a / b`, for positive normal operands and quotient, or NaN and infinity.

    XLA divides by a constant through its reciprocal, and approximates division on GPUs. So we take its
    quotient as an estimate, and correct that by the remainder, which integers give exactly.
    """
    a_bits, b_bits = (lax.bitcast_convert_type(v, jnp.int32) for v in (a, b))
    a_digits, b_digits = ((bits & 0x7FFFFF) | 0x800000 for bits in (a_bits, b_bits))
    borrow = (a_digits < b_digits).astype(jnp.int32)
    numerator = a_digits << borrow
    digits = (numerator.astype(jnp.float32) / b_digits.astype(jnp.float32) * 2.0**23).astype(jnp.int32)
    remainder = (numerator << 23) - digits * b_digits  # small, so both products may wrap
    digits += (2 * remainder + b_digits) // (2 * b_digits)
    exponent = (a_bits >> 23) - (b_bits >> 23) - borrow + 126  # the leading digit adds the last one
    quotient = lax.bitcast_convert_type((exponent << 23) + digits, jnp.float32)
    return jnp.where(jnp.isfinite(a) & jnp.isfinite(b), quotient, a / b)
