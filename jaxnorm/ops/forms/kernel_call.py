"""How the arrays of a function of rows reach the row kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.base import Backend
from jaxnorm.backends.reference.fp8 import arrange_scales
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.rows import translate_rows
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.sharding import mesh_axes
from jaxnorm.spec.fp8 import Fp8

_SHARDED = "the last axis is sharded, so only the row statistics cross devices"


class RowKernelCall(KernelCall):
    """Each buffer has the leading axes of the first input, or 1 in their place, and then its columns."""

    def __init__(
        self, name: str, graph: Graph, first: Any, fp8: Fp8 | None, fast_math: bool, on_mesh: bool
    ) -> None:
        *row_axes, column_axes = mesh_axes(first)
        if column_axes:
            raise Unsupported(_SHARDED)
        # The kernel lays out scales only where all rows are on one device.
        kernel_fp8 = dataclasses.replace(fp8, scale_layout="row") if fp8 and on_mesh else fp8
        self._name, self._graph, self._fp8 = name, graph, fp8
        self._translation = program, lead, operands, stores, sums = translate_rows(
            graph, kernel_fp8, fast_math
        )
        factors = [f"axis{i}" for i in range(len(lead))]

        def buffer(shape: Sequence[Any], dtype: Any) -> Buffer:
            rows = (factor if extent != 1 else None for factor, extent in zip(factors, shape, strict=False))
            columns = "columns" if shape[-1] == first.shape[-1] != 1 else None
            return Buffer(tuple(shape), jnp.dtype(dtype), (*rows, columns))

        self.operands = [buffer(placed.shape(len(lead)), placed.value.dtype) for placed in operands]
        self.results = [buffer((*lead, result.shape[-1]), result.store.type.dtype) for result in stores]
        groups = jnp.broadcast_shapes(*(result.shape for result in sums))
        self.results += [buffer(groups, result.store.type.dtype) for result in sums]
        if kernel_fp8 is not None:
            shape = graph.outputs[0].shape
            scales = buffer(kernel_fp8.scales_shape(shape), kernel_fp8.scales_dtype)
            self.results += [buffer(shape, jnp.float8_e4m3fn), scales]
        self.whole, self.explicit = {"columns": _SHARDED}, dict(zip(factors, row_axes, strict=True))
        self.key = repr((name, program))

    def before(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        wanted = [placed.value for placed in self._translation.operands]
        values = self._graph.evaluate(wanted, dict(zip(self._graph.inputs, inputs, strict=True)))
        return [value.reshape(operand.shape) for value, operand in zip(values, self.operands, strict=True)]

    def after(self, inputs: Sequence[jax.Array], results: Sequence[jax.Array]) -> list[jax.Array]:
        graph, translation, fp8 = self._graph, self._translation, self._fp8
        known = dict(zip(graph.inputs, inputs, strict=True))
        for result, array in zip((*translation.stores, *translation.column_sums), results, strict=False):
            if summed := [axis for axis, extent in enumerate(result.shape) if extent != array.shape[axis]]:
                array = array.sum(summed)
            known[result.value] = array.reshape(result.value.shape).astype(result.value.dtype)
        if fp8 is None:
            return graph.evaluate(graph.outputs, known)
        *_, values, scales = results
        scales = scales if translation.program.fp8 == fp8 else arrange_scales(scales, fp8)
        return [*graph.evaluate(graph.outputs[not fp8.keep_unquantized :], known), values, scales]

    def local(self, backend: Backend, shard: Shard) -> Launch:
        if shard.automatic and shard.devices > 1:
            raise Unsupported("XLA would gather the rows for the kernel")
        return backend.rows(self._name, self._translation.program, shard.operands, shard.results)
