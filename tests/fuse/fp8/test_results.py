"""What `fuse(..., fp8=True)` computes, alone and under transforms, on emulated and real kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
import jaxnorm.flax.nnx
from tests.fuse.blocks import assert_close, block, gradient, norm, scanned
from tests.fuse.fp8.layers import ROUNDING, WIDTH, block_arguments, drawn, gemms, in_fp8, linear_passes


def rounded(matrix, block_rows):
    """In float64, with a power of two as the scale of each `block_rows` x 128."""
    matrix = np.array(matrix, np.float64)
    for row in range(0, len(matrix), block_rows):
        for column in range(0, matrix.shape[1], 128):
            part = matrix[row : row + block_rows, column : column + 128]
            scale = 2 ** np.ceil(np.log2(max(np.abs(part).max(), 1e-30) / 448))
            part[...] = (part / scale).astype(jnp.float8_e4m3fn).astype(np.float64) * scale
    return matrix


@pytest.mark.parametrize(("tokens", "k", "n"), [((2, 128), 256, 128), ((3, 37), 200, 136)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_all_three_gemms_follow_the_recipe(either_kernels, tokens, k, n, is_transposed):
    x, weight, dy = drawn(*tokens, k), drawn(k, n), drawn(*tokens, n)
    linear = (lambda x, weight: x @ weight.T) if is_transposed else jnp.matmul
    passes, stored = functools.partial(linear_passes, linear=linear), weight.T if is_transposed else weight
    y, dx, dweight = jax.jit(passes)(x, stored, dy)
    assert gemms(passes, x, stored, dy) == [True] * 3

    x, dy = x.reshape(-1, k), dy.reshape(-1, n)
    products = [(x, weight.T), (dy, weight), (x.T, dy.T)]
    found = [y.reshape(-1, n), dx.reshape(-1, k), dweight.T if is_transposed else dweight]
    assert_close(found, [(rounded(a, 1) @ rounded(b, 128).T).astype(x.dtype) for a, b in products], 0.003)


def test_gradients_do_not_depend_on_the_scale_of_the_loss(either_kernels):
    x, weight, dy = drawn(128, 256), drawn(256, 128), drawn(128, 128)
    _, *expected = jax.jit(linear_passes)(x, weight, dy)
    for scale in (2.0**-60, 2.0**30):
        _, *found = jax.jit(linear_passes)(x, weight, dy * scale)
        jax.tree.map(np.testing.assert_array_equal, [array / scale for array in found], expected)


def test_an_outlier_channel_spoils_only_its_own_group(either_kernels):
    x, weight, dy = drawn(128, 256), drawn(256, 128).at[:128].set(0), drawn(128, 128)
    clean, spoiled = (jax.jit(linear_passes)(own, weight, dy) for own in (x, x.at[:, 5].mul(2.0**20)))
    np.testing.assert_array_equal(spoiled[0], clean[0])
    np.testing.assert_array_equal(np.delete(spoiled[2], 5, 0), np.delete(clean[2], 5, 0))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows(either_kernels, bad):
    arrays = [drawn(128, 256), drawn(256, 128), drawn(128, 128)]
    for i in range(3):
        spoiled = [*arrays[:i], arrays[i].at[3, 7].set(bad), *arrays[i + 1 :]]
        y, pullback = jax.vjp(jnp.matmul, *spoiled[:2])
        for ours, plain in zip(jax.jit(linear_passes)(*spoiled), (y, *pullback(spoiled[2])), strict=True):
            assert not (jnp.isfinite(ours) & ~jnp.isfinite(plain)).any()


def checkpointed(policy):
    return lambda fn: jax.checkpoint(fn, policy=policy)


@pytest.mark.parametrize(
    ("transform", "layers", "count"),
    [
        (lambda fn: fn, (), 7),
        (scanned, (2,), 7),
        (lambda fn: scanned(jax.checkpoint(fn)), (2,), 8),
        (checkpointed(jax.checkpoint_policies.dots_saveable), (), 7),
        (lambda fn: jax.vmap(fn, (None, 0)), (), 7),
    ],
    ids=["alone", "scan", "scan of checkpoint", "policy", "vmap"],
)
def test_a_block_keeps_its_fusions(either_kernels, transform, layers, count):
    """Gate and up are one GEMM, and so is the sum of their inputs' gradients."""
    model, args = transform(block), block_arguments(*layers)
    assert gemms(gradient(in_fp8(model)), *args) == [True] * count
    assert_close(jax.jit(gradient(in_fp8(model)))(*args), jax.jit(gradient(model))(*args), ROUNDING)


def test_an_adapter_stays_in_16_bits_within_the_same_gemm(either_kernels):
    def layer(x, weight, down, up):
        return jnp.tanh(x @ weight + (x @ down) @ up)

    args = drawn(256, 128), drawn(128, 128, scale=0.08), drawn(128, 16, scale=0.1), drawn(16, 128, scale=0.1)
    assert any("K = 128 in FP8 + 16" in call.sizes for call in jaxnorm.explain(in_fp8(layer), *args))
    assert_close(jax.jit(gradient(in_fp8(layer)))(*args), jax.jit(gradient(layer))(*args), ROUNDING)


def test_the_fused_loss_stays(narrow):
    def loss(weights, x, head):
        logits = jnp.float32(norm(block(weights, x), weights["weight"]) @ head)
        return -jax.nn.log_softmax(logits)[..., np.arange(64), np.arange(64)].mean()

    def labelled(weights, x, head):
        logits = jnp.float32(block(weights, x) @ head)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.zeros((2, 64, 1), int), -1).mean()

    args = *block_arguments(), drawn(WIDTH, WIDTH)
    assert gemms(in_fp8(loss), *args) == [True, True, False]
    assert "linear_cross_entropy" in [call.operation for call in jaxnorm.explain(in_fp8(labelled), *args)]


def test_nnx_takes_it_too(narrow):
    layer = nnx.Linear(128, 128, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    fused = jaxnorm.flax.nnx.fuse(backend="cuda", fp8=True)(layer)
    assert_close(fused(drawn(128, 128)), layer(drawn(128, 128)), ROUNDING)
    assert [call.is_scaled for call in narrow] == [True]


def test_forward_mode_works_and_a_second_derivative_raises(narrow):
    args = drawn(128, 256), drawn(256, 128)
    ours, plain = (
        jax.jit(functools.partial(jax.jvp, fn))(args, args) for fn in (in_fp8(jnp.matmul), jnp.matmul)
    )
    assert_close(ours, plain, ROUNDING)
    first = jax.grad(lambda weight: jnp.square(in_fp8(jnp.matmul)(args[0], weight)).sum())
    with pytest.raises(NotImplementedError, match="Leave out fp8=True for second derivatives"):
        jax.grad(lambda weight: first(weight).sum())(args[1])


def test_gradients_of_each_example(narrow):
    def each(fn):
        return jax.jit(jax.vmap(gradient(fn), (0, None)))(drawn(2, 128, 256), drawn(256, 128, scale=0.03))

    assert_close(each(in_fp8(jnp.matmul)), each(jnp.matmul), ROUNDING)
