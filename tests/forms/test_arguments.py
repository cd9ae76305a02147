"""Bad arguments, what `explain` says, and the rotary epilogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import epilogues, gated_rms_norm, rms_norm_add, rotary_rms_norm, sandwich_rms_norm
from tests.support.meshes import normal

X, W, TABLE = (np.ones(shape, np.float32) for shape in [(5, 3, 8), (8,), (5, 1, 4)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gated_rms_norm(X, W), ValueError, "gate must have the shape of x"),
        (lambda: gated_rms_norm(X, None), TypeError, "gate must be a JAX or NumPy array"),
        (lambda: gated_rms_norm(X, X, activation="silu"), TypeError, "activation must be a function"),
        (lambda: gated_rms_norm(X, X, activation=jnp.sum), TypeError, "of the gate's shape"),
        (lambda: gated_rms_norm(X, X, gate_first=1), TypeError, "gate_first must be True or False"),
        (lambda: rms_norm_add(X, X.astype(int)), TypeError, "residual must be bfloat16"),
        (lambda: rms_norm_add(X[..., :0], X[..., :0]), ValueError, "at least one element"),
        (lambda: rms_norm_add(X, X, eps=-1), ValueError, "eps must not be negative"),
        (lambda: rms_norm_add(X, X, eps=1e39), ValueError, "finite in float32"),
        (lambda: rms_norm_add(X, X, backend="gpu"), ValueError, "backend must be one of"),
        (lambda: sandwich_rms_norm(X, X, W[:4], W), ValueError, "post_weight must broadcast"),
        (lambda: sandwich_rms_norm(X, X, W, W, quantize=jaxnorm.Fp8()), ValueError, "must divide"),
        (lambda: rotary_rms_norm(X, W, TABLE, TABLE[0]), ValueError, "must have one shape"),
        (lambda: rotary_rms_norm(X, W, W, W), ValueError, "pass their first half"),
        (lambda: rotary_rms_norm(X, W, TABLE[:, 0], TABLE[:, 0]), ValueError, r"as in cos\[:, None, :\]"),
        (lambda: epilogues.rotary(X, 3, TABLE, TABLE), ValueError, "head_dim must"),
        (lambda: epilogues.rotary(X, 4, TABLE, TABLE), ValueError, "from 1 to 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_fp8_values_refuse_a_gradient():
    def values(x):
        return gated_rms_norm(x, x, quantize=jaxnorm.Fp8(32)).values.astype(np.float32).sum()

    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(jax.grad(values)).trace(np.ones((2, 32), np.float32))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: gated_rms_norm(x, x, activation=jax.nn.softmax), "`reduce_max` at"),
        (lambda x: gated_rms_norm(x, x, activation=lambda g: g - g.mean(0)), "second pass over the rows"),
        (lambda x: rotary_rms_norm(x, None, x[:, :3], x[:, :3]), "cut at multiples of 1,"),
    ],
)
def test_explain_says_why_the_reference_runs(hopper, call, reason):
    (explained,) = jaxnorm.explain(call, np.ones((4, 128), np.float32), platform="cuda")
    assert explained.backend == "reference"
    assert reason in explained.reason


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [32, 8])
@pytest.mark.parametrize("kernel", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_rotary_epilogue(request, kernel, pairs, interleaved):
    if kernel == "emulated":
        request.getfixturevalue("emulated")
    a, b, angles = normal((2, 16, 32), (32, 128), (16, pairs))
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)

    def epilogue(acc):
        return epilogues.rotary(acc, 64, np.cos(angles), np.sin(angles), interleaved)

    heads = (a.astype(np.float64) @ b.astype(np.float64)).reshape(2, 16, 2, 64)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles[:, None])
    heads[..., first], heads[..., second] = turned.real, turned.imag
    result = jax.jit(lambda a, b: jaxnorm.flex_gemm(a, b, epilogue, backend="cuda"))(a, b)
    np.testing.assert_allclose(result, heads.reshape(result.shape), atol=2e-5)
