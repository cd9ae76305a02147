"""The CUDA back end. Its kernels, and with them CuTeDSL, are imported when first lowered."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnorm.backends.base import Type
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import backend as gemm
from jaxnorm.backends.cuda.norm import config
from jaxnorm.backends.cuda.quantize import backend as quantize
from jaxnorm.backends.cuda.rows import calls as row_calls
from jaxnorm.errors import Unsupported
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, NormSpec, Rows
from jaxnorm.spec.row_program import RowProgram


class CudaBackend:
    def unavailable(self) -> str | None:
        return device.unavailable()

    def fingerprint(self) -> str:
        from jaxnorm.backends.cuda import runtime

        gpu = device.target()
        return f"{gpu} {gpu.uses_pdl} {runtime.toolchain()}"

    def rows(
        self, name: str, program: RowProgram, operands: Sequence[Type], results: Sequence[Type]
    ) -> Callable[..., Sequence[jax.Array]]:
        return row_calls.prepare(name, program, operands, results, device.target())

    def why_not(self, spec: NormSpec, rows: Rows, inputs: Any, results: Any) -> str | None:
        gpu, width = device.target(), inputs[0].shape[-1]
        if any(buffer.dtype.itemsize == 8 for buffer in jax.tree.leaves((inputs, results))):
            return "the kernels compute in float32, not float64"
        if width > config.max_width(gpu):
            return f"rows of {width} are wider than the {config.max_width(gpu)} that {gpu.arch} serves"
        if spec.quantize is not None and not gpu.has_fp8:
            return f"{gpu.arch} has no FP8 conversion"
        if any(isinstance(count := b.size // width, int) and count > config.MAX_ROWS for b in inputs[:1]):
            return f"the kernels serve at most {config.MAX_ROWS} rows"
        return None

    def forward(
        self, spec: NormSpec, rows: Rows, inputs: ForwardInputs[jax.Array], results: ForwardOutputs[Type]
    ) -> ForwardOutputs[jax.Array]:
        from jaxnorm.backends.cuda.norm import calls

        return calls.forward(spec, rows, inputs, results, device.target())

    def backward(
        self,
        spec: NormSpec,
        rows: Rows,
        inputs: BackwardInputs[jax.Array],
        results: BackwardOutputs[Type],
        rounded_to: jax.typing.DTypeLike | None,
    ) -> BackwardOutputs[jax.Array]:
        from jaxnorm.backends.cuda.norm import calls

        return calls.backward(spec, rows, inputs, results, rounded_to, device.target())

    def gemm(self, call: GemmCall, automatic: bool) -> Callable[[Sequence[jax.Array]], Sequence[jax.Array]]:
        if reason := gemm.why_not(call) or (automatic and gemm.why_slower(call)):
            raise Unsupported(reason)
        return functools.partial(gemm.launch, call)

    def quantize(self, x: Type, spec: Fp8) -> Callable[[jax.Array], Sequence[jax.Array]]:
        if reason := quantize.why_not(x, spec):
            raise Unsupported(reason)
        return functools.partial(quantize.launch, spec=spec)


BACKEND = CudaBackend()
