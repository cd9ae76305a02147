"""The row kernel: one pass over its operands gives all the results of a row program.

Without sums down the rows, each block takes one tile of rows and exits, like a norm's forward kernel.
With them it is persistent, like the backward kernel.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.cutedsl import element_type
from jaxnorm.backends.cuda.norm import arithmetic, launch
from jaxnorm.backends.cuda.norm.config import Tiling
from jaxnorm.backends.cuda.norm.finish import Finish
from jaxnorm.backends.cuda.norm.quantize import Quantizer
from jaxnorm.backends.cuda.norm.reduce import RowSums, column_sum_bytes
from jaxnorm.backends.cuda.norm.tile import Extents, Row, RowReader, Source, ThreadPartition, pointers
from jaxnorm.backends.cuda.norm.workers import RowSchedule, Worker
from jaxnorm.backends.cuda.ptx import vectors
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.backends.cuda.rows.axes import Axes
from jaxnorm.backends.cuda.rows.interpreter import Interpreter
from jaxnorm.spec.row_program import RowProgram, RowType, Store


class Outputs(NamedTuple):
    stores: Sequence[Any]
    totals: Sequence[Any]  # of the column sums
    fp8: Sequence[Any]  # the values and the scales, or nothing
    partials: Sequence[Any]  # each worker's share of the totals


class _Sizes(NamedTuple):
    """What is known at run time only."""

    count: Uint32  # of rows
    axes: Sequence[cute.FastDivmodDivisorV2]
    sequence: cute.FastDivmodDivisorV2  # the rows of one matrix of FP8 scales
    schedule: RowSchedule | None


@dataclass(frozen=True)
class RowKernel:
    name: str
    program: RowProgram
    axes: Axes
    tiling: Tiling
    rereads: bool  # see RowConfig
    resident_workers: int
    pdl: bool

    def __call__(self, stream: Any, operands: Sequence[Any], outputs: Outputs) -> None:
        frame = (*operands, *outputs.stores, *outputs.fp8[:1])[self.axes.frame]
        extents = [Uint32(extent) for extent in frame.shape[:-1]]
        count = math.prod(extents)
        sequence = count // Uint32(outputs.fp8[1].shape[0]) if outputs.fp8 else count
        schedule = None
        if outputs.totals:
            groups = Extents.of(self.axes.rows, frame, outputs.totals[0])
            schedule = RowSchedule.of(groups, self.tiling, self.resident_workers, outputs.partials)
        divisor = cute.FastDivmodDivisorV2
        sizes = _Sizes(count, [divisor(extent) for extent in extents], divisor(sequence), schedule)
        arguments = (self, pointers(operands), pointers(outputs), sizes)
        if schedule is None:
            tiles = arithmetic.ceil_div(count, self.tiling.rows)
            launch.start(_kernel, self.name, arguments, self.tiling, tiles, self.pdl, stream)
        else:  # not a dependent launch: blocks that start early pair up on the first free multiprocessors
            launch.start(_kernel, self.name, arguments, self.tiling, schedule.all_workers, False, stream)
            finish = Finish(self.name, self.program.column_sums[0].type.columns, self.axes.rows, self.pdl)
            finish(stream, outputs.partials, outputs.totals, schedule)


class _Thread:
    """One thread's run of a kernel."""

    def __init__(self, kernel: RowKernel, operands: Sequence[Any], outputs: Outputs, sizes: _Sizes) -> None:
        self.kernel, self.program, self.outputs, self.sizes = kernel, kernel.program, outputs, sizes
        self.partition, self.allocator = ThreadPartition(kernel.tiling), SmemAllocator()
        self.sources = [
            Source(array, self.partition_of(row), functools.partial(self.row_of, varies))
            for array, row, varies in zip(operands, self.program.operands, kernel.axes.varies, strict=True)
        ]
        self.reductions = max(self.program.rounds)
        most = max((len(self.program.sums(round)) for round in range(self.reductions)), default=0)
        self.row_sums = RowSums(self.partition, self.allocator, most) if most else None

    def run_one_tile(self) -> None:
        tiling, count, pdl = self.kernel.tiling, self.sizes.count, self.kernel.pdl
        index = self.partition.cluster * tiling.rows + self.partition.row_in_block
        row = Row(index, tiling.rows == 1 or index < count)
        launch.wait_for_inputs(pdl)
        launch.let_next_kernel_start(pdl)
        later = index + tiling.prefetch * tiling.rows
        for source, varies in zip(self.sources, self.kernel.axes.varies, strict=True):
            if tiling.prefetch and source.partition and all(varies):
                source.partition.prefetch(source.array, Row(later, later < count))
        # All loads come first, since none can overtake a store.
        loaded = [[source.load(row, chunk) for chunk in source.chunks] for source in self.sources]
        if self.row_sums:
            self.row_sums.join()
        self.evaluate(0, row, lambda index, chunk: loaded[index][chunk], [])

    def run_persistently(self, schedule: RowSchedule) -> None:
        tiling, axes = self.kernel.tiling, self.kernel.axes
        worker = Worker(schedule, axes.rows, self.partition)
        streamed: dict[Hashable, Source] = {i: s for i, s in enumerate(self.sources) if axes.is_streamed(i)}
        reader = RowReader(self.partition, worker.row_at, schedule.rounds, streamed)
        scratch_bytes = max(reader.ring_bytes, column_sum_bytes(tiling, tiling.chunks))
        scratch = launch.shared_address(self.allocator, scratch_bytes)
        sums = [worker.zeros() for _ in self.outputs.totals]

        launch.let_next_kernel_start(self.kernel.pdl)
        resident = {
            index: [source.load(worker.first_row, chunk) for chunk in source.chunks]
            for index, source in enumerate(self.sources)
            if index not in streamed
        }
        reader.start(scratch)
        if self.row_sums:
            self.row_sums.join()

        def take_tile(step: Any) -> None:
            def operand(index: int, chunk: int) -> Packed:
                return resident[index][chunk] if index in resident else reader.read_packed(index, step, chunk)

            reader.wait()
            if self.kernel.rereads:
                self.evaluate(step, worker.row_at(step), operand, sums)
                reader.release(step)
            else:  # the stage can be refilled as soon as the row is in registers
                loaded = [
                    [operand(i, chunk) for chunk in source.chunks] for i, source in enumerate(self.sources)
                ]
                reader.release(step)
                self.evaluate(step, worker.row_at(step), lambda index, chunk: loaded[index][chunk], sums)

        control.repeat(Int32(schedule.rounds), lambda step: take_tile(Uint32(step)))
        for own, partial, total in zip(sums, self.outputs.partials, self.outputs.totals, strict=True):
            worker.store(scratch, [chunk.load() for chunk in own], partial, total)

    def evaluate(
        self,
        step: Any,
        row: Row,
        operand: Callable[[int, int], Packed],
        sums: Sequence[Sequence[cute.Tensor]],
    ) -> None:
        """Runs the program on a row. Each result leaves the registers in the first round that knows it."""
        program, values = self.program, Interpreter(self.program, self.partition, operand)
        quantizer = None
        if program.fp8:
            fp8_values, scales = self.outputs.fp8
            quantizer = Quantizer(program.fp8, self.partition, row, fp8_values, scales, self.sizes.sequence)
        for round in range(self.reductions + 1):
            terms: dict[int, Vector] = {}
            for chunk in self.partition.chunks:
                for total in program.sums(round):
                    if (more := values.terms(total, chunk)) is not None:
                        terms[total] = terms[total] + more if chunk else more
                for store, array in zip(program.stores, self.outputs.stores, strict=True):
                    if program.rounds[store.step] == round:
                        self.store(array, row, values, store, chunk)
                for store, own in zip(program.column_sums, sums, strict=True):
                    if program.rounds[store.step] == round:
                        _accumulate(own[chunk], values.chunk(store, chunk), row)
                if quantizer and program.quantized and program.rounds[program.quantized.step] == round:
                    y, dtype = values.chunk(program.quantized, chunk), program.quantized.type.dtype
                    quantizer.store(chunk, arithmetic.rounded(y, element_type(dtype)))
            if self.row_sums and terms:
                totals = self.row_sums(step * self.reductions + round, *terms.values())
                for total, value in zip(terms, totals, strict=True):
                    values.set_sum(total, value)
                if self.kernel.rereads:
                    values.forget()
        if quantizer:
            quantizer.store_padding()

    def store(self, array: cute.Pointer, row: Row, values: Interpreter, store: Store, chunk: int) -> None:
        partition = self.partition_of(store.type)
        if partition is None and chunk == 0:
            self.partition.store_statistic(array, row, values.chunk(store, chunk)[0])
        elif partition is not None and chunk in partition.chunks:
            partition.store(array, row, chunk, values.chunk(store, chunk))

    def partition_of(self, row: RowType) -> ThreadPartition | None:
        return None if row.span == 1 else self.partition.narrowed(row.columns, row.repeat)

    def row_of(self, varies: Sequence[bool], row: Row) -> Row:
        """The row of an operand that is broadcast along the axes where `varies` is false."""
        if not any(varies):
            return Row(Uint32(0))
        if all(varies):
            return row
        rest, index, stride = Int32(row.index), Uint32(0), Uint32(1)
        for axis in reversed(range(len(varies))):
            rest, position = divmod(rest, self.sizes.axes[axis]) if axis else (None, rest)
            if varies[axis]:
                index += Uint32(position) * stride
                stride *= Uint32(self.sizes.axes[axis].divisor)
        return Row(index, row.live)


def _accumulate(sums: cute.Tensor, terms: Vector, row: Row) -> None:
    """A row past the end reads as zeros, but the program may turn those into any value."""
    for place, term in enumerate(vectors.elements_of(terms)):
        sums[place] = control.select(row.live, Float32(sums[place] + term), sums[place])


@cute.kernel
def _kernel(kernel: cutlass.Constexpr, operands: Any, outputs: Any, sizes: Any) -> None:
    _run(kernel, operands, outputs, sizes)


def _run(kernel: RowKernel, operands: Sequence[Any], outputs: Outputs, sizes: _Sizes) -> None:
    """Outside `_kernel`, in which CuTeDSL would make the `if` a branch at run time."""
    thread = _Thread(kernel, operands, outputs, sizes)
    if sizes.schedule is None:
        thread.run_one_tile()
    else:
        thread.run_persistently(sizes.schedule)
