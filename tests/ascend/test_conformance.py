"""A covering set of the conformance suite: each option, buffer and kind of tiling occurs at least once."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxnorm
from tests.ascend import counters
from tests.conformance import test_fp8, test_guarantees, test_known_faults
from tests.conformance.harness import F32, Case, Sample, assert_quantized, check
from tests.conformance.oracle import Oracle
from tests.conformance.test_fp8 import kept
from tests.conformance.test_options import EVERYTHING

FINE = {"weight": F32, "bias": F32}  # one missing row shows in a float32 gradient
PLAIN = Case("rms_norm", (47, 4096), dtypes=FINE)

# Rows enough to take each of the emulator's cores round all its stages, and end on a partial tile.
CASES = {
    "three stages": PLAIN,
    "two stages, nothing resident": Case("fused_add_rms_norm", (23, 7168), round_residual=True),
    "one stage": Case("gemma_rms_norm", (7, 16384), x2=True, wrt=()),
    "every option, odd width": Case("fused_add_layer_norm", (3, 67, 777), **EVERYTHING),
    "float32, narrow, no weight": Case("layer_norm", (1031, 7), F32, weight=None, out_scale=3.0),
    "float32 stream": Case("fused_add_rms_norm", (300, 320), dtypes={"residual": F32}, wrt=("residual",)),
    "parameter gradients alone": Case("layer_norm", (2, 128), bias=True, x_scale=0.3, wrt=("weight", "bias")),
    "fp8 by row": Case("rms_norm", (47, 4096), quantize=kept(128, "float32", "row"), wrt=()),
    "fp8 by column": Case("layer_norm", (3, 67, 2080), F32, quantize=kept(32, "pow2", "column"), wrt=()),
    "fp8 packed16": Case("fused_add_rms_norm", (3, 67, 640), quantize=kept(128, "ue8m0", "packed16"), wrt=()),
    "fp8 packed32": Case("rms_norm", (3, 7, 160), quantize=kept(32, "ue8m0", "packed32"), wrt=()),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(backend, name):
    check(CASES[name], backend)


def test_nan_and_infinity_stay_in_their_rows(backend):
    case = Case("rms_norm", (16, 4096), dtypes=FINE)
    test_guarantees.test_nan_and_infinity_stay_in_their_rows(backend, case)


def test_conversions_follow_the_choice_of_saturation(backend):
    """TileLang schedules a statement without dependencies last in this kernel."""
    check(Case("rms_norm", (5, 3, 16640), quantize=kept(32, "ue8m0", "packed32"), wrt=()), backend)


def test_a_constant_row_is_centred_to_zero(backend):
    test_known_faults.test_a_constant_row_is_centred_to_zero(backend, 768)


test_bits_of_a_row = test_known_faults.test_the_bits_of_a_row_do_not_depend_on_the_batch
test_extreme_fp8_groups = test_fp8.test_zero_subnormal_huge_and_non_finite_groups
test_rounding_of_the_residual = test_known_faults.test_the_residual_is_rounded_only_on_request
test_mean_between_floats = test_known_faults.test_the_mean_may_lie_between_two_floats
test_gemma_offset = test_known_faults.test_gemma_adds_its_offset_in_float32


def test_fp8_without_the_plain_result(backend):
    case = CASES["fp8 by row"]
    arrays, _ = Sample(case).arguments()
    alone = jaxnorm.rms_norm(**arrays, quantize=jaxnorm.Fp8(), backend=backend)
    assert_quantized(alone, case.call(arrays, backend)[0].unquantized)


def quantize_rows(name, rows, backend):
    """By the kernel of `CASES[name]`. Also gives the program's text."""
    like = CASES[name]
    case = Case(like.norm, (*rows, like.shape[-1]), like.types["x"].dtype, **like.options)
    run = jax.jit(lambda arrays: case.call(arrays, backend)[0])
    arrays, _ = Sample(case).arguments()
    return run(arrays), run.lower(arrays).as_text()


# More sequences than the emulator's three cores, fewer, and each length of padding.
@pytest.mark.parametrize("rows", [(7, 5), (2, 2, 6), (2, 35), (1,), (4, 8)], ids=str)
@pytest.mark.parametrize("name", ["fp8 by column", "fp8 packed32"])
def test_the_kernel_zeroes_the_padding_of_scales(backend, name, rows):
    quantized, program = quantize_rows(name, rows, backend)
    assert_quantized(quantized, quantized.unquantized)
    assert "stablehlo.pad" not in program


@pytest.mark.parametrize(("rows", "shape"), [((3, 0), (3, 2, 0)), ((0, 5), (0, 2, 8))], ids=str)
def test_zero_rows_have_no_scales_to_pad(backend, rows, shape):
    quantized, _ = quantize_rows("fp8 packed32", rows, backend)
    assert np.asarray(quantized.scales).shape == shape


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_run_on_their_own_devices(emulator, axis_type):
    case = Case("rms_norm", (4, 10, 4096), dtypes=FINE)
    arrays, (dy, _) = Sample(case).arguments()
    mesh = jax.make_mesh((4, 2), ("batch", "sequence"), (axis_type,) * 2, devices=jax.devices("cpu"))
    x, sharded_dy = jax.device_put((arrays["x"], dy), NamedSharding(mesh, PartitionSpec("batch", "sequence")))
    run = jax.jit(case.differentiate, static_argnums=2)

    with jax.set_mesh(mesh):
        (y, _), gradients = jax.block_until_ready(
            run(arrays | {"x": x}, (sharded_dy, None), "ascend-emulator")
        )

    assert counters.bytes_moved()[0] == x.nbytes // 8
    expected = Oracle(arrays, {}, center=False)
    expected.y.admits("y", np.asarray(y))
    for name, bound in expected.gradients(dy).items():
        if name in gradients:
            bound.admits(name, np.asarray(gradients[name]))
