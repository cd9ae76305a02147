"""Widths, row counts and broadcasts, each paired with a different norm and dtype to cover more."""

import pytest

import jaxnorm
from tests.conformance.harness import F16, F32, Case, check

FINE = {"weight": F32, "bias": F32}  # one missing row shows in a float32 gradient, however many there are

# Enough rows that each block of a persistent kernel takes many, and a last, partial round.
WIDTHS = [
    Case("layer_norm", (1031, 1), bias=True),
    Case("rms_norm", (70001, 2), F16, dtypes=FINE),
    Case("fused_add_layer_norm", (5003, 7), F32, bias=True),
    Case("rms_norm", (90001, 64), dtypes=FINE),
    Case("layer_norm", (20011, 100), F16, bias=True, dtypes=FINE),
    Case("rms_norm", (60013, 128), dtypes=FINE),
    Case("layer_norm", (20011, 192), bias=True, dtypes=FINE),
    Case("fused_add_rms_norm", (9001, 384), dtypes=FINE),
    Case("layer_norm", (5003, 768), F32, bias=True),
    Case("layer_norm", (4001, 768), bias=True, dtypes=FINE),
    Case("rms_norm", (6007, 1024), dtypes=FINE),
    Case("layer_norm", (2503, 1152), bias=True, dtypes=FINE),
    Case("fused_add_layer_norm", (1511, 2049), F16, bias=True, dtypes=FINE),
    Case("layer_norm", (1201, 2880), bias=True),
    Case("rms_norm", (2003, 4096), dtypes=FINE),
    Case("layer_norm", (1201, 4096), bias=True),
    Case("rms_norm", (1103, 4100)),
    Case("fused_add_rms_norm", (809, 5120)),
    Case("rms_norm", (601, 7168), F32),
    Case("layer_norm", (701, 8192), F16, bias=True, dtypes=FINE),
    Case("rms_norm", (67, 8320)),
    Case("rms_norm", (409, 16384)),
    Case("fused_add_layer_norm", (211, 16385), F32, bias=True),
    Case("layer_norm", (211, 32768), bias=True),
    Case("rms_norm", (157, 65536)),
    Case("fused_add_rms_norm", (53, 100003), F16),
    Case("rms_norm", (43, 262144)),
    Case("layer_norm", (19, 262143), bias=True),
    Case("fused_add_layer_norm", (19, 262144), F32, bias=True),
]

FEW_ROWS = [
    Case("rms_norm", shape, dtypes=FINE) for shape in [(128,), (3, 128), (1, 4096), (64, 4096), (1, 1, 1024)]
]

FORWARD_ALONE = [
    Case("rms_norm", (300, 3), F32, wrt=()),
    Case("rms_norm", (4099, 128), wrt=()),
    Case("layer_norm", (67, 1000), F16, bias=True, wrt=()),
    Case("rms_norm", (1, 4096), wrt=()),
    Case("rms_norm", (1031, 4096), wrt=()),
    Case("fused_add_rms_norm", (67, 8192), wrt=()),
    Case("layer_norm", (9, 65537), bias=True, wrt=()),
    Case("fused_add_rms_norm", (5, 262144), wrt=()),
]

BROADCASTS = {
    "per head": Case("rms_norm", (2, 1501, 12, 128), weight=(12, 128), dtypes=FINE),
    "per head, odd": Case("layer_norm", (37, 5, 33), weight=(5, 33), bias=(5, 33)),
    "more heads than blocks": Case("rms_norm", (3, 1201, 128), weight=(1201, 128), dtypes=FINE),
    "per sample": Case(
        "layer_norm", (5, 301, 1152), weight=(5, 1, 1152), bias=(5, 1, 1152), weight_offset=1.0
    ),
    "per sample, wide": Case("fused_add_rms_norm", (3, 23, 49152), weight=(3, 1, 49152)),
    "per sample and head": Case("rms_norm", (3, 41, 4, 64), F16, weight=(3, 1, 4, 64)),
    "per row": Case("rms_norm", (70001, 16), F32, weight=(70001, 16)),
    "per position": Case("rms_norm", (3, 7, 4, 64), F16, weight=(7, 1, 64)),
    "shared weight, bias per sample": Case("layer_norm", (3, 41, 96), bias=(3, 1, 96)),
    "weight per head, bias per sample": Case("rms_norm", (3, 5, 4, 64), weight=(4, 64), bias=(3, 1, 1, 64)),
    "scalars": Case("layer_norm", (3, 41, 96), weight=(), bias=(1,)),
    "one factor a row": Case("rms_norm", (3, 41, 96), weight=(3, 41, 1)),
    "two axes": Case("layer_norm", (13, 3, 32), bias=True, axis=(-2, -1)),
    "two axes, weight along one": Case("layer_norm", (13, 3, 32), weight=(32,), bias=(3, 1), axis=(2, 1)),
    "all axes": Case("rms_norm", (4, 8, 4), axis=(0, 1, 2), dtypes=FINE),
}


@pytest.mark.parametrize("case", WIDTHS + FEW_ROWS + FORWARD_ALONE, ids=repr)
def test_shapes(backend, case):
    check(case, backend)


@pytest.mark.parametrize("name", BROADCASTS)
def test_broadcasts_and_axes(backend, name):
    check(BROADCASTS[name], backend)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("layer_norm", (6, 24, 5), bias=True, axis=1), "not the last"),
        (Case("fused_add_rms_norm", (6, 4, 8), F32, axis=(0, 2)), "not the last"),
        (Case("rms_norm", (2, 262152)), "wider"),
    ],
    ids=repr,
)
def test_what_no_kernel_serves_takes_the_reference(backend, case, reason):
    if backend == "cuda":
        with pytest.raises(jaxnorm.BackendError, match=reason):
            check(case, backend)
    check(case, "reference" if backend == "reference" else "auto")
