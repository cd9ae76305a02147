"""Hand-written norms become jaxnorm's, and what is only nearly a norm keeps its meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxnorm.fusion.trace.recognise.walk import Walk
from tests.fuse import norm_spellings as spellings
from tests.fuse.norm_spellings import rstd
from tests.fuse.recognised import Recognised, assert_same, count_matched_and_same


def arguments(shape=(6, 6, 6), dtype=jnp.float32):
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(0.5, 1, s) for s in (shape, shape[-1:], shape[-1:]))
    return jnp.asarray(x, dtype), jnp.asarray(w, jnp.float32), jnp.asarray(b, jnp.float32)


def assert_is_one_norm(function, name, *inputs, tolerance=2e-5):
    recognised = Recognised(function, *inputs)
    assert (recognised.names, recognised.misses, recognised.left) == ([name], [], [])
    assert_same(recognised, function, *inputs, tolerance=tolerance)


@pytest.mark.parametrize("name", [*spellings.RMS_NORMS, *spellings.LAYER_NORMS])
def test_a_spelling_becomes_one_norm(name):
    function = (spellings.RMS_NORMS | spellings.LAYER_NORMS)[name]
    assert_is_one_norm(function, "rms_norm" if name in spellings.RMS_NORMS else "layer_norm", *arguments())


def nnx_layer(layer, **options):
    def apply(x, w, b):
        module = layer(x.shape[-1], dtype=x.dtype, rngs=nnx.Rngs(0), **options)
        module.scale[...] = w
        return module(x)

    return apply


def linen_layer(layer, **options):
    return lambda x, w, b: layer(dtype=x.dtype, **options).apply({"params": {"scale": w, "bias": b}}, x)


def equinox_layer(name):
    def apply(x, w, b):
        equinox = pytest.importorskip("equinox")
        layer = getattr(equinox.nn, name)
        return jax.vmap(jax.vmap(equinox.tree_at(lambda m: (m.weight, m.bias), layer(x.shape[-1]), (w, b))))(
            x
        )

    return apply


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (nnx_layer(nnx.RMSNorm), "rms_norm"),
        (nnx_layer(nnx.LayerNorm, use_bias=False), "layer_norm"),
        (linen_layer(linen.RMSNorm), "rms_norm"),
        (linen_layer(linen.LayerNorm), "layer_norm"),
        (linen_layer(linen.LayerNorm, use_fast_variance=False), "layer_norm"),
        (equinox_layer("RMSNorm"), "rms_norm"),
        (equinox_layer("LayerNorm"), "layer_norm"),
    ],
)
def test_a_library_layer_becomes_one_norm(function, name):
    assert_is_one_norm(function, name, *arguments((2, 3, 24), jnp.bfloat16), tolerance=2e-2)


@pytest.mark.parametrize("name", spellings.NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    function, reason = spellings.NEAR_MISSES[name]
    recognised = Recognised(function, *arguments())
    assert not recognised.matches
    assert [reason in miss.reason for miss in recognised.misses] == [True], recognised.misses


@pytest.mark.parametrize("seed", range(8))
def test_a_random_spelling_becomes_one_norm(seed):
    function, center = spellings.random_norm(seed)
    name = "layer_norm" if center else "rms_norm"
    assert_is_one_norm(function, name, *arguments((2, 1 + seed % 2, 24)))
    assert Recognised(function, *arguments((2, 3, 32), jnp.bfloat16)).names == [name]


def test_mutated_spellings_keep_their_meaning():
    functions = [spellings.random_norm(seed, mutate=True)[0] for seed in range(20)]
    assert 0 < count_matched_and_same(functions, *arguments()) < len(functions)


def test_the_norm_reads_and_writes_the_narrow_dtype():
    def function(x, w, b):
        return spellings.cast_before_weight(x, w, b).astype(jnp.float32)

    recognised = Recognised(function, *arguments(dtype=jnp.bfloat16))
    (match,) = recognised.matches
    assert match.invars == tuple(recognised.jaxpr.invars[:2])
    assert match.outvars[0].aval.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("after", "left"),
    [
        (lambda y, w: checkpoint_name(y, "normalised") * w, "name"),
        (lambda y, w: lax.stop_gradient(y) * w, "stop_gradient"),
        (lambda y, w: y * w[:, None], "mul"),
        (lambda y, w: (y * w, y), "mul"),
    ],
)
def test_a_norm_ends_before_a_step_that_must_stay(after, left):
    def function(x, w, b):
        return after(x * rstd(x), w)

    recognised = Recognised(function, *arguments())
    assert recognised.names == ["rms_norm"] and left in recognised.left
    assert_same(recognised, function, *arguments())


def test_a_weight_for_each_head_joins_the_norm():
    x, w = arguments((32, 2, 8))[0], arguments((2, 8))[0]
    assert_is_one_norm(lambda x, w: x * rstd(x) * w, "rms_norm", x, w)


def test_norms_that_feed_each_other_are_all_found():
    def function(x, w, b):
        y = spellings.zero_centred_weight(spellings.cast_before_weight(x, w, b), w, b)
        return y, spellings.weight_first(x, w, b)

    recognised = Recognised(function, *arguments())
    assert (recognised.names, recognised.left) == (["rms_norm"] * 3, [])
    assert_same(recognised, function, *arguments())


def test_float64_is_left_alone():
    def function(x):
        wide = x.astype(jnp.float64)
        return (wide * rstd(wide)).astype(x.dtype)

    with jax.enable_x64():
        recognised = Recognised(function, arguments()[0])
    assert not recognised.matches and "float64" in recognised.misses[0].reason


def test_other_square_roots_are_not_reported():
    def function(x, w, b):
        return x / jnp.sqrt(jnp.sum(x * x)), w / (jnp.sqrt(b * b) + 1), x / jnp.sqrt(x.sum(-1, keepdims=True))

    recognised = Recognised(function, *arguments())
    assert (recognised.matches, recognised.misses) == ([], [])


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_on_a_mesh_the_result_keeps_its_type(mode):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    x, w, b = arguments((2, 4, 8))
    function = spellings.weight_by_einsum
    with jax.set_mesh(mesh):
        if mode == "explicit":
            inputs = jax.device_put((x, w, b), (jax.P("data", None, "model"), jax.P("model"), jax.P()))
            assert_is_one_norm(function, "rms_norm", *inputs)
        else:

            def recognised(*inputs):
                found = Recognised(function, *inputs)
                assert found.names == ["rms_norm"]
                return found(*inputs)

            specs = {"in_specs": (jax.P("data"), jax.P(), jax.P()), "out_specs": jax.P("data")}
            inputs = jax.device_put((x, w, b), specs["in_specs"])
            assert_same(jax.shard_map(recognised, **specs), jax.shard_map(function, **specs), *inputs)


def test_the_work_is_linear_in_the_number_of_norms(monkeypatch):
    """Every norm here reads the same array, and feeds one long chain of arithmetic."""
    steps, step = [], Walk.step
    monkeypatch.setattr(Walk, "step", lambda walk, eqn: steps.append(eqn) or step(walk, eqn))

    def count(norms):
        steps.clear()
        Recognised(lambda x: sum(x * rstd(x) for _ in range(norms)), arguments()[0])
        return len(steps)

    assert count(40) <= 4.2 * count(10)


@pytest.mark.parametrize(("multiple", "is_found"), [(1, False), (5, False), (6, True)])
def test_a_zero_row_stays_zero_however_small_eps_is(multiple, is_found):
    def unit_length(x):
        return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + multiple * jnp.finfo(jnp.float32).tiny)

    x = arguments()[0].at[0].set(0)
    recognised = Recognised(unit_length, x)
    assert (len(recognised.matches), len(recognised.misses)) == (is_found, not is_found)
    np.testing.assert_allclose(jax.jit(recognised)(x), unit_length(x), rtol=1e-5, equal_nan=False)


def test_a_weight_offset_that_float32_cannot_hold_is_left_alone():
    def function(x, w, b):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (w * 1e-30 + 1e10)

    recognised = Recognised(function, *arguments())
    assert not recognised.matches and "float32's normal range" in recognised.misses[0].reason
