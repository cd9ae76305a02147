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

# The multiprocessors, their clock in MHz, and the memory's bytes a microsecond.
CARDS = {
    "H100 80GB HBM3": (132, 1980, 3.352e6),
    "H200": (132, 1980, 4.814e6),
    "H100 PCIe": (114, 1755, 2.039e6),
    "H20": (78, 1980, 4.023e6),
    "virtual": (132, 0, 0),
}


@pytest.fixture
def attach(monkeypatch):
    """Stands in for JAX's and the driver's answers about a card."""

    def attach(cluster=16, cuda=(13, 0), card="H100 PCIe"):
        cores, *speeds = CARDS[card]
        gpu = types.SimpleNamespace(
            compute_capability="9.0", core_count=cores, device_kind=f"NVIDIA {card}", local_hardware_id=0
        )
        monkeypatch.delenv("JAXNORM_CUDA_ARCH", raising=False)
        monkeypatch.setattr(device, "_gpus", lambda: [gpu])
        monkeypatch.setattr(device, "_attached", functools.cache(device._attached.__wrapped__))
        monkeypatch.setattr(driver, "cuda_version", lambda: cuda)
        monkeypatch.setattr(driver, "max_cluster", lambda ordinal, shared_bytes: cluster)
        monkeypatch.setattr(driver, "clock_and_bandwidth", lambda ordinal: speeds)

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


@pytest.mark.parametrize(
    ("card", "kibibytes_in_flight", "share", "clock", "tensor"),
    [
        ("H100 80GB HBM3", 4400, 1, 1, 1),
        ("H200", 6250, 1, 1, 1),
        ("H100 PCIe", 4400, 0.6, 0.9, 0.9),
        ("H20", 4400, 1.2, 1, 0.25),
        ("virtual", 6250, 1, 1, 1),
    ],
)
def test_the_rates_are_the_cards_own(attach, card, kibibytes_in_flight, share, clock, tensor):
    attach(card=card)
    gpu = device.target()
    assert gpu.bytes_in_flight == kibibytes_in_flight * 1024
    assert gpu.rates == pytest.approx((share * gpu.bytes_in_flight / 1.5, clock, tensor))


def test_slow_tensor_cores_leave_more_gemms_to_cublas(attach):
    """On an H20 the pass that fusing saves is a small part of the time, and an idle tile costs more."""

    def fused_gemms(card):
        attach(card=card)
        shapes = [((rows, 4096), (4096, 4096)) for rows in range(512, 4097, 512)]
        types = [[jax.ShapeDtypeStruct(shape, "bfloat16") for shape in pair] for pair in shapes]

        def gemms(pairs):
            return [jaxnorm.flex_gemm(a, b, lambda z: jax.nn.silu(z).astype("bfloat16")) for a, b in pairs]

        return sum(call.backend == "cuda" for call in jaxnorm.explain(gemms, types, platform="cuda"))

    assert fused_gemms("H20") < fused_gemms("H200")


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
        assert gpu.max_cluster == 16 and gpu.rates == (gpu.bytes_in_flight / 1.5, 1, 1)
        assert gpu.bytes_in_flight == (4400 if "H100" in jax.devices()[0].device_kind else 6250) * 1024
