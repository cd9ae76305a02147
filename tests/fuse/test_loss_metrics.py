"""Losses with metrics, in chunks and on meshes, through all of `fuse` and the loss's own steps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

import jaxnorm
from jaxnorm.backends.cuda import costs
from tests.fuse import loss_spellings as spellings
from tests.fuse.blocks import assert_close, fuse, kernels, normal
from tests.support.meshes import make_mesh, placed

BATCH, LENGTH, WIDTH, CLASSES = 4, 17, 32, 512
LOSS = ["linear_cross_entropy", "linear_cross_entropy_backward"]
plain = spellings.LOSSES["take"]


@pytest.fixture(autouse=True)
def large_head(monkeypatch):
    monkeypatch.setattr(costs, "is_small_head", lambda *sizes: False)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_kernel(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")


def arguments():
    labels = jnp.int32(np.random.default_rng(0).integers(0, CLASSES, (BATCH, LENGTH)))
    return normal(0, BATCH, LENGTH, WIDTH), normal(1, CLASSES, WIDTH, scale=0.5), labels, jnp.float32(0.8)


def head(x, table):
    return (x @ table.T).astype(jnp.promote_types(x.dtype, jnp.float32))


def step(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))


def accuracy(x, table, labels, temperature):
    z = head(x, table)
    return plain(z[:, :-1], labels[:, 1:]).mean(), z.argmax(-1)


def logged_entropy(x, table, labels, temperature):
    z = head(x, table)[:, -9:-1] / temperature
    return plain(z, labels[:, -8:]).mean(), spellings.entropy(z)


def entropy_bonus(x, table, labels, temperature):
    losses, entropy = spellings.METRICS["softmax of log-softmax"](head(x, table) / 0.7, labels)
    return (losses - 0.5 * entropy).mean(), entropy


def masked(x, table, labels, temperature):
    losses = spellings.LOSSES["optax, integers"](head(x, table), labels, where=labels % 3 > 0)
    return losses.mean(), losses


def in_chunks(x, table, labels, temperature):
    @jax.checkpoint
    def of_chunk(chunk):
        z = head(chunk[0], table) / temperature
        return plain(z, chunk[1]), spellings.entropy(z)

    losses, entropy = jax.lax.map(of_chunk, (x.reshape(2, 2, LENGTH, WIDTH), labels.reshape(2, 2, LENGTH)))
    return losses.mean(), entropy


@pytest.mark.parametrize("loss", [accuracy, logged_entropy, entropy_bonus, masked, in_chunks])
def test_metrics_are_right_and_gradients_as_accurate_as_without_fuse(any_kernel, loss):
    inputs = arguments()
    assert set(kernels(step(fuse(loss)), *inputs)) == set(LOSS)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = (np.asarray(a, np.float64 if a.dtype != jnp.int32 else None) for a in inputs)
        (_, metric), gradients = jax.tree.map(np.asarray, step(loss)(*wide))

    ((_, found), ours), (_, unfused) = step(fuse(loss))(*inputs), step(loss)(*inputs)
    np.testing.assert_allclose(found, metric, rtol=0, atol=3e-5)
    for exact, *computed in zip(gradients, ours, unfused, strict=True):
        our_error, unfused_error = (np.linalg.norm(np.float64(gradient) - exact) for gradient in computed)
        assert our_error <= 1.25 * unfused_error


@pytest.mark.parametrize(("loss", "gemms"), [(logged_entropy, 1), (in_chunks, 2)])
def test_an_entropy_that_is_only_logged_costs_no_gemm(emulated, loss, gemms):
    """The backward pass would compute the logits again, in chunks of the classes."""
    step(fuse(loss)).lower(*arguments())
    assert {call.cols for call in emulated} == {CLASSES}
    assert kernels(step(fuse(loss)), *arguments()).count(LOSS[0]) == gemms


@pytest.mark.parametrize(("saved", "gemms"), [("logits", 1), ("something else", 2)])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_policy_that_saves_the_logits_saves_the_exponentials(emulated, saved, gemms, is_inside):
    def loss(x, table, labels, temperature):
        z = checkpoint_name(head(x, table), "logits")
        return (plain(z, labels) ** 2).mean(), z.argmax(-1)

    def checkpointed(function):
        return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names(saved))

    function = fuse(checkpointed(loss)) if is_inside else checkpointed(fuse(loss))
    if jax.config.values.get("jax_remat3"):  # There a policy sees only an op's results.
        gemms = 2
    assert kernels(step(function), *arguments()) == [LOSS[0]] * gemms + [LOSS[1]]


@pytest.mark.parametrize(
    ("kind", "table", "wanted", "shard"),
    [
        ("auto", P(), P("a", None, "b"), (2, 128)),
        ("auto", P("b"), P(("a", "b")), (1, CLASSES)),
        ("auto", P("b", "a"), P("a", None, P.UNCONSTRAINED), (2, 128)),
        ("explicit", P(), P("a", None, "b"), (2, 128)),
    ],
)
def test_the_exponentials_are_sharded_as_the_logits_were_asked_to_be(emulated, kind, table, wanted, shard):
    mesh = make_mesh(kind, (2, 2) if shard[0] == 1 else (2, 4))
    constrain = jax.reshard if kind == "explicit" else jax.lax.with_sharding_constraint

    def loss(x, table, labels, temperature):
        z = constrain(head(x, table), NamedSharding(mesh, wanted))
        losses = spellings.LOSSES["optax, one-hot"](z[:, :-1], labels[:, 1:])
        return losses.mean(), spellings.entropy(z[:, :-1])

    with jax.set_mesh(mesh):
        inputs = placed(mesh, arguments(), (P(), table, P(), P()))
        assert_close(step(fuse(loss))(*inputs), step(loss)(*inputs))
    assert {(call.rows, call.cols) for call in emulated} == {(shard[0] * (LENGTH - 1), shard[1])}


def test_a_constraint_holds_though_a_metric_reads_the_logits_before_it(emulated):
    def loss(x, table, labels, temperature):
        z = head(x, table)
        return plain(jax.lax.with_sharding_constraint(z, P("a", None, "b")), labels).mean(), z.argmax(-1)

    with jax.set_mesh(mesh := make_mesh("auto")):
        step(fuse(loss)).lower(*placed(mesh, arguments(), [P()] * 4)).compile()
    assert {(call.rows, call.cols) for call in emulated} == {(BATCH * LENGTH // 2, CLASSES // 4)}


def test_a_constraint_gathers_a_master_weight_after_its_cast(emulated):
    mesh = make_mesh("auto", (2, 1))

    def loss(x, table, labels, temperature):
        return plain(
            jax.lax.with_sharding_constraint(head(x, table.astype(x.dtype)), P("a")), labels
        ).sum(), 0

    x, table, *rest = arguments()
    with jax.set_mesh(mesh):
        inputs = placed(mesh, (x, table.astype(jnp.float32), *rest), (P("a"), P("a"), P("a"), P()))
        text = step(fuse(loss)).lower(*inputs).as_text()
    assert re.findall(rf"sharding_constraint.*tensor<{CLASSES}x{WIDTH}x(\w+)>", text) == ["bf16"]


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.parametrize("loss", [accuracy, logged_entropy])
def test_metrics_on_sharded_tokens(emulated, kind, loss):
    mesh = make_mesh("explicit", (2, 1))

    def on_each_device(*arrays):
        value, metric = loss(*arrays)
        return jax.lax.pmean(value, "a"), metric

    specs = (P("a"), P(), P("a"), P())
    function = loss if kind == "explicit" else jax.shard_map(on_each_device, out_specs=(P(), P("a")))
    with jax.set_mesh(mesh):
        inputs = placed(mesh, arguments(), specs)
        assert kernels(step(fuse(function)), *inputs) == LOSS
        ((value, metric), gradients), expected = step(fuse(function))(*inputs), step(function)(*inputs)
    assert_close((value, gradients), (expected[0][0], expected[1]))
    assert np.isclose(metric, expected[0][1], atol=0.1).mean() > 0.95  # Rounded logits may tie.


def test_a_custom_derivative_is_told_what_to_call(emulated):
    def loss(x, table, labels, temperature):
        z = jax.lax.with_sharding_constraint(head(x, table), NamedSharding(make_mesh("auto", (1, 1)), P("a")))
        return spellings.own_gradient(z, spellings.one_hot(z, labels)).mean(), None

    (line,) = (c for c in jaxnorm.explain(step(fuse(loss)), *arguments()) if c.operation == LOSS[0])
    assert "jaxnorm.linear_cross_entropy(hidden, weight, labels)" in line.reason


@pytest.mark.usefixtures("emulated")
def test_a_row_of_nan_has_the_argmax_of_plain_jax():
    x, *others = arguments()
    args = x.at[1, 2].set(jnp.nan), *others
    assert kernels(fuse(accuracy), *args) == LOSS[:1]
    assert jax.jit(fuse(accuracy))(*args)[1][1, 2] == jax.jit(accuracy)(*args)[1][1, 2] == 0


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("ranked", [lambda z: z, jax.nn.softmax, jax.nn.log_softmax])
def test_a_row_with_some_nan_has_the_argmax_of_plain_jax(ranked):
    def loss(x, table, labels, temperature):
        z = head(x, table)
        return plain(z, labels).mean(), ranked(z).argmax(-1)

    x, table, *others = arguments()
    args = x, table.at[jnp.array([300, 140, 141])].set(jnp.nan), *others
    assert kernels(fuse(loss), *args) == LOSS[:1]
    np.testing.assert_array_equal(jax.jit(fuse(loss))(*args)[1], jax.jit(loss)(*args)[1])
