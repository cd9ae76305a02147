"""Layers of experts under `fuse`, on the real kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.backends.cuda import device
from tests.fuse import mixtures
from tests.fuse.blocks import fuse, kernels
from tests.fuse.mixtures import with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "layer", [mixtures.scattering, mixtures.local_experts, mixtures.stacked_halves, mixtures.interleaved]
)
def test_gradients_are_as_accurate_as_without_fuse(layer):
    if device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")
    args = mixtures.arguments(tokens=700, width=192, hidden=320, experts=4, k=4)
    fused = jax.jit(with_gradients(fuse(layer)))
    # XLA takes minutes to tune its Triton GEMMs for the expanded products.
    plain = jax.jit(with_gradients(layer), compiler_options={"xla_gpu_enable_triton_gemm": False})
    assert kernels(fused, *args).count("flex_gemm") >= 6
    assert "gathering a" in str(jaxnorm.explain(fused, *args))
    text = fused.lower(*args).as_text()
    assert "jaxnorm_cuda" in text and "chlo.ragged_dot" not in text

    with jax.default_matmul_precision("highest"):
        exact = plain(*jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, args))

    def errors(results):
        pairs = zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True)
        return np.array([np.linalg.norm(np.float64(r) - e) / np.linalg.norm(e) for r, e in pairs if e.any()])

    found = fused(*args)
    np.testing.assert_array_less(errors(found), np.maximum(1.25 * errors(plain(*args)), 2.0**-7))
    if layer is not mixtures.stacked_halves:  # The gradient of its scales is summed by atomic additions.
        assert jax.tree.all(jax.tree.map(np.array_equal, found, fused(*args)))
