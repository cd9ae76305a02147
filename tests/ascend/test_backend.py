"""When the Ascend back end is taken, what it says when it is not, and its way to a device binary."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.backends import choice
from jaxnorm.backends.ascend import backend as ascend
from jaxnorm.backends.ascend.backend import AscendBackend
from jaxnorm.backends.ascend.runtime import Handler, Runtime
from tests.ascend import counters
from tests.ascend.test_conformance import PLAIN
from tests.conformance.harness import BF16, F16, F32, Case, Sample, check

FORWARD = Case("rms_norm", PLAIN.shape, dtypes={"weight": np.float32}, wrt=())


@pytest.fixture
def cpu_as_npu(emulator, monkeypatch):
    """Lets "ascend" serve the CPU platform through the emulator, with its self-test still to run."""
    monkeypatch.setitem(
        choice.KERNEL_BACKENDS, "ascend", choice.KERNEL_BACKENDS["ascend"]._replace(platforms=("cpu",))
    )
    monkeypatch.setattr(ascend, "BACKEND", AscendBackend(emulator))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def no_cann(monkeypatch, tmp_path):
    for name in ("BISHENG_HOME", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def lower_for(platform, backend):
    function = jax.jit(lambda arrays: FORWARD.call(arrays, backend))
    return function.trace(FORWARD.types).lower(lowering_platforms=(platform,)).as_text()


def test_auto_never_takes_the_emulator(emulator):
    assert "jaxnorm_ascend" not in lower_for("cpu", "auto")
    assert "@jaxnorm_ascend_emulator" in lower_for("cpu", "ascend-emulator")


def test_auto_takes_the_kernel_after_one_self_test(emulator, cpu_as_npu):
    for expected_launches in (3, 1):  # the self-test has a forward and a backward
        before = counters.launches()
        check(FORWARD, "auto")
        assert counters.launches() - before == expected_launches


def test_explain_says_how_far_the_kernels_are_verified(cpu_as_npu):
    (call,) = jaxnorm.explain(lambda arrays: FORWARD.call(arrays, "auto"), FORWARD.types)
    assert call.backend == "ascend"
    assert "verified under emulation, never run on an NPU" in call.reason


def skip_custom_calls(source, operands, results, *_):
    return {name: jnp.zeros(result.shape, result.dtype) for name, result in results.items()}


@pytest.mark.parametrize(
    ("attribute", "fault", "reason"),
    [
        ("launch", skip_custom_calls, "wrong y .* may be skipping custom calls"),
        ("binary", lambda _: b"junk", "could not run .*aclrtBinaryLoadFromData"),
    ],
)
def test_a_failed_self_test_leaves_the_reference(emulator, cpu_as_npu, monkeypatch, attribute, fault, reason):
    monkeypatch.setattr(emulator, attribute, fault)
    with pytest.warns(UserWarning, match=reason):
        check(FORWARD, "auto")
    with pytest.raises(jaxnorm.BackendError, match=reason):
        check(FORWARD, "ascend")


def test_another_chip_is_given_no_kernel(emulator, cpu_as_npu, monkeypatch):
    assert emulator.handler().chip_name() == "Ascend950 (emulated)"
    monkeypatch.setattr(Handler, "chip_name", lambda _: "Ascend910B3")
    before = counters.launches()
    with pytest.warns(UserWarning, match="need an Ascend 950, but this NPU is an Ascend910B3"):
        check(FORWARD, "auto")
    assert counters.launches() == before


def test_a_kernel_that_does_not_compile_is_an_error(emulator, cpu_as_npu, tamper):
    tamper(text=lambda text: f"#error planted\n{text}")
    with pytest.raises(RuntimeError, match="#error planted"):
        check(FORWARD, "auto")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("rms_norm", (2, 65536), wrt=()), r"one row of 65536 needs \d+ bytes"),
        (Case("rms_norm", (2, 64), F16, wrt=()), "but x is float16"),
        (Case("rms_norm", (2, 64), out_dtype=F16, wrt=()), "but y is float16"),
        (Case("rms_norm", (5, 2, 64), weight=(2, 64), wrt=()), "one weight and bias for all rows"),
    ],
    ids=repr,
)
def test_what_no_kernel_serves_takes_the_reference(cpu_as_npu, case, reason):
    check(case, "auto")
    with pytest.raises(jaxnorm.BackendError, match=reason):
        check(case, "ascend")


def test_rows_whose_scales_have_a_stride_beyond_32_bits_are_declined(cpu_as_npu):
    case = Case("rms_norm", (2**29, 32), quantize=jaxnorm.Fp8(32, scale_layout="column"))
    (call,) = jaxnorm.explain(lambda arrays: case.call(arrays, "auto"), case.types)
    assert (call.backend, call.reason) == ("reference", f"the Ascend kernels serve at most {2**28} rows")


@pytest.mark.parametrize(("wide", "wrt"), [("bias", "x"), ("weight", "weight"), ("x2", "bias")])
def test_float64_that_the_backward_sees_only_in_the_statistics(cpu_as_npu, wide, wrt):
    case = Case("layer_norm", (3, 64), F32, bias=True, x2=True, dtypes={wide: np.float64}, wrt=(wrt,))
    arrays, cotangents = Sample(case).arguments()
    with jax.enable_x64():
        calls = jaxnorm.explain(lambda arrays: case.differentiate(arrays, cotangents, "auto"), arrays)
        actual, expected = (case.differentiate(arrays, cotangents, b)[1] for b in ("auto", "reference"))
    np.testing.assert_allclose(actual[wrt], expected[wrt], rtol=2**-22)
    assert [call.backend for call in calls] == ["reference"] * 2


def test_a_float32_backward_rounds_to_float16_as_its_forward_did(cpu_as_npu):
    options = {"out_dtype": F32, "round_before_weight": True, "wrt": ("weight",)}
    case = Case("fused_add_rms_norm", (5, 64), F32, dtypes={"x": F16}, **options)
    arrays, cotangents = Sample(case).arguments()
    calls = jaxnorm.explain(lambda arrays: case.differentiate(arrays, cotangents, "auto"), arrays)
    assert [call.backend for call in calls] == ["reference", "ascend"]
    check(case, "auto")


def test_the_norm_forms_take_the_reference(cpu_as_npu):
    x = np.ones((2, 64), F32)
    (call,) = jaxnorm.explain(jaxnorm.gated_rms_norm, x, x)
    assert call.backend == "reference"
    assert "plain norms and fused adds" in call.reason


def test_flex_gemm_takes_the_reference(cpu_as_npu):
    a = jnp.ones((4, 8), BF16)
    np.testing.assert_array_equal(jaxnorm.flex_gemm(a, a.T, lambda acc: acc + 1), 9)
    with pytest.raises(jaxnorm.BackendError, match="GEMM"):
        jaxnorm.flex_gemm(a, a.T, lambda acc: acc + 1, backend="ascend")


@pytest.mark.parametrize("platform", ["npu", "ascend", "ASCEND"])
def test_each_missing_tool_is_named(no_cann, monkeypatch, platform):
    monkeypatch.setitem(sys.modules, "tilelang", None)
    monkeypatch.setenv("CXX", "clang++-99 -v")
    with pytest.raises(jaxnorm.BackendError) as error:
        lower_for(platform, "ascend")
    for name in ("TileLang", "`ascend` extra", "clang++-99", "CANN", "bisheng", "libascendcl.so"):
        assert name in str(error.value)


def test_a_tilelang_without_the_dialect_is_named(monkeypatch, tmp_path):
    (tmp_path / "tilelang").mkdir()
    (tmp_path / "tilelang/__init__.py").touch()
    monkeypatch.delitem(sys.modules, "tilelang", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jaxnorm.BackendError, match=r"no Ascend 950 dialect .*`ascend` extra"):
        lower_for("cpu", "ascend-emulator")


@pytest.fixture
def fake_cann(emulator, monkeypatch, tmp_path):
    """A toolkit whose compiler and linker record their options and pass their input on."""
    tool = f"""#!{sys.executable}
import pathlib, sys
*options, source, _, result = ["", "", *sys.argv]
if result == "--version":
    print("clang version {tmp_path}")
else:
    pathlib.Path(result).write_text(pathlib.Path(source).read_text() + " ".join(options))
"""
    (tmp_path / "bin").mkdir()
    for name in ("bisheng", "ld.lld"):
        (tmp_path / "bin" / name).write_text(tool)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "libascendcl.so").symlink_to(emulator.acl_path())
    for name in ("BISHENG_HOME", "LD_LIBRARY_PATH", "TILELANG_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.mark.parametrize("platform", ["npu", "ascend", "ASCEND"])
def test_lowering_for_an_npu_embeds_what_bisheng_built(fake_cann, monkeypatch, platform):
    registered = []
    monkeypatch.setattr(
        jax.ffi, "register_ffi_target", lambda name, _, platform: registered.append((name, platform))
    )
    monkeypatch.setattr(ascend, "BACKEND", AscendBackend(Runtime()))
    monkeypatch.setattr(AscendBackend, "_self_test_failure", None)

    module = lower_for(platform, "auto")

    assert registered == [("jaxnorm_ascend", name) for name in ("npu", "ascend", "ASCEND")]
    for part in ("@jaxnorm_ascend(", "asc_copy_gm2ub_align", "--npu-arch=dav-3510", "-m aicorelinux"):
        assert part in module


def test_cann_without_a_jax_plugin(fake_cann, monkeypatch):
    monkeypatch.setattr(Runtime, "platforms", ("absent",))
    assert "install an Ascend PJRT plugin" in AscendBackend(Runtime()).unavailable()
