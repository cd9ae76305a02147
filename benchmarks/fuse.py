"""The models in `models.py`: on XLA alone, through `jaxnorm.fuse`, and under `torch.compile`."""

import functools
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

import jaxnorm
from benchmarks import models, torch_models
from benchmarks.case import Case, Contender, Probe, by_both_clocks, types_of
from benchmarks.costs import in_fresh_process
from benchmarks.models import MODELS

# No fusion makes a step shorter than its GEMMs and attention. These are cuBLAS's, Triton's and cuDNN's names.
GEMMS_AND_ATTENTION = "nvjet|gemm|cutlass|cublas|cudnn|fmha"
WHOLE_MODELS = ("Qwen3-0.6B", "Llama-1B")
FEW_LAYERS = {"Qwen3-0.6B": 4, "Gemma3-1B": 4, "Llama-1B": 4, "Llama-8B": 2}
INFERENCE_TOKENS = [(8, 1), (256, 1), (1, 512), (8, 2048)]  # sequences, and the length of each


def _fused(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Other suites ask for "cuda". Here the choice of what to leave to XLA is part of what is measured."""
    return jaxnorm.fuse(function, backend="auto")


def gradient(loss: Callable[..., jax.Array], argnums: Any, fused: bool) -> Callable[..., Any]:
    return jax.grad(_fused(loss) if fused else loss, argnums)


def gradient_cases(
    name: str, loss: Callable[..., jax.Array], argnums: Any, inputs: tuple[Any, ...], *peers: Contender
) -> list[Case]:
    contenders = [
        Contender("xla", gradient(loss, argnums, fused=False), part=("limit", GEMMS_AND_ATTENTION)),
        Contender("jaxnorm", gradient(loss, argnums, fused=True)),
        *peers,
    ]
    return by_both_clocks(Case(name, inputs, contenders, scratch=True))


def layers_cases(name: str, stacking: models.Stacking) -> list[Case]:
    model = MODELS[name]._replace(layers=FEW_LAYERS[name])
    loss = functools.partial(models.layers_loss, model, stacking)
    return gradient_cases(f"{name}, {stacking}", loss, (0, 1), models.layers_inputs(model, stacking))


def _whole(name: str) -> list[Case]:
    model = MODELS[name]
    loss, peer = functools.partial(models.whole_loss, model), torch_models.whole_gradient(model)
    return gradient_cases(f"{name}, whole", loss, 0, models.whole_inputs(model), peer)


def _in_float32(name: str) -> list[Case]:
    """cuDNN has no attention in float32, so the sequences are short."""
    model = MODELS[name]._replace(layers=2, batch=32, sequence=256)
    inputs = jax.tree.map(
        lambda leaf: replace(leaf, dtype="float32"), models.layers_inputs(model, "unrolled")
    )
    return gradient_cases(
        f"{name}, float32", functools.partial(models.layers_loss, model, "unrolled"), (0, 1), inputs
    )


def _inference(name: str, batch: int, sequence: int) -> list[Case]:
    model = MODELS[name]._replace(layers=FEW_LAYERS[name], batch=batch, sequence=sequence)
    forward = functools.partial(models.run_layers, model, "unrolled")
    contenders = [Contender("xla", forward), Contender("jaxnorm", _fused(forward))]
    inputs = models.layers_inputs(model, "unrolled")
    return by_both_clocks(Case(f"{name}, inference on {batch} x {sequence} tokens", inputs, contenders))


def print_cold_compile_time(name: str, fused: bool) -> None:
    """From tracing to an executable, with the import of CuTeDSL and XLA's autotuning."""
    step = gradient(functools.partial(models.whole_loss, MODELS[name]), 0, fused)
    jax.devices()
    begin = time.perf_counter()
    jax.jit(step).lower(*types_of(models.whole_inputs(MODELS[name]))).compile()
    print(time.perf_counter() - begin)


def _cold_compile(name: str) -> list[tuple[str, float]]:
    def seconds(fused: bool) -> float:
        with tempfile.TemporaryDirectory() as cache:
            code = f"from benchmarks.fuse import print_cold_compile_time as run; run({name!r}, {fused})"
            return in_fresh_process(
                code, use_gpu=True, JAXNORM_CACHE_DIR=cache, JAX_ENABLE_COMPILATION_CACHE="false"
            )

    return [
        (f"seconds to compile all of {name} cold, {who}", seconds(who == "jaxnorm"))
        for who in ("xla", "jaxnorm")
    ]


def print_lowering_times(*depths: int) -> None:
    """For unrolled layers of Qwen3-0.6B, once two layers have compiled every kernel."""

    def seconds(layers: int, fused: bool) -> float:
        model = MODELS["Qwen3-0.6B"]._replace(layers=layers)
        step = gradient(functools.partial(models.layers_loss, model, "unrolled"), (0, 1), fused)
        types = types_of(models.layers_inputs(model, "unrolled"))
        begin = time.perf_counter()
        jax.jit(step).trace(*types).lower(lowering_platforms=("cuda",))
        return time.perf_counter() - begin

    for fused in (False, True):
        seconds(2, fused)
    times = [
        (f"seconds to trace and lower {layers} layers, {who}", seconds(layers, who == "jaxnorm"))
        for layers in depths
        for who in ("xla", "jaxnorm")
    ]
    print(json.dumps(times))


def _lowering() -> list[tuple[str, float]]:
    return in_fresh_process(
        "from benchmarks.fuse import print_lowering_times as run; run(32, 320)", use_gpu=True
    )


def suite() -> list[Case | Probe]:
    stackings = [(name, stacking) for name in MODELS for stacking in ("unrolled", "checkpointed")]
    stackings.insert(2, ("Qwen3-0.6B", "scan"))
    return [
        *(case for name, stacking in stackings for case in layers_cases(name, stacking)),
        *(case for name in WHOLE_MODELS for case in _whole(name)),
        *_in_float32("Qwen3-0.6B"),
        *(case for tokens in INFERENCE_TOKENS for case in _inference("Qwen3-0.6B", *tokens)),
        *(
            Probe(f"cold compile of {name}", functools.partial(_cold_compile, name), alone=True)
            for name in WHOLE_MODELS
        ),
        Probe("lowering", _lowering, alone=True),
    ]
