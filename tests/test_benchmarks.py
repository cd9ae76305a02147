"""The benchmarks' own arithmetic and bookkeeping. Nothing here depends on a measured time."""

import json

import jax
import numpy as np
import pytest

import jaxnorm
from benchmarks import norm, programs, report, run, timing, transformer, xla
from benchmarks.case import Case, Contender, Probe, Random, at_most, faster
from benchmarks.suites import SUITES
from benchmarks.timing import Kernel


def draw(inputs):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(leaf.mean, leaf.scale, leaf.shape).astype(np.float32), inputs)


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    assert (
        timing.busy_time([Kernel(0, 10, "a"), Kernel(2, 12, "b"), Kernel(3, 4, "c"), Kernel(20, 21, "d")])
        == 13
    )


def test_markers_cut_a_trace_into_calls():
    clock = timing.DeviceClock()
    for key in ("short", "long"):
        clock.record(key, timing.Call(lambda: None))
    durations = [*[3] * timing.REPEATS, 99, *[7] * timing.REPEATS, 99]
    trace = [k for i, d in enumerate(durations) for k in (Kernel(i, i, "marker"), Kernel(i, i + d, "work"))]
    with pytest.raises(RuntimeError, match="marker"):
        clock.attribute(trace[2:])
    clock.attribute(trace)
    assert (clock.microseconds("short"), clock.microseconds("long")) == (3, 7)


def test_a_run_reports_the_best_spelling_each_target_and_a_failing_peer(monkeypatch, tmp_path):
    contenders = [
        Contender("jaxnorm", jaxnorm.rms_norm),
        Contender("xla", xla.rms_norm),
        Contender("xla", xla.rms_norm, factor=3),
        Contender("broken", lambda x, weight: x @ x),
    ]
    targets = [faster(2, "xla"), at_most(0.4, "xla"), faster(1, "broken")]
    case = Case("tiny", (Random((2, 8)), Random((8,))), contenders, targets, "wall")
    monkeypatch.setitem(SUITES, "trial", lambda: [case, Probe("probe", lambda: [("figure", 5, 4)])])
    monkeypatch.setattr(programs, "on_gpu", lambda: False)
    monkeypatch.setattr(timing, "wall_times", lambda calls: {key: 20 if key[2] else 10 for key in calls})

    report.save(
        {"environment": {}, "suites": dict(run.run(["trial"], "", (), False, 600))}, tmp_path / "out.json"
    )
    results = json.loads((tmp_path / "out.json").read_text())
    row = results["suites"]["trial"]["tiny"]
    assert row["microseconds"] == {"jaxnorm": 10, "xla": 20}
    assert [verdict[1:] for verdict in row["targets"]] == [[2, True], [0.5, False], [None, None]]
    assert report.tally(results) == "Targets: 1 met, 2 missed, 1 not measured."
    assert "broken failed on tiny: TypeError" in report.table("trial", results["suites"]["trial"])


@pytest.mark.parametrize("name", norm.SPELLINGS)
def test_xla_computes_what_jaxnorm_does(name):
    inputs = draw(norm.inputs(name, (4, 128)))
    for spelling in norm.SPELLINGS[name]:
        assert_close(jax.jit(spelling)(*inputs), getattr(jaxnorm, name)(*inputs))


def test_the_backward_spellings_agree():
    inputs = draw((*norm.inputs("rms_norm", (4, 128)), Random((4, 128))))
    assert_close(
        jax.jit(xla.backward_from_rstd)(*xla.save_rstd(*inputs)), jax.jit(xla.recomputing_backward)(*inputs)
    )


def test_the_transformers_agree(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # cuDNN's attention has no float32
    inputs = draw(transformer.Model(16, 24, layers=2, batch=2, sequence=4, head_width=8).inputs())
    flax = transformer.gradient("flax", transformer.flax_norm)
    fused = transformer.gradient("jaxnorm", transformer.jaxnorm_norm, transformer.fused_add)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(fused.function)(*inputs), jax.jit(flax.function)(*inputs))
