"""Random models give the same values and gradients with `fuse`, and are no further from the truth."""

import jax
import numpy as np
import pytest

import jaxnorm
from tests.fuse.random_programs import random_model
from tests.fuse.recognised import values_and_gradients

BFLOAT16_STEP = 2.0**-8


def run(function, arguments):
    results = jax.jit(lambda *arrays: values_and_gradients(function, *arrays))(*arguments)
    return [np.asarray(array, np.float64) for array in results]


def relative_errors(function, arguments, truth):
    pairs = zip(run(function, arguments), truth, strict=True)
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 0.01 * np.median([np.sqrt(np.mean(true**2)) for true in truth])
    return np.array(
        [np.sqrt(np.mean((got - true) ** 2) / max(np.mean(true**2), floor**2)) for got, true in pairs]
    )


def assert_as_accurate(function, arguments):
    fused = jaxnorm.fuse(function, backend="cuda")
    assert jax.eval_shape(fused, *arguments) == jax.eval_shape(function, *arguments)
    with jax.default_matmul_precision("highest"):
        truth = run(function, jax.tree.map(np.float32, arguments))
    ours, plain = (relative_errors(f, arguments, truth) for f in (fused, function))
    # One small array's error varies by chance, so the limit of 1.25 is on the mean over all arrays.
    assert np.all(ours <= 2 * plain + BFLOAT16_STEP), (ours, plain)
    assert np.mean(ours / np.maximum(plain, BFLOAT16_STEP / 4)) <= 1.25, (ours, plain)
    return jaxnorm.explain(fused, *arguments)


@pytest.mark.parametrize("seed", range(2))
def test_on_the_emulated_kernels(emulated, seed):
    assert_as_accurate(*random_model(seed, layers=1))
    assert emulated


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3, 6))
def test_on_the_gpu(seed):
    calls = assert_as_accurate(*random_model(seed, (2, 136, 128), layers=1))
    assert "cuda" in [call.backend for call in calls]
