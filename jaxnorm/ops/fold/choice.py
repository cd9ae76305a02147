"""When the norm is folded, and when it runs as a kernel of its own."""

from functools import partial
from typing import Any

import jax

from jaxnorm.backends.cuda import device
from jaxnorm.ops.explain import explain
from jaxnorm.ops.fold.chain import Inputs, Options, forward
from jaxnorm.ops.fold.steps import Steps


def choose(inputs: Inputs, dtype: Any, eps: float, fold: bool | None, backend: str) -> Options:
    """Settled while tracing, since the two forms save different things. Each is right on any platform."""
    # No size is too large: on an H200 at width 4096 the forms tie, and the folded one keeps less memory.
    # In float16, the stream times the gain can overflow, or underflow, before rstd brings it back.
    folds = fold is not False and inputs.linear is not None and dtype != "float16"
    options = partial(Options, eps=eps, precision=jax.default_matmul_precision.value)
    fused = options(Steps(backend, fuse=True), fold=folds, fold_backward=fold is not False)
    if fold or backend in ("cuda", "reference") or (backend == "auto" and _kernel_serves(fused, inputs)):
        return fused
    return options(Steps(backend, fuse=False), fold=False, fold_backward=False)


def _kernel_serves(options: Options, inputs: Inputs) -> bool:
    """Without the GEMM kernel, each epilogue would be a pass over a float32 product."""
    if device.unavailable():
        return False
    calls = explain(partial(forward, options), inputs, platform="cuda")
    backends = {call.backend for call in calls if call.operation == "flex_gemm"}
    return backends == {"cuda"}
