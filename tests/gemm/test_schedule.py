"""Blocks take their tiles from a counter. Each tile is computed, with the same bits, however launches meet.

Every call gets new factors, so a result that is left in a buffer from an earlier call cannot pass.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import xla_client

import jaxnorm
from benchmarks import timing
from benchmarks.load import Load
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning, tuning
from tests.fp8.factors import BLOCKS
from tests.support.meshes import run_python

pytestmark = pytest.mark.gpu

TILINGS = [(module, tiling) for module in (tuning, scaled_tuning) for tiling in module.STEP_TIMES]


@pytest.fixture(autouse=True)
def only_hopper():
    if device.target().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


def gemm(a, b):
    return jaxnorm.flex_gemm(a, b, jnp.negative, transpose_b=True, backend="cuda")


def integers(seed, m=4104, n=4104, k=128):
    """Factors whose product is exact, and that product as `gemm` gives it."""
    a, b = (np.random.default_rng([seed, i]).integers(-4, 5, (rows, k)) for i, rows in enumerate((m, n)))
    return a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), -(np.float32(a) @ np.float32(b).T)


def check(function, seeds=range(3), **sizes):
    for seed in seeds:
        a, b, wanted = integers(seed, **sizes)
        assert np.array_equal(function(a, b), wanted)


@pytest.mark.parametrize(("module", "tiling"), TILINGS, ids=range(len(TILINGS)))
def test_a_load_changes_no_bit(monkeypatch, module, tiling):
    """With 100 multiprocessors held, most clusters start late."""
    pytest.importorskip("cupy")
    monkeypatch.setattr(module, "STEP_TIMES", {tiling: (1.0, 1.0)})
    function, random = jax.jit(lambda a, b: gemm(a, b)), np.random.default_rng(0)
    for k in (128, 1152):  # fewer steps than stages, and more
        pairs = [list(random.standard_normal((2, 4104, k), np.float32).astype(jnp.bfloat16)) for _ in "ab"]
        if module is scaled_tuning:
            pairs = [[jaxnorm.quantize(a), jaxnorm.quantize(b, BLOCKS)] for a, b in pairs]
        pairs = jax.device_put(pairs)
        alone = [function(*pair) for pair in pairs]
        for pair, result in zip(pairs, alone, strict=True):
            a, b = (np.float32(own.dequantize() if module is scaled_tuning else own) for own in pair)
            assert np.abs(np.asarray(result) + a @ b.T).max() < 2**-8 * k**0.5
        assert jnp.array_equal(function(*pairs[0]), alone[0])
        for load in (Load(), Load(3), Load(100), Load(16, busy=1e-4, period=3e-4)):
            with load.running():
                assert all(jnp.array_equal(function(*pairs[i % 2]), alone[i % 2]) for i in range(1, 9))


@pytest.mark.parametrize("more", [-1, 0, 1])
@pytest.mark.parametrize(
    "tiling", [next(iter(tuning.STEP_TIMES)), list(tuning.STEP_TIMES)[-2]], ids=["pairs", "single"]
)
def test_about_one_tile_a_cluster(monkeypatch, tiling, more):
    """Up to one each, the counter is not used."""
    monkeypatch.setattr(tuning, "STEP_TIMES", {tiling: (1.0, 1.0)})
    clusters = device.target().multiprocessors // tiling.cluster_size
    check(
        jax.jit(lambda a, b: gemm(a, b)), m=(clusters + more) * tiling.tile_m * tiling.cluster_m, n=128, k=64
    )


def test_launches_in_a_loop_reuse_one_counter():
    a, b, wanted = zip(*map(integers, range(3)), strict=True)
    got = jax.jit(lambda *stacks: jax.lax.map(lambda pair: gemm(*pair), stacks))(np.stack(a), np.stack(b))
    assert np.array_equal(got, np.stack(wanted))


def test_an_exported_gemm_brings_its_own_counter():
    exported = jax.export.export(jax.jit(gemm), disabled_checks=jaxnorm.export_checks())(*integers(0)[:2])
    check(jax.export.deserialize(exported.serialize()).call)


def replay(dump):
    function = (
        jax.jit(lambda a, b: gemm(a, b) + gemm(b, a).T).lower(*integers(0)[:2]).compile({"xla_dump_to": dump})
    )
    check(lambda a, b: np.asarray(function(a, b)) / 2, range(6))


def check_in_a_cuda_graph(module, tmp_path):
    """Runs the module's `replay` in a process that records every kernel in a graph."""
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    run_python(f"import sys, {module} as tests; tests.replay(sys.argv[1])", tmp_path, XLA_FLAGS=flags)
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes*.txt")
    outermost = [line for line in dump.read_text().splitlines() if line[:1].strip()]
    assert any("kCommandBuffer" in line for line in outermost), outermost
    assert not any("kCustomCall" in line for line in outermost), outermost


def test_a_cuda_graph_replays_it(tmp_path):
    check_in_a_cuda_graph(__name__, tmp_path)


def test_one_kernel_runs_on_two_streams_at_once(few_multiprocessors, tmp_path):
    """Each client has a stream of its own. A launch on two multiprocessors is long, and leaves room."""
    second = xla_client.make_c_api_client("cuda", {"preallocate": False})
    function, gpus = jax.jit(lambda a, b: gemm(a, b)), [jax.devices()[0], second.devices()[0]]
    problems = [integers(seed, k=2048) for seed in range(6)]
    factors = [jax.device_put(problem[:2], gpus[i % 2]) for i, problem in enumerate(problems)]
    jax.block_until_ready([function(*pair) for pair in factors])  # The host waits while the pools grow.
    with jax.profiler.trace(tmp_path):
        results = jax.block_until_ready([function(*pair) for pair in factors])
    assert all(np.array_equal(got, wanted) for got, (*_, wanted) in zip(results, problems, strict=True))
    kernels = [k for k in timing.read_kernels(next(tmp_path.rglob("*.xplane.pb"))) if "flex_gemm" in k.name]
    assert timing.busy_time(kernels) < 0.8 * sum(kernel.end - kernel.start for kernel in kernels)
