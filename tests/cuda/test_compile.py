"""Kernels compile for every architecture, with no GPU."""

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.norm import config
from tests.conformance.form_harness import FormCase
from tests.conformance.harness import BF16, F16, F32, Case

pytest.importorskip("cutlass")

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"]
KEPT = jaxnorm.Fp8(keep_unquantized=True)


def covering_cases(gpu):
    """Between them: every way to load, reduce and store a row that `gpu` has."""
    widest = config.max_width(gpu)
    cases = [
        Case("layer_norm", (3, 50, 5, 77), F16, weight=(3, 1, 5, 77), bias=True, x2=True, x_scale=0.5),
        Case("rms_norm", (700, 4100), round_before_weight=True),
        Case("fused_add_layer_norm", (40, widest), F32, bias=True),
    ]
    if gpu.has_fp8:
        fp8 = jaxnorm.Fp8(32, "ue8m0", "packed32", keep_unquantized=True)
        cases.append(Case("fused_add_rms_norm", (2, 7, 1056), quantize=fp8, wrt=()))
    return cases


def lowered(case, backend="cuda"):
    def run(arrays):
        if not case.wrt:
            return case.call(arrays, backend)
        cotangents = tuple(None if d is None else jnp.ones(case.shape, d) for d in case.result_dtypes)
        return case.differentiate(arrays, cotangents, backend)

    return jax.jit(run).trace(case.types).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", getattr(request, "param", "sm_90a"))
    return device.target()


@pytest.mark.parametrize("gpu", ARCHITECTURES, indirect=True)
def test_each_pass_is_one_custom_call(gpu):
    for case in covering_cases(gpu):
        assert lowered(case).count("custom_call @jaxnorm_cuda") == (2 if case.wrt else 1), case


def lowered_form(case):
    run = jax.jit(case.differentiate, static_argnums=2)
    return run.trace(case.types, case.result_types, "cuda").lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("gpu", "case"),
    [
        ("sm_80", FormCase("gated_rms_norm", (5, 3, 77), weight=(3, 77))),
        ("sm_90a", FormCase("rotary_rms_norm", (2, 5, 3, 128), table=(5, 1, 64), quantize=KEPT)),
        ("sm_120a", FormCase("sandwich_rms_norm", (5, 20008))),
    ],
    indirect=["gpu"],
    ids=str,
)
def test_each_pass_of_a_form_is_one_custom_call(gpu, case):
    assert lowered_form(case).count("custom_call @jaxnorm_cuda") == 2


def test_new_leading_extents_compile_no_form(gpu):
    lowered_form(FormCase("rotary_rms_norm", (2, 5, 3, 16), table=(5, 1, 8), wrt=()))
    compiles = jaxnorm.cache_info().compiles
    assert "jaxnorm_cuda" in lowered_form(FormCase("rotary_rms_norm", (7, 9, 4, 16), table=(9, 1, 8), wrt=()))
    assert jaxnorm.cache_info().compiles == compiles


def test_a_new_row_count_compiles_nothing(gpu):
    lowered(Case("rms_norm", (64, 512)))
    compiles = jaxnorm.cache_info().compiles
    for shape in [(1, 512), (100_003, 512), (3, 5, 512), (512,)]:
        assert "jaxnorm_cuda" in lowered(Case("rms_norm", shape))
    assert jaxnorm.cache_info().compiles == compiles


def test_statistics_are_written_only_for_a_gradient(gpu):
    statistic = "tensor<64x1xf32>"
    assert statistic in lowered(Case("rms_norm", (64, 512)))
    assert statistic not in lowered(Case("rms_norm", (64, 512), wrt=()))


def test_no_scratch_is_kept_for_a_gradient_that_nobody_wants(gpu):
    partial_sums = "x512xf32>"
    assert partial_sums in lowered(Case("rms_norm", (64, 512)))
    assert partial_sums not in lowered(Case("rms_norm", (64, 512), wrt=("x",)))


def test_dependent_launch_can_be_turned_off(gpu, monkeypatch):
    case = Case("rms_norm", (64, 512), wrt=())
    with_pdl = lowered(case)
    monkeypatch.setenv("JAXNORM_PDL", "0")
    assert lowered(case) != with_pdl


@pytest.mark.parametrize(
    ("gpu", "case", "reason"),
    [
        ("sm_90a", Case("rms_norm", (2, 262145)), "wider than the 262144"),
        ("sm_80", Case("rms_norm", (2, 16392)), "wider than the 16384"),
        ("sm_80", Case("rms_norm", (2, 128), quantize=jaxnorm.Fp8(), wrt=()), "sm_80 has no FP8"),
        ("sm_90a", Case("rms_norm", (2**31, 1), BF16, wrt=()), "at most .* rows"),
        ("sm_90a", Case("rms_norm", (8, 128), axis=0), "not the last"),
    ],
    indirect=["gpu"],
)
def test_what_no_kernel_serves_takes_the_reference_or_says_why(gpu, case, reason):
    assert "jaxnorm_cuda" not in lowered(case, "auto")
    with pytest.raises(jaxnorm.BackendError, match=reason):
        lowered(case)


def test_an_unknown_architecture_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "hopper")
    with pytest.raises(ValueError, match="JAXNORM_CUDA_ARCH must be one of"):
        lowered(Case("rms_norm", (8, 128)))
