"""The kernels on which small layers run in FP8."""

import jax
import pytest

from jaxnorm.backends.cuda import device
from jaxnorm.fusion.trace import permissions
from tests.fuse.fp8.layers import WIDTH


@pytest.fixture
def small(monkeypatch):
    """Narrow layers count as wide ones, and the tests' eight devices as one."""
    monkeypatch.setattr(permissions, "_NARROWEST", WIDTH)
    monkeypatch.setattr(jax, "device_count", lambda backend=None: 1)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def either_kernels(request, small):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    elif device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")


@pytest.fixture
def narrow(emulated, small):
    return emulated
