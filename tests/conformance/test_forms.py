"""The norm forms against their oracle. Without a GPU, the kernel's programs run under emulation."""

import jax
import numpy as np
import pytest

import jaxnorm
from tests.conformance.form_harness import FormCase, check_form
from tests.conformance.harness import F16, F32, assert_same_bits
from tests.conformance.test_fp8 import kept

FINE = {"weight": F32, "post_weight": F32}  # one missing row shows in a float32 gradient
NO_TABLES = ("x", "weight")

# Between them: each form, option and way to broadcast.
SMALL = [
    FormCase("gated_rms_norm", (3, 5, 64), gate_first=True, eps=0.01),
    FormCase("gated_rms_norm", (7, 4, 32), F32, weight=(4, 32), weight_offset=1.0),
    FormCase("rms_norm_add", (16, 16), dtypes={"residual": F32}),
    FormCase("rms_norm_add", (77,), F16, weight=None, out_dtype=F32),
    FormCase(
        "sandwich_rms_norm",
        (2, 9, 96),
        dtypes=FINE,
        weight_offset=1.0,
        quantize=kept(32, "ue8m0", "packed32"),
    ),
    FormCase("sandwich_rms_norm", (2, 3, 5, 8), F32, weight=(3, 1, 1)),
    FormCase("rotary_rms_norm", (2, 5, 3, 128), table=(5, 1, 64), quantize=kept(128, "float32", "column")),
    FormCase("rotary_rms_norm", (2, 3, 5, 80), F32, table=(2, 1, 5, 16)),
    FormCase("rotary_rms_norm", (2, 5, 3, 32), F32, table=(5, 1, 16), interleaved=True),
    FormCase("rotary_rms_norm", (5, 3, 24), table=(4,), weight=(3, 24), interleaved=True),
]
# Enough rows to take each block round its ring, and widths for each way to deal a row to threads.
LARGE = [
    FormCase("gated_rms_norm", (701, 4096), dtypes=FINE, gate_first=True),
    FormCase("gated_rms_norm", (3, 1501, 5, 128), dtypes=FINE),
    FormCase("gated_rms_norm", (301, 8, 512), weight=(8, 512), dtypes=FINE, gate_first=True),
    FormCase("gated_rms_norm", (150, 7, 64), weight=(150, 1, 64), eps=0.0),
    FormCase("gated_rms_norm", (2, 33, 1152), quantize=kept(128, "pow2", "row"), wrt=()),
    FormCase("rms_norm_add", (901, 769), F16, dtypes=FINE),
    FormCase("rms_norm_add", (301, 4100), wrt=("x", "residual")),
    FormCase("rms_norm_add", (301, 1), F32),
    FormCase("sandwich_rms_norm", (2001, 1152), dtypes=FINE, weight_offset=1.0),
    FormCase("sandwich_rms_norm", (401, 5376), dtypes=FINE | {"residual": F32}),
    FormCase("sandwich_rms_norm", (151, 20008), dtypes=FINE),
    FormCase("sandwich_rms_norm", (1, 4096), wrt=("post_weight",)),
    FormCase("rotary_rms_norm", (3, 1501, 5, 128), table=(1501, 1, 64), dtypes=FINE, wrt=NO_TABLES),
    FormCase("rotary_rms_norm", (3, 4, 501, 64), table=(3, 1, 501, 32), interleaved=True, wrt=NO_TABLES),
    FormCase(
        "rotary_rms_norm", (2, 301, 3, 256), table=(301, 1, 32), quantize=kept(128, "ue8m0", "packed16")
    ),
    FormCase("rotary_rms_norm", (2, 301, 3, 96), table=(301, 1, 48), dtypes={"cos": F16, "sin": F16}),
]


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    with jax.default_device(jax.devices("cuda" if request.param == "cuda" else "cpu")[0]):
        yield "reference" if request.param == "reference" else "cuda"


@pytest.mark.parametrize("case", SMALL, ids=repr)
@pytest.mark.parametrize("backend", ["reference", "emulated"], indirect=True)
def test_results_and_gradients(backend, case):
    check_form(case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE + SMALL[-1:], ids=repr)
def test_every_tiling(case):
    check_form(case, "cuda")


def test_nan_and_infinity_stay_in_their_rows(backend):
    case = FormCase("sandwich_rms_norm", (16, 64), wrt=("x", "residual"))
    run, (arrays, cotangents) = jax.jit(case.differentiate, static_argnums=2), case.draw()
    spoiled = arrays | {"x": arrays["x"].copy()}
    spoiled["x"][[1, 15], [0, -1]] = [np.nan, np.inf]
    actual, clean = (jax.tree.leaves(run(given, cotangents, backend)) for given in (spoiled, arrays))
    for result, clean_result in zip(map(np.asarray, actual), map(np.asarray, clean), strict=True):
        assert np.isnan(result[[1, 15]].astype(F32)).any(-1).all()
        assert_same_bits(np.delete(result, [1, 15], 0), np.delete(clean_result, [1, 15], 0))


def test_float16_overflows_nowhere_inside(backend):
    x = np.full((2, 64), 40000, F16)
    y, pullback = jax.vjp(lambda x: jaxnorm.gated_rms_norm(x, x, gate_first=True, backend=backend), x)
    np.testing.assert_array_equal(y, 1)
    np.testing.assert_allclose(pullback(y)[0], 0, atol=1e-7)


def test_fp8_without_the_plain_result(backend):
    arrays, _ = FormCase("sandwich_rms_norm", (5, 128)).draw()
    (alone, stream), (both, same_stream) = (
        jaxnorm.sandwich_rms_norm(**arrays, quantize=jaxnorm.Fp8(keep_unquantized=keep), backend=backend)
        for keep in (False, True)
    )
    assert alone.unquantized is None
    jax.tree.map(
        assert_same_bits, (alone.values, alone.scales, stream), (both.values, both.scales, same_stream)
    )


@pytest.mark.gpu
def test_a_hundred_backward_passes_have_the_same_bits():
    case = FormCase("sandwich_rms_norm", (701, 4096), dtypes=FINE)
    arguments = jax.device_put(case.draw())
    run = jax.jit(lambda arrays, cotangents: case.differentiate(arrays, cotangents, "cuda")[1])
    equal = jax.jit(lambda a, b: jax.numpy.stack([(a[name] == b[name]).all() for name in a]).all())
    first = run(*arguments)
    assert all(equal(first, run(*arguments)) for _ in range(100))
