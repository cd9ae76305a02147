"""Which back end serves a call, and how a user finds out."""

import importlib.util
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.backends import choice
from tests.support import opaque
from tests.support.meshes import Run, make_mesh, run_python, with_gradients

pytestmark = pytest.mark.usefixtures("automatic_kernels")

X = np.ones((4, 128), np.float32)


def launches(function):
    jax.block_until_ready(function(X))
    return opaque.take_work().launches


def lower_for_cuda(function):
    return jax.jit(lambda x: function(x)).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def test_the_argument_beats_the_context_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("JAXNORM_BACKEND", "reference")
    assert launches(jaxnorm.rms_norm) == 0
    with jaxnorm.use_backend("opaque"):
        assert launches(jaxnorm.rms_norm) == 1
        assert launches(partial(jaxnorm.rms_norm, backend="reference")) == 0
    assert launches(jaxnorm.rms_norm) == 0


def test_a_jitted_function_follows_the_context():
    function, counts = jax.jit(lambda x: jaxnorm.rms_norm(x)), []
    for name in ("auto", "reference", "auto"):
        with jaxnorm.use_backend(name):
            counts.append(launches(function))
    assert counts == [1, 0, 1]


def test_a_pullback_keeps_the_back_end_of_its_forward_pass():
    _, pullback = jax.vjp(partial(jaxnorm.rms_norm, backend="opaque"), X)
    with jaxnorm.use_backend("reference"):
        assert launches(pullback) == 2


def test_an_unknown_name_says_where_it_came_from(monkeypatch):
    with pytest.raises(ValueError, match=r"use_backend must be one of .*'gpu'"):
        jaxnorm.use_backend("gpu")
    monkeypatch.setenv("JAXNORM_BACKEND", "gpu")
    with pytest.raises(ValueError, match="JAXNORM_BACKEND must be one of"):
        jaxnorm.rms_norm(X)


def test_only_auto_falls_back():
    assert launches(partial(jaxnorm.rms_norm, axis=0)) == 0
    with pytest.raises(jaxnorm.BackendError, match="not the last"):
        jaxnorm.rms_norm(X, axis=0, backend="opaque")
    for name in ("cuda", "ascend"):
        with pytest.raises(jaxnorm.BackendError, match="this computation is for cpu"):
            jaxnorm.rms_norm(X, backend=name)


def test_a_kernel_that_fails_to_compile_is_an_error(monkeypatch):
    def fail(*_):
        raise RuntimeError("the compiler broke")

    monkeypatch.setattr(opaque.BACKEND, "forward", fail)
    with pytest.raises(RuntimeError, match="the compiler broke"):
        jax.jit(lambda x: jaxnorm.rms_norm(x))(X)


def test_a_gpu_without_the_extra_warns_once(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "cutlass" else find_spec(n, *a)
    )
    choice._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = [lower_for_cuda(norm) for norm in (jaxnorm.rms_norm, jaxnorm.layer_norm)]
    assert ["pip install 'jaxnorm[cuda13]'" in str(warning.message) for warning in caught] == [True]
    assert not any("custom_call" in text for text in texts)
    with pytest.raises(jaxnorm.BackendError, match="pip install"):
        lower_for_cuda(partial(jaxnorm.rms_norm, backend="cuda"))


def test_explain_finds_calls_at_any_depth():
    def branch(x):
        return jaxnorm.layer_norm(x, axis=0)

    def model(x, repeats):
        x = jax.jit(jax.checkpoint(jaxnorm.rms_norm))(x)
        x = lax.scan(lambda x, _: (jaxnorm.rms_norm(x, backend="reference"), None), x, length=repeats)[0]
        x = lax.cond(x[0, 0] > 0, branch, lambda x: x, x)
        return jax.vmap(jaxnorm.layer_norm)(x.astype(jnp.bfloat16)[:0])

    before = jaxnorm.cache_info()
    assert [str(call).partition(" at ")[0] for call in jaxnorm.explain(model, X, 3)] == [
        "rms_norm of float32[4, 128]: opaque (a kernel serves this call)",
        "rms_norm of float32[4, 128]: reference (backend='reference' was asked for)",
        "layer_norm of float32[4, 128]: reference (the normalised axes (-2,) are not the last ones)",
        "layer_norm of bfloat16[0, 128]: reference (its first operand is empty)",
    ]
    assert (jaxnorm.cache_info(), opaque.take_work()) == (before, (0, 0))
    assert str(jaxnorm.explain(jnp.sin, X)) == "no jaxnorm calls"


def test_explain_lists_backward_passes_and_each_reference_call_once():
    def model(x):
        return jaxnorm.layer_norm(jaxnorm.rms_norm(x, backend="reference")).sum()

    calls = jaxnorm.explain(jax.vmap(jax.grad(model)), jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert [(call.operation, call.backend) for call in calls] == [
        ("rms_norm", "reference"),
        ("layer_norm", "opaque"),
        ("layer_norm_backward", "opaque"),
    ]


def test_explain_neither_reuses_nor_spoils_a_trace():
    function = jax.jit(partial(jaxnorm.rms_norm, backend="reference"))
    function(X)
    assert len(jaxnorm.explain(function, X)) == 1
    assert "marker" not in str(jax.make_jaxpr(function)(X))


@pytest.mark.parametrize("how", ["one device", "argument", "in_shardings", "ambient mesh", "shard_map"])
def test_explain_counts_devices_as_lowering_does(hidden_shardings, how):
    """With the shardings hidden, an odd middle axis needs too many slots once XLA may split it."""
    mesh, x, weight = make_mesh("auto"), np.ones((8, 4 * 77 + 2, 2, 4), np.float32), np.ones(4, np.float32)
    rows, function = NamedSharding(mesh, P(("a", "b"))), with_gradients(jaxnorm.rms_norm)
    if how == "argument":
        x = jax.device_put(x, rows)
    elif how == "in_shardings":
        function = jax.jit(function, in_shardings=(rows, None))
    elif how == "shard_map":
        function = with_gradients(
            jax.shard_map(jaxnorm.rms_norm, mesh=mesh, in_specs=(rows.spec, P()), out_specs=rows.spec)
        )
    with jax.set_mesh(mesh if how == "ambient mesh" else None):
        backends = [call.backend for call in jaxnorm.explain(function, x, weight)]
        ran = Run(function, x, weight).work.launches > 0
    assert ran == (how in ("one device", "shard_map"))
    assert backends == ["opaque" if ran else "reference"] * 2


def test_explain_takes_keywords_and_names_the_line_and_the_sizes():
    def model(x, *, weight, eps):
        y, _ = jaxnorm.fused_add_rms_norm(x, x, eps=eps)
        return jaxnorm.flex_gemm(y, weight, jnp.tanh)

    norm, gemm = jaxnorm.explain(model, X, weight=np.ones((128, 16), np.float32), eps=0.1)
    line = model.__code__.co_firstlineno
    assert norm.operation == "fused_add_rms_norm" and f"test_choice.py:{line + 1} " in norm.source
    assert gemm.sizes == "N = 16, K = 128, with tanh" and f"test_choice.py:{line + 2} " in str(gemm)
    assert tuple(gemm) == ("flex_gemm", X.shape, X.dtype, "reference", "this back end has no GEMM")


def test_explain_ignores_what_jit_would_drop(hopper):
    def model(a, b):
        jaxnorm.rms_norm(a)
        return jaxnorm.flex_gemm(a, b, lambda acc: (jnp.tanh(acc), acc.cumsum(-1)))[0]

    types = [jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)] * 2
    assert [call[::3] for call in jaxnorm.explain(model, *types, platform="cuda")] == [("flex_gemm", "cuda")]


def test_explain_for_another_platform(monkeypatch):
    pytest.importorskip("cutlass")
    quantized = partial(jaxnorm.rms_norm, quantize=jaxnorm.Fp8())
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    assert jaxnorm.explain(quantized, X, platform="cuda")[0].backend == "cuda"
    assert "no kernel for the tpu" in jaxnorm.explain(quantized, X, platform="tpu")[0].reason
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_80")
    (call,) = jaxnorm.explain(quantized, X, platform="cuda")
    assert (call.backend, call.reason) == ("reference", "sm_80 has no FP8 conversion")


def test_importing_is_light():
    run_python("""
        import sys, jax, jaxnorm
        heavy = {"cutlass", "cuda", "tilelang", "flax", "torch"} & set(sys.modules)
        assert not heavy, heavy
        for name in jaxnorm.__all__:
            getattr(jaxnorm, name)
        jax.config.update("jax_num_cpu_devices", 3)  # which raises once a back end has started
        assert len(jax.devices("cpu")) == 3
    """)


def test_the_command_reports_and_checks():
    output = run_python("import runpy; runpy.run_module('jaxnorm', run_name='__main__')", JAX_PLATFORMS="cpu")
    lines = {line[:38].strip(): line[38:] for line in output.splitlines()}
    assert lines["jax"] == jax.__version__
    assert lines["cuda"].startswith("unavailable: ") and "never run on an NPU" in lines["ascend"]
    assert lines["rms_norm on reference"].startswith("ok") and "plain jax.numpy" in lines["forward"]


def test_the_command_fails_on_a_wrong_result(monkeypatch, capsys):
    from jaxnorm import __main__ as command

    monkeypatch.setattr("sys.argv", ["jaxnorm"])
    monkeypatch.setattr(command, "_timings", lambda: iter(()))
    monkeypatch.setattr(jaxnorm, "rms_norm", lambda x, w: jaxnorm.gemma_rms_norm(x, w))
    assert command.main() == 1
    assert capsys.readouterr().out.count("FAILED") == 1


@pytest.mark.parametrize("name", ["eps", "weight_offset", "x_scale", "out_scale"])
def test_a_constant_must_fit_the_precision_of_the_call(name):
    with pytest.raises(ValueError, match=f"{name} must be finite in float32"):
        jaxnorm.rms_norm(X, X[0], **{name: 1e39})
    with jax.enable_x64():
        assert np.isfinite(jaxnorm.rms_norm(np.float64(X), X[0], **{name: 1e39}, backend="reference")).all()
