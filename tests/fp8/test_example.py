"""examples/fp8_matmul.py, at sizes that take seconds."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("fp8_matmul")


def test_the_mlp_is_as_close_as_its_rounding_allows(example):
    assert 0.05 < example.compare_on_random_weights(32, 128, 256) < 0.075


def test_a_checkpoints_loss_survives_widths_that_need_padding(example):
    """With random weights, so that nothing is downloaded."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", **sizes, vocab_size=50, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = model.generate(
        torch.tensor([[3], [4]]), min_new_tokens=15, max_new_tokens=15
    )  # its own likeliest
    expected = model(tokens, labels=tokens).loss.item()
    in_bfloat16, in_fp8 = (example.checkpoint_loss(model, tokens.tolist(), fp8) for fp8 in (False, True))
    assert in_bfloat16 == pytest.approx(expected, rel=0.01)
    assert in_fp8 == pytest.approx(expected, rel=0.1)
    assert in_fp8 != in_bfloat16
