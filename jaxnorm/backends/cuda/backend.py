"""The CUDA back end. Its kernels, and with them CuTeDSL, are imported when first lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.cuda import costs, device
from jaxnorm.backends.cuda.gemm import backend as gemm
from jaxnorm.backends.cuda.norm import config
from jaxnorm.backends.cuda.quantize import backend as quantize
from jaxnorm.backends.cuda.rows import calls as row_calls
from jaxnorm.errors import Unsupported
from jaxnorm.spec.cast import Casts, CastSpec
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import GemmCall, GemmInputs
from jaxnorm.spec.norm import NormSpec, Rows
from jaxnorm.spec.row_program import RowProgram
from jaxnorm.spec.work import Work


class CudaBackend(Backend):
    def unavailable(self) -> str | None:
        return device.unavailable()

    def fingerprint(self) -> str:
        from jaxnorm.backends.cuda import runtime

        gpu = device.target()
        return f"{gpu} {gpu.uses_pdl} {runtime.toolchain()}"

    def register(self) -> None:
        from jaxnorm.backends.cuda import runtime

        runtime.register()

    def rows(
        self, name: str, program: RowProgram, operands: Sequence[Type], results: Sequence[Type]
    ) -> Callable[..., Sequence[jax.Array]]:
        return row_calls.prepare(name, program, operands, results, device.target())

    def check_faster(self, work: Work) -> None:
        if reason := costs.why_slower(work):
            raise Unsupported(reason)

    def norm_forward(self, spec: NormSpec, rows: Rows, inputs: Any, results: Any) -> Callable[[Any], Any]:
        gpu = _gpu_for_norm(spec, inputs, results)
        return lambda arrays: _norm_calls().forward(spec, rows, arrays, results, gpu)

    def norm_backward(
        self, spec: NormSpec, rows: Rows, inputs: Any, results: Any, rounded_to: Any
    ) -> Callable[[Any], Any]:
        gpu = _gpu_for_norm(spec, inputs, results)
        return lambda arrays: _norm_calls().backward(spec, rows, arrays, results, rounded_to, gpu)

    def gemm(self, call: GemmCall) -> Callable[[GemmInputs], Sequence[jax.Array]]:
        if reason := gemm.why_not(call):
            raise Unsupported(reason)
        return functools.partial(gemm.launch, call)

    def quantize(self, x: Type, spec: Fp8) -> Callable[[jax.Array], Sequence[jax.Array]]:
        if reason := quantize.why_not(x, spec):
            raise Unsupported(reason)
        return functools.partial(quantize.launch, spec=spec)

    def cast(self, x: Type, spec: CastSpec) -> Callable[[jax.Array], Casts]:
        if reason := quantize.why_no_cast(x, spec):
            raise Unsupported(reason)
        return functools.partial(quantize.launch_cast, spec=spec)

    def normalised_cast(self, x: Type, spec: CastSpec, norm: NormSpec) -> Callable[[jax.Array, Any], Casts]:
        if reason := quantize.why_no_cast(x, spec):
            raise Unsupported(reason)
        return functools.partial(quantize.launch_normalised_cast, spec=spec, norm=norm)


def _gpu_for_norm(spec: NormSpec, inputs: Any, results: Any) -> device.Device:
    """Raises `Unsupported` if it has no kernel for this pass."""
    gpu, width = device.target(), inputs[0].shape[-1]
    if any(buffer.dtype.itemsize == 8 for buffer in jax.tree.leaves((inputs, results))):
        raise Unsupported("the kernels compute in float32, not float64")
    if width > (widest := config.max_width(gpu)):
        raise Unsupported(f"rows of {width} are wider than the {widest} that {gpu.arch} serves")
    if spec.quantize is not None and not gpu.has_fp8:
        raise Unsupported(f"{gpu.arch} has no FP8 conversion")
    if isinstance(count := inputs[0].size // width, int) and count > config.MAX_ROWS:
        raise Unsupported(f"the kernels serve at most {config.MAX_ROWS} rows")
    return gpu


def _norm_calls() -> Any:
    from jaxnorm.backends.cuda.norm import calls

    return calls


BACKEND = CudaBackend()
