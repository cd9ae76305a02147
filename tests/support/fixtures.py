"""Fixtures that put a stand-in for the kernels on the CPU, or lower for a GPU that is not there."""

import dataclasses

import jax
import pytest

import jaxnorm
from jaxnorm.backends import choice
from jaxnorm.backends.cuda import costs, device
from jaxnorm.backends.cuda.gemm import backend
from jaxnorm.backends.cuda.quantize import backend as quantize
from jaxnorm.backends.reference.cast import cast
from jaxnorm.core import auto_mesh
from tests.support import emulated_gemm, emulated_norm, emulated_rows, opaque


@pytest.fixture
def kernels(monkeypatch):
    """Norms run on the opaque CPU handler. It is asked for by name, so falling back is an error."""
    monkeypatch.setitem(choice.KERNEL_BACKENDS, "opaque", opaque.REGISTRATION)
    opaque.take_work()
    with jax.default_device(jax.devices("cpu")[0]), jaxnorm.use_backend("opaque"):
        yield


@pytest.fixture
def automatic_kernels(monkeypatch):
    """The opaque handler is what "auto" takes on the CPU."""
    monkeypatch.setitem(choice.KERNEL_BACKENDS, "opaque", opaque.REGISTRATION._replace(automatic=True))
    opaque.take_work()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def hidden_shardings(monkeypatch):
    """XLA cannot be asked how it shards an Auto mesh, as in an export."""
    monkeypatch.setattr(auto_mesh, "why_hidden", lambda ctx=None: "the test hides the shardings")


@pytest.fixture
def any_size_pays(monkeypatch):
    """The cost model never declines, so that "auto" takes the GEMM kernel at a test's sizes."""
    monkeypatch.setattr(costs, "why_slower", lambda work: None)


@pytest.fixture
def hopper(monkeypatch):
    """Lower for an H100, whatever this machine has."""
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")


@pytest.fixture
def emulated(monkeypatch):
    """Let `backend="cuda"` run on the CPU, all but the kernels themselves. Gives the GEMMs launched."""
    calls = []

    def launch(call, arrays):
        calls.append(call)
        return emulated_gemm.launch(call, arrays)

    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    monkeypatch.setitem(
        choice.KERNEL_BACKENDS, "cuda", choice.KERNEL_BACKENDS["cuda"]._replace(platforms=("cpu",))
    )
    monkeypatch.setattr(choice.load("cuda"), "unavailable", lambda: None)
    monkeypatch.setattr(backend, "launch", launch)
    monkeypatch.setattr(quantize, "launch_cast", cast)
    monkeypatch.setattr(quantize, "launch_normalised_cast", emulated_norm.normalised_cast)
    monkeypatch.setattr("jaxnorm.backends.cuda.backend._norm_calls", lambda: emulated_norm)
    monkeypatch.setattr(choice.load("cuda"), "rows", emulated_rows.rows)
    with jax.default_device(jax.devices("cpu")[0]):
        yield calls


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """Small problems then take the large tiles, and several a block."""
    target = device.target
    monkeypatch.setattr(device, "target", lambda: dataclasses.replace(target(), multiprocessors=2))
