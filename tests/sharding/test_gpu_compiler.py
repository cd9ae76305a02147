"""XLA's real GPU compiler partitions the real kernels for many H100s. It needs its plugin, but no GPU.

`make .venv-test/gpu-compiler` installs the plugin where these tests look for it.
"""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh

from tests.support import layers
from tests.support.meshes import MESH_KINDS, traffic

PLUGIN = Path(sys.prefix, "gpu-compiler")
H100 = """
    platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info { major: 9 minor: 12 }
    gpu_device_info {
        cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
    }
"""
LENGTH, WIDTH, HIDDEN = 2048, 1024, 4096
# Each kernel's rows, the width of its first operand, and that of its widest result.
NORM, UP, DOWN = (2048, WIDTH, WIDTH), (2048, WIDTH, HIDDEN), (2048, HIDDEN, WIDTH)
TENSOR_NORM, TENSOR_UP = (4096, WIDTH, WIDTH), (4096, WIDTH, HIDDEN // 2)
CASES = {  # by the kind and the shape of the mesh, the scheme, and whether the layers are scanned
    ("auto", (4, 2), "sequence", False): {NORM, UP, DOWN},
    ("auto", (4, 2), "fsdp and tensor", True): {TENSOR_NORM, TENSOR_UP},
    ("auto", (4, 2), "hidden axis", True): {TENSOR_UP},
    ("explicit", (4, 2), "fsdp and tensor", False): {TENSOR_NORM, TENSOR_UP},
    ("mixed", (4, 2), "tensor", False): {TENSOR_NORM, TENSOR_UP},
    ("auto", (8, 8), "sequence", False): {NORM, UP, DOWN},
    ("auto", (64, 8), "fsdp", False): {NORM, UP, DOWN},
}


@pytest.fixture
def compiled():
    """In a process of its own, since JAX looks for plugins only once."""
    pytest.importorskip("cutlass")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAXNORM_CUDA_ARCH": "sm_90a"}
    environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    if PLUGIN.exists():
        environment["PYTHONPATH"] = os.pathsep.join([str(PLUGIN), os.environ.get("PYTHONPATH", "")])
        environment["XLA_FLAGS"] += f" --xla_gpu_cuda_data_dir={PLUGIN}/nvidia/cu13"
    elif importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs XLA's GPU plugin")
    command, root = [sys.executable, "-m", "tests.sharding.test_gpu_compiler"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True))


def test_the_kernels_get_their_shards_and_nothing_more_moves(compiled):
    for case, (kernels, ours, plain) in compiled.items():
        assert set(map(tuple, kernels)) == CASES[case], case
        assert sum(ours.values()) <= sum(plain.values()), case


def compile_case(kind, shape, name, scan):
    count = math.prod(shape)
    topology = topologies.get_topology_desc(
        "offline", "cuda", target_config=H100, topology=f"1x{count // 8}x8"
    )
    mesh = Mesh(np.reshape(topology.devices, shape), ("data", "model"), axis_types=MESH_KINDS[kind])
    shardings = layers.shardings(mesh, layers.SCHEMES[name])
    sizes = zip(layers.shapes(count, LENGTH, WIDTH, HIDDEN), shardings, strict=True)
    types = [jax.ShapeDtypeStruct(size, jnp.bfloat16, sharding=sharding) for size, sharding in sizes]
    functions = (layers.gradient(flag, mesh, layers.SCHEMES[name], scan=scan) for flag in (True, False))
    ours, plain = (
        jax.jit(function, out_shardings=(None, tuple(shardings))).lower(*types).compile().as_text()
        for function in functions
    )
    kernels = []
    for line in re.findall(r'.*custom_call_target="jaxnorm_cuda".*', ours):
        results, operands = (
            [[int(n) for n in shape.split(",")] for shape in re.findall(r"\w\[([\d,]+)\]", text)]
            for text in (line.partition(" custom-call(")[0], line.partition("operand_layout_constraints")[2])
        )
        kernels.append((math.prod(operands[0][:-1]), operands[0][-1], max(shape[-1] for shape in results)))
    return kernels, traffic(ours), traffic(plain)


if __name__ == "__main__":
    jax.devices()  # finds the plugin
    for case in CASES:
        print(json.dumps(compile_case(*case)), flush=True)
