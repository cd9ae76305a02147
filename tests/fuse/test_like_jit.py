"""`fuse` takes what `jit` takes, and keeps what the user has asked of XLA."""

import contextlib
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata

import jaxnorm
from tests.fuse.blocks import assert_close, assert_same, fuse, gradient, kernels, norm, normal
from tests.support.meshes import make_mesh, placed

X, W, GAIN = normal(0, 16, 32), normal(1, 32, 64, scale=0.2), normal(2, 64)


def lowered(fn, *args):
    return jax.jit(fn).lower(*args).as_text()


def masked_by_vjp(mask):
    """Only its rules know the mask."""
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (function(y) + 0 * mask.astype(y.dtype), None), lambda _, g: (g * mask,))
    return function


def masked_by_jvp(mask):
    function = jax.custom_jvp(jnp.sin)
    function.defjvp(lambda y, dy: (function(*y), dy[0] * function(*y) * mask))
    return function


def masked_by_gradient(mask):
    return jax.custom_gradient(lambda y: (y * mask, lambda g: 2 * g * mask))


MASKS = {
    "constant": lambda y: jnp.arange(64) < 24,
    "of the data": lambda y: lax.stop_gradient(jnp.abs(y).mean(0)),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("masked", [masked_by_vjp, masked_by_jvp, masked_by_gradient])
def test_a_custom_rule_may_close_over_what_the_function_computes(emulated, masked, mask):
    def layer(x, w):
        y = jnp.tanh(x @ w)
        return norm(masked(MASKS[mask](y))(y), GAIN)

    assert_same(gradient, layer, X, W)
    assert emulated


@pytest.mark.parametrize(
    "around",
    [jax.vmap, jax.checkpoint, lambda fn: jax.vmap(jax.grad(lambda y: fn(y).sum()))],
    ids=["vmap", "checkpoint", "grad"],
)
@pytest.mark.parametrize("masked", [masked_by_vjp, masked_by_jvp])
def test_such_a_rule_under_other_transforms(emulated, masked, around):
    def layer(x, w):
        return around(masked(jnp.arange(64) < 24))(jnp.tanh(x @ w)) * (x @ w)

    assert_same(gradient, layer, X, W)
    assert emulated


def test_a_custom_vjp_may_take_and_give_integers(emulated):
    def layer(x, count):
        mask = jnp.arange(64) < count
        function = jax.custom_vjp(lambda y, i: (y, i + 1))
        function.defvjp(lambda y, i: ((y, i + 1), 2 * y), lambda y, g: (g[0] * y * mask, None))
        return function(x @ W, count)[0]

    assert_same(lambda fn: lambda x, count: gradient(lambda x: fn(x, count))(x), layer, X, 24)


def test_such_a_rule_gives_second_derivatives(emulated):
    def total(y):
        return masked_by_jvp(jnp.arange(64) < 24)(y).sum()

    assert_same(jax.hessian, total, GAIN.astype(jnp.float32))


@pytest.mark.parametrize(
    "scales", [lambda: [1.0, 3.0], lambda: jnp.arange(1, 4, 2)], ids=["numbers", "arrays"]
)
def test_rules_that_a_loop_defines_see_their_own_step(emulated, scales):
    def layer(y):
        for scale in list(scales()):
            function = jax.custom_jvp(lambda y: y)
            function.defjvps(lambda dy, *_: dy * scale)  # noqa: B023
            y = function(y)
        return y.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(fuse(layer)))(GAIN), 3)
    assert "pass that value as an argument" in str(jaxnorm.explain(fuse(layer), GAIN))


def scaling(read):
    function = jax.custom_jvp(lambda y: y)
    function.defjvps(lambda dy, *_: dy * read())
    return function


def set_afterwards(y, around=lambda function: function):
    scale = 3.0
    y = around(scaling(lambda: scale))(y)
    scale = 5.0
    return y


def set_in_a_loop(y):
    scale, function = 0.0, scaling(lambda: scale)
    for step in (1.0, 3.0):
        scale = step
        y = function(y)
    return y


def set_by_a_helper(y):
    def change():
        nonlocal scale
        scale = 5.0

    scale = 3.0
    y = scaling(lambda: scale)(y)
    change()
    return y


def set_as_an_item(y):
    options = {"scale": 3.0}
    y = scaling(lambda: options["scale"])(y)
    options["scale"] += 2
    return y


def set_as_an_attribute(y):
    options = types.SimpleNamespace(scale=3.0)
    y = scaling(lambda: options.scale)(y)
    options.scale = 5.0
    return y


def set_in_a_vjp(y):
    scale, function = 3.0, jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, jnp.bfloat16(scale)), lambda kept, g: (g * kept,))
    y = function(y)
    scale = 5.0
    return y


def set_after_a_jit(y):
    return set_afterwards(y, jax.jit)


@pytest.mark.parametrize(
    "layer",
    [
        *(set_afterwards, set_in_a_loop, set_by_a_helper, set_as_an_item),
        *(set_as_an_attribute, set_in_a_vjp, set_after_a_jit),
    ],
)
def test_a_rule_sees_a_number_as_it_was_during_its_call(emulated, layer):
    for function in (layer, fuse(layer)):
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda y, f=function: f(y).sum()))(GAIN), 3)


def test_a_number_that_is_set_before_the_call_or_outside_stops_no_fusion(emulated):
    def layer(x):
        scale = 1.0
        scale *= 3
        return scaling(lambda: scale * outer)(jnp.tanh(x @ W))

    for step in (1.0, 2.0):
        outer = step
        assert "flex_gemm" in kernels(gradient(fuse(layer)), X)


def test_rules_that_tell_each_other_by_nonlocal_stop_no_fusion(emulated):
    """Flax's `custom_vjp` does so."""

    def layer(x):
        def forward(y):
            nonlocal dtype
            dtype = y.dtype
            return y, None

        dtype, function = None, jax.custom_vjp(lambda y: y)
        function.defvjp(forward, lambda _, g: (g.astype(dtype),))
        return function(jnp.tanh(x @ W))

    assert "flex_gemm" in kernels(gradient(fuse(layer)), X)


def test_arguments_are_copied_as_under_jit_and_keep_their_order(emulated):
    def layer(batch, repeats):
        first, second = batch.values()
        batch["y"] = jnp.tanh(first @ second)
        return jnp.tile(batch["y"], repeats)

    batch = {"x": X, "w": W}
    assert_close(fuse(layer)(batch, np.int32(2)), jnp.tile(jnp.tanh(X @ W), 2))
    assert list(batch) == ["x", "w"] and emulated


def test_compiler_options_are_kept(emulated):
    def jitted(options):
        return jax.jit(lambda x, w, n: jnp.tanh(x @ w) * n, static_argnums=2, compiler_options=options)

    assert_close(fuse(jitted({"xla_embed_ir_in_executable": True}))(X, W, 2), jnp.tanh(X @ W) * 2)
    assert emulated
    with pytest.raises(Exception, match="no_such_option"):
        fuse(jitted({"no_such_option": True}))(X, W, 2)


def tagged_operations(fn, *args):
    lines = (line for line in lowered(fn, *args).splitlines() if 'tag = "here"' in line)
    return sorted(re.search(r"= (\S+)", line)[1] for line in lines)


@pytest.mark.parametrize("place", ["first", "epilogue", "product", "value", "call"])
def test_metadata_stays_where_it_was_put(emulated, place):
    def scope(name):
        return set_xla_metadata(tag="here") if place == name else contextlib.nullcontext()

    def layer(x, w):
        with scope("first"):
            x = lax.neg(x)
        with scope("product"):
            y = x @ w
        with scope("epilogue"):
            y = lax.tanh(y)
        y = set_xla_metadata(y, tag="here") if place == "value" else y
        with scope("call"):
            y = jax.jit(lax.sin)(y)
        return jax.nn.sigmoid(y @ w.T)

    assert tagged_operations(fuse(layer), X, W) == tagged_operations(layer, X, W) != []
    assert emulated
    assert_same(gradient, layer, X, W)


def test_metadata_around_fuse_leaves_the_kernels(emulated):
    def layer(x, w):
        with set_xla_metadata(tag="here"):
            return fuse(jax.checkpoint(lambda x, w: norm(jnp.tanh(x @ w) @ w.T, GAIN[:32])))(x, w)

    assert kernels(layer, X, W) == ["flex_gemm", "flex_gemm"]
    assert tagged_operations(layer, X, W) and emulated


def test_a_barrier_keeps_its_operands_tied(emulated):
    def layer(x, w, other):
        y, other = lax.optimization_barrier((jnp.tanh(x @ w), other))
        return jnp.exp(y), other

    (barrier,) = re.findall(r"optimization_barrier.*tensor<3xf32>", lowered(fuse(layer), X, W, jnp.ones(3)))
    assert "16x64xbf16" in barrier and emulated


@pytest.mark.parametrize("step", ["rsqrt", "tanh", "exp"])
def test_accuracy_is_kept(emulated, step):
    def apply(name, x):
        return getattr(lax, name)(x, accuracy=lax.AccuracyMode.HIGHEST if name == step else None)

    def layer(x, w):
        h = apply("tanh", 2 * (x @ w)).astype(jnp.float32)
        return apply("exp", h * apply("rsqrt", (h * h).mean(-1, keepdims=True) + 1e-6))

    assert re.search(f"stablehlo.{step}.*HIGHEST", lowered(fuse(layer), X, W)) and emulated
    assert "accuracy=" in str(jaxnorm.explain(fuse(layer), X, W))


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="this JAX has no inlining by XLA")
def test_a_jit_that_xla_is_to_inline_stays_a_call(emulated):
    def layer(x, w):
        return jax.jit(lambda x: jnp.tanh(x @ w), inline=jax.Inline.XLA_LATE)(x) + 1

    assert 'inlineable = "xla_late"' in lowered(fuse(layer), X, W) and emulated


def test_work_for_the_host_is_left_alone(emulated):
    spaces = {} if jax.__version_info__ < (0, 11) else {"out_memory_spaces": jax.memory.Space.Device}

    def layer(x, w):
        on_host = compute_on(compute_type="device_host", **spaces)(jax.jit(lambda x: norm(x @ w, GAIN)))
        return jnp.tanh(on_host(x) @ w.T)

    assert lowered(fuse(layer), X, W).count('"host"') == lowered(layer, X, W).count('"host"') > 0
    assert kernels(fuse(layer), X, W) == ["flex_gemm"]
    assert "compute_on" in str(jaxnorm.explain(fuse(layer), X, W))


@pytest.mark.usefixtures("emulated")
def test_strict_promotion_on_a_mesh():
    def fn(x, gain):
        h = x.astype(jnp.float32)
        return h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * gain.astype(jnp.float32)

    mesh = make_mesh("explicit", (2, 1))
    args = placed(mesh, (W, GAIN), (jax.P("a"), jax.P()))
    with jax.numpy_dtype_promotion("strict"), jax.set_mesh(mesh):
        assert len(kernels(gradient(fuse(fn)), *args)) == 2
        assert_same(gradient, fn, *args)
