"""How the arrays of a `flex_gemm` reach a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.base import Backend
from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.layout import Layout, Mode, Move
from jaxnorm.compiler.translate import MAX_GROUP_ROWS, translate
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.sharding import mesh_axes, shard_counts
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Matrix

_K_IS_SHARDED = "K is sharded, so XLA sums the partial products before the epilogue"
_HALVES_ARE_SHARDED = "the epilogue combines the two halves of N, which lie on different devices"


class GemmKernelCall(KernelCall):
    """The program's operands and results have the axes (*rows, row group, halves, columns, column group).

    The rows keep the product's own axes, and are counted in groups along the last, as the columns are.
    So a mesh may shard the rows and the columns, and no group is cut. The first `examples` row axes are
    those that `b` has as well, from `vmap` or `batch_dims`.
    """

    def __init__(
        self, a: Any, b: Any, epilogue: Graph, transpose_b: bool, fast_math: bool, on_mesh: bool
    ) -> None:
        if not all(isinstance(extent, int) for extent in (*a.shape, *b.shape)):
            raise Unsupported("the shapes are symbolic")
        if not a.size or not b.size:
            raise Unsupported("the product is empty")
        acc, k = epilogue.jaxpr.in_avals[0], a.shape[-1]
        if not set(mesh_axes(a)[-1]) <= set(mesh_axes(acc)[-1]):  # otherwise XLA too would gather `a`
            raise Unsupported(_K_IS_SHARDED)
        self._epilogue, self._transpose_b, self._examples = epilogue, transpose_b, b.ndim - 2
        self._translation = translate(epilogue, MAX_GROUP_ROWS if on_mesh else None, fast_math)
        own_rows = math.prod(a.shape[self._examples : -1])
        if self._examples and own_rows % self._translation.program.row_period:
            # A captured array repeats over several examples, so XLA gives each example its own copy.
            self._translation = translate(epilogue, math.gcd(own_rows, MAX_GROUP_ROWS), fast_math)
        program, frame, operands, results = self._translation
        row_group, col_group = program.row_period, program.col_period

        lead = list(acc.shape[:-1])
        if not (on_mesh and len(lead) > self._examples):
            lead[self._examples :] = [math.prod(lead[self._examples :])]
        while lead[-1] % row_group and len(lead) > self._examples + 1:  # a group spans several axes
            lead[-2:] = [lead[-2] * lead[-1]]
        if lead[-1] % row_group:
            raise Unsupported(f"a group of {row_group} rows would cross the examples of a vmap or a batch")
        rows = [f"rows{axis}" for axis in range(len(lead))]
        self._shape = (
            *lead[:-1],
            lead[-1] // row_group,
            row_group,
            frame.halves,
            frame.cols // col_group,
            col_group,
        )
        self._factors = (*rows, "row_group", "halves", "cols", "col_group")
        self.whole = {
            "k": _K_IS_SHARDED,
            "halves": _HALVES_ARE_SHARDED,
            "row_group": f"a group of {row_group} rows would cross devices",
            "col_group": f"a group of {col_group} columns would cross devices",
        }
        if frame.halves > 1:
            self.whole = {**self.whole, "cols": _HALVES_ARE_SHARDED}
        self.explicit = self._explicit_split(acc, len(lead))

        def buffer(shape: Sequence[Any], dtype: Any, factors: Sequence[str]) -> Buffer:
            return Buffer(
                tuple(shape), dtype, tuple(f if n > 1 else None for f, n in zip(factors, shape, strict=True))
            )

        examples, cols = slice(self._examples), slice(-3, None)
        b_shape, b_factors = (
            (*axes[examples], *axes[cols], last) if transpose_b else (*axes[examples], last, *axes[cols])
            for axes, last in ((self._shape, k), (self._factors, "k"))
        )
        a_runs = (*[1] * (len(lead) - 1), 2, 1)
        b_runs = (*[1] * self._examples, *((3, 1) if transpose_b else (1, 3)))
        self.operands = [
            buffer((*self._shape[:-3], k), a.dtype, (*self._factors[:-3], "k"))._replace(runs=a_runs),
            buffer(b_shape, b.dtype, b_factors)._replace(runs=b_runs),
            *map(self._buffer, program.operands),
        ]
        self.results = list(map(self._buffer, program.results))
        self._loads = [
            Move.between(placed.layout, sum(self._axes(matrix), ()), self._buffer(matrix).shape)
            for placed, matrix in zip(operands, program.operands, strict=True)
        ]
        self._stores = [
            Move.between(sum(self._axes(program.results[index]), ()), placed.layout, placed.value.shape)
            for placed, index in results.items()
        ]
        self.key = repr((program, transpose_b))

    def before(self, inputs: Any) -> list[jax.Array]:
        a, b = inputs.a.reshape(self.operands[0].shape), inputs.b.reshape(self.operands[1].shape)
        return [a, b, *self._loaded(inputs)]

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> list[jax.Array]:
        known = self._known(inputs)
        for (placed, index), move in zip(self._translation.results.items(), self._stores, strict=True):
            known[placed.value] = move(results[index])
        return self._epilogue.evaluate(self._epilogue.outputs, known)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        call = self._gemm_call(shard)
        return self._launch(backend, call, shard, self._factor_shapes(call, call.k))

    def _gemm_call(self, shard: Shard) -> GemmCall:
        """The kernel's batch holds the examples, times the blocks of rows that XLA may still split off."""
        program, (a, b, *operands) = self._translation.program, shard.operands
        examples, k = math.prod(a.shape[: self._examples]), a.shape[-1]
        rows, blocks = a.size // (examples * k), shard.devices // math.gcd(shard.devices, examples)
        if shard.automatic and shard.devices > 1:
            raise Unsupported("XLA would gather for the kernel whatever is sharded beside the outermost rows")
        if rows % (blocks * program.row_period):
            raise Unsupported(
                f"groups of {program.row_period} rows do not divide evenly among {blocks} devices"
            )
        batch, cols = examples * blocks, b.size // (examples * k * program.halves)

        def matrix_shape(array: Any, matrix: Matrix) -> tuple[int, ...]:
            own_rows = math.prod(array.shape[self._examples : -3]) // (
                blocks if matrix.varies.rows < 0 else 1
            )
            return batch, own_rows, array.shape[-3], array.shape[-2] * array.shape[-1]

        return GemmCall(
            program=program,
            dtype=a.dtype.name,
            transpose_b=self._transpose_b,
            batch=batch,
            rows=rows // blocks,
            cols=cols,
            k=k,
            devices=shard.devices,
            operand_shapes=tuple(map(matrix_shape, operands, program.operands)),
            result_shapes=tuple(map(matrix_shape, shard.results, program.results)),
        )

    def _factor_shapes(self, call: GemmCall, k: int) -> list[tuple[int, ...]]:
        cols = call.program.halves // call.b_arrays, call.cols
        b_matrix = (*cols, k) if self._transpose_b else (k, *cols)
        return [(call.batch, call.rows, k), *[(call.batch, *b_matrix)] * call.b_arrays]

    def _launch(
        self, backend: Backend, call: GemmCall, shard: Shard, factor_shapes: Sequence[tuple[int, ...]]
    ) -> Launch:
        gemm, shapes = backend.gemm(call), [*factor_shapes, *call.operand_shapes]
        if shard.automatic:
            backend.check_faster(call)
        examples = math.prod(shard.operands[0].shape[: self._examples])

        def for_each_block(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            """An array that has no rows to split is repeated."""
            parts = array.reshape(examples, -1, *shape[1:])
            return jnp.broadcast_to(parts, (examples, call.batch // examples, *shape[1:])).reshape(shape)

        def launch(*arrays: jax.Array) -> list[jax.Array]:
            results = gemm(list(map(for_each_block, arrays, shapes)))
            return [result.reshape(like.shape) for result, like in zip(results, shard.results, strict=True)]

        return launch

    def _loaded(self, inputs: Any) -> list[jax.Array]:
        """The program's operands."""
        values = self._epilogue.evaluate(
            [placed.value for placed in self._translation.operands], self._known(inputs)
        )
        return [move(value) for move, value in zip(self._loads, values, strict=True)]

    def _known(self, inputs: Any) -> dict[Any, Any]:
        return dict(zip(self._epilogue.inputs[1:], inputs.captured, strict=True))

    def _axes(self, matrix: Matrix) -> list[Layout]:
        """The modes of each axis of a matrix's buffer. It has every example, if only by broadcasting."""
        whole = [Mode(math.prod(self._shape[axis + 1 :]), size) for axis, size in enumerate(self._shape)]
        modes = layouts.cut(sum(self._translation.frame.layouts(matrix.varies), ()), layouts.edges(whole))
        own = [tuple(mode for mode in modes if axis.stride <= mode.stride < axis.end) for axis in whole]
        return [*(layouts.concatenated([[axis]]) for axis in whole[: self._examples]), *own[self._examples :]]

    def _buffer(self, matrix: Matrix) -> Buffer:
        shape = tuple(map(layouts.size, self._axes(matrix)))
        axes = zip(self._factors, shape, self._shape, strict=True)
        factors = tuple(factor if own == full > 1 else None for factor, own, full in axes)
        return Buffer(shape, jnp.dtype(matrix.dtype), factors)

    def _explicit_split(self, acc: Any, row_axes: int) -> dict[str, tuple[Any, ...]]:
        axes, counts = mesh_axes(acc), shard_counts(acc)
        sharded = min(row_axes, acc.ndim - 1)  # the row axes after these are merged into the last of them
        if math.prod(counts[sharded:-1]) > 1 or (
            sharded == row_axes and self._shape[-5] % counts[sharded - 1]
        ):
            raise Unsupported(self.whole["row_group"])
        if counts[-1] > 1 and self._shape[-3] > 1:
            raise Unsupported(_HALVES_ARE_SHARDED)
        if self._shape[-2] % counts[-1]:
            raise Unsupported(self.whole["col_group"])
        return dict(zip(self._factors, axes[:sharded], strict=False)) | {"cols": axes[-1]}
