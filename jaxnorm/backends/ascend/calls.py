"""Calls a described kernel on JAX arrays, and leaves to XLA the little that is better done there."""

import math
from typing import Any

import jax

from jaxnorm.backends.ascend.description import FLOAT32, KernelSpec
from jaxnorm.backends.ascend.runtime import Argument, Kind, Runtime
from jaxnorm.backends.ascend.toolchain import lowered
from jaxnorm.backends.base import Type
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, Rows

_EVERY_CORE = Argument(Kind.VECTOR_CORES)


def forward(
    runtime: Runtime,
    kernel: KernelSpec,
    rows: Rows,
    inputs: ForwardInputs[jax.Array],
    results: ForwardOutputs[Type],
) -> ForwardOutputs[jax.Array]:
    integers = {"blocks": _EVERY_CORE, "rows": _rows_of("x", inputs.x)}
    if kernel.transposes_scales:
        integers["sequences"] = Argument(Kind.EXTENT, "scales", range(0, 1))
        integers["padded_rows"] = Argument(Kind.EXTENT, "scales", range(2, 3))
    outputs = runtime.launch(lowered(kernel), _by_name(inputs), _by_name(results), integers, rows.batch_rank)
    return ForwardOutputs(**outputs)


def backward(
    runtime: Runtime,
    kernel: KernelSpec,
    rows: Rows,
    inputs: BackwardInputs[jax.Array],
    results: BackwardOutputs[Type],
) -> BackwardOutputs[jax.Array]:
    types = _by_name(results)
    summed = {name: types[name] for name in ("dweight", "dbias") if name in types}
    integers = {"blocks": _EVERY_CORE, "rows": _rows_of("prenorm", inputs.prenorm)}
    for name, gradient in summed.items():
        # Each block writes one row of partial sums. Split evenly, every core of every device gets a block.
        *slots, width = gradient.shape
        blocks_a_slot = max(1, runtime.handler().vector_cores() * rows.devices // math.prod(slots))
        types[name] = Type((*slots, blocks_a_slot, width), FLOAT32)
        integers["blocks"] = _rows_of(name, types[name])
    outputs = runtime.launch(lowered(kernel), _by_name(inputs), types, integers, rows.batch_rank)
    for name, gradient in summed.items():
        factor = kernel.spec.out_scale if name == "dweight" else 1
        outputs[name] = (outputs[name].sum(-2) * factor).astype(gradient.dtype)
    return BackwardOutputs(**outputs)


def _by_name(arrays: Any) -> dict[str, Any]:
    return {name: array for name, array in arrays._asdict().items() if array is not None}


def _rows_of(name: str, array: Any) -> Argument:
    return Argument(Kind.EXTENT, name, range(array.ndim - 1))
