"""The backward kernel: one pass over the norm's input and dy gives dx, and partial sums of dw and db.

It is persistent; see workers.py.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import Float32, Int32, Uint32
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.cutedsl import element_type
from jaxnorm.backends.cuda.norm import arithmetic, launch
from jaxnorm.backends.cuda.norm.config import Tiling
from jaxnorm.backends.cuda.norm.finish import Finish, ParameterGradients
from jaxnorm.backends.cuda.norm.reduce import RowSums, column_sum_bytes
from jaxnorm.backends.cuda.norm.tile import Extents, Row, RowReader, ThreadPartition, pointers, sources
from jaxnorm.backends.cuda.norm.workers import RowSchedule, Worker
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, NormSpec, Rows

# A thread keeps up to this many elements in registers across the reduction. With more, it reads them again.
_HELD_ELEMENTS = 16


class _Terms(NamedTuple):
    """One chunk of one row."""

    h: Vector  # the normalised value
    dy: Vector
    dh: Vector


@dataclass(frozen=True)
class Backward:
    spec: NormSpec
    rows: Rows
    tiling: Tiling
    resident_workers: int
    rounded_to: np.dtype | None
    pdl: bool

    def __call__(self, stream: Any, inputs: BackwardInputs[Any], results: Any) -> None:
        outputs, partials = results
        parameter = next((p for p in (inputs.weight, outputs.dbias) if p is not None), None)
        extents = Extents.of(self.rows, inputs.prenorm, parameter)
        schedule = RowSchedule.of(extents, self.tiling, self.resident_workers, partials)
        arguments = (pointers(inputs), pointers(outputs), pointers(partials), schedule)
        name = f"{self.spec.name}_backward"
        # Not a dependent launch: blocks that start early pair up on the first free multiprocessors.
        launch.start(_kernel, name, (self, arguments), self.tiling, schedule.all_workers, False, stream)
        if any(p is not None for p in partials):
            totals = ParameterGradients(outputs.dweight, outputs.dbias)
            Finish(name, self.tiling.width, self.rows, self.pdl)(stream, partials, totals, schedule)

    def run(
        self,
        inputs: BackwardInputs[Any],
        outputs: BackwardOutputs[Any],
        partials: ParameterGradients,
        schedule: RowSchedule,
    ) -> None:
        tiling = self.tiling
        partition, allocator = ThreadPartition(tiling), SmemAllocator()
        worker = Worker(schedule, self.rows, partition)
        arrays = sources(partition, prenorm=inputs.prenorm, dy=inputs.dy, dnew_residual=inputs.dnew_residual)
        arrays |= sources(None, mean=inputs.mean, rstd=inputs.rstd)
        reader = RowReader(partition, worker.row_at, schedule.rounds, arrays)
        row_sums = RowSums(partition, allocator, 2 if self.spec.center else 1)
        scratch = launch.shared_address(
            allocator, max(reader.ring_bytes, column_sum_bytes(tiling, tiling.chunks))
        )
        sums = ParameterGradients._make(None if p is None else worker.zeros() for p in partials)

        launch.let_next_kernel_start(self.pdl)
        weights = [
            None if inputs.weight is None else partition.load(inputs.weight, worker.parameter_row, c)
            for c in partition.chunks
        ]
        reader.start(scratch)
        row_sums.join()
        control.repeat(
            Int32(schedule.rounds),
            lambda step: self._step(
                Uint32(step), worker.row_at(step), partition, reader, row_sums, weights, sums, inputs, outputs
            ),
        )

        factors = (self.spec.out_scale, 1.0)
        for own, partial, total, factor in zip(sums, partials, outputs.parameters, factors, strict=True):
            if own is not None:
                worker.store(scratch, [arithmetic.scaled(c.load(), factor) for c in own], partial, total)

    def _step(
        self,
        step: Uint32,
        row: Row,
        partition: ThreadPartition,
        reader: RowReader,
        row_sums: RowSums,
        weights: list[Packed | None],
        sums: ParameterGradients,
        inputs: BackwardInputs[Any],
        outputs: BackwardOutputs[Any],
    ) -> None:
        """Rows and columns past the end read as zeros, and so add nothing to any sum."""
        spec = self.spec
        reader.wait()
        rstd = reader.read("rstd", step)[0]
        mean = reader.read("mean", step)[0] if spec.center else None

        def terms(chunk: int) -> _Terms:
            v, dy = reader.read("prenorm", step, chunk), reader.read("dy", step, chunk)
            return _Terms(
                (v if mean is None else v - mean) * rstd, dy, arithmetic.weighted(dy, weights[chunk], spec)
            )

        held = self.tiling.elements <= _HELD_ELEMENTS
        if held:
            terms = functools.cache(terms)

        along_h = along_ones = None
        for chunk in partition.chunks:
            h, dy, dh = terms(chunk)
            along_h = dh * h if along_h is None else along_h + dh * h
            along_ones = dh if along_ones is None else along_ones + dh
            self._accumulate(sums, chunk, h, dy)

        # An early refill gains LayerNorm's longer step 3%. RMSNorm would have too many loads in flight.
        refills_early = held and spec.center and inputs.dnew_residual is None
        if refills_early:
            reader.release(step)
        if outputs.dx is not None or outputs.dresidual is not None:
            totals = row_sums(step, *((along_h, along_ones) if spec.center else (along_h,)))
            means = [total * Float32(1 / self.tiling.width) for total in totals]
            for chunk in partition.chunks:
                h, _, dh = terms(chunk)
                dv = ((dh - means[1] if spec.center else dh) - h * means[0]) * rstd
                if inputs.dnew_residual is not None:
                    dv = dv + reader.read("dnew_residual", step, chunk)
                if outputs.dx is not None:
                    partition.store(outputs.dx, row, chunk, arithmetic.scaled(dv, spec.x_scale))
                if outputs.dresidual is not None:
                    partition.store(outputs.dresidual, row, chunk, dv)
        if not refills_early:
            reader.release(step)

    def _accumulate(self, sums: ParameterGradients, chunk: int, h: Vector, dy: Vector) -> None:
        if sums.dweight is not None:
            if self.rounded_to is not None:
                h = arithmetic.rounded(h, element_type(self.rounded_to))
            sums.dweight[chunk].store(sums.dweight[chunk].load() + dy * h)
        if sums.dbias is not None:
            sums.dbias[chunk].store(sums.dbias[chunk].load() + dy)


@cute.kernel
def _kernel(backward: cutlass.Constexpr, arguments: Any) -> None:
    backward.run(*arguments)
