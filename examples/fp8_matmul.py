"""Feeds a norm's FP8 output to a block-scaled matrix product, and checks it against the bfloat16 product."""

import jax
import jax.numpy as jnp

import jaxnorm

MXFP8 = jaxnorm.Fp8(group_size=32, scale_format="ue8m0")

# Each FP8 operand keeps 4 significant bits, so its elements are off by at most 2^-4 and typically 2.7%.
# The errors of two operands are independent, which makes 3.8% for the product.
TOLERANCE = 0.05


def quantize_weight(matrix):
    """`(K, N)` to MXFP8 values `(N, K)` and scales `(N, K / 32)`. A model does this once, as it loads."""
    groups = matrix.T.astype(jnp.float32).reshape(matrix.shape[1], -1, 32)
    scales = 2 ** jnp.ceil(jnp.log2(jnp.abs(groups).max(-1) / 448))
    values = (groups / scales[..., None]).astype(jnp.float8_e4m3fn)
    return values.reshape(matrix.T.shape), scales.astype(jnp.float8_e8m0fnu)


@jax.jit
def in_fp8(x, gain, values, scales):
    q = jaxnorm.rms_norm(x, gain, quantize=MXFP8)
    return jax.lax.scaled_dot(
        q.values,
        values,
        lhs_scale=q.scales,
        rhs_scale=scales,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    )


@jax.jit
def in_bfloat16(x, gain, matrix):
    return jnp.dot(jaxnorm.rms_norm(x, gain), matrix, preferred_element_type=jnp.float32)


def main():
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = ((256, 1024), (1024,), (1024, 512))
    x, gain, matrix = (jax.random.normal(*drawn, jnp.bfloat16) for drawn in zip(keys, shapes, strict=True))
    weight = quantize_weight(matrix)
    print(jaxnorm.explain(in_fp8, x, gain, *weight))

    expected = in_bfloat16(x, gain, matrix)
    error = float(jnp.linalg.norm(in_fp8(x, gain, *weight) - expected) / jnp.linalg.norm(expected))
    print(f"The FP8 product differs from the bfloat16 one by {error:.1%}.")
    if not error < TOLERANCE:
        raise SystemExit(f"That is more than the {TOLERANCE:.0%} that FP8's rounding explains.")
    return error


if __name__ == "__main__":
    main()
