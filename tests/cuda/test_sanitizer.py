"""`compute-sanitizer` finds no stray access and no race, on shapes that take each path."""

import sys

import pytest

import jaxnorm
from tests.conformance.form_harness import FormCase, check_form
from tests.conformance.harness import F16, F32, Case, check
from tests.support.sanitizer import each_tool, sanitized_output

pytestmark = pytest.mark.gpu

_PACKED = jaxnorm.Fp8(32, "ue8m0", "packed32", keep_unquantized=True)
CASES = {
    "odd": [
        Case("layer_norm", (7, 769), F16, bias=True),
        Case("fused_add_rms_norm", (9, 4100)),
        Case("rms_norm", (2, 7, 160), quantize=_PACKED, wrt=()),
    ],
    "narrow": [
        Case("rms_norm", (301, 3), F32),
        Case("layer_norm", (2, 150, 3, 128), weight=(2, 1, 3, 128), bias=True),
    ],
    "refilled": [Case("rms_norm", (600, 4096)), Case("layer_norm", (800, 4096), bias=True)],
    "clustered": [Case("fused_add_layer_norm", (300, 20008), bias=True)],
    "forms": [
        FormCase("gated_rms_norm", (600, 4096), gate_first=True),
        FormCase("rms_norm_add", (7, 769), F16),
        FormCase("sandwich_rms_norm", (150, 20008)),
        FormCase("rotary_rms_norm", (2, 77, 3, 128), table=(77, 1, 32), quantize=_PACKED),
        FormCase("rotary_rms_norm", (77, 3, 24), table=(77, 1, 12), weight=(3, 24), interleaved=True),
    ],
}


@pytest.mark.parametrize("kind", CASES)
@each_tool
def test_the_sanitizer_is_content(tool, kind):
    assert f"checked {len(CASES[kind])} cases" in sanitized_output(tool, "tests.cuda.test_sanitizer", kind)


if __name__ == "__main__":
    for case in CASES[sys.argv[1]]:
        (check_form if isinstance(case, FormCase) else check)(case, "cuda")
    print(f"checked {len(CASES[sys.argv[1]])} cases")
