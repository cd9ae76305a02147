"""Every option and mix of dtypes, and every subset of gradients that changes the backward kernel."""

import jax
import numpy as np
import pytest

import jaxnorm
from tests.conformance.harness import BF16, F16, F32, Case, Sample, check
from tests.conformance.oracle import Oracle

SHAPE = (3, 11, 256)
EVERYTHING = {
    "bias": True,
    "x2": True,
    "eps": 1e-3,
    "weight_offset": 0.5,
    "x_scale": 0.3,
    "out_scale": -1.7,
    "round_before_weight": True,
}

OPTIONS = [
    Case("rms_norm", SHAPE, weight=None, out_scale=3.0, weight_offset=1.0),
    Case("layer_norm", SHAPE, F16, weight=None, bias=True, eps=0.0),
    Case("gemma_rms_norm", SHAPE, eps=0.25),
    Case("gemma_fused_add_rms_norm", SHAPE, F16),
    Case("rms_norm", SHAPE, x2=True),
    Case("layer_norm", SHAPE, x_scale=0.3),
    Case("rms_norm", SHAPE, round_before_weight=True, dtypes={"weight": F32}, out_dtype=F32),
    Case("fused_add_rms_norm", SHAPE, round_residual=True),
    Case("fused_add_layer_norm", SHAPE, **EVERYTHING),
    Case("fused_add_layer_norm", (5, 777), F32, **EVERYTHING, round_residual=True, residual_dtype=BF16),
    Case("fused_add_rms_norm", (5, 40960), F16, **EVERYTHING),
    Case("rms_norm", (70, 24), F16, **EVERYTHING),
]

DTYPES = [
    Case("layer_norm", SHAPE, F16, bias=True, dtypes={"weight": BF16, "bias": F32}),
    Case("rms_norm", SHAPE, F32, dtypes={"weight": BF16}, out_dtype=F16),
    Case("rms_norm", SHAPE, x2=True, dtypes={"x2": F32}, out_dtype=F32),
    Case("fused_add_rms_norm", (9, 4096), dtypes={"residual": F32, "weight": F32}),
    Case("fused_add_layer_norm", SHAPE, residual_dtype=F32),
    Case("fused_add_rms_norm", SHAPE, F32, dtypes={"residual": BF16}, out_dtype=BF16),
    Case("fused_add_rms_norm", (9, 130), F16, dtypes={"residual": F32}, residual_dtype=BF16),
]

GRADIENTS = [
    Case("fused_add_layer_norm", SHAPE, **EVERYTHING, wrt=wrt)
    for wrt in [(), ("x",), ("x2",), ("residual",), ("weight",), ("bias",), ("x", "weight")]
]


@pytest.mark.parametrize("case", OPTIONS, ids=repr)
def test_options(backend, case):
    check(case, backend)


@pytest.mark.parametrize("case", DTYPES, ids=repr)
def test_mixed_dtypes(backend, case):
    check(case, backend)


@pytest.mark.parametrize("case", GRADIENTS, ids=repr)
def test_subsets_of_gradients(backend, case):
    check(case, backend)


def test_an_unused_stream_has_no_cotangent(backend):
    case = Case("fused_add_rms_norm", SHAPE, F32)
    arrays, (dy, _) = Sample(case).arguments()
    gradients = jax.jit(jax.grad(lambda arrays: (case.call(arrays, backend)[0] * dy).sum()))(arrays)
    expected = Oracle(arrays, {}, center=False).gradients(dy)
    for name, gradient in gradients.items():
        expected[name].admits(name, gradient)


@pytest.mark.parametrize("name", ["reference", "auto"])
def test_float64_computes_in_float64(name):
    x, dy = np.random.default_rng(0).normal(size=(2, 4, 33))
    with jax.enable_x64():
        y, pullback = jax.vjp(lambda x: jaxnorm.layer_norm(x, backend=name), x)
        (dx,) = pullback(dy)
    expected = Oracle({"x": x}, {}, center=True)
    np.testing.assert_allclose(y, expected.y.value, rtol=0, atol=1e-14, strict=True)
    np.testing.assert_allclose(dx, expected.gradients(dy)["x"].value, rtol=0, atol=1e-14, strict=True)
