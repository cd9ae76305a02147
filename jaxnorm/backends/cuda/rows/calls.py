"""Turns a row program and the types of its arrays into a configured kernel and its buffers."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxnorm.backends.base import Type
from jaxnorm.backends.cuda.device import Device
from jaxnorm.backends.cuda.norm.config import MAX_ROWS, resident_workers
from jaxnorm.backends.cuda.rows import config
from jaxnorm.backends.cuda.rows.axes import Merger
from jaxnorm.errors import Unsupported
from jaxnorm.spec.row_program import RowProgram


def prepare(
    name: str, program: RowProgram, operands: Sequence[Type], results: Sequence[Type], gpu: Device
) -> Callable[..., list[jax.Array]]:
    """See `Backend.rows`. CuTeDSL is imported only when the launch is traced."""
    stores, rest = results[: len(program.stores)], results[len(program.stores) :]
    totals, fp8 = rest[: len(program.column_sums)], rest[len(program.column_sums) :]
    full = [result.shape for result in (*stores, *fp8[:1])]
    shapes = [operand.shape for operand in operands]
    merger = Merger([*shapes, *full, *(total.shape for total in totals)])
    axes = merger.axes(shapes, full, totals[0].shape if totals else None)
    count = math.prod([*shapes, *full][axes.frame][:-1])
    if fp8 and not gpu.has_fp8:
        raise Unsupported(f"{gpu.arch} has no FP8 conversion")
    if isinstance(count, int) and count > MAX_ROWS:
        raise Unsupported(f"the kernels serve at most {MAX_ROWS} rows")
    chosen = config.choose(program, axes, gpu)
    workers = resident_workers(chosen.tiling, gpu) if totals else 0
    room = min(workers, count) if isinstance(count, int) else workers

    def merged(types: Sequence[Type]) -> list[Type]:
        return [Type(merger.merged(t.shape), t.dtype) for t in types]

    def launch(*arrays: jax.Array) -> list[jax.Array]:
        from jaxnorm.backends.cuda import runtime
        from jaxnorm.backends.cuda.rows.kernel import Outputs, RowKernel

        kernel = RowKernel(name, program, axes, chosen.tiling, chosen.rereads, workers, gpu.uses_pdl)
        scales = [Type((math.prod(s.shape[:-2]), *(1, *s.shape)[-2:]), s.dtype) for s in fp8[1:]]
        partials = [Type((room, total.shape[-1]), np.float32) for total in totals]
        types = Outputs(merged(stores), merged(totals), merged(fp8[:1]) + scales, partials)
        outputs = runtime.launch(kernel, gpu.arch, [a.reshape(merger.merged(a.shape)) for a in arrays], types)
        return [a.reshape(like.shape) for a, like in zip(jax.tree.leaves(outputs[:3]), results, strict=True)]

    return launch
