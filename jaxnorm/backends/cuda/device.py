"""The GPU that kernels are built for."""

import dataclasses
import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax


class _Memory(NamedTuple):
    peak: float  # bytes a microsecond, by its clock and the width of its bus
    bytes_in_flight: int  # the loads that just keep it busy, as measured


_H100_MEMORY, _H200_MEMORY = _Memory(3.35e6, 4400 * 1024), _Memory(4.8e6, 6250 * 1024)
_MEMORY_LATENCY = 1.5  # microseconds. The bytes in flight, over this, are the bandwidth that kernels reach.
_H200_MEGAHERTZ = 1980


class Rates(NamedTuple):
    """How fast a Hopper GPU is, for the GEMM's estimates. The defaults are an H200's."""

    bandwidth: float = _H200_MEMORY.bytes_in_flight / _MEMORY_LATENCY  # bytes a microsecond
    clock: float = 1.0  # over an H200's
    tensor: float = 1.0  # the rate of one multiprocessor's tensor cores, over an H200's


@dataclass(frozen=True)
class Device:
    arch: str  # as CuTeDSL names it
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    max_cluster: int  # 1 where there are no clusters
    bytes_in_flight: int | None = None  # the loads that just keep its memory busy, if that was measured
    rates: Rates = dataclasses.field(default_factory=Rates)

    @property
    def capability(self) -> int:
        return _capability(self.arch)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def uses_pdl(self) -> bool:
        """Whether kernels take programmatic dependent launch."""
        return self.capability >= 90 and os.environ.get("JAXNORM_PDL") != "0"


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


# The multiprocessor counts and cluster sizes are of each architecture's usual card, to lower without one.
DEVICES = {
    device.capability: device
    for device in (
        Device("sm_80", 108, 163 * 1024, 1),
        Device("sm_86", 84, 99 * 1024, 1),
        Device("sm_89", 142, 99 * 1024, 1),
        Device("sm_90a", 132, 227 * 1024, 16, bytes_in_flight=_H200_MEMORY.bytes_in_flight),
        Device("sm_100a", 148, 227 * 1024, 16),
        Device("sm_103a", 148, 227 * 1024, 16),
        Device("sm_120a", 170, 99 * 1024, 8),
        Device("sm_121a", 48, 99 * 1024, 8),
    )
}
_OLDEST_CUDA = (12, 9)  # what CuTeDSL's code needs of the driver; 575.51 is the first to support it


def unavailable() -> str | None:
    """Why no kernel can be built here, with the remedy."""
    if importlib.util.find_spec("cutlass") is None:
        return "CuTeDSL is not installed; run `pip install 'jaxnorm[cuda13]'` (or `[cuda12]` for CUDA 12)"
    found = _find()
    return found if isinstance(found, str) else None


def target() -> Device:
    """This process's GPU, unless `JAXNORM_CUDA_ARCH` names another architecture."""
    found = _find()
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


def _find() -> Device | str:
    arch = os.environ.get("JAXNORM_CUDA_ARCH")
    if not arch:
        return _attached()
    try:
        named = DEVICES[_capability(arch)]
    except (KeyError, ValueError):
        known = tuple(device.arch for device in DEVICES.values())
        raise ValueError(f"JAXNORM_CUDA_ARCH must be one of {known}, got {arch!r}.") from None
    return _attached() if _capabilities() == {named.capability} else named


@functools.cache
def _gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _capabilities() -> set[int]:
    return {int(gpu.compute_capability.replace(".", "")) for gpu in _gpus()}


@functools.cache
def _attached() -> Device | str:
    """The table's entry with this GPU's own figures, or why it cannot run kernels."""
    if not (gpus := _gpus()):
        return "JAX finds no NVIDIA GPU; to lower for one anyway, set JAXNORM_CUDA_ARCH (such as sm_90a)"
    capability, *others = _capabilities()
    if others:
        return "this process has GPUs of several architectures; choose with CUDA_VISIBLE_DEVICES"
    if capability not in DEVICES:
        return f"there are no kernels for sm_{capability}"

    from jaxnorm.backends.cuda import driver

    if (version := driver.cuda_version()) < _OLDEST_CUDA:
        return (
            f"the NVIDIA driver supports CUDA {version[0]}.{version[1]}, and CuTeDSL needs 12.9; install "
            "driver 575.51 or later"
        )
    usual = DEVICES[capability]
    return dataclasses.replace(
        _with_own_rates(usual, gpus[0]) if capability == 90 else usual,
        multiprocessors=min(gpu.core_count for gpu in gpus),
        max_cluster=min(_max_cluster(gpu, usual) for gpu in gpus),
    )


def _with_own_rates(hopper: Device, gpu: Any) -> Device:
    """Scales what was measured on the more similar of two cards.

    The estimates are no finer than a tenth, so the ratios are rounded, and those two cards get exactly 1.
    """
    from jaxnorm.backends.cuda import driver

    megahertz, peak = driver.clock_and_bandwidth(gpu.local_hardware_id)
    if not (megahertz and peak):  # the driver does not know
        return hopper
    memory = min(_H100_MEMORY, _H200_MEMORY, key=lambda measured: abs(measured.peak - peak))
    clock, share = (max(round(ratio, 1), 0.1) for ratio in (megahertz / _H200_MEGAHERTZ, peak / memory.peak))
    # An H20's tensor cores do a quarter of the work in a cycle, and only its name tells.
    tensor = clock / 4 if re.search(r"\bH20\b", gpu.device_kind) else clock
    rates = Rates(share * memory.bytes_in_flight / _MEMORY_LATENCY, clock, tensor)
    return dataclasses.replace(hopper, bytes_in_flight=memory.bytes_in_flight, rates=rates)


def _max_cluster(gpu: Any, usual: Device) -> int:
    """A power of two. CUDA guarantees clusters of only 8 blocks, and of fewer on a MIG instance."""
    from jaxnorm.backends.cuda import driver

    if usual.max_cluster == 1:
        return 1
    most = min(driver.max_cluster(gpu.local_hardware_id, usual.shared_bytes), usual.max_cluster)
    return 1 << (max(most, 1).bit_length() - 1)
