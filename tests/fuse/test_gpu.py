"""Whole layers under `fuse`, on the real kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import models
from jaxnorm.backends.cuda import device
from tests.fuse.blocks import fuse, kernels, normal

pytestmark = pytest.mark.gpu

QWEN = models.Model(384, 512, 2, 2, 64, layers=2, vocabulary=0, batch=24, sequence=128, qk_norm=True)
GEMMA = QWEN._replace(gemma=True)


def draw(seed, array):
    return normal(seed, *array.shape, scale=array.scale) + array.mean


@pytest.mark.parametrize(
    ("model", "stacking"),
    [(QWEN, "unrolled"), (GEMMA, "scan")],
    ids=["qwen", "gemma"],
)
def test_gradients_are_as_accurate_as_without_fuse(model, stacking, monkeypatch):
    if device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")
    attention = jax.nn.dot_product_attention  # cuDNN has no float32, in which the exact answer is computed.
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, **_: attention(*qkv, is_causal=True))
    arrays, tree = jax.tree.flatten(
        models.layers_inputs(model, stacking), lambda leaf: hasattr(leaf, "scale")
    )
    args = tree.unflatten([draw(seed, array) for seed, array in enumerate(arrays)])
    loss = functools.partial(models.layers_loss, model, stacking)
    fused, plain = (jax.jit(jax.grad(fn, (0, 1))) for fn in (fuse(loss), loss))
    assert kernels(fused, *args).count("flex_gemm") >= 6
    assert "jaxnorm_cuda" in fused.lower(*args).as_text()

    with jax.default_matmul_precision("highest"):
        exact = plain(*jax.tree.map(lambda array: array.astype(jnp.float32), args))

    def errors(gradients):
        pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(exact), strict=True)
        return np.array([np.linalg.norm(np.float64(g) - e) / np.linalg.norm(e) for g, e in pairs])

    np.testing.assert_array_less(errors(fused(*args)), 1.25 * errors(plain(*args)))
