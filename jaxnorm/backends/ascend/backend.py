"""The Ascend back end. Its kernels, and with them TileLang, are imported when first compiled."""

import contextlib
import functools
import importlib.metadata
import math
from typing import Any, NoReturn

import jax

from jaxnorm.backends.ascend import calls
from jaxnorm.backends.ascend.description import Kernel, describe_backward, describe_forward
from jaxnorm.backends.ascend.runtime import AclError, Runtime
from jaxnorm.backends.ascend.self_test import self_test
from jaxnorm.backends.base import Type
from jaxnorm.errors import BackendError, Unsupported
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, NormSpec, Rows
from jaxnorm.spec.row_program import RowProgram

_MOST_ROWS = 2**28  # the kernels hold the stride of transposed scales, 4 bytes a row, in an int32
_NAMES_OF_A_950 = ("Ascend950", "Ascend910_95")  # the latter in early CANN releases


class AscendBackend:
    caveat = "verified under emulation, never run on an NPU, no speed claimed"

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def unavailable(self) -> str | None:
        return "; ".join(self.runtime.missing()) or self._self_test_failure

    def fingerprint(self) -> str:
        return f"{self.runtime.platforms} TileLang {importlib.metadata.version('tilelang')}"

    def rows(self, name: str, program: RowProgram, operands: Any, results: Any) -> NoReturn:
        raise Unsupported(
            "the Ascend kernels are plain norms and fused adds, and run no other program on a row"
        )

    def gemm(self, call: GemmCall, automatic: bool) -> NoReturn:
        raise Unsupported("the ascend back end has no GEMM")

    def quantize(self, x: Any, spec: Any) -> NoReturn:
        raise Unsupported("the ascend back end quantises only inside a norm")

    def why_not(self, spec: NormSpec, rows: Rows, inputs: Any, results: Any) -> str | None:
        if rows.outer_rank or rows.inner_rank:
            return (
                "the Ascend kernels take one weight and bias for all rows, but this call needs one for "
                "each sample, head or uneven shard"
            )
        if isinstance(count := math.prod(inputs[0].shape[:-1]), int) and count > _MOST_ROWS:
            return f"the Ascend kernels serve at most {_MOST_ROWS} rows"
        if isinstance(inputs, ForwardInputs):
            kernel = describe_forward(spec, inputs, results)
        else:
            kernel = describe_backward(spec, inputs, results, None)
        return kernel if isinstance(kernel, str) else None

    def forward(
        self, spec: NormSpec, rows: Rows, inputs: ForwardInputs[jax.Array], results: ForwardOutputs[Type]
    ) -> ForwardOutputs[jax.Array]:
        return calls.forward(
            self.runtime, _served(describe_forward(spec, inputs, results)), rows, inputs, results
        )

    def backward(
        self,
        spec: NormSpec,
        rows: Rows,
        inputs: BackwardInputs[jax.Array],
        results: BackwardOutputs[Type],
        rounded_to: jax.typing.DTypeLike | None,
    ) -> BackwardOutputs[jax.Array]:
        kernel = _served(describe_backward(spec, inputs, results, rounded_to))
        return calls.backward(self.runtime, kernel, rows, inputs, results)

    @functools.cached_property
    def _self_test_failure(self) -> str | None:
        devices = []
        for platform in self.runtime.platforms:
            with contextlib.suppress(RuntimeError):  # JAX has no such platform
                devices += jax.local_devices(backend=platform)
        if not devices:
            return f"JAX has no {' or '.join(self.runtime.platforms)} device (install an Ascend PJRT plugin)"
        try:
            chip = self.runtime.handler().chip_name()
            # Another chip's toolkit may not compile the self-test, nor its cores survive it.
            if chip is not None and not chip.startswith(_NAMES_OF_A_950):
                return f"the kernels need an Ascend 950, but this NPU is an {chip}"
            return self_test(self, devices[0])
        except (jax.errors.JaxRuntimeError, AclError) as error:
            return f"the self-test could not run on {devices[0]}: {error}"


def _served(kernel: Kernel | str) -> Kernel:
    if isinstance(kernel, str):
        raise BackendError(kernel)
    return kernel


BACKEND = AscendBackend(Runtime())
