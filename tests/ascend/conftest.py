"""The emulator, which needs TileLang and a C++ compiler, and the NPU where there is one."""

import contextlib
import dataclasses

import jax
import pytest

from jaxnorm.backends.ascend import calls, toolchain
from jaxnorm.backends.ascend.emulator import EMULATOR
from jaxnorm.backends.ascend.runtime import Runtime


@pytest.fixture
def emulator():
    if missing := EMULATOR.missing():
        pytest.skip("; ".join(missing))
    with jax.default_device(jax.devices("cpu")[0]):
        yield EMULATOR


@pytest.fixture(params=["emulator", "npu"])
def backend(request):
    """Both names raise rather than fall back, so a test that passes has run the kernels."""
    if request.param == "emulator":
        request.getfixturevalue("emulator")
        yield "ascend-emulator"
    else:
        with jax.default_device(_npu() or pytest.skip("needs an Ascend NPU")):
            yield "ascend"


@pytest.fixture
def tamper(monkeypatch):
    """`tamper(field=function)` passes that field of each kernel's `KernelSource` through the function."""

    def install(**edits):
        def tampered(kernel):
            source = toolchain.lowered(kernel)
            changed = dataclasses.replace(
                source, **{f: edit(getattr(source, f)) for f, edit in edits.items()}
            )
            assert changed != source
            return changed

        monkeypatch.setattr(calls, "lowered", tampered)

    return install


def _npu():
    for platform in Runtime.platforms:
        with contextlib.suppress(RuntimeError):
            return jax.local_devices(backend=platform)[0]
    return None
