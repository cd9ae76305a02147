"""Eight CPU devices, a kernel cache of the run's own, and GPU tests only where there is a GPU."""

import atexit
import functools
import gc
import os
import shutil
import tempfile

import jax
import pytest

# Through the environment where possible, so that subprocesses and pytest-xdist's workers inherit it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAXNORM_BACKEND", None)
if not os.environ.get("JAXNORM_CACHE_DIR"):
    os.environ["JAXNORM_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxnorm-tests-")
    atexit.register(shutil.rmtree, os.environ["JAXNORM_CACHE_DIR"], ignore_errors=True)
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # Tracing makes many objects, and collecting them often is slow.

pytest.register_assert_rewrite("tests.conformance")
pytest_plugins = ["tests.support.fixtures"]


@functools.cache
def _has_gpu():
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
