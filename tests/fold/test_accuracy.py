"""Results and gradients against float64, beside those of the unfused layers in the same dtype."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnorm import fold
from tests.fold import model

GPU = pytest.mark.gpu


def with_outliers(problem):
    """Two channels of 1e4 in every fourth row, as trained models have."""
    parameters, (x, stream), cotangents = problem
    stream = stream.copy()
    stream[:, ::4, [3, 77]] = [1e4, -1e4]
    return parameters, (x, stream), cotangents


def with_wide_stream(problem):
    parameters, (x, stream), cotangents = problem
    return parameters, (x, stream.astype(np.float32)), cotangents


def error_ratios(problem, **options):
    expected = model.exact(problem)
    ours, theirs = (
        model.errors(model.with_gradients(function)(*problem), expected)
        for function in (partial(model.folded, **options), model.unfused)
    )
    return {name: ours[name] / theirs[name] for name in ours}


def assert_as_accurate(problem, **options):
    assert {name: r for name, r in error_ratios(problem, **options).items() if not r <= 1.5} == {}


@pytest.mark.parametrize("change", [tuple, with_outliers], ids=["random", "outliers"])
@pytest.mark.parametrize("backend", ["auto", pytest.param("cuda", marks=GPU)])
def test_bfloat16_is_within_half_again_of_the_unfused_error(change, backend):
    problem = change(model.draw((2, 144), 256, 384, 128, jnp.bfloat16))
    assert_as_accurate(problem, fold=True, backend=backend)


@GPU
@pytest.mark.parametrize(
    ("drawn", "change", "options"),
    [
        ({"rows": (3, 37), "width": 192, "hidden": 200, "head": 64, "biases": True}, tuple, {}),
        ({"rows": (2, 1072)}, with_wide_stream, {}),
        ({"rows": (2, 144)}, tuple, {"fold": False}),
        ({"rows": (2, 144), "dtype": np.float16}, tuple, {}),
    ],
    ids=["ragged with biases", "float32 stream", "separate norm", "float16"],
)
def test_the_kernels_are_as_accurate(drawn, change, options):
    problem = change(model.draw(**{"width": 256, "hidden": 384, "head": 128, "dtype": jnp.bfloat16} | drawn))
    assert_as_accurate(problem, backend="cuda", **options)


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
    results, gradients = model.with_gradients(partial(model.folded, fold=True))(*problem)
    model.assert_close((results, gradients), model.exact(problem))
    assert not any(result[0, 0].any() for result in results)


def test_nan_stays_in_its_row():
    parameters, (x, stream), _ = model.draw()
    stream[1, 5, 0] = np.nan
    for result in jax.jit(partial(model.folded, fold=True))(parameters, x, stream):
        assert np.argwhere(np.isnan(result).any(-1)).tolist() == [[1, 5]]
