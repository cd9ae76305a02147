"""What holds beside the values: containment of NaN, repeatable bits, and the memory that a gradient needs."""

import jax
import numpy as np
import pytest

from tests.conformance.harness import BF16, F32, Case, Sample, assert_same_bits

FINE = {"weight": F32, "bias": F32}


@pytest.mark.parametrize(
    "case",
    [
        Case("rms_norm", (16, 64), dtypes=FINE),
        Case("fused_add_layer_norm", (16, 7), F32, bias=True),
        Case("layer_norm", (16, 4096), bias=True),
        Case("rms_norm", (16, 65536)),
    ],
    ids=repr,
)
def test_nan_and_infinity_stay_in_their_rows(backend, case):
    run = jax.jit(case.differentiate, static_argnums=2)
    arrays, cotangents = Sample(case).arguments()
    spoiled = arrays | {"x": arrays["x"].copy()}
    spoiled["x"][[1, 6, 15], [0, -1, 3]] = [np.nan, np.inf, -np.inf]
    clean_rows = np.delete(np.arange(16), [1, 6, 15])

    actual = jax.tree.leaves(run(spoiled, cotangents, backend))
    clean = jax.tree.leaves(run(arrays, cotangents, backend))
    reference = jax.tree.leaves(run(spoiled, cotangents, "reference"))
    for result, clean_result, expected in zip(actual, clean, reference, strict=True):
        np.testing.assert_array_equal(*(np.isfinite(np.asarray(a, F32)) for a in (result, expected)))
        if result.shape == case.shape:
            assert_same_bits(np.asarray(result)[clean_rows], np.asarray(clean_result)[clean_rows])
    np.testing.assert_array_equal(*(np.isnan(np.asarray(y, F32)) for y in (actual[0], reference[0])))


@pytest.mark.parametrize(
    "case",
    [
        Case("rms_norm", (60013, 128), dtypes=FINE),
        Case("layer_norm", (701, 8192), np.float16, bias=True, dtypes=FINE),
        Case("rms_norm", (157, 65536)),
    ],
    ids=repr,
)
@pytest.mark.gpu
def test_a_hundred_backward_passes_have_the_same_bits(case):
    arguments = jax.device_put(Sample(case).arguments())
    run = jax.jit(lambda arrays, cotangents: case.differentiate(arrays, cotangents, "cuda")[1])
    equal = jax.jit(lambda a, b: jax.numpy.stack([(a[name] == b[name]).all() for name in a]).all())
    first = run(*arguments)
    assert all(equal(first, run(*arguments)) for _ in range(100))


@pytest.mark.parametrize(
    ("norm", "bytes_a_row"),
    [("rms_norm", 4), ("layer_norm", 8), ("fused_add_rms_norm", 4), ("fused_add_layer_norm", 8)],
)
@pytest.mark.parametrize("x2", [False, True])
def test_the_backward_saves_one_activation_and_the_statistics(norm, bytes_a_row, x2):
    rows, width = 64, 512
    case = Case(norm, (rows, width), BF16, bias=True, x2=x2)
    pullback = jax.eval_shape(lambda arrays: jax.vjp(lambda a: case.call(a, "auto"), arrays)[1], case.types)
    saved = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))
    assert saved == rows * width * 2 + rows * bytes_a_row + width * 2
