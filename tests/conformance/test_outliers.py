"""Trained residual streams have a few features thousands of times the rest, which random data lacks.

To check real ones, save them with `examples/pretrained.py --activations`, and name the files in
`JAXNORM_TEST_ACTIVATIONS`, separated as in `PATH`.
"""

import os

import numpy as np
import pytest

import jaxnorm
from tests.conformance.harness import BF16, F32, Case, check

FILES = [path for path in os.environ.get("JAXNORM_TEST_ACTIVATIONS", "").split(os.pathsep) if path]


def synthetic():
    rng = np.random.default_rng(0)
    x, residual, weight = (rng.normal(size=(2, rows, 384)) for rows in (9, 9, 1))
    residual[:, 0, [7, 300]] = [30000, -2000]
    residual[..., 138] += 100
    return {"x": x, "residual": residual, "weight": weight**3}


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("source", ["synthetic", *FILES])
def test_forward_backward_and_fp8(backend, source, dtype):
    arrays = synthetic() if source == "synthetic" else dict(np.load(source))
    shape = arrays["x"].shape
    case = Case(
        "fused_add_layer_norm" if "bias" in arrays else "fused_add_rms_norm",
        shape,
        dtype,
        **{name: arrays[name].shape for name in ("weight", "bias") if name in arrays},
        quantize=jaxnorm.Fp8(32 if shape[-1] % 128 else 128, keep_unquantized=True),
    )
    check(case, backend, arrays)
