"""Lets `backend="cuda"` run FP8 calls on the CPU, all but the kernels themselves."""

import pytest

from jaxnorm.backends.cuda.gemm import backend as gemm
from jaxnorm.backends.cuda.quantize import backend as quantize
from jaxnorm.backends.reference import fp8


@pytest.fixture
def launches(emulated, monkeypatch):
    """The launches so far: a `GemmCall` for each GEMM, and the shape of its operand for each `quantize`."""
    launch_plain = gemm.launch

    def dequantized(values, scales, spec):
        sequences = values.reshape(*scales.shape[:2], -1, values.shape[-1])
        assert (scales.shape, scales.dtype) == (spec.scales_shape(sequences.shape), spec.scales_dtype)
        return fp8.dequantize(sequences, scales, spec).reshape(values.shape)

    def launch_gemm(call, arrays):
        if call.factor_specs:
            arrays = [*map(dequantized, arrays[:2], arrays[2:4], call.factor_specs), *arrays[4:]]
        return launch_plain(call, arrays)

    def launch_quantize(x, spec):
        emulated.append(x.shape)
        return fp8.quantize(x, spec)

    monkeypatch.setattr(gemm, "launch", launch_gemm)
    monkeypatch.setattr(quantize, "launch", launch_quantize)
    return emulated
