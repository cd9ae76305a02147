"""Splits a function of rows into what XLA computes before the row kernel, its program, and what follows.

The leading axes of the first argument are the frame, and each index into them is a row. XLA keeps only
what is smaller than the frame: tables that it makes beforehand, and whatever follows a sum down the rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxnorm.compiler.graph import Graph, Operation, Value
from jaxnorm.compiler.row_steps import (
    COLUMN,
    PAIR,
    PARITY,
    SHAPINGS,
    Placed,
    RowSteps,
    Shape,
    dealt,
    long_axes,
)
from jaxnorm.errors import Unsupported
from jaxnorm.jax_internals import CASTS, Kind
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.program import Step
from jaxnorm.spec.row_program import RowProgram, Store

_FREE = Kind(SHAPINGS, CASTS)  # XLA merges these into whatever reads their results
_MAX_OPERATIONS = 400  # each is unrolled over a thread's elements
_MAX_DEPTH = 120  # of a chain of operations, which is followed by recursion
_LONG_GROUP = 64  # rows


class Result(NamedTuple):
    """A value that the kernel gives. Shapes have the frame's rank."""

    value: Value
    store: Store
    shape: Shape  # 1 along the axes that the value is summed over


class RowTranslation(NamedTuple):
    """`operands`, `stores` and `column_sums` are the function's values for those of the program.

    A store whose `shape` is smaller than the frame holds the terms of a sum that XLA must still take. The
    kernel gives all column sums the largest of their shapes.
    """

    program: RowProgram
    lead: Shape
    operands: list[Placed]
    stores: list[Result]
    column_sums: list[Result]


def translate_rows(graph: Graph, fp8: Fp8 | None = None, fast_math: bool = False) -> RowTranslation:
    """With `fp8`, the kernel also quantises the first result. Raises `Unsupported` with the reason."""
    operations = graph.needed(graph.outputs)
    _check_size(operations)
    if any(str(value.dtype) == "float64" for value in (*graph.inputs, *graph.outputs) if value.shape):
        raise Unsupported("the kernels compute in float32, not float64")
    translator = _Translator(graph, operations, fast_math)
    quantized = translator.result(graph.outputs[0]).store if fp8 else None
    outputs = graph.outputs[1:] if fp8 and not fp8.keep_unquantized else graph.outputs
    stores, sums = translator.results(outputs)

    roots = [*(result.store for result in stores + sums), *([quantized] if quantized else [])]
    steps, numbers, operands = _live(translator.steps, [store.step for store in roots])
    reads_every_row = any(set(translator.steps.row_axes) <= set(placed.roles) for placed in operands)
    if not (stores or quantized or (sums and reads_every_row)):
        raise Unsupported("no result needs a pass over the rows")

    def renumbered(*stores: Store) -> tuple[Store, ...]:
        return tuple(store._replace(step=numbers[store.step]) for store in stores)

    loaded = tuple(placed.row_type(placed.value.dtype) for placed in operands)
    width = RowProgram(steps, loaded, renumbered(*roots), ()).width
    if quantized and (quantized.type.columns != width or graph.outputs[0].shape[:-1] != translator.lead):
        raise Unsupported("the kernel quantises only a result of the size of its widest operand")
    column_sums, terms = _split_sums(sums, translator.lead, width)
    stored, summed = (
        renumbered(*(result.store for result in side)) for side in (stores + terms, column_sums)
    )
    program = RowProgram(steps, loaded, stored, summed, quantized and renumbered(quantized)[0], fp8)
    return RowTranslation(program, translator.lead, operands, stores + terms, column_sums)


def only_copies(graph: Graph) -> bool:
    """Whether every result is an argument or a constant, which leaves a kernel nothing to do."""
    return all(map(_is_copy, graph.outputs))


def _is_copy(value: Value) -> bool:
    while (operation := value.producer) and operation.equation in _FREE:
        value = operation.inputs[0]
    return value.producer is None


class _Translator:
    def __init__(self, graph: Graph, operations: list[Operation], fast_math: bool) -> None:
        self.graph, self.operations = graph, operations
        self.lead = graph.inputs[0].shape[:-1]
        self.steps = RowSteps(self.lead, fast_math)

    def results(self, outputs: Sequence[Value]) -> tuple[list[Result], list[Result]]:
        """The results that have every row, and the sums down the rows."""
        sums = [self.sum_result(op, outputs) for op in self.operations if self.sums_rows(op)]
        following = {op.outputs[0] for op in self.operations if self.sums_rows(op)}
        for operation in self.operations:
            following.update(operation.outputs if following.intersection(operation.inputs) else ())
        wanted = dict.fromkeys(self.unshaped(value) for value in outputs if value not in following)
        stores = [self.result(value) for value in wanted if self.has_every_row(value) and not _is_copy(value)]
        self.check_small(outputs, {result.value for result in stores + sums})
        self.check_small([placed.value for placed in self.steps.operands], set())
        return stores, sums

    def check_small(self, wanted: Sequence[Value], known: set[Value]) -> None:
        """Raises if XLA would need a pass of its own over the rows to compute `wanted`."""
        for operation in self.graph.needed(wanted, known):
            if operation.name.startswith("psum"):
                raise Unsupported(f"{operation.describe()} sums across devices")
            full = (v for v in operation.inputs if len(long_axes(v.shape)) > len(self.steps.row_axes) > 0)
            if operation.equation not in _FREE and any(map(self.has_every_row, full)):
                raise Unsupported(f"{operation.describe()} needs a second pass over the rows")

    def has_every_row(self, value: Value) -> bool:
        rows = long_axes(self.lead)
        extents = long_axes(value.shape)
        return extents[: len(rows)] == rows and extents[len(rows) + 1 :] in ((), (2,))

    def unshaped(self, value: Value) -> Value:
        """A result before its last reshapes, which cost XLA nothing."""
        while (operation := value.producer) and operation.name == "reshape" and not self.has_every_row(value):
            value = operation.inputs[0]
        return value

    def sums_rows(self, operation: Operation) -> bool:
        if operation.name != "reduce_sum" or not self.has_every_row(source := operation.inputs[0]):
            return False
        roles = dealt([*self.steps.row_axes, COLUMN, PARITY], source.shape)
        return any(isinstance(roles[axis], int) for axis in operation.params["axes"])

    def placed(self, value: Value) -> tuple[Placed, int]:
        """Only trying shows whether the columns of a result stand for pairs, as a cosine's gradient's do."""
        is_paired = len(long_axes(value.shape)) == len(self.steps.row_axes) + 2
        errors = []
        for last in [(PAIR, PARITY)] if is_paired else [(COLUMN,), (PAIR,)]:
            roles = dealt([*self.steps.row_axes, *last], value.shape)
            try:
                return Placed(value, roles), self.steps.step(value, roles)
            except Unsupported as error:
                errors.append(error)
        raise errors[0]

    def result(self, value: Value) -> Result:
        placed, step = self.placed(value)
        return Result(value, Store(step, placed.row_type(value.dtype)), placed.shape(len(self.lead)))

    def sum_result(self, operation: Operation, outputs: Sequence[Value]) -> Result:
        placed, step = self.placed(operation.inputs[0])
        summed = {placed.roles[axis] for axis in operation.params["axes"]}
        value = self.cast_of(operation.outputs[0], outputs)
        row = placed.row_type(value.dtype)
        if summed & {PAIR, PARITY}:
            raise Unsupported(f"{operation.describe()} sums pairs of columns as well as rows")
        if COLUMN in summed:
            step, row = self.steps.row_sum(step, row.columns), row._replace(columns=1)
        lead = (1 if axis in summed else extent for axis, extent in enumerate(self.lead))
        return Result(value, Store(step, row), (*lead, row.columns))

    def cast_of(self, total: Value, outputs: Sequence[Value]) -> Value:
        """The cast of a sum, if nothing else reads it, so that the kernel writes the final dtype."""
        value = total
        while value not in outputs:
            readers = [operation for operation in self.operations if value in operation.inputs]
            if len(readers) != 1 or long_axes(readers[0].outputs[0].shape) != long_axes(total.shape):
                break
            value = readers[0].outputs[0]
            if readers[0].name == "convert_element_type" and str(value.dtype) in ("bfloat16", "float16"):
                return value
            if readers[0].equation not in SHAPINGS and readers[0].name != "reduce_sum":
                break
        return total


def _split_sums(sums: list[Result], lead: Shape, width: int) -> tuple[list[Result], list[Result]]:
    """The sums that the kernel computes, and those whose terms it stores for XLA to add up.

    A block's registers hold full-width sums over one group of rows, so it can serve only one grouping. If the
    groups are long, as a batch's examples are, XLA adds them up for any sum over several groups.
    """
    fitting = [s for s in sums if s.store.type.columns == width and _is_one_run(s.shape[:-1], lead)]
    shapes = sorted((s.shape for s in fitting), key=lambda shape: len(long_axes(shape)))
    shape = [*shapes[:1], *(shape for shape in shapes if _refines(shape, shapes[0], lead))][-1:]

    def unfinished(result: Result) -> Result:
        return result._replace(store=Store(result.store.step, result.store.type._replace(dtype="float32")))

    taken = [s for s in fitting if s.shape in (*shapes[:1], *shape)]
    left = [unfinished(s) for s in sums if s not in taken]
    return [s if s.shape in shape else unfinished(s) for s in taken], left


def _refines(shape: Shape, coarse: Shape, lead: Shape) -> bool:
    """Whether a sum of this shape cuts the groups of a `coarse` one into others that are still long."""
    summed = [extent for own, extent in zip(shape, lead, strict=False) if own == 1]
    is_long = all(isinstance(extent, int) for extent in summed) and math.prod(summed) >= _LONG_GROUP
    return is_long and shape != coarse and all(n in (1, own) for n, own in zip(coarse, shape, strict=True))


def _is_one_run(summed: Shape, lead: Shape) -> bool:
    """Whether the axes that are summed over are neighbours."""
    pattern = "".join(
        "s" if own == 1 else " " for own, extent in zip(summed, lead, strict=True) if extent != 1
    )
    return len(pattern.split()) == 1


def _live(steps: RowSteps, roots: list[int]) -> tuple[tuple[Step, ...], dict[int, int], list[Placed]]:
    """The steps that the roots need, their new numbers, and the operands that they load."""
    made, live = steps.builder.steps, set(roots)
    for number in reversed(range(len(made))):
        live.update(made[number].args if number in live else ())
    numbers = {old: new for new, old in enumerate(sorted(live))}
    kept, operands = [], list[Placed]()
    for step in (made[number] for number in numbers):
        if step.op == "load":
            operands.append(steps.operands[step.detail])
            step = step._replace(detail=len(operands) - 1)
        kept.append(step._replace(args=tuple(numbers[arg] for arg in step.args)))
    return tuple(kept), numbers, operands


def _check_size(operations: list[Operation]) -> None:
    depths: dict[Any, int] = {}
    for operation in operations:
        depths[operation] = 1 + max((depths.get(value.producer, 0) for value in operation.inputs), default=0)
    if len(operations) > _MAX_OPERATIONS:
        raise Unsupported(f"it has {len(operations)} operations, over the limit of {_MAX_OPERATIONS}")
    if (depth := max(depths.values(), default=0)) > _MAX_DEPTH:
        raise Unsupported(f"it has a chain of {depth} operations, over the limit of {_MAX_DEPTH}")
