"""Results and gradients against float64, beside those of the unfused layers in the same dtype."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import fold
from tests.fold import model

GPU = pytest.mark.gpu


def with_outliers(problem, channels=(3, 77)):
    """Channels of about 1e4 in every row. The stream's cotangent would hide the norm's, so it is zero."""
    parameters, (x, stream), cotangents = problem
    stream[..., channels] = np.copysign(1e4 + 1e3 * np.float32(x[..., channels]), stream[..., channels])
    return parameters, (x, stream), [*cotangents[:3], 0 * cotangents[3]]


def with_wide_stream(problem):
    parameters, (x, stream), cotangents = problem
    return parameters, (x, stream.astype(np.float32)), cotangents


@functools.cache
def folded(**options):
    return partial(model.folded, **options)


def pooled_errors(problems, **options):
    """Ours and the unfused layers', for each array. With outliers, a gain's gradient is as good as one
    number, and the ratio of two single rounding errors says nothing: so sum over several problems."""
    functions = [model.with_gradients(function) for function in (folded(**options), model.unfused)]
    runs = [[*(jax.device_get(f(*problem)) for f in functions), model.exact(problem)] for problem in problems]
    ours, theirs, expected = jax.tree.map(lambda *arrays: np.stack(arrays), *runs)
    return model.errors(ours, expected), model.errors(theirs, expected)


def assert_as_accurate(problems, **options):
    ours, theirs = pooled_errors(problems, **options)
    assert {name: ours[name] / theirs[name] for name in ours if not ours[name] <= 1.5 * theirs[name]} == {}


STREAMS = {
    "random": tuple,
    "two outliers": with_outliers,
    "one outlier": partial(with_outliers, channels=[3]),
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("backend", ["auto", pytest.param("cuda", marks=GPU)])
def test_bfloat16_is_within_half_again_of_the_unfused_error(stream, backend):
    drawn = (model.draw((1, 48), 256, 128, 128, jnp.bfloat16, seed=seed) for seed in range(48))
    assert_as_accurate(map(STREAMS[stream], drawn), fold=True, backend=backend)


def test_the_emulated_kernels_are_as_accurate(emulated):
    """`fuse` rounds in other places than XLA does."""
    drawn = (model.draw((1, 48), 256, 128, 128, jnp.bfloat16, seed=seed) for seed in range(48))
    with jaxnorm.use_backend("cuda"):
        assert_as_accurate(map(STREAMS["one outlier"], drawn))
    assert emulated


@GPU
@pytest.mark.parametrize(
    ("drawn", "change", "options"),
    [
        ({"rows": (3, 37), "width": 192, "hidden": 200, "head": 64, "biases": True}, tuple, {}),
        ({"rows": (2, 1072), "width": 768}, with_wide_stream, {}),
        ({"rows": (2, 144)}, tuple, {"fold": False}),
        ({"rows": (2, 144), "dtype": np.float16}, tuple, {}),
    ],
    ids=["ragged with biases", "float32 stream", "separate norm", "float16"],
)
def test_the_kernels_are_as_accurate(drawn, change, options):
    problem = change(model.draw(**{"width": 256, "hidden": 384, "head": 128, "dtype": jnp.bfloat16} | drawn))
    assert_as_accurate([problem], backend="cuda", **options)


@pytest.mark.parametrize("backend", ["auto", "reference", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(("size", "gain"), [(6e4, 4.0), (2e-6, 2**-8)])
def test_float16_keeps_its_range(backend, size, gain):
    """The stream times the gain is out of range here, and the normalised stream is not."""
    x, stream = np.zeros((16, 64), np.float16), np.full((16, 64), size, np.float16)
    eye, gains = np.eye(64, dtype=np.float16), np.full(64, gain, np.float16)
    y, _ = fold.linear_norm_linear(x, eye, stream, gains, eye, eps=0, fold=True, backend=backend)
    np.testing.assert_array_equal(y, np.full((16, 64), gain))


def test_a_gain_of_zero_has_its_gradient_and_a_row_of_zeros_stays_zero():
    parameters, (x, stream), cotangents = model.draw()
    for name in ("mlp", "attention", "q_gain"):
        parameters[name][::2] = 0
    x[0, 0] = stream[0, 0] = 0
    problem = parameters, (x, stream), cotangents
    results, gradients = model.with_gradients(folded(fold=True))(*problem)
    model.assert_close((results, gradients), model.exact(problem))
    assert not any(result[0, 0].any() for result in results)


def test_nan_stays_in_its_row():
    parameters, (x, stream), _ = model.draw()
    stream[1, 5, 0] = np.nan
    for result in jax.jit(folded(fold=True))(parameters, x, stream):
        assert np.argwhere(np.isnan(result).any(-1)).tolist() == [[1, 5]]
