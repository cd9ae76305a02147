"""Which calls the GEMM kernel serves, and its launch."""

from collections.abc import Sequence
from types import ModuleType

import jax

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning, tuning
from jaxnorm.backends.cuda.gemm.config import Config
from jaxnorm.spec.gemm import GemmCall


def why_not(call: GemmCall) -> str | None:
    gpu = device.target()
    if gpu.arch != "sm_90a":
        return f"the GEMM kernel is for Hopper (sm_90a), not {gpu.arch}"
    if not call.factor_specs and call.dtype not in ("bfloat16", "float16"):
        return f"the GEMM kernel takes bfloat16 and float16, not {call.dtype}"
    if call.k % 8 or call.cols % 8:
        width = "N" if call.program.halves == 1 else "N / 2"
        return f"TMA needs K and {width} to be multiples of 8, got {call.k} and {call.cols}"
    if call.factor_specs and call.program.halves > 1 and call.cols % 64:
        return f"FP8 factors need N / 2 to be a multiple of 64, so that a tile has one scale; got {call.cols}"
    if _tuning(call).best_config(call, gpu.multiprocessors) is None:
        return "no tile holds both its groups of 128 rows and its groups of columns"
    return None


def launch(call: GemmCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
    from jaxnorm.backends.cuda import runtime
    from jaxnorm.backends.cuda.gemm.kernel import GemmKernel

    gpu = device.target()
    kernel = GemmKernel(
        chosen_config(call),
        call.dtype,
        call.transpose_b,
        call.terms,
        call.b_arrays,
        gpu.multiprocessors,
        gpu.uses_pdl,
    )
    matrices = zip(call.result_shapes, call.program.results, strict=True)
    results = [jax.ShapeDtypeStruct(shape, matrix.dtype) for shape, matrix in matrices]
    return runtime.launch(kernel, gpu.arch, list(operands), results, batch_rank=int(call.devices > 1))


def _tuning(call: GemmCall) -> ModuleType:
    return scaled_tuning if call.factor_specs else tuning


def chosen_config(call: GemmCall) -> Config:
    config = _tuning(call).best_config(call, device.target().multiprocessors)
    assert config is not None, "why_not declines such calls"
    return config
