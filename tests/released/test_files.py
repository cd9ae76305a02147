"""Exports and checkpoints that release 0.1.0 wrote still open, and give the same results."""

import platform
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jaxnorm
from jaxnorm import Quantized
from tests.released import programs
from tests.support.meshes import assert_close, on_reference

DATA = Path(__file__).with_name("data")


def load(name):
    pytest.importorskip("flatbuffers")
    return jax.export.deserialize(bytearray((DATA / f"{name}.export").read_bytes()))


def assert_computes_the_step(exported):
    *arrays, quantized = exported.call(*programs.inputs())
    *expected, expected_quantized = on_reference(programs.step, *programs.inputs())
    assert_close(arrays, expected)
    assert isinstance(quantized, Quantized) and quantized.spec == expected_quantized.spec
    assert_close(quantized.unquantized, expected_quantized.unquantized)
    np.testing.assert_array_equal(quantized.scales, expected_quantized.scales)
    np.testing.assert_allclose(quantized.dequantize(), quantized.unquantized, rtol=2**-4, atol=2**-14)


def test_the_cpu_export_runs():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_computes_the_step(load("cpu"))


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_cuda_exports_open_and_name_the_target_that_we_register(extra):
    pytest.importorskip("cutlass")
    from jaxnorm.backends.cuda import runtime

    exported = load(extra)
    module = exported.mlir_module()
    assert module.count("custom_call @") == module.count(f"custom_call @{runtime.TARGET}(") >= 4
    assert exported.out_tree == jax.tree.structure(jax.eval_shape(programs.step, *programs.inputs()))


@pytest.mark.gpu
def test_the_cuda_export_runs():
    import cutlass

    if (jax.devices()[0].compute_capability, platform.machine()) != ("9.0", "x86_64"):
        pytest.skip("its kernels are for Hopper on an x86-64 host")
    jaxnorm.register_kernels()
    assert_computes_the_step(load(f"cuda{cutlass.CUDA_VERSION.major}"))


def test_the_checkpoint_restores_into_models_with_other_weights():
    x = programs.inputs()[0][:4, :8]
    graph, state = nnx.split(programs.NnxModel(1))
    fresh = {"nnx": nnx.to_pure_dict(state), "linen": programs.LinenModel().init(jax.random.key(1), x)}
    saved = serialization.msgpack_restore((DATA / "checkpoint.msgpack").read_bytes())
    restored = {name: serialization.from_state_dict(fresh[name], saved[name]["state"]) for name in fresh}
    nnx.replace_by_pure_dict(state, restored["nnx"])
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(nnx.merge(graph, state).__call__)(saved["x"]), saved["nnx"]["y"])
    assert_close(programs.LinenModel().apply(restored["linen"], saved["x"]), saved["linen"]["y"])
