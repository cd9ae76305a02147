"""What holds between processes: export and `jax.distributed`."""

import socket

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.support import opaque
from tests.support.meshes import (
    Run,
    assert_close,
    make_mesh,
    normal,
    on_reference,
    output_of,
    placed,
    run_python,
    start_python,
    with_gradients,
)

N = 128
CHECKS = [*jaxnorm.export_checks(), *map(jax.export.DisabledSafetyCheck.custom_call, opaque.TARGETS)]
STEP = with_gradients(jaxnorm.layer_norm)


def symbolic_arguments():
    return jax.export.symbolic_args_specs(normal((2, 3, N), (N,)), ["batch, length, _", None])


@pytest.mark.parametrize("backend", ["opaque", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_export_with_a_symbolic_batch_runs_in_a_fresh_process(request, backend, tmp_path):
    pytest.importorskip("flatbuffers")
    if backend == "opaque":
        request.getfixturevalue("kernels")
    platform = "cpu" if backend == "opaque" else backend
    export = jax.export.export(jax.jit(jaxnorm.layer_norm), platforms=[platform], disabled_checks=CHECKS)
    with jaxnorm.use_backend(backend):
        (tmp_path / "exported").write_bytes(export(*symbolic_arguments()).serialize(vjp_order=1))
    source = """
        import pathlib, sys, jax, jaxnorm
        from tests.support import opaque
        from tests.support.meshes import assert_close, normal, on_reference, with_gradients
        opaque.library() if sys.argv[2] == "opaque" else jaxnorm.register_kernels()
        before = jaxnorm.cache_info()
        exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        assert sys.argv[2] in exported.mlir_module() and sys.argv[2] in exported.vjp().mlir_module()
        for shape in [(1, 1, 128), (5, 67, 128)]:
            arrays = normal(shape, (128,))
            expected = on_reference(with_gradients(jaxnorm.layer_norm), *arrays)
            assert_close(jax.jit(with_gradients(exported.call))(*arrays), expected)
        assert jaxnorm.cache_info() == before
    """
    run_python(source, tmp_path / "exported", backend, JAX_PLATFORMS=platform)


def test_an_export_for_two_platforms_holds_the_cuda_kernels_and_the_reference(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    function, platforms = jax.jit(lambda *arrays: STEP(*arrays)), ["cpu", "cuda"]
    with pytest.raises(ValueError, match="jaxnorm_cuda"):
        jax.export.export(function, platforms=platforms)(*symbolic_arguments())
    export = jax.export.export(function, platforms=platforms, disabled_checks=jaxnorm.export_checks())
    exported = export(*symbolic_arguments())
    assert exported.mlir_module().count("custom_call @jaxnorm_cuda") == 2
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = normal((3, 5, N), (N,))
        assert_close(exported.call(*arrays), on_reference(STEP, *arrays))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_export_is_still_partitioned(kernels, kind):
    mesh, arrays = make_mesh(kind), normal((4, 8, N), (N,))
    sharded = placed(mesh, arrays, [P("a", "b"), P()])
    exported = jax.export.export(jax.jit(STEP), platforms=["cpu"], disabled_checks=CHECKS)(*sharded)
    run = Run(exported.call, *sharded)
    assert_close(run.results, on_reference(STEP, *arrays))
    assert run.work == (16, 2 * 32) and set(run.traffic) == {"all-reduce"}


def test_registering_kernels_that_cannot_run_says_why():
    with pytest.raises(ValueError, match="backend must be one of"):
        jaxnorm.register_kernels("reference")
    with pytest.raises(jaxnorm.BackendError, match="'ascend' is unavailable: "):
        jaxnorm.register_kernels("ascend")


def test_two_processes_share_a_mesh():
    source = """
        import sys, jax, jaxnorm, numpy as np
        from jax.sharding import NamedSharding, PartitionSpec as P
        from tests.support import meshes as support, opaque
        jax.config.update("jax_num_cpu_devices", 2)
        address = sys.argv[1]
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, int(sys.argv[2]), **options)
        opaque.install()
        step, arrays = support.with_gradients(jaxnorm.layer_norm), support.normal((2, 8, 16), (16,))
        expected = jax.device_get(support.on_reference(step, *arrays))
        for kind in ("auto", "explicit"):
            mesh = support.make_mesh(kind, (2, 2))
            sharded = [
                jax.make_array_from_callback(a.shape, NamedSharding(mesh, spec), a.__getitem__)
                for a, spec in zip(arrays, [P("a", "b"), P()])
            ]
            run = support.Run(step, *sharded)
            assert run.work == (4, 2 * 8) and set(run.traffic) == {"all-reduce"}, (run.work, run.traffic)
            for result, whole in zip(jax.tree.leaves(run.results), jax.tree.leaves(expected)):
                for shard in result.addressable_shards:
                    support.assert_close(shard.data, whole[shard.index])
    """
    opaque.library()  # built here, not twice over there
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"JAX_PLATFORMS": "cpu", "JAXNORM_BACKEND": "opaque", "no_proxy": "127.0.0.1"}
    processes = [start_python(source, address, index, **environment) for index in range(2)]
    try:
        for process in processes:
            output_of(process)
    finally:
        for process in processes:
            process.kill()
