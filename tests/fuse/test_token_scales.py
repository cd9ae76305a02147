"""A scale for each token between a GEMM and a head norm, as a folded norm has."""

import jax
import jax.numpy as jnp

import jaxnorm
from tests.fuse.blocks import assert_same, fuse, gradient, kernels, normal

B, T, D, N, H = 2, 8, 48, 2, 16


def queries(x, w, scale, gain):
    heads = (x @ w).reshape(B, T, N, H) * scale
    return jaxnorm.rms_norm(heads, gain, eps=1, out_dtype=x.dtype)  # Only eps gives the scale a gradient.


def test_it_joins_the_kernels_of_both_passes_and_only_the_product_is_kept(emulated):
    args = (
        normal(0, B, T, D),
        normal(1, D, N * H, scale=0.2),
        normal(2, B, T, 1, 1, dtype=jnp.float32),
        normal(3, H),
    )
    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fuse(queries), *args)[1], *args))
    assert [array.dtype for array in kept if array.size == B * T * N * H] == [jnp.bfloat16]
    assert kernels(gradient(fuse(queries)), *args) == ["flex_gemm", "fused_rms_norm_backward"]
    assert_same(gradient, queries, *args)
