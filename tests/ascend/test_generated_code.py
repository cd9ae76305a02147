"""What the AscendC does besides computing the right values."""

import re

import jax
import pytest

from jaxnorm.backends.ascend import calls, toolchain
from jaxnorm.backends.ascend.planner import ub_bytes
from tests.ascend import counters
from tests.ascend.test_conformance import CASES
from tests.conformance.harness import Sample


@pytest.fixture
def kernels(monkeypatch):
    """Those that the test lowers."""
    seen = []
    monkeypatch.setattr(calls, "lowered", lambda kernel: seen.append(kernel) or toolchain.lowered(kernel))
    return seen


def lower(case):
    arrays, cotangents = Sample(case).arguments()
    if case.wrt:
        jax.jit(lambda: case.differentiate(arrays, cotangents, "ascend-emulator")).lower()
    else:
        jax.jit(lambda: case.call(arrays, "ascend-emulator")).lower()


@pytest.mark.parametrize("name", CASES)
def test_tilelang_allocates_what_the_planner_counted(emulator, kernels, name):
    lower(CASES[name])
    assert kernels
    for kernel in kernels:
        # A stage that went missing would show as fewer bytes.
        assert toolchain.lowered(kernel).ub_bytes == ub_bytes(kernel.buffers, kernel.tiling)


def test_the_covering_set_has_every_kind_of_tiling(emulator, kernels):
    for case in CASES.values():
        lower(case)
    assert {kernel.tiling.stages for kernel in kernels} == {1, 2, 3}
    assert {kernel.tiling.resident for kernel in kernels} == {False, True}
    assert {kernel.tiling.rows for kernel in kernels} >= {1, 4, 64}


def test_each_kernel_first_leaves_the_global_saturation_mode(emulator, kernels):
    for case in CASES.values():
        lower(case)
    for kernel in kernels:
        assert re.search(r"asc_init\(\);\s*asc_set_ctrl\(", toolchain.lowered(kernel).text)


def test_offsets_of_rows_are_64_bit(emulator, kernels):
    lower(CASES["three stages"])
    for kernel in kernels:
        offsets = re.findall(
            r"\(&\((?:x|y|new_residual|prenorm|dy|dx)\[(.*?)\]", toolchain.lowered(kernel).text
        )
        assert len(offsets) >= 2
        assert all(
            "(int64_t)w)" in offset and "(int64_t)((int32_t)block_idx)" in offset for offset in offsets
        )


@pytest.mark.parametrize("name", ["every option, odd width", "fp8 by column", "fp8 packed16", "fp8 packed32"])
def test_the_forward_moves_each_array_once(emulator, name):
    case, cores = CASES[name], emulator.handler().vector_cores()
    arrays, _ = Sample(case).arguments()
    y, stream = jax.block_until_ready(case.call(arrays, "ascend-emulator"))
    results = [y, stream] if "quantize" not in case.options else [y.unquantized, stream, y.values, y.scales]
    reads = [a.nbytes * (cores if name in ("weight", "bias") else 1) for name, a in arrays.items()]
    assert counters.bytes_moved() == reads + [result.nbytes for result in results if result is not None]


def test_the_backward_moves_each_array_once(emulator):
    case, cores = CASES["every option, odd width"], emulator.handler().vector_cores()
    jax.block_until_ready(case.differentiate(*Sample(case).arguments(), "ascend-emulator"))
    rows, width = 3 * 67, 777
    activation, statistic, weight, partial_sums = rows * width * 2, rows * 4, width * 2, cores * width * 4
    operands = [activation, activation, statistic, statistic, activation, cores * weight]
    assert counters.bytes_moved() == [*operands, activation, activation, partial_sums, partial_sums]
