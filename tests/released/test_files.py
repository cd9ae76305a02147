"""Exports and checkpoints that release 0.1.0 wrote still open, and give the same results."""

import pickle
import platform
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jaxnorm
from jaxnorm import Quantized
from tests.released import programs
from tests.support.meshes import assert_close, on_reference, run_python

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


def assert_multiplies_in_fp8(exported, tolerance):
    """The activations are exact in FP8, and each of their groups has the scale 1."""
    x, weight = programs.fp8_inputs()
    scales = np.kron(weight.scales, np.ones((128, 128)))[: len(weight.values)]
    expected = np.maximum(x @ (np.float64(weight.values) * scales).T, 0)
    np.testing.assert_allclose(exported.call(x, weight), expected, rtol=0, atol=tolerance * expected.max())


def assert_computes_the_gradients(step):
    """To a few roundings in bfloat16."""
    *arrays, labels = programs.model_inputs()
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.value_and_grad(programs.model_loss, (0, 1, 2)))(
            *map(np.float32, arrays), labels
        )
    for got, wanted in zip(*map(jax.tree.leaves, (step(*arrays, labels), expected)), strict=True):
        assert np.linalg.norm(np.float64(got) - wanted) < 2**-6 * np.linalg.norm(wanted)


def test_the_cpu_export_runs():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_computes_the_step(load("cpu"))


def test_the_cpu_export_takes_a_weight_in_blocks():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_multiplies_in_fp8(load("fp8-cpu"), tolerance=1e-6)


def test_a_spec_that_was_pickled_without_min_amax_is_the_default_one():
    released = jaxnorm.Fp8(block_rows=128)
    del vars(released)["min_amax"]
    assert {pickle.loads(pickle.dumps(released))} == {jaxnorm.Fp8(block_rows=128)}


def test_the_cpu_export_takes_and_returns_a_gated():
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = programs.gated_inputs()
        results = load("gated-cpu").call(*inputs)
        assert isinstance(results[0], jaxnorm.fold.Gated)
        assert_close(results, programs.gated_step(*inputs))


@pytest.mark.parametrize(
    ("name", "step", "inputs", "kernels"),
    [
        ("cuda12", programs.step, programs.inputs, 4),
        ("cuda13", programs.step, programs.inputs, 4),
        ("fuse-cuda12", programs.fused_step, programs.model_inputs, 5),
        ("fp8-cuda12", programs.fp8_step, programs.fp8_inputs, 2),
    ],
)
def test_the_cuda_exports_open_and_name_the_target_that_we_register(name, step, inputs, kernels):
    pytest.importorskip("cutlass")
    from jaxnorm.backends.cuda import runtime

    exported = load(name)
    module = exported.mlir_module()
    assert module.count("custom_call @") == module.count(f"custom_call @{runtime.TARGET}(") >= kernels
    assert exported.in_tree == jax.tree.structure((tuple(inputs()), {}))
    assert exported.out_tree == jax.tree.structure(jax.eval_shape(step, *inputs()))


def test_registering_the_kernels_is_enough_to_open_an_export_that_returns_a_quantized(hopper):
    pytest.importorskip("flatbuffers")
    opened = f"jax.export.deserialize(bytearray(open({str(DATA / 'cuda12.export')!r}, 'rb').read()))"
    assert "Quantized" in run_python(
        f"import jax, jaxnorm; jaxnorm.register_kernels(); print({opened}.out_tree)"
    )


@pytest.fixture
def registered():
    if (jax.devices()[0].compute_capability, platform.machine()) != ("9.0", "x86_64"):
        pytest.skip("its kernels are for Hopper on an x86-64 host")
    jaxnorm.register_kernels()


@pytest.mark.gpu
def test_the_cuda_export_runs(registered):
    import cutlass

    assert_computes_the_step(load(f"cuda{cutlass.CUDA_VERSION.major}"))


@pytest.mark.gpu
def test_the_cuda_export_takes_a_weight_in_blocks(registered):
    assert_multiplies_in_fp8(load("fp8-cuda12"), tolerance=2**-10)  # The tensor cores sum in fewer bits.


@pytest.mark.gpu
def test_the_cuda_export_through_fuse_gives_the_loss_and_its_gradients(registered):
    assert_computes_the_gradients(load("fuse-cuda12").call)


def test_todays_fuse_gives_what_is_expected_of_that_export(emulated):
    with jaxnorm.use_backend("cuda"):
        assert_computes_the_gradients(jax.jit(programs.fused_step))
    assert emulated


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
