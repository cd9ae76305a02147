"""Where `fuse(..., fp8=True)` casts each array, how often, and what the backward pass keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
import jaxnorm.flax.nnx
from jaxnorm.core.calls import equations
from jaxnorm.core.op import calls_op
from jaxnorm.core.planning import Target
from jaxnorm.jax_internals import SCANS, bodies
from jaxnorm.ops.cast import Cast
from tests.fuse.blocks import assert_close, block, gradient, norm, normal
from tests.fuse.fp8.layers import (
    ROUNDING,
    block_arguments,
    drawn,
    gemms,
    in_fp8,
    preset_product,
)


def test_each_array_is_cast_once_and_kept_in_fp8(narrow):
    args = block_arguments(tokens=(9, 128))
    calls = jaxnorm.explain(gradient(in_fp8(block)), *args)
    casts = [call for call in calls if "quantize" in call.operation]
    assert [call.sizes for call in casts] == ["as it is and transposed"] * len(casts)
    assert sorted(call.shape for call in casts if 1152 not in call.shape) == [(128, 256)] * 2 + [(256, 128)]

    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(in_fp8(block), *args)[1], *args))
    large = sorted((str(array.dtype), array.size // 1152) for array in kept if array.size % (1152 * 128) == 0)
    assert large == [
        ("bfloat16", 128),
        *[("bfloat16", 256)] * 2,
        ("float8_e4m3fn", 128),
        ("float8_e4m3fn", 256),
    ]


@pytest.mark.parametrize(
    ("tokens", "dtype", "copies"), [(8192, jnp.bfloat16, 1), (32768, jnp.bfloat16, 3), (8192, jnp.float32, 3)]
)
def test_the_backward_pass_keeps_less_than_without_fp8(narrow, tokens, dtype, copies):
    """Copies of gate and up would take what FP8 saves on few tokens, so those weights are cast again."""

    def mlp(x, *weights):
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        y = norm(x, 1)
        return (jax.nn.silu(y @ gate) * (y @ up)) @ down

    def kept(fused):
        jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fused, *args)[1])(x, *weights).jaxpr
        return [var.aval for var in set(jaxpr.outvars) - set(jaxpr.invars)]

    x = jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16)
    weights = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(4096, 7168)] * 2 + [(7168, 4096)]]
    ours, plain = kept(in_fp8(mlp)), kept(jaxnorm.fuse(mlp, "cuda"))
    assert sum(array.size == 4096 * 7168 for array in ours) == copies
    assert sum(a.size * a.dtype.itemsize for a in ours) < sum(a.size * a.dtype.itemsize for a in plain)


def in_chunks(layer, **options):
    def model(weights, x):
        def step(total, chunk):
            y = layer(weights, chunk)
            return total / 2 + y, y

        return jax.lax.scan(step, jnp.zeros_like(x[0]), x, **options)

    return model


def weight_casts(eqns):
    return sum(calls_op(eqn, Cast) and 384 not in eqn.invars[0].aval.shape for eqn in eqns)


def accumulated(layer):
    """The loop is around the derivative."""
    return lambda weights, x: jax.lax.map(functools.partial(gradient(layer), weights), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fuse: fuse(in_chunks(block, reverse=True)),
        lambda fuse: gradient(fuse(in_chunks(jax.checkpoint(block)))),
        lambda fuse: jaxnorm.fuse(accumulated(fuse(block)), "cuda"),
    ],
    ids=["forward", "checkpoint", "accumulated"],
)
def test_a_weight_that_a_loop_does_not_change_is_cast_before_it(narrow, transform):
    if jax.config.values.get("jax_remat3"):
        pytest.skip("such a checkpoint ends the region, so fuse does not see the loop")
    args = block_arguments(tokens=(2, 384))
    traced = jax.jit(transform(in_fp8)).trace(*args)
    eqns = [eqn for eqn, _ in equations(traced.jaxpr.jaxpr, Target("cpu"))]
    looped = [own for eqn in eqns if eqn in SCANS for own, _ in equations(bodies(eqn)[0], Target("cpu"))]
    assert weight_casts(eqns) >= 3 and not weight_casts(looped)
    assert_close(traced.lower().compile()(*args), jax.jit(transform(lambda fn: fn))(*args), ROUNDING)


def test_a_float32_parameter_is_cast_in_one_pass(narrow):
    def layer(x, weight):
        return x @ weight.astype(x.dtype)

    args = drawn(384, 256), normal(0, 256, 128, dtype=jnp.float32)
    calls = jaxnorm.explain(gradient(in_fp8(layer)), *args)
    assert [call.dtype for call in calls if call.shape == (256, 128)] == ["float32"]
    narrowed = jax.jit(in_fp8(layer))(args[0], args[1].astype(jnp.bfloat16))
    np.testing.assert_array_equal(jax.jit(in_fp8(layer))(*args), narrowed)


def wide_product(x, weight):
    return jnp.dot(x, weight, preferred_element_type=jnp.float32)


@pytest.mark.parametrize("linear", [wide_product, preset_product])
def test_a_float32_product_has_kernels_for_all_its_casts(narrow, linear):
    args = drawn(128, 256), drawn(256, 128, scale=0.03)
    assert gemms(gradient(in_fp8(linear)), *args) == [True] * 3
    assert {call.backend for call in jaxnorm.explain(gradient(in_fp8(linear)), *args)} == {"cuda"}
    assert_close(jax.jit(gradient(in_fp8(linear)))(*args), jax.jit(gradient(wide_product))(*args), ROUNDING)


def packed_mlp(x, gate_up, down):
    gate, up = jnp.split(x @ gate_up, 2, -1)
    return (jax.nn.silu(gate) * up) @ down


def side_by_side(x, up, down):
    return jnp.concatenate([x, jax.nn.gelu(x @ up[:, :128])], -1) @ jnp.tile(down, (2, 1))


def attention(x, weight, out):
    """The cotangents of its heads come with the tokens last."""
    heads = jnp.einsum("btd,dhk->bthk", x.reshape(2, 64, 128), weight.reshape(128, 2, 128))
    return nnx.dot_product_attention(jnp.ones_like(heads), jnp.ones_like(heads), heads).sum(2) @ out


@pytest.mark.parametrize("layer", [packed_mlp, side_by_side, attention])
def test_no_factor_is_dequantized(narrow, layer):
    calls = jaxnorm.explain(gradient(in_fp8(layer)), drawn(128, 128), drawn(128, 256), drawn(128, 128))
    operations = {call.operation for call in calls}
    assert "quantize" in operations and "dequantize" not in operations


def rotated(x, weight):
    first, second = jnp.split((x @ weight).reshape(len(x), -1, 128), 2, -1)
    return jnp.concatenate([-second, first], -1)


@pytest.mark.parametrize(
    ("layer", "tokens", "weights"),
    [(rotated, 16384, [(4096, 4096)]), (packed_mlp, 8192, [(4096, 12288), (6144, 4096)])],
)
def test_a_weight_that_stays_whole_is_cast_once(narrow, layer, tokens, weights):
    def mixed(x, *weights):
        return layer(x, *(weight.astype(x.dtype) for weight in weights))

    x = jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16)
    wide = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in weights)
    calls = jaxnorm.explain(gradient(jaxnorm.fuse(mixed, fp8=True)), x, *wide)
    assert [call.sizes for call in calls if call.shape == weights[0]] == ["as it is and transposed"]
    assert "dequantize" not in [call.operation for call in calls]


def test_an_epilogue_writes_the_activation_in_fp8_alone(narrow):
    jax.jit(gradient(in_fp8(block))).lower(*block_arguments(tokens=(3, 128)))
    forms = [sorted(bool(matrix.cast) for matrix in call.program.results) for call in narrow]
    assert forms[0] == [False, False, True]  # gate, up and the activation
    assert [True, True] in forms  # their cotangents
