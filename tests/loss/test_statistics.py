"""The entropy, the predicted token and a traced scale, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxnorm import linear_cross_entropy
from jaxnorm.ops.loss import argmax
from tests.loss.harness import BACKENDS, QUICK, both_passes, only_on
from tests.loss.oracle import check, draw, expected
from tests.loss.test_sharding import LAYOUTS, VOCABULARY, on_mesh, problem_with_a_huge_loss, specs
from tests.support.meshes import Run, make_mesh

ALL = {"return_lse": True, "return_entropy": True, "return_argmax": True}


def with_every_gradient(problem, scale=0.7):
    return problem._replace(k=np.roll(problem.g, 1) - problem.h, scale=np.float32(scale))


def with_ties(problem, *columns):
    """These columns have every token's largest logit, with the same bits."""
    problem.weight[:, columns], problem.bias[list(columns)] = 0, 16
    return problem


@only_on("emulated", "small-emulated")
def test_as_metrics_with_no_bias(run):
    for spread in (2, 150):
        problem = draw(spread=spread)._replace(bias=None)
        check(run(problem, **ALL), problem, **ALL)


@pytest.mark.parametrize("vocabulary", [301, 400])
@only_on("emulated", "small-emulated", "small-xla", "tiny-xla")
def test_as_metrics(run, vocabulary):
    for spread in (0, 2, 150):
        problem = draw(vocabulary=vocabulary, spread=spread)
        problem.bias[:130] = -np.inf
        check(run(problem, **ALL), problem, **ALL)
    tied = with_ties(draw(vocabulary=vocabulary), 139, 140, 299)
    assert (run(tied, **ALL)["predicted"] == 139).all()

    problem = draw(vocabulary=vocabulary)
    clean, is_spoiled = run(problem, **ALL), np.isin(np.arange(24), (3, 5))  # token 3 is ignored
    problem.x[is_spoiled] = np.nan
    found = run(problem, **ALL)
    np.testing.assert_array_equal(found["entropy"], np.where(is_spoiled, np.nan, clean["entropy"]))
    assert ((found["predicted"] >= 0) & (found["predicted"] < vocabulary)).all()


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 6.0, "label_smoothing": 0.1, "recompute": True}], ids=str
)
@only_on("emulated", "xla", "reference")
def test_the_entropy_and_the_scale_have_gradients(run, any_size_pays, options):
    options = options | ALL
    for scale in (0.7, -2, 0):
        problem = with_every_gradient(draw((3, 7), vocabulary=301), scale)
        check(run(problem, **options), problem, **options)
    problem = with_every_gradient(with_ties(draw((3, 7), vocabulary=301), 40, 60, 299))
    problem.bias[:30] = -np.inf
    found = run(problem, **options)
    check(found, problem, **options)
    assert (found["predicted"] == 40).all()


@only_on("emulated", "small-emulated")
def test_the_entropy_alone_has_a_gradient_beside_padded_columns(run, any_size_pays):
    problem = with_every_gradient(draw(vocabulary=301))._replace(scale=None, g=np.zeros(24, np.float32))
    problem = problem._replace(bias=problem.bias - 300)  # the padding's exponentials would overflow
    check(run(problem, return_entropy=True), problem)


@pytest.mark.parametrize(("learns", "gemms"), [("nothing", 3), ("entropy", 4), ("scale", 4)])
@pytest.mark.parametrize("path", ["small-emulated"], indirect=True)
def test_only_their_gradients_cost_a_fourth_gemm(emulated, path, learns, gemms):
    problem = with_every_gradient(draw(vocabulary=128))._replace(bias=None)

    def loss(x, weight, labels, bias, logit_scale, **options):
        scale = logit_scale if learns == "scale" else jax.lax.stop_gradient(logit_scale)
        return linear_cross_entropy(x, weight, labels, logit_scale=scale, **options)

    problem = problem if learns == "entropy" else problem._replace(k=None)
    lowered = jax.jit(functools.partial(both_passes, loss=loss, backend="cuda", **ALL)).lower(problem)
    assert lowered.as_text().count("stablehlo.dot_general") == gemms
    assert any((1, 24, 1, 128) in call.result_shapes for call in emulated[:1]) == (gemms == 3)
    found = jax.device_get(lowered.compile(QUICK)(problem))
    assert (found["scale"] != 0) == (learns == "scale")
    check({name: array for name, array in found.items() if name != "scale" or array}, problem, **ALL)


def test_a_vmap_over_temperatures():
    problem, scales = draw(dtype=np.float32)._replace(bias=None), np.float32([0.5, 2])

    def total(scale):
        losses = linear_cross_entropy(*problem[:2], problem.labels, logit_scale=scale)
        return jnp.vdot(losses, problem.g)

    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.grad(lambda scales: jax.vmap(total)(scales).sum()), compiler_options=QUICK)(
            scales
        )
    wanted = [expected(problem._replace(scale=scale))["scale"][0] for scale in scales]
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("emulated", "auto"),
        ("small-emulated", "explicit"),
        ("reference", "explicit"),
        ("xla", "hidden"),
        ("small-xla", "shard_map"),
        ("xla", "shard_map"),
    ],
    indirect=["path"],
)
def test_a_sharded_vocabulary(request, path, kind):
    problem = with_every_gradient(with_ties(problem_with_a_huge_loss(), 300, 600))
    problem.bias[-264:] = -np.inf  # all the columns of one device
    problem.labels[problem.labels >= VOCABULARY - 264] = 5
    mesh, (tokens, weight) = make_mesh("explicit" if kind == "explicit" else "auto"), LAYOUTS["everything"]
    if kind == "hidden":
        request.getfixturevalue("hidden_shardings")

    def mapped(x, weight, labels, bias, logit_scale, **options):
        def local(x, weight, bias, labels, scale):
            return linear_cross_entropy(
                x, weight, labels, bias=bias, logit_scale=scale, axis_name="b", **options
            )

        in_specs = (*specs(tokens, P(None, "b"))[:4], P())
        return jax.shard_map(local, in_specs=in_specs, out_specs=tokens)(x, weight, bias, labels, logit_scale)

    loss = mapped if kind == "shard_map" else linear_cross_entropy
    function = functools.partial(both_passes, loss=loss, backend=BACKENDS[path], **ALL)
    with jax.set_mesh(mesh):
        found = jax.device_get(Run(function, on_mesh(mesh, problem, specs(tokens, weight))).results)
    check(found, problem, **ALL)
    assert (found["predicted"].ravel()[1:] == 300).all()


@pytest.mark.parametrize(
    ("tokens", "kind", "rows"), [((3, 63), None, 192), ((2 * 63,), "explicit", 64), ((8, 63), "auto", 64)]
)
def test_each_device_stores_a_multiple_of_eight_rows(emulated, tokens, kind, rows):
    problem, function = draw(tokens, width=8, vocabulary=128), functools.partial(both_passes, backend="cuda")
    if kind is None:
        found = jax.jit(function, compiler_options=QUICK)(problem)
    else:
        mesh, spec = make_mesh(kind), P("a") if kind == "explicit" else P(("a", "b"))
        with jax.set_mesh(mesh):
            run = Run(function, on_mesh(mesh, problem, specs(spec, P(None, None))))
        assert set(run.traffic) == {"all-reduce"}
        found = run.results
    check(jax.device_get(found), problem)
    assert emulated[-1].rows == rows


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("path", ["xla", "small-emulated", "reference"], indirect=True)
def test_the_first_nan_is_the_argmax(path, recompute):
    problem = draw()
    problem.bias[[40, 140, 141, 300]] = np.inf, np.nan, np.nan, np.nan
    options = {"bias": problem.bias, "recompute": recompute, "backend": BACKENDS[path], "return_argmax": True}
    _, predicted = jax.jit(lambda x: linear_cross_entropy(x, problem.weight, problem.labels, **options))(
        problem.x
    )
    np.testing.assert_array_equal(predicted, 140)


@pytest.mark.parametrize(
    ("path", "vocabulary"),
    [
        *(("emulated", vocabulary) for vocabulary in (72, 192)),
        # The kernel stores the statistics of the wider heads transposed.
        *(pytest.param("gpu", vocabulary, marks=pytest.mark.gpu) for vocabulary in (72, 32832)),
        pytest.param("small-gpu", 65664, marks=pytest.mark.gpu),
    ],
    indirect=["path"],
)
def test_the_first_of_equals_is_found_at_every_place(path, vocabulary):
    """Token `i` has the logits of the weight's row `i`: a 1 in its own column, and in some later ones."""
    tokens, rng = 72, np.random.default_rng(0)
    firsts = rng.permutation(tokens) + vocabulary - tokens
    ones = rng.random((tokens, vocabulary)) < 0.3
    weight = np.where(np.arange(vocabulary) > firsts[:, None], ones, np.arange(vocabulary) == firsts[:, None])
    loss = functools.partial(linear_cross_entropy, backend=BACKENDS[path], **ALL)
    arrays = np.eye(tokens, dtype=jnp.bfloat16), weight.astype(jnp.bfloat16), np.zeros(tokens, np.int32)
    _, lse, entropy, predicted = jax.jit(loss)(*arrays)
    np.testing.assert_array_equal(predicted, firsts)
    total = vocabulary + (np.e - 1) * weight.sum(-1)
    np.testing.assert_allclose(lse, np.log(total), atol=1e-5)
    np.testing.assert_allclose(entropy, np.log(total) - np.e * weight.sum(-1) / total, atol=1e-5)


@pytest.mark.parametrize(("logits", "first"), [([np.inf, 1, np.nan, np.nan], 2), ([0, np.inf, np.inf, 1], 1)])
def test_the_first_nan_is_the_argmax_across_devices(logits, first):
    def across(logit, column):
        return argmax.across(argmax.Top(logit, column), ("classes",), 4)

    top = jax.vmap(across, axis_name="classes")(np.float32(logits), np.arange(4, dtype=np.int32))
    np.testing.assert_array_equal(top, [[logits[first]] * 4, [first] * 4])


@only_on("xla", "small-xla", "tiny-xla", "emulated", "reference")
def test_a_tiny_temperature(path):
    """With LLVM's default passes, which join a product with a sum."""
    problem = draw()._replace(bias=None)

    @jax.jit
    def losses(scale):
        return linear_cross_entropy(*problem[:2], problem.labels, logit_scale=scale, backend=BACKENDS[path])

    compiled = losses.lower(np.float32(1)).compile({"xla_backend_optimization_level": 3})
    for scale in np.float32([1e9, 1e12, 1e30]):
        check({"losses": np.asarray(compiled(scale))}, problem._replace(scale=scale))
