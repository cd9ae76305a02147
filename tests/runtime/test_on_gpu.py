"""The real kernels under XLA's GPU compiler and runtime."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.support.meshes import assert_close, normal, on_reference, run_python, with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mock_topology_partitions_both_passes(kind):
    """One GPU plays the first of eight. Collectives are mocked, so no value that crosses one is checked."""
    source = """
        import faulthandler, re, sys, jax, jaxnorm, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from tests.support import meshes as support
        faulthandler.dump_traceback_later(60, exit=True)  # whatever waits for a mock process waits for ever
        jax.config.update("jax_mock_gpu_topology", "1x8x1")
        devices = np.array(jax.devices()).reshape(2, 4)
        mesh = Mesh(devices, ("a", "b"), axis_types=support.MESH_KINDS[sys.argv[1]])
        rows, step = P("a", "b"), support.with_gradients(jaxnorm.rms_norm)

        def run(function, arrays, specs):
            sharded = [
                jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
                for a, spec in zip(arrays, specs)
            ]
            compiled = jax.jit(function).lower(*sharded).compile()
            print("compiled for", specs, flush=True)
            text = compiled.as_text()
            calls = [line for line in text.splitlines() if 'custom_call_target="jaxnorm_cuda"' in line]
            assert len(calls) == 2, text
            for call in calls:  # whose first result is y or dx
                shape = re.search(r"f32\\[([\\d,]+)\\]", call)[1]
                assert np.prod([int(n) for n in shape.split(",")]) == arrays[0].size // 8, call[:300]
            return support.traffic(text), lambda: compiled(*sharded)

        def check(results, expected):
            for result, whole in zip(results, expected, strict=True):
                shard = result.addressable_shards[0]
                support.assert_close(shard.data, np.asarray(whole)[shard.index])

        x, weight = support.normal((4, 256, 512), (512,))
        traffic, _ = run(step, [x, weight], [rows, P()])
        assert set(traffic) == {"all-reduce"} and traffic["all-reduce"] <= 2 * 512, traffic

        # Each sample's dw needs no other device, so here it can be checked.
        x, weight = support.normal((8, 256, 512), (8, 1, 512))
        traffic, execute = run(step, [x, weight], [P(("a", "b"))] * 2)
        assert traffic == {}, traffic
        check(jax.tree.leaves(execute()), jax.tree.leaves(support.on_reference(step, x, weight)))

        x, weight = support.normal((4, 256, 512), (512,))
        without_dw = lambda x, weight: support.with_gradients(lambda x: jaxnorm.rms_norm(x, weight))(x)
        traffic, execute = run(without_dw, [x, weight], [rows, P()])
        assert traffic == {}, traffic
        check(jax.tree.leaves(execute()), jax.tree.leaves(support.on_reference(without_dw, x, weight)))

        # Sequence and column parallel at once, on "auto". The product needs no other device.
        # A plain ReLU would stay with XLA, since cuBLAS has that epilogue.
        a, b = (array.astype("bfloat16") for array in support.normal((2, 8192, 256), (256, 8192)))
        specs = [NamedSharding(mesh, spec) for spec in (P(None, "a"), P(None, "b"))]
        sharded = [jax.make_array_from_callback(x.shape, s, x.__getitem__) for x, s in zip((a, b), specs)]
        gemm = lambda a, b: jaxnorm.flex_gemm(a, b, lambda acc: jax.nn.relu(acc) ** 2, backend="auto")
        compiled = jax.jit(gemm).lower(*sharded).compile()
        text = compiled.as_text()
        assert re.search(r'f32\\[1,8192,1,2048\\].*"jaxnorm_cuda"', text) and not support.traffic(text), text
        shard = compiled(*sharded).addressable_shards[0]
        product = np.float32(a[:, shard.index[1]]) @ np.float32(b[:, shard.index[2]])
        support.assert_close(shard.data, np.maximum(product, 0) ** 2)
    """
    # XLA would share its autotuning among the processes.
    flags = "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"
    run_python(source, kind, JAXNORM_BACKEND="cuda", XLA_FLAGS=flags)


def test_a_cold_process_captures_the_kernels_in_a_cuda_graph(tmp_path):
    source = """
        import sys, jax, jaxnorm, numpy as np
        from tests.support.meshes import assert_close, normal, on_reference, with_gradients
        step = with_gradients(lambda x, weight: jaxnorm.rms_norm(jaxnorm.rms_norm(x, weight), weight))
        inputs = [jax.device_put((x, x[0])) for x in normal(*[(300, 256)] * 3)]
        compiled = jax.jit(step).lower(*inputs[0]).compile({"xla_dump_to": sys.argv[1]})
        results = [compiled(*arrays) for arrays in inputs * 2]  # all kept, so that every address changes
        for arrays, result in zip(inputs * 2, results):
            assert_close(result, on_reference(step, *arrays))
    """
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    run_python(source, tmp_path, JAXNORM_BACKEND="cuda", XLA_FLAGS=flags)
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes*.txt")
    thunks = dump.read_text()
    outermost = [line for line in thunks.splitlines() if line[:1].strip()]
    assert any("kCommandBuffer" in line for line in outermost), thunks
    assert not any("kCustomCall" in line for line in outermost), thunks


def test_a_warm_disk_cache_compiles_nothing_and_mixes_up_nothing(tmp_path):
    source = """
        import jaxnorm
        from tests.support.meshes import assert_close, normal, on_reference
        for rows, width in [(4, 128), (4, 256), (9, 128)]:
            arrays = normal((rows, width), (width,))
            assert_close(jaxnorm.rms_norm(*arrays, backend="cuda"), on_reference(jaxnorm.rms_norm, *arrays))
        print(jaxnorm.cache_info().compiles, jaxnorm.cache_info().disk_hits)
    """
    assert [run_python(source, JAXNORM_CACHE_DIR=tmp_path).split() for _ in "12"] == [["2", "0"], ["0", "2"]]


def test_the_arrays_decide_the_back_end_not_the_default_device():
    (x,) = normal((4, 128))
    expected = on_reference(jaxnorm.rms_norm, x)
    for platform, backend in [("cuda", "cuda"), ("cpu", "reference")]:
        array = jax.device_put(x, jax.devices(platform)[0])
        assert ("jaxnorm_cuda" in jax.jit(jaxnorm.rms_norm).lower(array).as_text()) == (backend == "cuda")
        assert jaxnorm.explain(jaxnorm.rms_norm, array)[0].backend == backend
        assert_close(jaxnorm.rms_norm(array), expected)
    assert jaxnorm.explain(jaxnorm.rms_norm, x)[0].backend == "cuda"


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("norm", [jaxnorm.rms_norm, jaxnorm.fused_add_rms_norm])
def test_neither_donating_nor_keeping_the_inputs_costs_a_copy(norm, donate):
    activations = [(4, 256, 512)] * (1 if norm is jaxnorm.rms_norm else 2)
    arrays = normal(*activations, (512,))
    donated = tuple(range(len(activations))) if donate else ()
    compiled = jax.jit(partial(norm, backend="cuda"), donate_argnums=donated).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arrays[0].nbytes // 8
    assert " copy(" not in compiled.as_text()
    on_device = jax.device_put(arrays)
    assert_close(compiled(*on_device), on_reference(norm, *arrays))
    if not donate:
        np.testing.assert_array_equal(on_device[0], arrays[0])


@pytest.mark.parametrize("width", [128, 512])
@pytest.mark.parametrize("scale_format", ["float32", "pow2"])
def test_the_reference_rounds_to_fp8_even_if_the_values_are_widened_again(width, scale_format):
    """XLA's GPU compiler drops a cast there and back."""
    norm = partial(jaxnorm.rms_norm, quantize=jaxnorm.Fp8(128, scale_format), backend="reference")
    (x,) = normal((64, width))
    x[:, :32] *= 1e-5  # subnormal in FP8
    widened = np.asarray(jax.jit(lambda x: norm(x).values.astype(jnp.float32))(x))
    np.testing.assert_array_equal(widened, widened.astype(jnp.float8_e4m3fn).astype(np.float32))


def test_a_profile_names_the_kernels(tmp_path):
    step = jax.jit(with_gradients(partial(jaxnorm.rms_norm, backend="cuda")))
    arrays = jnp.ones((300, 512)), jnp.ones(512)
    jax.block_until_ready(step(*arrays))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(step(*arrays))
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    for wanted in ("jaxnorm_rms_norm_forward", "jaxnorm_rms_norm_backward"):
        assert any(wanted in name for name in names), names


def test_the_command_checks_the_kernels():
    output = run_python("import runpy; runpy.run_module('jaxnorm', run_name='__main__')")
    assert "rms_norm on cuda" in output and "layer_norm on cuda" in output and "FAILED" not in output
