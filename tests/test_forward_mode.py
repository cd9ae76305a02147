"""Every op has forward mode on its kernels' path, and agrees with the reference's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import Fp8, fold

LABELS = np.arange(8) * 5


def folded(x, weight, matrix):
    return fold.linear_norm_linear(x, matrix, x, weight, matrix, fold=True)


def in_fp8(x, weight, matrix):
    a = jaxnorm.rms_norm(x, weight, quantize=Fp8(keep_unquantized=True))
    b = jaxnorm.quantize(matrix, Fp8(keep_unquantized=True, block_rows=128))
    return jaxnorm.flex_gemm(a, b, jnp.tanh, transpose_b=True)


OPS = {
    "norm": lambda x, weight, matrix: jaxnorm.fused_add_layer_norm(x, x * x, weight, matrix[0]),
    "form": lambda x, weight, matrix: jaxnorm.gated_rms_norm(x, x * x, weight),
    "gemm": lambda x, weight, matrix: jaxnorm.flex_gemm(x, matrix, lambda z: (jnp.tanh(z * weight), z > 0)),
    "loss": lambda x, weight, matrix: jaxnorm.linear_cross_entropy(x, matrix, LABELS, bias=weight),
    "fold": folded,
}


def arrays(seed):
    draw = np.random.default_rng(seed).standard_normal
    return [jnp.asarray(a, jnp.bfloat16) for a in (draw((8, 128)), draw(128), draw((128, 128)) / 11)]


def assert_same_tangents(function, backend):
    """To a few roundings in bfloat16."""

    def tangents(name):
        with jaxnorm.use_backend(name):
            leaves = jax.tree.leaves(jax.jit(lambda *both: jax.jvp(function, *both)[1])(arrays(0), arrays(1)))
        return [np.float64(leaf) for leaf in leaves if leaf.dtype != jax.dtypes.float0]

    for got, wanted in zip(tangents(backend), tangents("reference"), strict=True):
        assert np.linalg.norm(got - wanted) < 2**-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", OPS)
def test_jvp(emulated, name):
    assert_same_tangents(OPS[name], "cuda")


def test_tangents_pass_straight_through_fp8():
    assert_same_tangents(in_fp8, "auto")


def test_a_tangent_that_reaches_fp8_values_is_refused():
    def values(x):
        return jaxnorm.rms_norm(x, quantize=Fp8()).values

    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jvp(values, arrays(0)[:1], arrays(1)[:1])
