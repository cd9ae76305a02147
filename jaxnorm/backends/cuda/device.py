"""The GPU that kernels are built for."""

import dataclasses
import functools
import importlib.util
import os
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Device:
    arch: str  # as CuTeDSL names it
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    max_cluster: int  # 1 where there are no clusters
    bytes_in_flight: int | None = None  # the loads that just keep its memory busy, if that was measured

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


# The multiprocessor counts are of each architecture's usual card, for lowering without one.
DEVICES = {
    device.capability: device
    for device in (
        Device("sm_80", 108, 163 * 1024, 1),
        Device("sm_86", 84, 99 * 1024, 1),
        Device("sm_89", 142, 99 * 1024, 1),
        Device("sm_90a", 132, 227 * 1024, 16, bytes_in_flight=6250 * 1024),
        Device("sm_100a", 148, 227 * 1024, 16),
        Device("sm_103a", 148, 227 * 1024, 16),
        Device("sm_120a", 170, 99 * 1024, 8),
        Device("sm_121a", 48, 99 * 1024, 8),
    )
}
_H100_BYTES_IN_FLIGHT = 4400 * 1024  # the table has the H200's, whose memory is 1.4 times as fast


def unavailable() -> str | None:
    """Why no kernel can be built here, with the remedy."""
    if importlib.util.find_spec("cutlass") is None:
        return "CuTeDSL is not installed; run `pip install 'jaxnorm[cuda13]'` (or `[cuda12]` for CUDA 12)"
    found = _find()
    return found if isinstance(found, str) else None


def target() -> Device:
    """The GPU that `JAXNORM_CUDA_ARCH` names, or else this process's."""
    found = _find()
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


def _find() -> Device | str:
    arch = os.environ.get("JAXNORM_CUDA_ARCH")
    if not arch:
        return _attached()
    try:
        return DEVICES[_capability(arch)]
    except (KeyError, ValueError):
        known = tuple(device.arch for device in DEVICES.values())
        raise ValueError(f"JAXNORM_CUDA_ARCH must be one of {known}, got {arch!r}.") from None


@functools.cache
def _attached() -> Device | str:
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return "JAX finds no NVIDIA GPU; to lower for one anyway, set JAXNORM_CUDA_ARCH (such as sm_90a)"
    capabilities = {int(gpu.compute_capability.replace(".", "")) for gpu in gpus}
    if len(capabilities) > 1:
        return "this process has GPUs of several architectures; choose with CUDA_VISIBLE_DEVICES"
    (capability,) = capabilities
    if capability not in DEVICES:
        return f"there are no kernels for sm_{capability}"
    found = dataclasses.replace(DEVICES[capability], multiprocessors=min(gpu.core_count for gpu in gpus))
    is_h100 = "H100" in gpus[0].device_kind
    return dataclasses.replace(found, bytes_in_flight=_H100_BYTES_IN_FLIGHT) if is_h100 else found
