"""The Ascend back end. Its kernels, and with them TileLang, are imported when first compiled."""

import contextlib
import functools
import importlib.metadata
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxnorm.backends.ascend import calls
from jaxnorm.backends.ascend.description import describe_backward, describe_forward
from jaxnorm.backends.ascend.runtime import AclError, Runtime
from jaxnorm.backends.ascend.self_test import self_test
from jaxnorm.backends.base import Backend, Type
from jaxnorm.errors import Unsupported
from jaxnorm.spec.norm import NormSpec, Rows

_MOST_ROWS = 2**28  # the kernels hold the stride of transposed scales, 4 bytes a row, in an int32
_NAMES_OF_A_950 = ("Ascend950", "Ascend910_95")  # the latter in early CANN releases


class AscendBackend(Backend):
    caveat = "verified under emulation, never run on an NPU, no speed claimed"

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def unavailable(self) -> str | None:
        return "; ".join(self.runtime.missing()) or self._self_test_failure

    def fingerprint(self) -> str:
        return f"{self.runtime.platforms} TileLang {importlib.metadata.version('tilelang')}"

    def register(self) -> None:
        self.runtime.handler()

    def norm_forward(self, spec: NormSpec, rows: Rows, inputs: Any, results: Any) -> Callable[[Any], Any]:
        _check_rows(rows, inputs[0])
        kernel = describe_forward(spec, inputs, results)
        return lambda arrays: calls.forward(self.runtime, kernel, rows, arrays, results)

    def norm_backward(
        self, spec: NormSpec, rows: Rows, inputs: Any, results: Any, rounded_to: Any
    ) -> Callable[[Any], Any]:
        _check_rows(rows, inputs[0])
        kernel = describe_backward(spec, inputs, results, rounded_to)
        return lambda arrays: calls.backward(self.runtime, kernel, rows, arrays, results)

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


def _check_rows(rows: Rows, x: Type) -> None:
    if rows.outer_rank or rows.inner_rank:
        raise Unsupported(
            "the Ascend kernels take one weight and bias for all rows, but this call needs one for "
            "each sample, head or uneven shard"
        )
    if isinstance(count := math.prod(x.shape[:-1]), int) and count > _MOST_ROWS:
        raise Unsupported(f"the Ascend kernels serve at most {_MOST_ROWS} rows")


BACKEND = AscendBackend(Runtime())
