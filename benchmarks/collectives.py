"""Kernels and layers beside a load that holds multiprocessors, as overlapped collectives do."""

from collections.abc import Iterable
from dataclasses import replace

from benchmarks import forms, fp8_gemm, fuse, gemm, norm
from benchmarks.case import Case
from benchmarks.load import Load

GEMM_SHAPE, NORM_SHAPE = (8192, 14336, 4096), (32768, 4096)
HELD = 16
# For each model: how long a gather takes, and how often one starts, in seconds.
GATHERS = {"Llama-8B": (1.3e-3, 5e-3), "Qwen3-0.6B": (0.3e-3, 1.5e-3)}


def _beside(case: Case, loads: Iterable[Load], *names: str) -> list[Case]:
    """The case for each load, with the contenders of these names. All loads share their executables."""
    contenders = [contender for contender in case.contenders if contender.name in names]
    name = case.name.removesuffix(", device")
    return [
        replace(case, name=f"{name}, {load}", contenders=contenders, clock="wall", scratch=False, load=load)
        for load in loads
    ]


def _layers(model: str) -> list[Case]:
    busy, period = GATHERS[model]
    loads = Load(), Load(HELD, busy, period), Load(HELD, 2 * busy, period), Load(HELD)
    return _beside(fuse.layers_cases(model, "unrolled")[0], loads, "xla", "jaxnorm")


def suite() -> list[Case]:
    steady, few = [Load(held) for held in (0, 2, HELD, 32)], [Load(), Load(HELD)]
    norms = [
        norm.forward_case("rms_norm", NORM_SHAPE),
        norm.forward_case("layer_norm", NORM_SHAPE),
        norm.gradients_case("rms_norm", NORM_SHAPE),
        norm.gradients_case("layer_norm", NORM_SHAPE),
        forms.both_passes_case(forms.FORMS[0]),
    ]
    return [
        *_beside(gemm.epilogue_case("SwiGLU on halves", *GEMM_SHAPE), steady, "cublas", "jaxnorm"),
        *_beside(fp8_gemm.gemm_case("SwiGLU to FP8", *GEMM_SHAPE), steady, "cublas in bf16", "jaxnorm"),
        *(case for model in GATHERS for case in _layers(model)),
        *(case for own in norms for case in _beside(own, few, "floor", "jaxnorm")),
    ]
