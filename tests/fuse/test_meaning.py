"""What `fuse` must keep as it was written, and what it does with bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.fuse.blocks import arguments, assert_close, assert_same, block, fuse, gradient, kernels, normal

NORMS_ALONE = ["rms_norm", "fused_rms_norm_backward"]
X, W, BIAS = normal(0, 16, 32), normal(1, 32, 64, scale=0.2), normal(2, 64)


def test_a_custom_vjp_and_stop_gradient_keep_their_derivatives(emulated):
    @jax.custom_vjp
    def clipped(x):
        return jnp.tanh(x)

    clipped.defvjp(lambda x: (clipped(x), None), lambda _, g: (jnp.clip(g, 0.6, 0.7),))

    def layer(x, w):
        z = x @ w
        return clipped(z) * jax.lax.stop_gradient(jnp.abs(z))

    assert_same(gradient, layer, X, W)
    assert emulated


def test_the_gradient_of_a_maximum_finds_its_argument(emulated):
    def layer(x, w, bias):
        z = (x @ w + bias) * 0.7
        return jnp.maximum(z, 0) + jnp.repeat(z.reshape(16, 8, 8).max(-1), 8, -1)

    assert_same(gradient, layer, X, W, BIAS)
    assert emulated


def test_a_maximum_is_found_again_by_comparison(emulated):
    def layer(x, w, bias):
        z = jnp.tanh(x @ w + bias).reshape(16, 8, 8)
        top = z.max(-1, keepdims=True)
        return top, z >= top

    assert jax.jit(fuse(layer))(X, W, BIAS)[1].any(-1).all() and emulated


def test_rounding_on_purpose_stays(emulated):
    def layer(x, w):
        return (x @ w).astype(jnp.float8_e4m3fn).astype(jnp.float32) * 2

    y = jax.jit(fuse(layer))(X, W)
    assert emulated
    np.testing.assert_array_equal(y, y.astype(jnp.float8_e4m3fn).astype(jnp.float32))


def test_random_bits_are_the_same(emulated):
    def layer(x, w):
        return jnp.where(jax.random.bernoulli(jax.random.key(3), 0.5, (16, 64)), jnp.exp(x @ w), 0)

    assert_same(gradient, layer, X, W)
    np.testing.assert_array_equal(jax.jit(fuse(layer))(X, W) == 0, jax.jit(layer)(X, W) == 0)
    assert {matrix.dtype for matrix in emulated[0].program.operands} == {"bool"}


def test_effects_run_once_and_in_order(emulated):
    seen = []

    def layer(x, w):
        total = jax.new_ref(jnp.float32(0))
        for i in range(2):
            jax.debug.callback(lambda i=i: seen.append(i), ordered=True)
            total[...] += jnp.exp(x @ w).astype(jnp.float32).mean()
        return total[...]

    actual = jax.jit(gradient(fuse(layer)))(X, W)
    jax.effects_barrier()
    assert seen == [0, 1] and emulated
    assert_close(actual, jax.jit(gradient(layer))(X, W))


def test_a_sharding_constraint_moves_to_the_results_of_the_kernel(emulated):
    def layer(x, w):
        return jax.nn.gelu(jax.lax.with_sharding_constraint(x @ w, P(None, "model")))

    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        y = jax.jit(fuse(layer))(np.asarray(X), np.asarray(W))
    assert y.sharding.spec == P(None, "model") and emulated
    assert_close(y, jax.nn.gelu(X @ W))


def test_a_named_algorithm_is_left_alone(emulated):
    def layer(x, w):
        return jnp.tanh(jnp.dot(x, w, precision="BF16_BF16_F32"))

    (call,) = jaxnorm.explain(fuse(layer), X, W)
    assert (call.operation, call.backend) == ("dot_general", "reference") and "algorithm" in call.reason
    assert "test_meaning.py" in call.source


def test_any_arguments_and_results(emulated):
    @jaxnorm.fuse(backend="cuda")
    def layer(x, *, weights, activation, repeats):
        """Its own docstring."""
        return {"y": getattr(jax.nn, activation)(x @ weights["w"]) * len(range(repeats)), "name": activation}

    result = layer(X, weights={"w": W}, activation="relu", repeats=2)
    assert result["name"] == "relu" and layer.__doc__ == "Its own docstring."
    assert_close(result["y"], jax.nn.relu(X @ W) * 2)


def test_results_without_derivatives_and_fuse_within_fuse(emulated):
    def layer(x, w, key, unused):
        y = jnp.tanh(x @ w)
        return (y @ w.T).astype(jnp.float32).sum(), (y.argmax(-1), jax.random.fold_in(key, 1), x)

    def gradients(fn):
        return jax.jit(jax.grad(fn, (0, 1, 3), has_aux=True))(X, W, jax.random.key(0), 1.0)[0]

    assert_close(gradients(fuse(fuse(layer))), gradients(layer))
    assert emulated


def test_in_float32_only_the_norms_fuse(emulated):
    assert kernels(gradient(fuse(block)), *arguments(dtype=jnp.float32)) == NORMS_ALONE


def test_without_the_gemm_kernel_the_norms_still_fuse(emulated, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_80")
    assert kernels(gradient(fuse(block)), *arguments()) == NORMS_ALONE


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_without_kernels_the_program_is_unchanged(backend):
    def text(fn):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(gradient(fn)).lower(*arguments()).as_text()

    if backend == "auto" and jax.default_backend() != "cpu":
        pytest.skip("this process has kernels")
    assert text(jaxnorm.fuse(block, backend)) == text(block)


def test_bad_input():
    with pytest.raises(TypeError, match=r"fuse takes a function.*Write fuse\(fn\)"):
        jaxnorm.fuse(X)
    with pytest.raises(ValueError, match="backend must be one of"):
        jaxnorm.fuse(block, "cdua")
    with pytest.raises(jaxnorm.BackendError, match="cuda"):
        jax.jit(fuse(block)).trace(*arguments()).lower(lowering_platforms=("cpu",))
