"""The Flax layers against Flax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jaxnorm
import jaxnorm.flax.linen
import jaxnorm.flax.nnx
from tests.support import opaque
from tests.support.meshes import Run, assert_close, make_mesh, normal, placed, run_python, with_gradients

pytestmark = pytest.mark.usefixtures("automatic_kernels")

BF16, SHAPE = jnp.bfloat16, (4, 6, 8)
RANDOM = jax.nn.initializers.normal(1.0)
LIBRARIES = {"nnx": (nnx, jaxnorm.flax.nnx), "linen": (linen, jaxnorm.flax.linen)}


@pytest.fixture(params=LIBRARIES)
def library(request):
    return request.param


def functional(module, name, **settings):
    """A layer's parameters, and the function of those and of its arguments."""
    settings = {"scale_init": RANDOM} | ({"bias_init": RANDOM} if name == "LayerNorm" else {}) | settings
    if module in LIBRARIES["linen"]:
        layer = getattr(module, name)(**settings)
        parameters = layer.clone(axis_name=None).init(jax.random.key(0), jnp.ones(SHAPE))
        return parameters, layer.apply
    features = np.prod(np.take(SHAPE, settings.get("feature_axes", -1)))
    graph, state = nnx.split(getattr(module, name)(int(features), rngs=nnx.Rngs(0), **settings))
    return state, lambda state, *args, **kwargs: nnx.merge(graph, state)(*args, **kwargs)


def assert_same_layer(actual, expected):
    """Flax rounds intermediates of a narrow dtype, so there we allow two steps of it."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    if all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(expected)):
        return assert_close(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=2**-6 * np.abs(b).max())


@pytest.mark.parametrize(
    ("name", "dtype", "settings", "launches"),
    [
        ("RMSNorm", np.float32, {"epsilon": 0.5}, 2),
        ("RMSNorm", BF16, {}, 2),
        ("RMSNorm", BF16, {"dtype": BF16}, 2),
        ("RMSNorm", np.float32, {"dtype": BF16}, 2),
        ("RMSNorm", BF16, {"use_scale": False}, 2),
        ("RMSNorm", np.float32, {"feature_axes": (-2, -1)}, 2),
        ("LayerNorm", np.float32, {"use_fast_variance": False, "use_bias": False}, 2),
        ("LayerNorm", np.float16, {"param_dtype": BF16}, 2),
        ("LayerNorm", BF16, {"param_dtype": BF16, "use_scale": False}, 2),
        ("LayerNorm", np.float32, {"reduction_axes": [2, 1, -1], "feature_axes": 1}, 2),
        ("LayerNorm", np.float32, {"reduction_axes": 0}, 0),
    ],
    ids=str,
)
def test_parameters_results_and_gradients_are_those_of_flax(library, name, dtype, settings, launches):
    (theirs, their_layer), (ours, our_layer) = (functional(m, name, **settings) for m in LIBRARIES[library])
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    x = normal(SHAPE)[0].astype(dtype)
    run = Run(with_gradients(our_layer), ours, x)
    assert_same_layer(run.results, Run(with_gradients(their_layer), theirs, x).results)
    assert run.work.launches == launches


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("case", ["mask", "axis_name", "integers", "complex"])
def test_what_no_kernel_serves_gets_the_result_of_flax(library, name, case):
    x, other = normal(SHAPE, SHAPE)
    x = {"integers": np.int32(x * 9), "complex": x + 1j * other}.get(case, x)

    def result(module):
        parameters, layer = functional(module, name, axis_name="devices" if case == "axis_name" else None)
        call = {
            "mask": lambda x: layer(parameters, x, mask=other > -1),
            "axis_name": jax.vmap(lambda x: layer(parameters, x), 1, axis_name="devices"),
        }.get(case, lambda x: layer(parameters, x))
        return jax.jit(call)(x)

    expected, actual = map(result, LIBRARIES[library])
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


def test_an_8_bit_input_is_cast_to_the_layers_dtype():
    x = normal(SHAPE)[0].astype(jnp.float8_e4m3fn)
    expected, actual = (functional(module, "LayerNorm", dtype=BF16) for module in LIBRARIES["nnx"])
    assert_same_layer(actual[1](actual[0], x), expected[1](expected[0], x))


def test_a_learned_epsilon_gets_its_gradient():
    def gradients(module):
        layer = module.RMSNorm(8, epsilon=nnx.Param(jnp.float32(0.5)), rngs=nnx.Rngs(0))
        return nnx.grad(lambda layer: jnp.sin(layer(normal(SHAPE)[0])).sum())(layer)

    assert_close(gradients(jaxnorm.flax.nnx), gradients(nnx))


@pytest.mark.parametrize(
    ("settings", "width", "residual", "error", "message"),
    [
        ({}, 7, None, ValueError, "the layer's 8 features on its feature_axes, got 7"),
        ({"feature_axes": 2}, 8, None, ValueError, r"feature_axes must lie in \[-2, 2\)"),
        ({"reduction_axes": -3}, 8, None, ValueError, r"reduction_axes must lie in \[-2, 2\)"),
        ({"zero_centered_scale": 2}, 8, None, TypeError, "zero_centered_scale must be True or False"),
        ({}, 8, 0.0, ValueError, "residual must have the shape of x"),
        ({}, 8, np.ones((2, 8), np.int32), TypeError, "residual must be floating point.* got int32"),
    ],
)
def test_the_error_names_the_cause(settings, width, residual, error, message):
    layer = jaxnorm.flax.nnx.RMSNorm(8, rngs=nnx.Rngs(0), **settings)
    with pytest.raises(error, match=message):
        layer(np.ones((2, width), np.float32), residual=residual)


def test_narrow_statistics_are_left_to_flax():
    x, settings = normal(SHAPE)[0].astype(BF16), {"force_float32_reductions": False, "param_dtype": BF16}
    expected, actual = (functional(module, "LayerNorm", **settings) for module in LIBRARIES["linen"])
    np.testing.assert_array_equal(actual[1](actual[0], x), expected[1](expected[0], x), strict=True)


def test_a_custom_promotion_is_called():
    def doubling(arrays, dtype):
        return arrays[0], 2 * arrays[1]

    layer = jaxnorm.flax.nnx.RMSNorm(2, promote_dtype=doubling, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(layer(np.float32([3, 4])), [1.697056, 2.262742], rtol=1e-6)


def test_a_narrow_input_is_not_widened_before_the_kernel(library):
    parameters, layer = functional(LIBRARIES[library][1], "RMSNorm")
    (call,) = jaxnorm.explain(layer, parameters, jnp.ones(SHAPE, BF16))
    assert (call.dtype, call.backend) == (BF16, "opaque")


def test_a_mask_is_explained_or_refused(library):
    x = jnp.ones(SHAPE)
    parameters, layer = functional(LIBRARIES[library][1], "RMSNorm")
    (call,) = jaxnorm.explain(lambda x: layer(parameters, x, mask=x > 0), x)
    assert (call.backend, call.reason) == ("reference", "the layer is given a mask")
    parameters, layer = functional(LIBRARIES[library][1], "RMSNorm", backend="opaque")
    with pytest.raises(jaxnorm.BackendError, match="mask"):
        layer(parameters, x, mask=x > 0)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_residual_and_a_zero_centred_scale(library, name, masked):
    theirs, ours = LIBRARIES[library]
    x, residual, noise = normal(SHAPE, SHAPE, SHAPE)
    x, mask = x.astype(BF16), noise > -1 if masked else None
    their_parameters, their_layer = functional(theirs, name, scale_init=lambda *a: 1 + RANDOM(*a))
    parameters, layer = functional(ours, name, zero_centered_scale=True)
    total = x + residual
    expected = their_layer(their_parameters, total, mask=mask), total
    assert_close(layer(parameters, x, residual=residual, mask=mask), expected)


@pytest.mark.parametrize("mask", [None, True])
def test_a_float32_stream_beside_bfloat16_activations(library, mask):
    parameters, layer = functional(LIBRARIES[library][1], "RMSNorm", dtype=BF16)
    y, stream = layer(parameters, jnp.ones(SHAPE, BF16), residual=jnp.full(SHAPE, 2.0**-12), mask=mask)
    assert y.dtype == BF16
    np.testing.assert_array_equal(stream, np.full(SHAPE, 1 + 2.0**-12, np.float32), strict=True)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_a_zero_centred_scale_starts_at_zero(name):
    of_nnx = getattr(jaxnorm.flax.nnx, name)(8, zero_centered_scale=True, rngs=nnx.Rngs(0))
    of_linen = getattr(jaxnorm.flax.linen, name)(zero_centered_scale=True)
    variables = of_linen.init(jax.random.key(0), jnp.ones(8))
    assert not of_nnx.scale[...].any() and not variables["params"]["scale"].any()


def nnx_model(norms, seed=0):
    rngs = nnx.Rngs(seed)
    first = norms.RMSNorm(8, scale_init=RANDOM, rngs=rngs)
    last = norms.LayerNorm(8, scale_init=RANDOM, bias_init=RANDOM, rngs=rngs)
    return nnx.Sequential(first, nnx.Linear(8, 8, rngs=rngs), nnx.Sequential(last, first))


def linen_model(norms):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Dense(8)(norms.RMSNorm(scale_init=linen.with_partitioning(RANDOM, ("b",)))(x))
            return norms.LayerNorm(bias_init=RANDOM)(x)

    return Model()


def test_patch_keeps_the_parameters_and_the_optimizer():
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).mean())(model))

    models, (x,) = [nnx_model(nnx), nnx_model(nnx)], normal(SHAPE)
    optimizers = [nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param) for model in models]
    step(models[0], optimizers[0], x)
    step(models[1], optimizers[1], x)  # now jit holds a trace of the unpatched model
    scale = models[1].layers[0].scale
    assert jaxnorm.flax.nnx.patch(models[1]) is models[1] and models[1].layers[0].scale is scale
    step(models[0], optimizers[0], x)
    step(models[1], optimizers[1], x)
    assert_close(*jax.block_until_ready([nnx.state(model) for model in models]))
    assert opaque.take_work().launches == 6


@pytest.mark.filterwarnings("error")
def test_patch_warns_only_if_the_model_ends_with_none_of_our_norms():
    class Custom(nnx.RMSNorm):
        pass

    with pytest.warns(UserWarning, match=r"changed nothing.*call jaxnorm\.rms_norm"):
        assert type(jaxnorm.flax.nnx.patch(Custom(8, rngs=nnx.Rngs(0)))) is Custom
    jaxnorm.flax.nnx.patch(jaxnorm.flax.nnx.patch(nnx_model(nnx)))


@pytest.mark.parametrize("model", [linen.RMSNorm(), {"scale": np.ones(8)}], ids=["linen", "parameters"])
def test_patch_refuses_what_it_cannot_change(model):
    with pytest.raises(TypeError, match=f"must be or hold an nnx.Module, got {type(model).__name__}"):
        jaxnorm.flax.nnx.patch(model)


def test_the_layers_load_on_first_use():
    source = """
        import sys, jaxnorm
        assert "flax" not in sys.modules
        print(jaxnorm.flax.nnx.RMSNorm.__name__, jaxnorm.flax.linen.LayerNorm.__name__)
    """
    assert run_python(source).split() == ["RMSNorm", "LayerNorm"]


@pytest.mark.parametrize("direction", [1, -1], ids=["from flax", "to flax"])
def test_orbax_checkpoints_go_both_ways(library, direction, tmp_path):
    (x,) = normal(SHAPE)

    def build(norms, seed):
        if library == "linen":
            return linen.meta.unbox(linen_model(norms).init(jax.random.key(seed), x)), linen_model(
                norms
            ).apply
        graph, state = nnx.split(nnx_model(norms, seed))
        return state, lambda state, x: nnx.merge(graph, state)(x)

    source, destination = LIBRARIES[library][::direction]
    (saved, old_model), (fresh, new_model) = build(source, 0), build(destination, 1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", fresh)
    assert_close(new_model(restored, x), old_model(saved, x))


def test_linen_keeps_partitioning_metadata():
    variables = linen_model(jaxnorm.flax.linen).init(jax.random.key(0), jnp.ones(SHAPE))
    assert linen.get_partition_spec(variables)["params"]["RMSNorm_0"]["scale"] == P("b")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nnx_parameters_are_sharded_by_their_metadata(kind):
    mesh, metadata = make_mesh(kind), {"out_sharding": ("b",)}
    with jax.set_mesh(mesh):
        (x,) = placed(mesh, normal((4, 8, 8)), [P("a", "b")])
        runs = []
        for module in LIBRARIES["nnx"]:
            own = {"scale_metadata": metadata, "bias_metadata": metadata} if module is not nnx else {}
            state, layer = functional(module, "LayerNorm", **own)
            runs.append(Run(with_gradients(layer), state, x))
    assert state["scale"][...].sharding.spec == P("b")
    assert_close(*(jax.tree.leaves(run.results) for run in runs))
    assert runs[1].work == (16, 2 * 32)


def test_a_masked_layer_adds_its_residual_under_strict_promotion():
    layer = jaxnorm.flax.nnx.RMSNorm(8, dtype=jnp.float32, rngs=nnx.Rngs(0))
    x, mask = jnp.arange(16, dtype=BF16).reshape(2, 8), jnp.arange(8) < 5
    with jax.numpy_dtype_promotion("strict"):
        strict = layer(x, mask=mask, residual=x)
    jax.tree.map(np.testing.assert_array_equal, strict, layer(x, mask=mask, residual=x))
