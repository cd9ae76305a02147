"""How the arrays of a GEMM reach a kernel."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.base import Backend, Type
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.layout import Move
from jaxnorm.compiler.translate import MAX_GROUP_ROWS, Translation, translate
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm import scales
from jaxnorm.ops.gemm.casting import cast_shards
from jaxnorm.ops.gemm.grid import Axis, Grid, Run, buffer
from jaxnorm.ops.gemm.tables import Lookup, with_lookups
from jaxnorm.ops.gemm.terms import as_matrices
from jaxnorm.sharding import mesh_axes
from jaxnorm.spec.gemm import SCALE_BLOCK, Factor, GemmCall, GemmInputs, Ragged, Term
from jaxnorm.spec.program import Matrix

_K_IS_SHARDED = "K is sharded, so XLA sums the partial products before the epilogue"


class GemmKernelCall(KernelCall):
    """The factors, and the program's operands and results, take their axes from a `Grid`."""

    def __init__(self, types: GemmInputs, epilogue: Graph, fast_math: bool, on_mesh: bool) -> None:
        (terms, _, groups), acc = types, epilogue.jaxpr.in_avals[0]
        a, b = terms[0]
        column_axes = len(b.axes("n")) + (len(b.values) > 1)
        self._epilogue, self._on_mesh = epilogue, on_mesh
        self._may_cast = [term.b.may_cast for term in terms]
        self._ragged: Ragged = None if groups is None else "rows" if a.k_major else "k"
        self.is_worth_gathering = groups is not None
        # The axes that lead `a`, and those that lead the product.
        self._batch_rank = b.batch_rank if groups is None else groups.ndim - 1
        self._examples = self._batch_rank + (self._ragged == "k")
        for term in terms:
            self._check(term, mesh_axes(acc)[-column_axes:])
        self._translation = self._translated(fast_math, column_axes)
        self._lookups: dict[int, Lookup] = {}
        if self._ragged == "rows":
            self._translation, self._lookups = with_lookups(self._translation)
        program, frame, operands, results = self._translation
        if any(len(b.values) not in (1, frame.halves) for _, b in terms):
            raise Unsupported("the two products are so narrow that one tile holds both")

        self._grid = grid = Grid(acc, self._examples, column_axes, program, frame, on_mesh)
        self.whole = grid.whole | dict.fromkeys(("k", "k_groups"), _K_IS_SHARDED)
        self.whole |= dict.fromkeys(("groups", "bounds"), "each device needs the weights of all groups")
        self.whole["table"] = "each device needs all the rows that it could gather"
        self.explicit = grid.explicit
        buffers = GemmInputs(
            tuple(map(self._term_buffers, terms)), [*map(self._operand, range(len(program.operands)))]
        )
        if groups is not None:
            lead = [*grid.examples, *[[Axis(groups.shape[-1], "groups")]] * a.k_major]
            buffers = buffers._replace(groups=buffer([*lead, [Axis(2, "bounds")]], groups.dtype))
        self.operands, self._tree = jax.tree.flatten(buffers, lambda node: isinstance(node, Buffer))
        stored = [grid.casts(m.cast) if m.cast else [self._buffer(m)] for m in program.results]
        self.results, self._result_tree = jax.tree.flatten(stored, lambda node: isinstance(node, Buffer))
        self._loads = list(map(self._load, range(len(operands))))
        self._stores = [
            Move.between(
                sum(grid.modes(program.results[index].varies), ()), placed.layout, placed.value.shape
            )
            for placed, index in results.items()
        ]
        self.key = repr((program, str(self._tree), self._may_cast))

    def before(self, inputs: GemmInputs) -> list[jax.Array]:
        terms = (Term(a, b if self._grid.keeps_columns else as_matrices(b)) for a, b in inputs.terms)
        factors = [(f.values, scales.for_buffers(f, self._on_mesh), f.index) for term in terms for f in term]
        arrays = jax.tree.leaves((factors, self._loaded(inputs), self._ragged and _bounds(inputs)))
        return [array.reshape(buffer.shape) for array, buffer in zip(arrays, self.operands, strict=True)]

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> list[jax.Array]:
        known, stored = self._known(inputs), jax.tree.unflatten(self._result_tree, results)
        for (placed, index), move in zip(self._translation.results.items(), self._stores, strict=True):
            if index in self._translation.program.casts and (cast := placed.value.producer):
                known |= {
                    v: array.reshape(v.shape) for v, array in zip(cast.outputs, stored[index], strict=True)
                }
            else:
                known[placed.value] = move(*stored[index])
        return self._epilogue.evaluate(self._epilogue.outputs, known)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        call = self._gemm_call(shard)
        if any(self._may_cast) and call.batch > 1:
            raise Unsupported("XLA may split its rows, and the casts to FP8 would not follow")
        stored = dataclasses.replace(call, terms=self._as_stored(shard, call.terms))
        gemm, examples = backend.gemm(stored), math.prod(shard.results[0].shape[: self._examples])
        if shard.automatic and not self._ragged:  # XLA multiplies every row by every group's matrix.
            backend.check_faster(stored)

        def for_each_block(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            """An array that has no rows to split is repeated."""
            if array.size == math.prod(shape):
                return array.reshape(shape)
            parts = array.reshape(examples, -1, *shape[1:])
            return jnp.broadcast_to(parts, (examples, call.batch // examples, *shape[1:])).reshape(shape)

        def launch(*operands: jax.Array) -> list[jax.Array]:
            terms, captured, bounds = jax.tree.unflatten(self._tree, operands)
            terms = tuple(Term(*map(as_matrices, term)) for term in terms)
            if self._on_mesh:
                terms = tuple(Term(a, scales.one_for_each_block(b, examples)) for a, b in terms)
            terms = jax.tree.map(lambda array, like: for_each_block(array, like.shape), terms, call.terms)
            captured = list(map(for_each_block, captured, call.operand_shapes))
            bounds = self._ragged and self._own_bounds(bounds, call, shard)
            results = jax.tree.leaves(gemm(GemmInputs(self._as_stored(shard, terms), captured, bounds)))
            return [result.reshape(like.shape) for result, like in zip(results, shard.results, strict=True)]

        return launch

    def _translated(self, fast_math: bool, column_axes: int) -> Translation:
        epilogue, rows = self._epilogue, self._epilogue.inputs[0].shape[self._examples : -column_axes]
        found = translate(epilogue, MAX_GROUP_ROWS if self._on_mesh else None, fast_math, column_axes)
        if self._ragged == "rows" and found.program.crossed.rows:
            raise Unsupported("a ragged GEMM cannot reduce over rows, since its tiles follow its groups")
        # Tiles start afresh with each example, and with a group, which may be at any row.
        spacing = 1 if self._ragged == "rows" else math.prod(rows) if self._examples else 0
        if (
            spacing % found.program.row_period
        ):  # XLA then repeats the captured arrays that have such a period.
            return translate(epilogue, math.gcd(spacing, MAX_GROUP_ROWS), fast_math, column_axes)
        return found

    def _own_bounds(self, bounds: jax.Array, call: GemmCall, shard: Shard) -> jax.Array:
        """Counted from the shard's first row, and cut off at its last."""
        if self._ragged == "rows" and (axes := shard.split.get(self._grid.rows[0][0].name)):
            bounds -= lax.axis_index(axes) * call.rows
        return jnp.clip(bounds, 0, call.terms[0].a.shape[1]).reshape(-1, call.groups, 2)

    def _as_stored(self, shard: Shard, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Turns each `b` that arrives transposed, and makes any casts to FP8.

        The kernels read `b` either way, so XLA then copies nothing.
        """
        if not self._ragged and any(shard.arrives_transposed):
            pairs = zip(terms, jax.tree.unflatten(self._tree, shard.arrives_transposed).terms, strict=True)
            terms = [Term(a, _turned(b) if all(flag.b.values) and not b.fp8 else b) for (a, b), flag in pairs]
        return cast_shards(terms, self._may_cast)

    def _check(self, term: Term, column_shardings: Sequence[Any]) -> None:
        scales.check(term)
        a, b = term.a.values[0], term.b.values[0]
        if not all(isinstance(extent, int) for extent in (*a.shape, *b.shape)):
            raise Unsupported("the shapes are symbolic")
        if not a.size or not b.size:
            raise Unsupported("the product is empty")
        if self._ragged and term.a.fp8:
            raise Unsupported("a ragged GEMM takes no FP8 factors")
        k_shardings = {name for axis in self._k_axes(term.a) for name in mesh_axes(a)[axis]}
        if not (self._ragged or k_shardings <= {*chain(*column_shardings)}):
            raise Unsupported(_K_IS_SHARDED)  # Otherwise XLA too would gather `a`.

    def _k_axes(self, a: Factor) -> tuple[int, ...]:
        return a.axes("k") if a.k_major else (self._batch_rank,)

    def _term_buffers(self, term: Term) -> Term:
        grid, (a, b) = self._grid, term

        def buffers(
            factor: Factor, roles: str, own: Sequence[Run], k: Sequence[int], block_rows: int
        ) -> Factor:
            remaining = {"n": iter(own), "k": ([Axis(extent, "k")] for extent in k)}
            runs = [next(remaining[role]) for role in roles]
            if factor is b and self._ragged == "rows":
                lead = [*grid.examples, [Axis(b.shape[self._batch_rank], "groups")]]
            else:
                lead = grid.examples[: self._batch_rank]
            index = None
            if factor.index is not None:  # The groups cut the first run, whose later axes have size 1.
                index = buffer([*lead, runs[0][:1]], factor.index.dtype)
                runs[0] = [Axis(factor.values[0].shape[self._batch_rank], "table")]
            values = (buffer([*lead, *runs], factor.dtype),) * len(factor.values)
            roles = "".join(role * len(run) for role, run in zip(roles, runs, strict=True))
            return scales.with_buffers(
                Factor(values, factor.k_major, roles=roles, index=index), factor, self._on_mesh, block_rows
            )

        a_k, rows = [a.shape[axis] for axis in self._k_axes(a)], "n" * len(grid.rows)
        left = buffers(a, rows + "k" * len(a_k) if a.k_major else "k" + rows, grid.rows, a_k, 1)
        matrix, (first, *rest) = "nk" if b.k_major else "kn", grid.columns
        # Each array of a pair holds one of the halves.
        columns = [run for run in (first[len(b.values) - 1 :], *rest) if run]
        if grid.keeps_columns:
            return Term(
                left, buffers(b, b.roles or matrix, columns, [b.shape[i] for i in b.axes("k")], SCALE_BLOCK)
            )
        return Term(left, buffers(b, matrix, columns, [b.extent("k")], SCALE_BLOCK))

    def _gemm_call(self, shard: Shard) -> GemmCall:
        """The kernel's batch holds the examples, times the blocks of rows that XLA may still split off."""
        program = self._translation.program
        terms, operands, bounds = jax.tree.unflatten(self._tree, shard.operands)
        a, b = terms[0]
        examples, rows = math.prod(shard.results[0].shape[: self._examples]), a.extent("n")
        devices = 1 if self._ragged else shard.devices  # XLA gathers the arrays of a ragged call.
        blocks = devices // math.gcd(devices, examples)
        if shard.automatic and devices > 1:
            raise Unsupported("XLA would gather for the kernel whatever is sharded beside the outermost rows")
        if rows % (blocks * program.row_period):
            raise Unsupported(
                f"groups of {program.row_period} rows do not divide evenly among {blocks} devices"
            )
        if blocks > 1 and not all(term.a.k_major for term in terms):
            raise Unsupported("XLA may split the rows of a, which are not its outermost axis")
        batch, cols = examples * blocks, len(b.values) * b.extent("n") // program.halves

        def factor_types(factor: Factor, *own: int) -> Factor:
            k, count = factor.extent("k"), blocks * math.prod(factor.shape[: factor.batch_rank])
            shape = (count, *own, k) if factor.k_major else (count, k, *own)
            index = None
            if factor.index is not None:
                index = Type(shape[:2], factor.index.dtype)
                shape = (count, factor.values[0].shape[factor.batch_rank], *shape[2:])
            values = Factor((Type(shape, factor.dtype),) * len(factor.values), factor.k_major, index=index)
            return scales.with_types(values, factor, self._on_mesh)

        def term_types(a: Factor, b: Factor) -> Term:
            halves = program.halves // len(b.values)
            if b.fp8 and cols != self._translation.frame.cols and halves * cols % SCALE_BLOCK:
                raise Unsupported(f"a block of {SCALE_BLOCK} rows of b would cross devices")
            return Term(factor_types(a, rows // blocks), factor_types(b, halves, cols))

        def matrix_shape(array: Any, matrix: Matrix) -> tuple[int, ...]:
            if matrix.cast:
                return batch, rows // blocks, 1, cols
            first = self._grid.first_column
            own_rows = math.prod(array.shape[self._examples : first]) // (
                blocks if matrix.varies.rows < 0 else 1
            )
            return batch, own_rows, array.shape[first], math.prod(array.shape[first + 1 :])

        results = (arrays[0] for arrays in jax.tree.unflatten(self._result_tree, shard.results))
        return GemmCall(
            program=program,
            terms=tuple(term_types(*term) for term in terms),
            batch=batch,
            rows=rows // blocks,
            cols=cols,
            devices=devices,
            operand_shapes=tuple(map(matrix_shape, operands, program.operands)),
            result_shapes=tuple(map(matrix_shape, results, program.results)),
            groups=bounds.shape[-2] if self._ragged else 0,
        )

    def _operand(self, index: int) -> Buffer:
        matrix = self._translation.program.operands[index]
        if lookup := self._lookups.get(index):
            return self._grid.table(lookup.rows, matrix.varies._replace(rows=0), jnp.dtype(matrix.dtype))
        return self._buffer(matrix)

    def _load(self, index: int) -> Move:
        """From the epilogue's value to the operand. For a table, it moves one row."""
        layout, matrix = self._translation.operands[index].layout, self._translation.program.operands[index]
        if lookup := self._lookups.get(index):
            layout, matrix = lookup.columns, matrix._replace(varies=matrix.varies._replace(rows=0))
        return Move.between(layout, sum(self._grid.modes(matrix.varies), ()), self._buffer(matrix).shape)

    def _loaded(self, inputs: Any) -> list[jax.Array]:
        """The program's operands."""
        known, arrays, indices = self._known(inputs), [], []
        for i, (placed, move) in enumerate(zip(self._translation.operands, self._loads, strict=True)):
            if lookup := self._lookups.get(i):
                table, index = lookup.arrays(*self._epilogue.evaluate(lookup.gather.inputs, known))
                arrays.append(jax.vmap(move.__call__, out_axes=self._examples)(table))
                indices.append(index)
            else:
                arrays.append(move(*self._epilogue.evaluate([placed.value], known)))
        return arrays + indices

    def _known(self, inputs: Any) -> dict[Any, Any]:
        return dict(zip(self._epilogue.inputs[1:], inputs.captured, strict=True))

    def _buffer(self, matrix: Matrix) -> Buffer:
        return self._grid.matrix(matrix.varies, jnp.dtype(matrix.dtype))


def _bounds(inputs: GemmInputs) -> jax.Array:
    """Where each group starts and ends. The sum saturates, so that no sizes can make two groups overlap."""
    extent = inputs.terms[0].a.shape[-2]
    sizes = jnp.clip(inputs.groups, 0, extent).astype(jnp.uint32)
    ends = jnp.minimum(jnp.cumsum(sizes, -1), extent)
    if sizes.shape[-1] * extent >= 2**32:
        ends = lax.cummax(ends, ends.ndim - 1)
    starts = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1)
    return jnp.stack([starts, ends], -1).astype(jnp.int32)


def _turned(b: Factor) -> Factor:
    """A kernel's `b`, of arrays or of types, with K at the other end."""
    order = (0, 3, 1, 2) if b.k_major else (0, 2, 3, 1)
    shape = tuple(b.shape[axis] for axis in order)
    values = (Type(shape, b.dtype) if isinstance(x, Type) else x.transpose(order) for x in b.values)
    return Factor(tuple(values), not b.k_major)
