"""Other GPUs' launch configurations, run on the GPU at hand."""

import dataclasses

import pytest

from jaxnorm.backends.cuda import device
from tests.conformance.form_harness import FormCase, check_form
from tests.conformance.harness import BF16, F32, Case, check

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize(
    "case",
    [
        Case("rms_norm", (1500, 4096), BF16),
        Case("fused_add_layer_norm", (500, 16384), BF16, bias=True),
        Case("fused_add_layer_norm", (500, 16384), F32, bias=True),
        Case("layer_norm", (70, 131072), BF16, bias=True),
        FormCase("sandwich_rms_norm", (200, 12288), F32),
    ],
    ids=repr,
)
def test_their_configurations_give_right_values(capability, case, monkeypatch):
    own, other = device.target(), device.DEVICES[capability]
    if other.max_cluster > own.max_cluster or other.shared_bytes > own.shared_bytes:
        pytest.skip(f"{own.arch} cannot stand in for {other.arch}")
    if case.types["x"].shape[-1] > 16384 and other.max_cluster == 1:
        pytest.skip(f"{other.arch} has no clusters")
    monkeypatch.setattr(device, "target", lambda: dataclasses.replace(other, arch=own.arch))
    monkeypatch.setenv("JAXNORM_PDL", str(int(other.uses_pdl)))
    (check_form if isinstance(case, FormCase) else check)(case, "cuda")
