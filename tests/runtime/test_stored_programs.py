"""A compiled program runs in a later process: from JAX's persistent cache, or from `serialize_executable`."""

import gc
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.core import callbacks
from tests.support import opaque
from tests.support.meshes import Run, assert_close, make_mesh, normal, on_reference, placed, run_python

FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"
ONE_CALL = """
    import pathlib, pickle, sys, jax, jaxnorm, numpy as np
    from jax.experimental import serialize_executable
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    from tests.support import opaque
    backend, devices, action, path = sys.argv[1], int(sys.argv[2]), sys.argv[3], pathlib.Path(sys.argv[4])
    if backend == "opaque":
        jax.config.update("jax_num_cpu_devices", devices)
        jaxnorm.backends.choice.KERNEL_BACKENDS["opaque"] = opaque.REGISTRATION  # This registers no handler.
    elif devices > 1:
        jax.config.update("jax_mock_gpu_topology", f"1x{devices}x1")
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
    x = np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)
    rows = NamedSharding(Mesh(np.array(jax.devices()[:devices]), "a"), P("a"))
    sharded = jax.make_array_from_callback(x.shape, rows, x.__getitem__)
    if action == "load":
        jaxnorm.register_kernels(backend)
        stored = pickle.loads(path.read_bytes())
        step = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:devices])
    else:
        def function(x):
            y = jaxnorm.rms_norm(x, eps=0, out_dtype="bfloat16", backend=backend)
            if backend == "cuda":
                y = jaxnorm.flex_gemm(y, np.eye(128).astype(y.dtype), lambda acc: acc, backend=backend)
            return y.astype("float32")
        lowered = jax.jit(function).lower(sharded)
        assert ("CustomSPMDPartitioning" in lowered.as_text()) == (devices > 1)
        step = lowered.compile()
    if action == "store":
        path.write_bytes(pickle.dumps(serialize_executable.serialize(step)))
    assert {"opaque": "opaque_forward", "cuda": "jaxnorm_cuda"}[backend] in step.as_text()
    shard = step(sharded).addressable_shards[0]
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True))
    np.testing.assert_allclose(np.asarray(shard.data), expected[shard.index], rtol=2**-8)
    print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("backend", ["opaque", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fresh_processes_that_make_no_other_call(backend, devices, tmp_path):
    """On an Auto mesh a kernel is built while XLA compiles, which the later processes skip."""
    environment = {
        "JAX_PLATFORMS": "cpu" if backend == "opaque" else backend,
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_RAISE_PERSISTENT_CACHE_ERRORS": 1,
    }
    hits_and_misses = [
        run_python(ONE_CALL, backend, devices, action, tmp_path / "step", **environment).split()
        for action in ("store", "compile", "load")
    ]
    assert hits_and_misses == [["0", "1"], ["1", "0"], ["0", "0"]]


def test_a_fused_model_lowers_to_the_same_program_in_every_process(hopper):
    """Python orders sets by addresses and by salted hashes. Neither may reach the cache's key."""
    source = """
        import jax, jax.numpy as jnp, jaxnorm
        from jax.sharding import PartitionSpec as P
        from tests.fuse import blocks
        from tests.support.meshes import make_mesh
        jax.config.update("jax_num_cpu_devices", 8)
        def loss(layers, x):
            logits = blocks.scanned(jax.checkpoint(blocks.block))(layers, x) @ layers["gate"][0]
            return jax.nn.logsumexp(logits.astype(jnp.float32), -1).sum()
        arguments = jax.eval_shape(lambda: blocks.arguments(2))
        with jax.set_mesh(make_mesh("auto")):
            step = jax.jit(jax.grad(blocks.fuse(loss)), in_shardings=(P(None, "a"), P("a")))
            print(step.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text())
    """
    first, second = (run_python(source, JAX_PLATFORMS="cpu", PYTHONHASHSEED=seed) for seed in (1, 2))
    assert first.count('backend_config = "jaxnorm-') >= 5
    assert first == second


def sharded(*arrays):
    return placed(make_mesh("auto"), arrays, [P("a"), P()])


def test_the_key_covers_a_kernel_that_is_chosen_while_partitioning(kernels, monkeypatch):
    def program():
        text = jax.jit(lambda *arrays: jaxnorm.rms_norm(*arrays)).lower(*arguments).as_text()
        return re.subn(r'backend_config = "[\w-]+"', "", text)  # as JAX's flag does

    arguments = sharded(*normal((8, 128), (128,)))
    first, count = program()
    assert count == 1 and program()[0] == first
    monkeypatch.setattr(opaque.BACKEND, "fingerprint", lambda: "a newer compiler")
    assert program()[0] != first


def test_calls_that_differ_keep_their_own_callbacks_whatever_describes_them(kernels, monkeypatch):
    rename = callbacks.Keepalives.rename
    monkeypatch.setattr(callbacks.Keepalives, "rename", lambda self, _: rename(self, "alike"))

    def norms(x, vector):
        return jaxnorm.rms_norm(x, vector), jaxnorm.rms_norm(x, None, vector)

    arrays = normal((8, 128), (128,))
    run = Run(norms, *sharded(*arrays))
    assert_close(run.results, on_reference(norms, *arrays))
    assert run.work.launches == 16


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_program_compiles_after_an_equal_one_is_gone(kernels, survivor):
    arguments = sharded(*normal((8, 24), (24,)))
    programs = [jax.jit(lambda *arrays: jaxnorm.rms_norm(*arrays)).lower(*arguments) for _ in range(2)]
    assert programs[0].as_text() == programs[1].as_text()
    del programs[1 - survivor]
    jax.clear_caches()
    gc.collect()
    assert "opaque_forward" in programs[0].compile().as_text()


@pytest.fixture
def persistent_cache(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()


def test_with_the_cache_on_a_gemm_gets_its_kernel(emulated, any_size_pays, persistent_cache):
    arrays = [array.astype(jnp.bfloat16) for array in normal((8, 16), (16, 16))]
    Run(lambda x, kernel: jaxnorm.flex_gemm(x, kernel, jnp.tanh), *sharded(*arrays))
    assert [call.rows for call in emulated] == [4]


def test_without_the_private_name_the_kernels_run_and_one_warning_names_the_flag(
    kernels, persistent_cache, monkeypatch
):
    monkeypatch.delitem(sys.modules, "jax._src.custom_partitioning")
    callbacks._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Run(lambda x, w: jaxnorm.layer_norm(jaxnorm.rms_norm(x, w)), *sharded(*normal((8, 40), (40,))))
    assert run.work.launches == 16
    assert [FLAG in str(warning.message) for warning in caught] == [True]
