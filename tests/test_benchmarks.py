"""The benchmarks' own arithmetic and bookkeeping. Nothing here depends on a measured time."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxnorm
from benchmarks import experts, fuse, models, norm, plot, programs, report, run, timing, torch_models, xla
from benchmarks.case import Case, Contender, Integers, Probe, Random, types_of
from benchmarks.suites import SUITES
from benchmarks.timing import Kernel


def draw(inputs):
    rng = np.random.default_rng(0)

    def array(leaf):
        if isinstance(leaf, Integers):
            return rng.integers(0, leaf.below, leaf.shape)
        return rng.normal(leaf.mean, leaf.scale, leaf.shape).astype(np.float32)

    return jax.tree.map(array, inputs)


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
    assert (clock.microseconds("long", "gemm|work"), clock.microseconds("long", "gemm")) == (7, 0)


def test_a_run_reports_the_best_spelling_its_ratios_and_a_failing_peer(monkeypatch, tmp_path):
    contenders = [
        Contender("jaxnorm", jaxnorm.rms_norm),
        Contender("xla", xla.rms_norm),
        Contender("xla", xla.rms_norm, factor=3),
        Contender("broken", lambda x, weight: x @ x),
    ]
    case = Case("tiny", (Random((2, 8)), Random((8,))), contenders, clock="wall", scratch=True)
    probes = [Probe("probe", lambda: [("figure", 5)]), Probe("faulty", lambda: 1 / 0, alone=True)]
    monkeypatch.setitem(SUITES, "trial", lambda: [case, *probes])
    monkeypatch.setattr(programs, "on_gpu", lambda: False)
    monkeypatch.setattr(timing, "wall_times", lambda calls: {key: 20 if key[2] else 10 for key in calls})

    (_, cases), (_, figures) = run.run(["trial"], "", (), False, 600)
    report.save({"environment": {}, "suites": {"trial": cases | figures}}, tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["suites"]["trial"]
    assert rows["tiny"]["microseconds"] == {"jaxnorm": 10, "xla": 20}
    assert rows["tiny"]["scratch_mib"].keys() == {"jaxnorm", "xla"} and rows["figure"] == {"value": 5}
    table = report.table("trial", rows)
    assert "| 2.000x as fast as xla |" in table and "| figure | 5 |" in table
    assert "broken failed on tiny: TypeError" in table and "failed on faulty: ZeroDivisionError" in table


def test_a_case_whose_kernel_does_not_compile_times_no_peer(monkeypatch):
    contenders = [Contender("xla", jax.nn.relu), Contender("jaxnorm", lambda x: x @ x)]
    monkeypatch.setitem(SUITES, "trial", lambda: [Case("tiny", (Random((2, 8)),), contenders)])
    (_, cases), _ = run.run(["trial"], "", (), False, 600)
    assert cases["tiny"].keys() == {"errors"} and "TypeError" in cases["tiny"]["errors"]["jaxnorm"]


@pytest.mark.parametrize("panel", plot.PANELS, ids=lambda panel: panel.suite)
def test_the_plot_shows_plain_jax_the_best_peer_and_jaxnorm(panel):
    (case,) = (case for case in SUITES[panel.suite]() if case.name == panel.row)
    times = {contender.name: 3000 for contender in case.contenders} | {"tokamax": 5000}
    times["xla"], times["jaxnorm"] = times["xla"] + 1000, 2000
    bars = plot.bars({"suites": {panel.suite: {panel.row: {"microseconds": times}}}}, panel)
    assert [bar.milliseconds for bar in bars] == [4, 3, 2]
    assert plot.bars({"suites": {}}, panel) == []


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


@pytest.mark.parametrize(
    ("name", "millions"),
    [("Qwen3-0.6B", 596), ("Gemma3-1B", 1000), ("Llama-1B", 1236), ("Llama-8B", 8030 - 525)],
)
def test_the_models_have_their_published_sizes(name, millions):
    """Llama-8B's own head, of 525 million parameters, is tied here."""
    model = models.MODELS[name]
    step = fuse.gradient(functools.partial(models.whole_loss, model), 0, fused=False)
    gradients = jax.eval_shape(step, *types_of(models.whole_inputs(model)))
    assert round(sum(leaf.size for leaf in jax.tree.leaves(gradients)) / 1e6) == millions


def test_a_models_stackings_agree(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # cuDNN's attention has no float32
    model = models.Model(
        16, 24, 2, 1, 8, layers=2, vocabulary=32, batch=2, sequence=4, qk_norm=True, gemma=True
    )
    layers, x = draw(models.layers_inputs(model, "unrolled"))
    stacked = jax.tree.map(lambda *weights: np.stack(weights), *layers)
    run_layers = jax.jit(models.run_layers, static_argnums=(0, 1))
    with jax.default_matmul_precision("highest"):
        for stacking in ("scan", "checkpointed"):
            assert_close(run_layers(model, stacking, stacked, x), run_layers(model, "unrolled", layers, x))


@pytest.mark.parametrize("gemma", [False, True])
def test_pytorchs_model_has_the_same_gradients(gemma, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # cuDNN's attention has no float32
    monkeypatch.setattr(torch_models, "_compiled", lambda function: function)  # compiling takes a minute
    model = models.Model(
        16, 24, 2, 1, 8, layers=2, vocabulary=32, batch=2, sequence=4, qk_norm=gemma, gemma=gemma
    )
    inputs = draw(models.whole_inputs(model))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(functools.partial(models.whole_loss, model)))(*inputs)
    peer = torch_models.whole_gradient(model)
    actual = jax.tree.map(np.asarray, peer.function(*peer.setup(*jax.tree.map(torch.from_numpy, inputs))))
    actual["layers"] = jax.tree.map(lambda *layers: np.stack(layers), *actual["layers"])
    assert_close(actual, expected)


def test_the_spellings_of_a_mixture_agree():
    mixture = experts.Mixture(24, 16, 8, 8, 2, skew=1.0)
    weights, x, _ = draw(experts.inputs(mixture))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(experts.gathering_layer, static_argnums=0)(mixture, weights, x)
        assert_close(jax.jit(experts.scattering_layer, static_argnums=0)(mixture, weights, x), expected)
    torch = pytest.importorskip("torch")
    weights["first"] = np.concatenate([weights["gate"], weights["up"]], -1)
    tensors = jax.tree.map(torch.from_numpy, (weights, x, experts.router_bias(mixture)))
    assert_close(experts.torch_layer(mixture, *tensors).numpy(), expected)


@pytest.mark.parametrize("name", experts.MIXTURES)
def test_skewed_routing_gives_an_eighth_of_the_experts_half_of_the_rows(name):
    mixture = experts.MIXTURES[name]._replace(skew=experts.SKEWS[name])
    logits = np.random.default_rng(0).normal(size=(2000, mixture.experts)) + experts.router_bias(mixture)
    assert np.mean(np.argsort(-logits)[:, : mixture.k] < mixture.experts // 8) == pytest.approx(0.5, abs=0.02)
