"""Which GEMMs `fuse(..., fp8=True)` leaves in 16 bits, and how it says so."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
import jaxnorm.flax.nnx
from tests.fuse.blocks import block, gradient
from tests.fuse.fp8.layers import (
    WIDTH,
    block_arguments,
    drawn,
    gemms,
    in_fp8,
    preset_product,
)

LEFT_OUT = {
    "highest": lambda x, w: jnp.dot(x, w[:, :512], precision="highest"),
    "under 512": lambda x, w: x @ w[:, :256],
    "as a head does": lambda x, w: x @ w,
    "softmax or a ranking": lambda x, w: jax.nn.softmax(x @ w[:, :512]),
    "a router": lambda x, w: jax.lax.top_k(jax.nn.sigmoid(x @ w[:, :512]), 2),
    "as in attention": lambda x, w: jnp.dot(x, x, precision="highest") @ jnp.dot(w, w.T, precision="highest"),
    "two bfloat16": lambda x, w: jnp.float32(x) @ jnp.float32(w[:, :512]),
}


@pytest.mark.parametrize("reason", LEFT_OUT)
def test_what_stays_in_16_bits(emulated, reason):
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((512, 512), (512, 1024)))
    calls = jaxnorm.explain(in_fp8(LEFT_OUT[reason]), *args)
    assert not any("FP8" in call.sizes for call in calls)
    assert any(call.operation == "fp8" and reason in call.reason for call in calls)


@jax.custom_jvp
def own_softmax(z):
    return jnp.exp(z) / jnp.where(z > -9, jnp.exp(z), 0).sum(-1, keepdims=True)


own_softmax.defjvp(lambda primals, tangents: jax.jvp(own_softmax.fun, primals, tangents))

HIDDEN_ROLES = {
    "a softmax in a rule": lambda x, w: own_softmax(x @ w),
    "a loss in a checkpoint": lambda x, w: jax.checkpoint(jax.nn.logsumexp)(x @ w),
    "a rule before a ranking": lambda x, w: jax.lax.top_k(jax.nn.relu(x @ w), 2),
    "attention's values": lambda x, w: jax.nn.softmax(x) @ w,
    "a head's gradient": jax.grad(lambda x, w: jax.nn.logsumexp(x @ w, -1).sum()),
    "a head in an inner fuse": lambda x, w: jax.nn.softmax(in_fp8(jnp.matmul)(x, w)),
    "a head on the left": lambda x, w: jax.vmap(lambda row: jnp.tile(w, (2, 1)) @ row)(x),
    "an adapter on the left": lambda x, w: jax.vmap(lambda row: w[:8] @ row)(x),
}


@pytest.mark.parametrize("name", HIDDEN_ROLES)
def test_heads_attention_and_routers_are_found_in_any_spelling(narrow, name):
    if "checkpoint" in name and jax.config.values.get("jax_remat3"):
        pytest.skip("such a checkpoint ends the region, and fuse looks no further")
    square = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)
    assert set(gemms(in_fp8(HIDDEN_ROLES[name]), square, square)) == {False}


def test_a_softmax_in_a_checkpoint_keeps_no_earlier_layer_out(narrow):
    def model(x, weight):
        return jax.checkpoint(lambda h: h + jax.nn.softmax(h @ weight[:, :8]) @ weight[:8])(x @ weight)

    assert gemms(in_fp8(model), drawn(128, 128), drawn(128, 128)).count(True) == 1


def test_a_norm_that_is_folded_into_the_head_keeps_no_earlier_layer_out(narrow):
    def model(x, weight):
        stream = x @ weight
        return jax.nn.softmax(stream @ weight * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True)))

    assert sorted(gemms(in_fp8(model), drawn(128, 128), drawn(128, 128))) == [False, True]


def test_a_preset_stays_as_it_is_where_fp8_does_not_pay(emulated):
    square = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    plain = jax.jit(gradient(jaxnorm.fuse(preset_product))).lower(square, square).as_text()
    with pytest.warns(UserWarning, match="so small"):
        ours = jax.jit(gradient(jaxnorm.fuse(preset_product, fp8=True))).lower(square, square).as_text()
    assert ours == plain


@pytest.mark.parametrize(("tokens", "width", "expected"), [(8192, 4096, 3), (256, 4096, 0), (16384, 1024, 0)])
def test_auto_takes_fp8_only_where_it_pays(emulated, tokens, width, expected):
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((tokens, width), (width, width)))
    assert sum(gemms(gradient(jaxnorm.fuse(jnp.matmul, fp8=True)), *args)) == expected


def test_nothing_is_rounded_without_the_permission(narrow):
    def outer(x, weight):
        return jaxnorm.fuse(jnp.matmul, "cuda", fp8=True)(x @ weight, weight)

    args = drawn(128, 128), drawn(128, 128)
    assert not any(gemms(gradient(jaxnorm.fuse(block, "cuda")), *block_arguments()))
    assert sorted(gemms(gradient(jaxnorm.fuse(outer, "cuda")), *args)) == [False] * 3 + [True] * 3


def test_it_warns_once_if_no_gemm_is_in_fp8(emulated):
    small, large = (jax.ShapeDtypeStruct((size, size), jnp.bfloat16) for size in (1024, 4096))
    fused = jaxnorm.fuse(jnp.matmul, fp8=True)
    with pytest.warns(UserWarning, match="runs no GEMM in FP8.*so small"):
        jax.eval_shape(fused, small, small)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda a, b: fused(a, b), small, small)
        jax.eval_shape(jaxnorm.fuse(jnp.matmul, fp8=True), large, large)
        jax.eval_shape(jax.vmap(jaxnorm.fuse(jnp.matmul, fp8=True), (0, None)), large, large)


def test_it_warns_if_the_function_stays_unfused(emulated):
    def layers(x):
        for scale in (1, 2):
            scaled = jax.custom_jvp(lambda y: y)
            scaled.defjvps(lambda tangent, *_: tangent * scale)  # noqa: B023
            x = scaled(x @ jnp.ones_like(x))
        return x

    with pytest.warns(UserWarning, match="runs no GEMM in FP8.*custom"):
        jax.eval_shape(jaxnorm.fuse(layers, fp8=True), jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16))


def test_another_gpu_says_why(emulated, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_80")
    large = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    with pytest.warns(UserWarning, match="for Hopper"):
        jax.eval_shape(jaxnorm.fuse(jnp.matmul, fp8=True), large, large)


@pytest.mark.parametrize("fuse", [jaxnorm.fuse, jaxnorm.flax.nnx.fuse])
@pytest.mark.parametrize("value", [1, "e4m3", None, jaxnorm.Fp8()])
def test_the_permission_is_a_bool(fuse, value):
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        fuse(jnp.matmul, fp8=value)
