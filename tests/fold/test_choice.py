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

FOLDED = [("flex_gemm", "cuda")] * 2
XLA = ("dot_general", "reference")
SEPARATE = [("flex_gemm", "cuda"), ("rms_norm", "cuda"), XLA]
UNFUSED = [XLA, ("fused_add_rms_norm", "cuda"), XLA]


def chain_types(rows=16384, width=1024, dtype=jnp.bfloat16):
    shapes = [(rows, width), (width, width), (rows, width), (width,), (width, 3 * width)]
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("arch", "types", "options", "expected", "reason"),
    [
        ("sm_90a", chain_types(), {}, FOLDED, "a kernel serves"),
        ("sm_90a", chain_types(rows=8192, width=4096), {}, FOLDED, "a kernel serves"),
        ("sm_90a", chain_types(), {"fold": False}, SEPARATE, "a kernel serves"),
        ("sm_90a", chain_types(dtype=jnp.float16), {"fold": True}, SEPARATE, "a kernel serves"),
        ("sm_90a", chain_types(dtype=jnp.float32), {}, UNFUSED, "not float32"),
        ("sm_90a", chain_types(width=1028), {}, UNFUSED, "multiples of 8"),
        (
            "sm_90a",
            chain_types(rows=8, width=8192),
            {},
            [XLA, ("rms_norm", "reference"), XLA],
            "XLA should be faster",
        ),
        ("sm_80", chain_types(), {}, UNFUSED, "is for Hopper"),
    ],
    ids=["hopper", "wide", "on request", "float16", "float32", "unaligned", "decoding", "ampere"],
)
def test_auto_folds_only_where_the_gemm_kernel_runs(monkeypatch, arch, types, options, expected, reason):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", arch)
    calls = jaxnorm.explain(partial(fold.linear_norm_linear, **options), *types, platform="cuda")
    assert [(call.operation, call.backend) for call in calls] == expected
    assert reason in calls[0].reason


def test_float32_weights_beside_bfloat16_rows_are_explained(hopper):
    (*_, x, _, _), (*_, gain, kernel) = chain_types(), chain_types(dtype=jnp.float32)
    _, gemm = jaxnorm.explain(fold.norm_linear, x, gain, kernel, platform="cuda")
    assert gemm.backend == "reference" and "not float32" in gemm.reason


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_fsdp_folds_on_any_mesh(hopper, axis_type):
    fsdp = NamedSharding(jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")), P("data"))
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=fsdp) for t in chain_types()]
    calls = jaxnorm.explain(fold.linear_norm_linear, *types, platform="cuda")
    assert [(call.operation, call.backend) for call in calls] == FOLDED


def test_a_program_holds_each_kernel_once(hopper):
    def layers(count, x, linear, residual, gain, kernel):
        for _ in range(count):
            x, residual = fold.linear_norm_linear(x, linear, residual, gain, kernel[:, :1024])
        return x

    def kernels(count):
        traced = jax.jit(partial(layers, count)).trace(*chain_types())
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @jaxnorm_cuda")

    assert 2 <= kernels(2) == kernels(6)


def test_a_training_step_compiles_to_kernels(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    step = model.with_gradients(jaxnorm.fuse(partial(model.folded, backend="cuda"), "cuda"))
    problem = model.draw((2, 128), 256, 384, 128, jnp.bfloat16)
    calls = [call for call in jaxnorm.explain(step, *problem, platform="cuda") if call.backend == "cuda"]
    # Only the heads' norms have kernels of their own, in the backward pass. Those scale by rstd too.
    assert [call.operation for call in calls if call.operation != "flex_gemm"] == [
        "fused_rms_norm_backward"
    ] * 2
    assert sum("logistic" in call.sizes for call in calls) == 2  # SwiGLU and its derivative
    text = step.trace(*problem).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @jaxnorm_cuda") >= len(calls) - 1  # the two residual GEMMs may share one


def test_an_outer_fuse_keeps_a_product_but_not_its_scaled_copy(emulated, any_size_pays):
    def layer(*arrays):
        return jax.nn.gelu(fold.linear_norm_linear(*arrays)[0])

    types = chain_types(rows=32, width=64)
    kept = jax.tree.leaves(jax.eval_shape(lambda *arrays: jax.vjp(jaxnorm.fuse(layer), *arrays)[1], *types))
    assert [array.shape for array in kept].count((32, 192)) == 1


def test_the_reference_norm_is_listed():
    *_, x, gain, kernel = chain_types()
    (call,) = jaxnorm.explain(partial(fold.norm_linear, backend="reference"), x, gain, kernel)
    assert (call.operation, call.backend) == ("rms_norm", "reference")
