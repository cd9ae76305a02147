"""The gradient of the `models` suite's layers through `fuse(..., fp8=True)`, beside bfloat16 and torchao."""

import functools

import jax

import jaxnorm
from benchmarks import models, torch_models
from benchmarks.case import Case, Contender, by_both_clocks
from benchmarks.fuse import FEW_LAYERS, gradient

LAYERS: list[tuple[str, models.Stacking]] = [
    ("Llama-8B", "unrolled"),
    ("Llama-8B", "checkpointed"),
    ("Llama-1B", "unrolled"),
    ("Qwen3-0.6B", "unrolled"),
]


def _cases(name: str, stacking: models.Stacking) -> list[Case]:
    model = models.MODELS[name]._replace(layers=FEW_LAYERS[name])
    loss = functools.partial(models.layers_loss, model, stacking)
    contenders = [
        Contender("xla", gradient(loss, (0, 1), fused=False)),
        Contender("jaxnorm in bfloat16", gradient(loss, (0, 1), fused=True)),
        Contender("jaxnorm", jax.grad(jaxnorm.fuse(loss, "auto", fp8=True), (0, 1))),
        *([torch_models.torchao_gradient(model)] if stacking == "unrolled" else []),
    ]
    inputs = models.layers_inputs(model, stacking)
    return by_both_clocks(Case(f"{name}, {stacking}", inputs, contenders, scratch=True))


def suite() -> list[Case]:
    return [case for layers in LAYERS for case in _cases(*layers)]
