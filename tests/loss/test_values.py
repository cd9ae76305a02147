"""Every option, dtype and size, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import loss as benchmark
from jaxnorm import linear_cross_entropy
from tests.loss import harness
from tests.loss.harness import only_on
from tests.loss.oracle import check, draw, expected

EVERYTHING = {"logit_scale": 1.5, "softcap": 6.0, "label_smoothing": 0.1, "return_lse": True}


@pytest.mark.parametrize("recompute", [False, True])
@only_on("emulated", "small-emulated", "reference")
def test_all_options_at_once_on_an_odd_vocabulary(run, any_size_pays, recompute):
    problem = draw((3, 7), vocabulary=301)
    check(run(problem, transpose_weight=True, recompute=recompute, **EVERYTHING), problem, **EVERYTHING)


@pytest.mark.parametrize(
    "options", [{"softcap": 4.0}, {"label_smoothing": 0.2, "logit_scale": -0.5}], ids=str
)
@only_on("xla", "small-xla", "tiny-xla")
def test_a_softcap_or_smoothing_alone(run, options):
    problem = draw(vocabulary=136)._replace(bias=None)
    check(run(problem, **options), problem, **options)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "recompute"),
    [(jnp.bfloat16, np.float32, False), (np.float16, np.float16, False), (np.float32, jnp.bfloat16, True)],
)
@pytest.mark.parametrize("path", ["xla", "small-xla"], indirect=True)
def test_dtypes(run, dtype, weight_dtype, recompute):
    problem = draw(dtype=dtype, width=20, vocabulary=257)
    problem = problem._replace(weight=draw(dtype=weight_dtype, width=20, vocabulary=257).weight)
    found = run(problem, recompute=recompute)
    if weight_dtype == jnp.bfloat16:  # rounded once, at the end
        value = expected(problem)["weight"][0]
        np.testing.assert_allclose(np.float64(found.pop("weight")), value, rtol=2**-8, atol=1e-5)
    check(found, problem)


@only_on("emulated", "small-emulated")
def test_float16_gradients_keep_their_range_with_float16_gemms(run, path):
    """The first scale takes the logits' gradient below float16's range, and the last above it."""
    for scale in (2.0**-30, 1, 2.0**17):
        problem = draw(dtype=np.float16, spread=0.02)._replace(
            weight=draw(dtype=np.float32, spread=0.02).weight
        )
        problem = problem._replace(g=problem.g * np.float32(scale))
        found = run(problem)
        check(found, problem)
        exact = expected(problem)["weight"][0]
        assert np.linalg.norm(found["weight"] - exact) < 2.0**-10 * np.linalg.norm(exact)

    if path.endswith("emulated"):
        text = jax.jit(functools.partial(harness.both_passes, backend="cuda")).lower(problem).as_text()
        # The emulated kernels' own products have a batch axis.
        dots = [line for line in text.splitlines() if "dot_general" in line and "batching" not in line]
        assert [line.count("xf16>") for line in dots] == [2, 2]


@only_on("xla")
def test_a_master_weight_gets_a_gradient_that_was_never_rounded(run):
    problem = draw()._replace(weight=draw(dtype=np.float32).weight)
    found = run(problem)
    check(found, problem)
    assert np.mean(found["weight"] != found["weight"].astype(jnp.bfloat16)) > 0.9


@pytest.mark.parametrize("spread", [1, 4])
@only_on("emulated", "small-emulated")
def test_gradients_are_as_accurate_as_optax_on_bfloat16_logits(run, spread):
    """A spread of 1 and a cotangent of 1 are Optax's best case: little but the last rounding is left."""
    problem = draw((128,), vocabulary=1024, spread=spread)
    labels = np.random.default_rng(1).integers(1024, size=128, dtype=np.int32)
    problem = problem._replace(bias=None, labels=labels, g=np.ones(128, np.float32))

    def plain(x, weight, labels, bias):
        logits = jax.lax.reduce_precision(jnp.float32(x @ weight), 8, 7)
        return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]

    ours, theirs = run(problem), jax.jit(lambda problem: harness.both_passes(problem, plain))(problem)
    for name in ("x", "weight"):
        exact = expected(problem)[name][0]
        assert np.linalg.norm(np.float64(ours[name]) - exact) <= np.linalg.norm(
            np.float64(theirs[name]) - exact
        )


def test_float64():
    with jax.enable_x64():
        problem = draw(dtype=np.float64, vocabulary=9)
        losses = jax.jit(linear_cross_entropy)(problem.x, problem.weight, problem.labels.astype(np.int64))
    np.testing.assert_allclose(losses, expected(problem._replace(bias=None))["losses"][0], rtol=1e-13)


@pytest.mark.parametrize(("tokens", "vocabulary"), [((2, 0), 16), ((), 1)])
@only_on("xla", "small-xla")
def test_no_tokens_and_one_token(run, tokens, vocabulary):
    problem = draw(tokens, vocabulary=vocabulary)
    check(run(problem, return_lse=True), problem, return_lse=True)


@pytest.mark.parametrize("path", ["emulated", "small-emulated"], indirect=True)
def test_a_label_in_the_padding_of_the_vocabulary_is_out_of_range(run):
    problem = draw((4,), vocabulary=12)
    found, clean = (
        run(problem._replace(labels=np.int32([label, 0, 5, 11])), return_lse=True) for label in (13, -100)
    )
    assert np.isnan(found["losses"][0])
    jax.tree.map(np.testing.assert_array_equal, found | {"losses": np.nan_to_num(found["losses"])}, clean)


def test_narrow_labels_and_another_ignore_index():
    x, weight, *_ = draw((3,), vocabulary=300)
    labels = np.uint8([156, 0, 255])  # -100 wraps round to 156, and 300 to 44
    wanted = expected(draw((3,), vocabulary=300)._replace(bias=None, labels=np.int32(labels)))["losses"][0]

    @jax.jit
    def losses(labels):
        return [
            linear_cross_entropy(x, weight, labels, ignore_index=i, backend="reference")
            for i in (-100, 0, None)
        ]

    np.testing.assert_allclose(losses(labels), [wanted, wanted * [1, 0, 1], wanted], rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocabulary", "transposed", "recompute"), [(50257, True, False), (151936, False, True)]
)
@pytest.mark.parametrize("path", harness.GPU_PATHS, indirect=True)
def test_real_vocabularies(run, vocabulary, transposed, recompute):
    problem = draw((203,), width=128, vocabulary=vocabulary)
    options = {"transpose_weight": transposed, "recompute": recompute}
    found = run(problem, **options)
    check(found, problem)
    jax.tree.map(np.testing.assert_array_equal, run(problem, **options), found)


def test_the_benchmark_spellings_agree():
    x, weight, _, labels, *_ = draw((16,), width=8, vocabulary=12, dtype=np.float32)
    spellings = (benchmark.ours, benchmark.indexed, benchmark.one_hot, benchmark.chunked)
    with jax.default_matmul_precision("highest"):
        ours, *others = jax.jit(lambda: [loss(x, weight.T, np.abs(labels) % 12) for loss in spellings])()
        with_metrics = (benchmark.with_metrics, benchmark.plain_with_metrics)
        metrics = jax.jit(
            lambda: [jax.tree.leaves(f(x, weight.T, np.abs(labels) % 12)) for f in with_metrics]
        )()
    np.testing.assert_allclose(others, ours, rtol=1e-6)
    np.testing.assert_allclose(*metrics, rtol=1e-5)
