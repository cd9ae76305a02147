"""The backward kernel: one pass over the norm's input and dy gives dx, and partial sums of dw and db.

It is persistent. The rows that share a parameter are a group, and each of a group's workers (a block,
or a cluster) takes every so-many-th tile of them, summing dw and db in registers. The deal is fixed, so
the sums are deterministic. A second, small kernel adds up the workers' sums.
"""

import functools
import math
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
from jaxnorm.backends.cuda.norm.reduce import RowSums, column_sum_bytes, store_column_sums
from jaxnorm.backends.cuda.norm.tile import Extents, Row, RowReader, ThreadPartition, pointers
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, NormSpec, Rows

_HELD_ELEMENTS = 16  # up to this many a thread stay in registers across the reduction; more are read again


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
        groups = extents.outer * extents.inner
        tiles = arithmetic.ceil_div(extents.shared, self.tiling.rows)
        workers = cutlass.min(Uint32(self.resident_workers) // groups, tiles)
        scratch = next((p for p in partials if p is not None), None)
        if scratch is not None:
            workers = cutlass.min(workers, Uint32(math.prod(scratch.shape[:-1])) // groups)
        rounds = arithmetic.ceil_div(tiles, cutlass.max(workers, Uint32(1)))
        # As few workers as need no more rounds, so that the last round is full.
        workers = arithmetic.ceil_div(tiles, rounds)

        arguments = (pointers(inputs), pointers(outputs), pointers(partials), extents, workers, rounds)
        name = f"{self.spec.name}_backward"
        # Not a dependent launch: blocks that start early pair up on the first free multiprocessors.
        launch.start(_kernel, name, (self, arguments), self.tiling, groups * workers, False, stream)
        if scratch is not None:
            totals = ParameterGradients(outputs.dweight, outputs.dbias)
            finish = Finish(name, self.tiling.width, self.rows, self.pdl)
            control.when(
                _needs_finish(extents, workers), lambda: finish(stream, partials, totals, extents, workers)
            )

    def run(
        self,
        inputs: BackwardInputs[Any],
        outputs: BackwardOutputs[Any],
        partials: ParameterGradients,
        extents: Extents,
        workers: Uint32,
        rounds: Uint32,
    ) -> None:
        tiling, extents = self.tiling, extents.folded(self.rows)
        partition, allocator = ThreadPartition(tiling), SmemAllocator()
        groups = extents.outer * extents.inner
        worker, group = partition.cluster // groups, partition.cluster % groups
        outer, inner = group // extents.inner, group % extents.inner
        parameter_row = Row(extents.parameter_row(outer, inner))

        def row_at(step: Any) -> Row:
            shared = (Uint32(step) * workers + worker) * tiling.rows + partition.row_in_block
            return Row((outer * extents.shared + shared) * extents.inner + inner, shared < extents.shared)

        activations = {"prenorm": inputs.prenorm, "dy": inputs.dy, "dnew_residual": inputs.dnew_residual}
        reader = RowReader(partition, row_at, rounds, activations, {"mean": inputs.mean, "rstd": inputs.rstd})
        row_sums = RowSums(partition, allocator, 2 if self.spec.center else 1)
        scratch = launch.shared_address(
            allocator, max(reader.ring_bytes, column_sum_bytes(tiling, tiling.chunks))
        )
        sums = ParameterGradients._make(None if p is None else _zeros(tiling) for p in partials)

        launch.let_next_kernel_start(self.pdl)
        weights = [
            None if inputs.weight is None else partition.load(inputs.weight, parameter_row, c)
            for c in partition.chunks
        ]
        reader.start(scratch)
        row_sums.join()
        control.repeat(
            Int32(rounds),
            lambda step: self._step(
                Uint32(step), row_at(step), partition, reader, row_sums, weights, sums, inputs, outputs
            ),
        )

        unfinished = _needs_finish(extents, workers)
        factors = (self.spec.out_scale, 1.0)
        for own, partial, total, factor in zip(sums, partials, outputs.parameters, factors, strict=True):
            if own is not None:
                targets = [
                    (partial, Row(group * workers + worker, unfinished)),
                    (total, Row(parameter_row.index, ~unfinished)),
                ]
                store_column_sums(
                    partition, scratch, [arithmetic.scaled(c.load(), factor) for c in own], targets
                )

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

        # LayerNorm's longer step gains 3% by this. RMSNorm would have too much in flight.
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


def _needs_finish(extents: Extents, workers: Uint32) -> Any:
    """A lone worker's sums are the totals, which saves few rows a launch. Other slots would need zeros."""
    return (workers > 1) | (extents.slots > 1)


def _zeros(tiling: Tiling) -> list[cute.Tensor]:
    chunks = [cute.make_rmem_tensor(tiling.vector, Float32) for _ in range(tiling.chunks)]
    for chunk in chunks:
        chunk.fill(0.0)
    return chunks


@cute.kernel
def _kernel(backward: cutlass.Constexpr, arguments: Any) -> None:
    backward.run(*arguments)
