"""Fixtures that put a stand-in for the kernels on the CPU, or lower for a GPU that is not there."""

import dataclasses

import jax
import pytest

import jaxnorm
from jaxnorm.backends import choice
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import backend
from tests.support import emulated_gemm, opaque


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
def hopper(monkeypatch):
    """Lower for an H100, whatever this machine has."""
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")


@pytest.fixture
def emulated(monkeypatch):
    """Let `backend="cuda"` run on the CPU, all but the kernel itself. Gives the calls that it launched."""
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
    with jax.default_device(jax.devices("cpu")[0]):
        yield calls


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """Small problems then take the large tiles, and several a block."""
    target = device.target
    monkeypatch.setattr(device, "target", lambda: dataclasses.replace(target(), multiprocessors=2))
