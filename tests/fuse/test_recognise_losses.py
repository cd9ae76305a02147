"""A head with softmax cross-entropy becomes `linear_cross_entropy`, and keeps its meaning for any label."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxnorm
from jaxnorm.sharding import partitions
from tests.fuse import loss_spellings as spellings
from tests.fuse.recognised import Recognised, assert_same, count_matched_and_same
from tests.support.meshes import assert_close


def arguments(rows=(3, 3), classes=12, dtype=jnp.float32):
    """The labels include a negative one that wraps around, one that cannot, and one that is too large."""
    rng = np.random.default_rng(0)
    x, table, bias = (rng.normal(0, 1, shape) for shape in ((*rows, 8), (classes, 8), (classes,)))
    labels = rng.integers(0, classes, rows)
    labels.flat[1:4] = (-2, -100, classes)
    return jnp.asarray(x, dtype), jnp.float32(table), jnp.float32(bias), jnp.int32(labels)


def model(loss, head="bias"):
    return lambda x, table, bias, labels: loss(spellings.HEADS[head](x, table, bias), labels)


def assert_is_one_loss(function, *inputs):
    recognised = Recognised(function, *inputs)
    assert (recognised.names, recognised.misses) == (["linear_cross_entropy"], [])
    assert not {"dot_general", "exp"} & set(recognised.left)
    assert_same(recognised, function, *inputs)


@pytest.mark.parametrize("name", spellings.LOSSES)
def test_a_spelling_becomes_one_loss(name):
    assert_is_one_loss(model(spellings.LOSSES[name]), *arguments())


@pytest.mark.parametrize("name", spellings.METRICS)
def test_metrics_temperatures_and_masks_join_the_loss(name):
    assert_is_one_loss(model(spellings.METRICS[name]), *arguments())


@pytest.mark.parametrize("head", spellings.HEADS)
def test_an_argmax_may_come_before_a_temperature_on_any_head(head):
    function = model(spellings.METRICS["argmax first, before a temperature"], head)
    assert Recognised(function, *arguments()).names == ["linear_cross_entropy"]


def test_a_learned_temperature_gets_its_gradient():
    def function(x, table, bias, labels, temperature):
        return spellings.METRICS["entropy"]((x @ table.T + bias) / temperature, labels)

    assert_is_one_loss(function, *arguments(), jnp.float32([0.3]))


@pytest.mark.parametrize("head", spellings.HEADS)
def test_a_head_joins_the_loss(head):
    assert_is_one_loss(model(spellings.LOSSES["optax, integers"], head), *arguments())


@pytest.mark.parametrize("name", spellings.LOSSES)
def test_a_spelling_is_found_in_bfloat16_with_a_batch_of_one(name):
    inputs = arguments((1, 5), dtype=jnp.bfloat16)
    assert Recognised(model(spellings.LOSSES[name], "tied"), *inputs).names == ["linear_cross_entropy"]


@pytest.mark.parametrize("name", spellings.NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    loss, reason = spellings.NEAR_MISSES[name]
    recognised = Recognised(model(loss, "tied"), *arguments((6, 6), 6))
    assert not recognised.matches
    assert [reason in miss.reason for miss in recognised.misses] == [True], recognised.misses


def test_attention_with_a_custom_derivative_is_not_reported_as_a_loss():
    @jax.custom_vjp
    def attend(q):
        scores = q @ q.mT
        return jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)) @ q

    attend.defvjp(lambda q: (attend(q), None), lambda _, g: (g,))
    assert not Recognised(model(lambda z, labels: attend(z)), *arguments()).misses


def test_a_stopped_normaliser_stays_stopped():
    assert_is_one_loss(model(spellings.stopped_normaliser), *arguments())


@pytest.mark.parametrize("normaliser", [spellings.own_logsumexp, lambda z: jax.nn.logsumexp(z, 1)])
def test_another_normaliser_is_left_alone(normaliser):
    function = model(lambda z, labels: normaliser(z) - spellings.take(z, labels))
    assert not Recognised(function, *arguments((6, 6), 6)).matches


def test_a_head_with_its_own_precision_is_left_alone():
    def function(x, table, bias, labels):
        return spellings.LOSSES["take"](jnp.dot(x, table.T, precision="highest"), labels)

    recognised = Recognised(function, *arguments())
    assert not recognised.matches and "`precision`" in recognised.misses[0].reason


def test_a_float32_weight_is_not_rounded_to_the_dtype_of_x():
    def function(x, table, bias, labels):
        return spellings.LOSSES["take"](x @ table.T, labels)

    inputs = arguments(dtype=jnp.bfloat16)
    recognised = Recognised(function, *inputs)
    assert recognised.matches
    np.testing.assert_allclose(recognised(*inputs), function(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["optax, integers", "smoothed"])
def test_on_an_explicit_mesh(name):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        inputs = jax.device_put(arguments((2, 4)), (P("data"), P(), P(), P("data")))
        assert_is_one_loss(model(spellings.LOSSES[name], "shifted"), *inputs)


@pytest.fixture
def explicit_mesh():
    types = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))):
        yield


@pytest.mark.parametrize(
    ("name", "x", "table", "labels"),
    [
        ("optax, one-hot", P("data", None, "model"), P("model", "data"), P()),
        ("masked_total", P(), P(), P("data")),
        ("selected", P("data"), P("model"), P("data")),
    ],
)
def test_the_labels_need_not_be_sharded_like_the_logits(explicit_mesh, name, x, table, labels):
    def function(x, table, bias, labels):
        logits = jnp.dot(x, table.T, out_sharding=P(jax.typeof(x).sharding.spec[0], None, "model"))
        return spellings.LOSSES[name](logits, labels)

    assert_is_one_loss(function, *jax.device_put(arguments((2, 4)), (x, table, P(), labels)))


@pytest.mark.parametrize(("x", "table"), [(P(None, "model"), P()), (P(None, None, "data"), P(None, "model"))])
def test_a_head_keeps_its_out_sharding(explicit_mesh, monkeypatch, x, table):
    def function(x, table, bias, labels):
        logits = jnp.dot(x, table.T, out_sharding=P("data", None, "model"))
        return spellings.LOSSES["optax, one-hot"](logits[:, :-1], labels[:, 1:])

    def loss(x, weight, **options):
        shardings.add((partitions(x)[:-1], partitions(weight)[0]))
        return original(x, weight, **options)

    shardings, original = set(), jaxnorm.linear_cross_entropy
    monkeypatch.setattr("jaxnorm.fusion.trace.recognise.loss_call.linear_cross_entropy", loss)
    assert_is_one_loss(function, *jax.device_put(arguments((2, 4)), (x, table, P(), P())))
    assert shardings == {(("data", None), "model")}


def test_a_metric_may_read_more_rows_than_the_loss_where_the_features_are_sharded(explicit_mesh):
    def function(x, table, bias, labels):
        logits = jnp.dot(x, table.T, out_sharding=P("data"))
        return spellings.smoothed(logits[:, :-1], labels[:, 1:]), logits.argmax(-1)

    specs = (P("data", None, "model"), P(None, "model"), P(), P("data"))
    assert_is_one_loss(function, *jax.device_put(arguments((2, 4)), specs))


def test_a_reduced_weight_keeps_its_gradient_on_each_device(explicit_mesh):
    def function(x, table, bias, labels):
        return spellings.smoothed(x @ jax.reshard(table, P(reduced={"data"})).T, labels)

    recognised = Recognised(function, *jax.device_put(arguments((2, 4)), (P("data"), P(), P(), P("data"))))
    (miss,) = recognised.misses
    assert not recognised.names and "`reduced`" in miss.reason


@pytest.mark.parametrize("seed", range(4))
def test_a_random_spelling_becomes_one_loss(seed):
    assert_is_one_loss(spellings.random_loss(seed), *arguments())


def test_mutated_spellings_keep_their_meaning():
    functions = [spellings.random_loss(seed, mutate=True) for seed in range(12)]
    assert 0 < count_matched_and_same(functions, *arguments((6, 6), 6)) < len(functions)


@pytest.mark.parametrize(("dtype", "is_found"), [(jnp.float32, True), (jnp.bfloat16, False)])
def test_float32_logits_are_found_only_with_a_float32_weight(dtype, is_found):
    def function(x, table, labels):
        logits = jnp.dot(x, table.astype(x.dtype).T, preferred_element_type=jnp.float32)
        return spellings.LOSSES["take"](logits, labels)

    x, table, _, labels = arguments(dtype=jnp.bfloat16)
    recognised = Recognised(function, x, table.astype(dtype), labels)
    assert (len(recognised.matches), len(recognised.misses)) == (is_found, not is_found)


@pytest.mark.parametrize("scale", [1 / 8, 0.3, 3.0, 7.0])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_finite_mask_after_a_scale_stays_finite(scale, backend):
    def function(x, table, bias, labels):
        losses = spellings.LOSSES["optax, integers"](x @ table.T * scale + bias, labels)
        return (losses * (labels != 0)).sum()

    x, table, bias, _ = arguments()
    inputs = x, table, bias.at[0].set(jnp.finfo(jnp.float32).min), jnp.arange(9).reshape(3, 3) % 4
    recognised = Recognised(function, *inputs)
    assert recognised.names == ["linear_cross_entropy"]
    with jaxnorm.use_backend(backend):
        actual, expected = (
            jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (recognised, function)
        )
    assert np.isfinite(expected[0])
    assert_close(actual, expected)


@pytest.mark.parametrize("loss", [spellings.LOSSES["optax, integers"], spellings.smoothed])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_label_that_is_masked_after_a_scale_has_the_loss_of_plain_jax(loss, backend):
    def function(x, table, bias, labels):
        return loss(x @ table.T / 8 + bias, labels)

    x, table, bias, _ = arguments()
    inputs = x, table, bias.at[0].set(jnp.finfo(jnp.float32).min), jnp.arange(9).reshape(3, 3) % 4
    recognised = Recognised(function, *inputs)
    assert recognised.names == ["linear_cross_entropy"]
    with jaxnorm.use_backend(backend):
        np.testing.assert_allclose(jax.jit(recognised)(*inputs), jax.jit(function)(*inputs), rtol=1e-5)


def test_a_bias_between_a_constant_scale_and_a_learned_one():
    def function(x, table, bias, labels, temperature):
        return spellings.smoothed((x @ table.T * 0.3 + bias) / temperature, labels % 9)

    assert_is_one_loss(function, *arguments(), jnp.float32(0.7))


def test_smoothing_over_several_finite_masks_stays_finite():
    x, table, bias, labels = arguments()
    masked = bias.at[-3:].set(jnp.finfo(jnp.float32).min)
    assert_is_one_loss(model(spellings.smoothed), x, table, masked, labels % 9)


def test_a_scale_that_float32_cannot_hold_is_left_alone():
    function = model(lambda z, labels: spellings.LOSSES["take"](z * 1e30 * 1e30, labels), "tied")
    recognised = Recognised(function, *arguments())
    assert not recognised.matches and "float32's normal range" in recognised.misses[0].reason
