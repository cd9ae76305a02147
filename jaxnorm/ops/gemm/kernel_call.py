"""How the arrays of a GEMM reach a kernel."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.base import Backend, Type
from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.layout import Layout, Mode, Move
from jaxnorm.compiler.translate import MAX_GROUP_ROWS, translate
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm import scales
from jaxnorm.sharding import mesh_axes, shard_counts
from jaxnorm.spec.gemm import SCALE_BLOCK, Factor, GemmCall, GemmInputs, Term
from jaxnorm.spec.program import Matrix

_K_IS_SHARDED = "K is sharded, so XLA sums the partial products before the epilogue"
_HALVES_ARE_SHARDED = "the epilogue combines the two halves of N, which lie on different devices"


class GemmKernelCall(KernelCall):
    """The program's operands and results have the axes (*rows, row group, halves, columns, column group).

    The rows keep the product's own axes, and are counted in groups along the last, as the columns are.
    So a mesh may shard the rows and the columns, and no group is cut. The first `examples` row axes are
    those that `b` has as well, from `vmap` or `batch_dims`.
    """

    def __init__(self, terms: Sequence[Term], epilogue: Graph, fast_math: bool, on_mesh: bool) -> None:
        acc = epilogue.jaxpr.in_avals[0]
        self._epilogue, self._on_mesh, self._examples = epilogue, on_mesh, len(terms[0].b.shape) - 2
        for term in terms:
            self._check(term, acc)
        self._translation = translate(epilogue, MAX_GROUP_ROWS if on_mesh else None, fast_math)
        own_rows = math.prod(acc.shape[self._examples : -1])
        if self._examples and own_rows % self._translation.program.row_period:
            # A captured array repeats over several examples, so XLA gives each example its own copy.
            self._translation = translate(epilogue, math.gcd(own_rows, MAX_GROUP_ROWS), fast_math)
        program, frame, operands, results = self._translation
        row_group, col_group = program.row_period, program.col_period
        if any(len(b.values) not in (1, frame.halves) for _, b in terms):
            raise Unsupported("the two products are so narrow that one tile holds both")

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
            "k_groups": _K_IS_SHARDED,
            "halves": _HALVES_ARE_SHARDED,
            "row_group": f"a group of {row_group} rows would cross devices",
            "col_group": f"a group of {col_group} columns would cross devices",
        }
        if frame.halves > 1:
            self.whole = {**self.whole, "cols": _HALVES_ARE_SHARDED}
        self.explicit = self._explicit_split(acc, len(lead))

        buffers = GemmInputs(tuple(map(self._term_buffers, terms)), [*map(self._buffer, program.operands)])
        self.operands, self._tree = jax.tree.flatten(buffers, lambda node: isinstance(node, Buffer))
        self.results = list(map(self._buffer, program.results))
        self._loads = [
            Move.between(placed.layout, sum(self._axes(matrix), ()), self._buffer(matrix).shape)
            for placed, matrix in zip(operands, program.operands, strict=True)
        ]
        self._stores = [
            Move.between(sum(self._axes(program.results[index]), ()), placed.layout, placed.value.shape)
            for placed, index in results.items()
        ]
        self.key = repr((program, str(self._tree)))

    def before(self, inputs: GemmInputs) -> list[jax.Array]:
        factors = [(f.values, scales.for_buffers(f, self._on_mesh)) for term in inputs.terms for f in term]
        arrays = jax.tree.leaves((factors, self._loaded(inputs)))
        return [array.reshape(buffer.shape) for array, buffer in zip(arrays, self.operands, strict=True)]

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> list[jax.Array]:
        known = self._known(inputs)
        for (placed, index), move in zip(self._translation.results.items(), self._stores, strict=True):
            known[placed.value] = move(results[index])
        return self._epilogue.evaluate(self._epilogue.outputs, known)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        call = self._gemm_call(shard)
        gemm, examples = backend.gemm(call), math.prod(shard.operands[0].shape[: self._examples])
        if shard.automatic:
            backend.check_faster(call)

        def for_each_block(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            """An array that has no rows to split is repeated."""
            parts = array.reshape(examples, -1, *shape[1:])
            return jnp.broadcast_to(parts, (examples, call.batch // examples, *shape[1:])).reshape(shape)

        def launch(*operands: jax.Array) -> list[jax.Array]:
            terms, captured = jax.tree.unflatten(self._tree, operands)
            if self._on_mesh:
                terms = tuple(Term(a, scales.one_for_each_block(b, examples)) for a, b in terms)
            terms = jax.tree.map(lambda array, like: for_each_block(array, like.shape), terms, call.terms)
            results = gemm(GemmInputs(terms, list(map(for_each_block, captured, call.operand_shapes))))
            return [result.reshape(like.shape) for result, like in zip(results, shard.results, strict=True)]

        return launch

    def _check(self, term: Term, acc: Any) -> None:
        scales.check(term)
        a, b = term.a.values[0], term.b.values[0]
        if not all(isinstance(extent, int) for extent in (*a.shape, *b.shape)):
            raise Unsupported("the shapes are symbolic")
        if not a.size or not b.size:
            raise Unsupported("the product is empty")
        if not set(mesh_axes(a)[self._k_axis(term.a)]) <= set(mesh_axes(acc)[-1]):
            raise Unsupported(_K_IS_SHARDED)  # Otherwise XLA too would gather `a`.

    def _k_axis(self, factor: Factor) -> int:
        return -1 if factor.k_major else self._examples

    def _term_buffers(self, term: Term) -> Term:
        """Each axis of a factor becomes a run of the buffer's axes, given as (extent, name)."""
        *lead, last, row_group, (halves, _), cols, col_group = zip(self._shape, self._factors, strict=True)
        examples, rows = [[x] for x in lead[: self._examples]], [[x] for x in lead[self._examples :]]

        def buffers(factor: Factor, own: list[list[Any]], block_rows: int) -> Factor:
            k = [(factor.shape[self._k_axis(factor)], "k")]
            runs = [*examples, *own, k] if factor.k_major else [*examples, k, *own]
            shape, names = zip(*((n, name if n > 1 else None) for n, name in chain(*runs)), strict=True)
            buffer = Buffer(shape, factor.dtype, names, runs=tuple(map(len, runs)))
            values = Factor((buffer,) * len(factor.values), factor.k_major)
            return scales.with_buffers(values, factor, self._on_mesh, block_rows)

        columns = [(halves // len(term.b.values), "halves"), cols, col_group]
        return Term(buffers(term.a, [*rows, [last, row_group]], 1), buffers(term.b, [columns], SCALE_BLOCK))

    def _gemm_call(self, shard: Shard) -> GemmCall:
        """The kernel's batch holds the examples, times the blocks of rows that XLA may still split off."""
        program, (terms, operands) = self._translation.program, jax.tree.unflatten(self._tree, shard.operands)
        a, b = terms[0]
        examples, k = math.prod(a.shape[: self._examples]), a.shape[self._k_axis(a)]
        rows, blocks = a.values[0].size // (examples * k), shard.devices // math.gcd(shard.devices, examples)
        if shard.automatic and shard.devices > 1:
            raise Unsupported("XLA would gather for the kernel whatever is sharded beside the outermost rows")
        if rows % (blocks * program.row_period):
            raise Unsupported(
                f"groups of {program.row_period} rows do not divide evenly among {blocks} devices"
            )
        if blocks > 1 and not all(term.a.k_major for term in terms):
            raise Unsupported("XLA may split the rows of a, which are not its outermost axis")
        batch, cols = examples * blocks, len(b.values) * math.prod(b.shape) // (examples * k * program.halves)

        def factor_types(factor: Factor, *own: int) -> Factor:
            k = factor.shape[self._k_axis(factor)]
            shape = (batch, *own, k) if factor.k_major else (batch, k, *own)
            values = Factor((Type(shape, factor.dtype),) * len(factor.values), factor.k_major)
            return scales.with_types(values, factor, self._on_mesh)

        def term_types(a: Factor, b: Factor) -> Term:
            halves = program.halves // len(b.values)
            if b.fp8 and cols != self._translation.frame.cols and halves * cols % SCALE_BLOCK:
                raise Unsupported(f"a block of {SCALE_BLOCK} rows of b would cross devices")
            return Term(factor_types(a, rows // blocks), factor_types(b, halves, cols))

        def matrix_shape(array: Any, matrix: Matrix) -> tuple[int, ...]:
            own_rows = math.prod(array.shape[self._examples : -3]) // (
                blocks if matrix.varies.rows < 0 else 1
            )
            return batch, own_rows, array.shape[-3], array.shape[-2] * array.shape[-1]

        return GemmCall(
            program=program,
            terms=tuple(term_types(*term) for term in terms),
            batch=batch,
            rows=rows // blocks,
            cols=cols,
            devices=shard.devices,
            operand_shapes=tuple(map(matrix_shape, operands, program.operands)),
            result_shapes=tuple(map(matrix_shape, shard.results, program.results)),
        )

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
