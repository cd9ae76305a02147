"""FP8 values and scales have the bits that a float32 NumPy routine gets from the plain result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.conformance import oracle
from tests.conformance.harness import BF16, F16, F32, Case, Sample, assert_quantized, check

FORMATS = ("float32", "pow2", "ue8m0")
ENCODINGS = [(f, layout) for f in FORMATS for layout in ("row", "column")]
ENCODINGS += [("ue8m0", "packed16"), ("ue8m0", "packed32")]


def kept(*arguments):
    return jaxnorm.Fp8(*arguments, keep_unquantized=True)


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize(("scale_format", "layout"), ENCODINGS)
def test_formats_and_layouts(backend, group_size, scale_format, layout):
    for rows in (7, 8, 1):  # of 5 groups, so that words and rows are both padded
        spec = kept(group_size, scale_format, layout)
        check(Case("rms_norm", (3, rows, 5 * group_size), quantize=spec, wrt=()), backend)


CALLS = [
    Case("layer_norm", (33, 32), F16, bias=True, quantize=kept(32, "ue8m0", "packed32"), wrt=()),
    Case("rms_norm", (2, 9, 6, 128), weight=(6, 128), quantize=kept(128, "pow2", "column"), wrt=()),
    Case("layer_norm", (3, 5, 384), weight=(3, 1, 384), quantize=kept(128, "ue8m0", "packed16"), wrt=()),
    Case("gemma_rms_norm", (1031, 4096), F32, quantize=kept(), wrt=()),
    Case("gemma_fused_add_rms_norm", (2, 67, 7168), quantize=kept(128, "ue8m0", "packed32"), wrt=()),
    Case("rms_norm", (5, 16384), F32, out_dtype=BF16, quantize=kept(32, "float32", "column"), wrt=()),
    Case("rms_norm", (6, 513 * 128), quantize=kept(128, "ue8m0", "packed32"), wrt=()),
    Case("fused_add_layer_norm", (3, 262144), quantize=kept(32), wrt=()),
    Case("rms_norm", (3, 5, 128), axis=(1, 2), quantize=kept(32, "ue8m0", "packed32"), wrt=()),
    Case("fused_add_rms_norm", (809, 5120), quantize=kept(128, "float32", "column")),
    Case(
        "fused_add_layer_norm",
        (9, 256),
        bias=True,
        x2=True,
        x_scale=0.3,
        out_scale=2.5,
        round_before_weight=True,
        round_residual=True,
        quantize=kept(32, "pow2"),
    ),
]


@pytest.mark.parametrize("case", CALLS, ids=repr)
def test_with_every_norm(backend, case):
    check(case, backend)


@pytest.mark.parametrize("spec", [kept(), kept(32, "ue8m0", "packed32")], ids=repr)
def test_the_plain_result_is_optional(backend, spec):
    arrays, _ = Sample(Case("rms_norm", (1031, 4096))).arguments()
    alone = dataclasses.replace(spec, keep_unquantized=False)
    quantized = jaxnorm.rms_norm(**arrays, quantize=alone, backend=backend)
    assert quantized.unquantized is None
    assert_quantized(quantized, jaxnorm.rms_norm(**arrays, quantize=spec, backend=backend).unquantized)


def extreme_groups():
    """Groups of 32 float32 values, on the edges of the scale's range and of FP8's rounding."""
    ramp = np.linspace(-1, 1, 32)
    powers = 448 * 2.0 ** np.arange(-20, 100, 17)
    maxima = [
        0,
        1e-42,
        1e-36,
        448 * 2.0**-126,
        1e-35,
        1e-30,
        9e-5,
        1e-4,
        465,
        1e30,
        3e38,
        *powers,
        *powers * (1 + 2.0**-23),
    ]
    ties = np.r_[448, np.arange(17, 32), (np.arange(16) + 0.5) * 2.0**-9]
    spoiled = [np.where(np.arange(32) == 5, value, ramp) for value in (np.nan, np.inf, -np.inf)]
    rng = np.random.default_rng(0)
    random = rng.normal(size=(100, 32)) * 10 ** rng.uniform(-32, 30, (100, 1))
    return np.vstack([np.outer(maxima, ramp), ties, -ties, *spoiled, random]).astype(np.float32).ravel()


def check_extremes(backend, scale_format):
    weight = extreme_groups()  # the result itself, since rows of ones stay ones
    x = np.ones((2, weight.size), np.float32)
    quantized = jaxnorm.rms_norm(x, weight, eps=0.0, quantize=kept(32, scale_format), backend=backend)
    np.testing.assert_allclose(quantized.unquantized[0], weight, rtol=2**-21, atol=np.finfo(F32).tiny)
    assert_quantized(quantized, quantized.unquantized)


@pytest.mark.parametrize("scale_format", FORMATS)
def test_zero_subnormal_huge_and_non_finite_groups(backend, scale_format):
    check_extremes(backend, scale_format)


@pytest.mark.gpu
@pytest.mark.parametrize("scale_format", FORMATS)
def test_the_reference_has_the_same_bits_on_a_gpu(scale_format):
    check_extremes("reference", scale_format)


@pytest.mark.parametrize(("min_amax", "scale"), [(0, 2.0**-126), (1e-4, np.float32(1e-4) / np.float32(448))])
def test_an_all_zero_group_has_a_positive_scale(backend, min_amax, scale):
    x = np.repeat([[0, 1]], 128, axis=1).astype(BF16)
    quantized = jaxnorm.rms_norm(x, quantize=jaxnorm.Fp8(min_amax=min_amax), backend=backend)
    np.testing.assert_array_equal(np.asarray(quantized.values, F32), x.astype(F32) * 448)
    assert quantized.scales[0, 0] == scale


@pytest.mark.parametrize(("scale_format", "layout"), [("float32", "row"), *ENCODINGS[-3:]])
def test_dequantize_multiplies_and_passes_gradients_straight_through(backend, scale_format, layout):
    case = Case("rms_norm", (3, 7, 160), quantize=kept(32, scale_format, layout))
    arrays, (dy, _) = Sample(case).arguments()

    def loss(arrays):
        quantized, _ = case.call(arrays, backend)
        return jnp.vdot(quantized.dequantize(), dy.astype(F32)), (quantized, quantized.dequantize())

    gradients, (quantized, product) = jax.jit(jax.grad(loss, has_aux=True))(arrays)
    values, scales = oracle.quantize(quantized.unquantized, 32, scale_format.replace("ue8m0", "pow2"), "row")
    np.testing.assert_array_equal(product, values.astype(F32) * scales.repeat(32, -1))
    expected = oracle.Oracle(arrays, {}, center=False).gradients(dy)
    for name, gradient in gradients.items():
        expected[name].admits(name, gradient)


@pytest.mark.parametrize(
    ("keep", "use"),
    [(keep, use) for keep in (False, True) for use in ("values", "scales")] + [(False, "dequantize")],
)
def test_a_gradient_through_fp8_is_refused(backend, keep, use):
    def loss(x):
        quantized = jaxnorm.rms_norm(x, quantize=jaxnorm.Fp8(keep_unquantized=keep), backend=backend)
        return (quantized.dequantize() if use == "dequantize" else getattr(quantized, use)).astype(F32).sum()

    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.eval_shape(jax.grad(loss), jnp.ones((4, 128)))
