"""The examples, at sizes that take seconds."""

import importlib
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from tests.support import opaque

TINY = "--steps 20 --batch 4 --length 16 --width 32 --layers 1"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    return importlib.import_module


def test_training_follows_flax_on_one_device_and_on_a_mesh(example, tmp_path, capsys, monkeypatch, request):
    main = example("train_lm").main
    monkeypatch.setattr(jax, "devices", lambda backend="cpu", devices=jax.devices: devices(backend))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    (expected,) = main(f"{TINY} --norm flax".split()).values()
    assert expected[-1] < expected[0] - 0.5

    main(
        [
            *f"{TINY} --norm jaxnorm --mesh fsdp=2,sequence=2,tensor=2 --losses".split(),
            str(tmp_path / "losses.json"),
        ]
    )
    np.testing.assert_allclose(
        json.loads((tmp_path / "losses.json").read_text())["auto"], expected, rtol=1e-4
    )
    assert "x rms_norm_backward of float32[4, 16, 32] at" in capsys.readouterr().out

    folded = main(f"{TINY} --norm folded --mesh data=2,tensor=2".split())["auto"]
    np.testing.assert_allclose(folded, expected, rtol=1e-4)
    assert "norm 0 of 2" in capsys.readouterr().out  # Only the first norm is not folded.

    request.getfixturevalue("automatic_kernels")
    np.testing.assert_allclose(main(f"{TINY} --mesh data=2,tensor=2".split())["auto"], expected, rtol=1e-4)
    assert "norm 6 of 6" in capsys.readouterr().out
    assert opaque.take_work().launches == 20 * 6 * 4  # steps, each pass of three norms, and devices


@pytest.mark.gpu
def test_the_demo_trains_on_the_kernels_and_times_plain_jax(example, capsys):
    pytest.importorskip("optax")
    (losses,) = (
        example("train_lm")
        .main(["--steps", "30", "--width", "1024", "--layers", "1", "--batch", "64", "--length", "256"])
        .values()
    )
    output = capsys.readouterr().out
    assert losses[-1] < losses[0] - 1
    assert re.search(r"Kernels run .*norm [1-9].*GEMM [1-9]", output)
    assert "ms in plain JAX" in output


def test_a_mixture_of_experts_trains_as_it_does_without_fuse(example, emulated, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda backend="cpu", devices=jax.devices: devices(backend))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    curves = example("train_lm").main(f"{TINY} --experts 4 --backend cuda reference".split())
    assert curves["cuda"][-1] < curves["cuda"][0] - 0.5
    np.testing.assert_allclose(curves["cuda"], curves["reference"], rtol=1e-3)


def test_tensor_parallelism_splits_each_branch_by_column_and_then_by_row(example):
    model = nnx.eval_shape(lambda: example("llama").Llama(32, 1, dtype=None, rngs=nnx.Rngs(0)))
    block = jax.tree.map_with_path(example("train_lm").partition_spec, nnx.state(model))["blocks"][0]
    specs = {name: jax.tree.leaves(block[name]) for name in ("up", "down", "mlp_norm")}
    assert specs == {"up": [P("fsdp", "tensor")], "down": [P("tensor", "fsdp")], "mlp_norm": [P("fsdp")]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mesh model=2", "the axes are data, fsdp, sequence, tensor"),
        ("--mesh tensor=3", "--width must be a multiple of 96"),
        ("--mesh data=3", "--batch must be a multiple of 3"),
        ("--experts 4 --norm folded", "cannot go with --experts"),
        ("--fp8 --norm flax", "--fp8 is an option of jaxnorm.fuse"),
        ("--steps 0", "must be a positive integer"),
        ("--text missing.txt", "cannot read the text"),
        ("--length 100000000", "the text must be longer"),
    ],
)
def test_training_refuses_bad_options(example, capsys, arguments, message):
    with pytest.raises(SystemExit):
        example("train_lm").main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_pretrained_models_follow_transformers(example, automatic_kernels, architecture):
    """With random weights, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    if architecture == "llama":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, **sizes, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ours, theirs, error, _ = example("pretrained").compare(model, [3, 1, 4], 5)
    assert ours == theirs
    assert error < 1e-5
    *errors, calls = example("pretrained").compare_fused(model, theirs)
    assert errors[0] < 1e-5 and errors[1] < 1e-5
    assert sum("_norm" in call.operation and call.backend == "opaque" for call in calls) == 5
