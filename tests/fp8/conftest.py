"""Lets `backend="cuda"` run FP8 calls on the CPU, all but the kernels themselves."""

import pytest

from jaxnorm.backends.cuda.quantize import backend as quantize
from jaxnorm.backends.reference import fp8


@pytest.fixture
def launches(emulated, monkeypatch):
    """The launches so far: a `GemmCall` for each GEMM, and the shape of its operand for each `quantize`."""

    def launch_quantize(x, spec):
        emulated.append(x.shape)
        return fp8.quantize(x, spec)

    monkeypatch.setattr(quantize, "launch", launch_quantize)
    return emulated
