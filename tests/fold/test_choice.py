"""Which kernels a chain runs on, found with no GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import fold
from tests.fold import model

FOLDED = ["flex_gemm"] * 2
SEPARATE = ["rms_norm"]


def chain_types(rows=16384, width=1024, dtype=jnp.bfloat16):
    shapes = [(rows, width), (width, width), (rows, width), (width,), (width, 3 * width)]
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("arch", "types", "options", "expected"),
    [
        ("sm_90a", chain_types(), {}, FOLDED),
        ("sm_90a", chain_types(), {"fold": False}, SEPARATE),
        ("sm_90a", chain_types(dtype=jnp.float16), {"fold": True}, SEPARATE),
        ("sm_90a", chain_types(dtype=jnp.float32), {}, SEPARATE),
        ("sm_90a", chain_types(width=1028), {}, SEPARATE),
        ("sm_80", chain_types(), {}, SEPARATE),
    ],
    ids=["hopper", "on request", "float16", "float32", "unaligned", "ampere"],
)
def test_auto_folds_only_where_the_gemm_kernel_runs(monkeypatch, arch, types, options, expected):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", arch)
    calls = jaxnorm.explain(partial(fold.linear_norm_linear, **options), *types, platform="cuda")
    assert [(call.operation, call.backend) for call in calls] == [(name, "cuda") for name in expected]


@pytest.mark.parametrize(
    ("axis_type", "backend", "expected"),
    [(AxisType.Explicit, "auto", FOLDED), (AxisType.Auto, "auto", SEPARATE), (AxisType.Auto, "cuda", FOLDED)],
    ids=["explicit", "auto", "auto on request"],
)
def test_an_auto_mesh_folds_only_on_request(monkeypatch, axis_type, backend, expected):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    fsdp = NamedSharding(jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")), P("data"))
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=fsdp) for t in chain_types()]
    calls = jaxnorm.explain(partial(fold.linear_norm_linear, backend=backend), *types, platform="cuda")
    assert [(call.operation, call.backend) for call in calls] == [(name, "cuda") for name in expected]


def test_a_training_step_compiles_to_kernels(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    step = model.with_gradients(partial(model.folded, backend="cuda"))
    problem = model.draw((2, 128), 256, 384, 128, jnp.bfloat16)
    calls = [call.operation for call in jaxnorm.explain(step, *problem, platform="cuda")]
    # The two heads' norms and the norm before them have a backward kernel; the norm before SwiGLU has none.
    assert calls == ["flex_gemm"] * 7 + ["rms_norm_backward"] * 3 + ["flex_gemm"] * 2
    text = step.trace(*problem).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @jaxnorm_cuda") >= len(calls) - 1  # the two residual GEMMs may share one


def test_the_reference_norm_is_listed():
    *_, x, gain, kernel = chain_types()
    (call,) = jaxnorm.explain(partial(fold.norm_linear, backend="reference"), x, gain, kernel)
    assert (call.operation, call.backend) == ("rms_norm", "reference")
