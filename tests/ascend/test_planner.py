"""The planner is plain arithmetic, so these tests need no TileLang."""

import itertools

import pytest

from jaxnorm.backends.ascend.planner import UB_BUDGET, Role, UbBuffer, UbTiling, choose_tiling, ub_bytes
from jaxnorm.errors import Unsupported
from tests.conformance.harness import BF16, F32


def rms_norm(width):
    """A row of a stage takes 4 bytes an element, the weight 2, and its resident copy 4."""
    return [
        UbBuffer("x", BF16, width, Role.INPUT),
        UbBuffer("y", BF16, width, Role.OUTPUT),
        UbBuffer("weight", BF16, width, Role.PARAMETER),
        UbBuffer("resident_weight", F32, width, Role.RESIDENT),
        UbBuffer("rstd", F32, 1, Role.SCRATCH, per_row_scalar=True),
    ]


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (7, UbTiling(rows=64, stages=3, resident=True)),
        (1024, UbTiling(rows=8, stages=3, resident=True)),
        (4096, UbTiling(rows=4, stages=3, resident=True)),
        (4608, UbTiling(rows=4, stages=3, resident=False)),  # a third stage is worth more than residency
        (7168, UbTiling(rows=4, stages=2, resident=False)),  # and so is a fourth row
        (16384, UbTiling(rows=1, stages=3, resident=False)),
        (32768, UbTiling(rows=1, stages=1, resident=False)),
    ],
)
def test_plans_of_a_plain_norm(width, expected):
    assert choose_tiling(rms_norm(width)) == expected


def test_rows_are_padded_to_registers_and_statistics_to_blocks():
    tiling = UbTiling(rows=3, stages=2, resident=True)
    assert ub_bytes(rms_norm(65), tiling) == 128 * (3 * 2 * 4 + 2 + 4) + 32


@pytest.mark.parametrize("role", [Role.SCRATCH, Role.PARAMETER, Role.RESIDENT, Role.PARTIAL, Role.PADDING])
def test_only_inputs_and_outputs_have_a_version_for_each_stage(role):
    assert UbBuffer("b", F32, 64, role).versions(UbTiling(rows=4, stages=3, resident=True)) == 1


def test_a_row_that_cannot_fit_is_declined_with_the_byte_counts():
    assert isinstance(choose_tiling(rms_norm(40896)), UbTiling)
    message = "one row of 40897 needs 245792 bytes of the unified buffer, but a core has only 245760"
    with pytest.raises(Unsupported, match=message):
        choose_tiling(rms_norm(40897))


@pytest.mark.parametrize("width", range(2048, 40896, 1500))
def test_a_plan_fits_and_no_larger_one_does(width):
    buffers = rms_norm(width)
    tiling = choose_tiling(buffers)
    assert ub_bytes(buffers, tiling) <= UB_BUDGET
    for other in itertools.starmap(UbTiling, itertools.product(range(1, 5), range(1, 4), (False, True))):
        if ub_bytes(buffers, other) <= UB_BUDGET:
            assert (other.stages > 1, other.rows) <= (tiling.stages > 1, tiling.rows)
