"""The ragged kernels. `backend="cuda"` raises rather than fall back, so it is they that run."""

import dataclasses
import sys

import jax
import numpy as np
import pytest

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import tuning
from tests.gemm import test_gathering as gathering
from tests.gemm import test_groups as groups
from tests.gemm.cases import BF16, F16
from tests.gemm.test_schedule import check_in_a_cuda_graph
from tests.support.sanitizer import each_tool, sanitized_output

pytestmark = pytest.mark.gpu

TILINGS = [*tuning.STEP_TIMES, *tuning.RAGGED_STEP_TIMES]
GATHERING = [(side, tiling) for side, tilings in tuning.GATHERING_STEP_TIMES.items() for tiling in tilings]


@pytest.fixture(autouse=True)
def only_hopper():
    if device.target().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


def force(monkeypatch, tiling):
    monkeypatch.setattr(tuning, "STEP_TIMES", {tiling: (1.0, 1.0)})
    monkeypatch.setattr(tuning, "RAGGED_STEP_TIMES", {})
    monkeypatch.setattr(tuning, "GATHERING_STEP_TIMES", dict.fromkeys("ab", tuning.STEP_TIMES))


@pytest.mark.parametrize("number", range(len(TILINGS)))
def test_every_routing_on_every_tiling(few_multiprocessors, monkeypatch, number):
    force(monkeypatch, TILINGS[number])
    groups.check_routings(1021, 328, 456, dtype=(BF16, F16)[number % 3 == 2], transpose_b=number % 2 == 1)


@pytest.mark.parametrize("number", range(len(GATHERING)))
def test_gathering_on_every_tiling(few_multiprocessors, monkeypatch, number):
    side, tiling = GATHERING[number]
    force(monkeypatch, tiling)
    forms = ("rows", "a") if side == "a" else ("b",)
    gathering.check_routings(1021, 328, 456, (BF16, F16)[number % 3 == 2], 211, forms=forms)


def test_gathering_from_a_table_for_each_example():
    gathering.check_batch(333, 72, 136)


def test_gathering_on_a_full_gpu():
    """The rows come from memory, so a stage that is read too early or filled too early gives a wrong sum."""
    given = *gathering.arguments(16384, 1032, 776, tokens=32768)[:-1], groups.routings(16384)["uneven"]
    function, arrays = jax.jit(gathering.products), jax.device_put(given)
    groups.assert_equal(first := function(*arrays), gathering.exact_products(*given))
    for _ in range(10):
        assert all(map(jax.numpy.array_equal, function(*arrays), first))


def test_pairs_and_sums(few_multiprocessors):
    groups.check_terms(1021, 200, 392)


def test_captured_arrays(few_multiprocessors):
    groups.check_captured(1000, 200, 392)


def test_vmap():
    groups.check_vmap(333, 72, 136, (0, None, 0, 0, 0))


def test_many_groups_tall_groups_and_a_single_row():
    """The search for a tile's group takes several rounds, and the tall group has several bands of tiles."""
    random, function = np.random.default_rng(0), jax.jit(groups.both_passes)
    many = random.integers(0, 40, 300) * random.integers(0, 2, 300)
    many[171] = 5000
    for rows, sizes in ((many.sum() + 2500, many), (1, [0, 1, 0])):
        given = groups.arguments(rows, 72, 520, sizes)
        groups.assert_equal(function(*given), groups.exact_passes(*given))


def test_every_run_gives_the_same_bits():
    random, function = np.random.default_rng(0), jax.jit(groups.both_passes)
    shapes = (8192, 520), (16, 520, 776), (8192, 776), (8192, 776)
    a, b, extra, dy = jax.device_put([random.standard_normal(s, np.float32).astype(BF16) for s in shapes])
    sizes = np.int32(random.multinomial(8000, random.dirichlet(np.ones(16))))
    first = function(a, b, sizes, extra, dy)
    for _ in range(5):
        assert all(map(jax.numpy.array_equal, function(a, b, sizes, extra, dy), first))


def replay(dump):
    a, b, sizes, *_ = groups.arguments(1021, 72, 136)
    function = jax.jit(groups.product).lower(a, b, sizes).compile({"xla_dump_to": dump})
    for sizes in groups.routings(1021).values():
        groups.assert_equal([function(a, b, sizes)], [groups.over_rows(a, b, sizes)])


def test_a_cuda_graph_follows_the_sizes(tmp_path):
    check_in_a_cuda_graph(__name__, tmp_path)


SANITIZED = {"in turns": (groups, 6), "together": (groups, 2), "gathering": (gathering, 0)}


@pytest.mark.parametrize("case", SANITIZED)
@each_tool
def test_the_sanitizer_is_content(tool, case):
    assert "checked every routing" in sanitized_output(tool, __name__, case)


if __name__ == "__main__":
    checks, number = SANITIZED[sys.argv[1]]
    force(pytest.MonkeyPatch(), TILINGS[number])
    small_gpu = dataclasses.replace(device.target(), multiprocessors=2)  # so that blocks take several tiles
    device.target = lambda: small_gpu
    checks.check_routings(301, 72, 136)
    print("checked every routing")
