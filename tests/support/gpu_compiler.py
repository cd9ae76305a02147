"""XLA's real GPU compiler, for many H100s. It needs its plugin, but no GPU.

`make .venv-test/gpu-compiler` installs the plugin where the tests look for it.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import topologies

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


def printed_by(module):
    """The lines of JSON that a module prints, in a process of its own: JAX looks for plugins only once."""
    pytest.importorskip("cutlass")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAXNORM_CUDA_ARCH": "sm_90a"}
    environment["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    if PLUGIN.exists():
        environment["PYTHONPATH"] = os.pathsep.join([str(PLUGIN), os.environ.get("PYTHONPATH", "")])
        environment["XLA_FLAGS"] += f" --xla_gpu_cuda_data_dir={PLUGIN}/nvidia/cu13"
    elif importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs XLA's GPU plugin")
    command, root = [sys.executable, "-m", module], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def devices(*shape):
    """An array of H100s, with 8 to a host."""
    jax.devices()  # finds the plugin
    topology = f"1x{math.prod(shape) // 8}x8"
    found = topologies.get_topology_desc("offline", "cuda", target_config=H100, topology=topology)
    return np.reshape(found.devices, shape)
