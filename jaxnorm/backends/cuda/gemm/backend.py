"""Which calls the GEMM kernel serves, on which tiling, and its launch."""

from collections.abc import Sequence

import jax

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm.config import Plan, Tiling, itemsize
from jaxnorm.spec.epilogue.call import GemmCall
from jaxnorm.spec.epilogue.program import Matrix

TILINGS = (
    Tiling(128, 256, pingpong=False, cluster_m=2),
    Tiling(128, 128, pingpong=True, cluster_m=2),
)


def why_not(call: GemmCall) -> str | None:
    if (arch := device.target().arch) != "sm_90a":
        return f"the GEMM kernel is for Hopper (sm_90a), not {arch}"
    if call.dtype not in ("bfloat16", "float16"):
        return f"the GEMM kernel takes bfloat16 and float16, not {call.dtype}"
    if call.depth % 8 or call.cols % 8:
        width = "N" if call.program.halves == 1 else "N / 2"
        return f"TMA needs K and {width} to be multiples of 8, got {call.depth} and {call.cols}"
    if not any(plan(call, tiling).fits for tiling in TILINGS):
        return "no tile holds both its groups of 128 rows and its groups of columns"
    return None


def why_slower(call: GemmCall) -> str | None:
    """Why `"auto"` leaves a call that the kernel could serve to XLA."""
    return None


def choose_tiling(call: GemmCall) -> Tiling:
    return next(tiling for tiling in TILINGS if plan(call, tiling).fits)


def plan(call: GemmCall, tiling: Tiling) -> Plan:
    def aligned(matrices: Sequence[Matrix], shapes: Sequence[tuple[int, ...]]) -> tuple[bool, ...]:
        return tuple(shape[-1] * itemsize(m) % 16 == 0 for m, shape in zip(matrices, shapes, strict=True))

    program = call.program
    operands, results = (
        aligned(program.operands, call.operand_shapes),
        aligned(program.results, call.result_shapes),
    )
    return Plan(program, tiling, operands, results)


def launch(call: GemmCall, operands: Sequence[jax.Array]) -> list[jax.Array]:
    from jaxnorm.backends.cuda import runtime
    from jaxnorm.backends.cuda.gemm.kernel import GemmKernel

    gpu = device.target()
    kernel = GemmKernel(
        plan(call, choose_tiling(call)), call.dtype, call.transpose_b, gpu.multiprocessors, gpu.uses_pdl
    )
    matrices = zip(call.result_shapes, call.program.results, strict=True)
    results = [jax.ShapeDtypeStruct(shape, matrix.dtype) for shape, matrix in matrices]
    return runtime.launch(kernel, gpu.arch, list(operands), results, batch_rank=int(call.devices > 1))
