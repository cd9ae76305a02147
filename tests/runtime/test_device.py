"""Kernels are sized for the GPU that is really there."""

import functools
import types

import jax
import pytest

import jaxnorm
from jaxnorm.backends import choice
from jaxnorm.backends.cuda import device

pytest.importorskip("cutlass")

from jaxnorm.backends.cuda import driver


@pytest.fixture
def attach(monkeypatch):
    """Stands in for JAX's and the driver's answers about an H100 PCIe."""

    def attach(cluster=16, cuda=(13, 0)):
        gpu = types.SimpleNamespace(
            compute_capability="9.0", core_count=114, device_kind="NVIDIA H100 PCIe", local_hardware_id=0
        )
        monkeypatch.delenv("JAXNORM_CUDA_ARCH", raising=False)
        monkeypatch.setattr(device, "_gpus", lambda: [gpu])
        monkeypatch.setattr(device, "_attached", functools.cache(device._attached.__wrapped__))
        monkeypatch.setattr(driver, "cuda_version", lambda: cuda)
        monkeypatch.setattr(driver, "max_cluster", lambda ordinal, shared_bytes: cluster)

    return attach


def call_on_cuda(width):
    (call,) = jaxnorm.explain(jaxnorm.rms_norm, jax.ShapeDtypeStruct((8, width), "bfloat16"), platform="cuda")
    return call


@pytest.mark.parametrize(("arch", "multiprocessors"), [("", 114), ("sm_90a", 114), ("sm_80", 108)])
def test_naming_the_attached_architecture_keeps_its_figures(attach, monkeypatch, arch, multiprocessors):
    attach()
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", arch)
    assert device.target().multiprocessors == multiprocessors


@pytest.mark.parametrize(("reported", "used"), [(18, 16), (14, 8), (4, 4), (0, 1)])
def test_rows_that_need_a_larger_cluster_than_the_drivers_take_the_reference(attach, reported, used):
    attach(cluster=reported)
    assert device.target().max_cluster == used
    assert [call_on_cuda(16384 * blocks).backend for blocks in (used, 2 * used)] == ["cuda", "reference"]


def test_an_old_driver_falls_back_with_a_warning(attach):
    attach(cuda=(12, 9))
    assert call_on_cuda(128).backend == "cuda"
    attach(cuda=(12, 8))
    choice._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=r"supports CUDA 12\.8.*install driver 575\.51 or later"):
        assert call_on_cuda(256).backend == "reference"


@pytest.mark.gpu
def test_the_real_driver_answers():
    gpu = device.target()
    assert driver.cuda_version() >= (12, 9) and gpu.multiprocessors == jax.devices()[0].core_count
    if jax.devices()[0].device_kind in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"):
        assert gpu.max_cluster == 16
