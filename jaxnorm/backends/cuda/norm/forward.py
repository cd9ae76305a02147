"""The forward kernel. Each block, or cluster of blocks, normalises one tile of rows and exits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Float64, Uint32
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.cutedsl import element_type
from jaxnorm.backends.cuda.norm import arithmetic, launch
from jaxnorm.backends.cuda.norm.config import Tiling
from jaxnorm.backends.cuda.norm.quantize import Quantizer
from jaxnorm.backends.cuda.norm.reduce import RowSums, add_all
from jaxnorm.backends.cuda.norm.tile import Extents, Row, RowReader, ThreadPartition, pointers, sources
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.norm import ForwardInputs, ForwardOutputs, NormSpec, Rows

Chunks = Callable[[int], Vector]  # a row, by chunk
_EXACT_TERMS = {BFloat16: 2**16, Float16: 2**13}  # how many equal values float32 adds without rounding


@dataclass(frozen=True)
class Forward:
    spec: NormSpec
    rows: Rows
    tiling: Tiling
    pdl: bool

    def __call__(self, stream: Any, inputs: ForwardInputs[Any], outputs: ForwardOutputs[Any]) -> None:
        extents = Extents.of(self.rows, inputs.x, inputs.bias if inputs.weight is None else inputs.weight)
        count = extents.outer * extents.shared * extents.inner
        sequences = 1 if outputs.scales is None else outputs.scales.shape[0]
        sequence = cute.FastDivmodDivisorV2(count // Uint32(sequences))
        tiles = arithmetic.ceil_div(count, self.tiling.rows)
        arguments = (self, pointers(inputs), pointers(outputs), extents, count, sequence)
        launch.start(_kernel, f"{self.spec.name}_forward", arguments, self.tiling, tiles, self.pdl, stream)

    def run(
        self,
        inputs: ForwardInputs[Any],
        outputs: ForwardOutputs[Any],
        extents: Extents,
        count: Uint32,
        sequence: cute.FastDivmodDivisorV2,
    ) -> None:
        spec, tiling = self.spec, self.tiling
        partition, allocator = ThreadPartition(tiling), SmemAllocator()
        index = partition.cluster * tiling.rows + partition.row_in_block
        row = Row(index, tiling.rows == 1 or index < count)
        activations = sources(partition, x=inputs.x, x2=inputs.x2, residual=inputs.residual)
        reader = RowReader(partition, lambda _: row, 1, activations)
        dtype = self._prenorm_dtype(inputs)
        row_sums = RowSums(partition, allocator, 2 if spec.center and dtype is Float32 else 1)

        launch.wait_for_inputs(self.pdl)
        launch.let_next_kernel_start(self.pdl)
        later = index + tiling.prefetch * tiling.rows
        for source in activations.values() if tiling.prefetch else ():
            partition.prefetch(source.array, Row(later, later < count))
        reader.start(launch.shared_address(allocator, reader.ring_bytes))
        v: Chunks = functools.partial(self._prenorm, reader, inputs, outputs)
        if not tiling.stages:  # the row stays in registers; with a stage, each pass reads it again
            v = [v(chunk) for chunk in partition.chunks].__getitem__
        parameter_row = self._parameter_row(extents, row)

        @functools.cache
        def parameters(chunk: int) -> list[Packed | None]:
            return [None if p is None else partition.load(p, parameter_row, chunk) for p in inputs.parameters]

        def load_ahead(first: int) -> None:
            for chunk in partition.chunks[first : first + tiling.lookahead]:
                parameters(chunk)

        load_ahead(0)
        reader.wait()
        if outputs.new_residual is not None:
            for chunk in partition.chunks:
                partition.store(outputs.new_residual, row, chunk, v(chunk))

        row_sums.join()
        if spec.center:
            v, mean, squares = _centre(partition, row_sums, v, dtype)
        else:
            squares = row_sums(0, add_all(c * c for c in map(v, partition.chunks)))[0]
        rstd = cute.math.rsqrt(squares * Float32(1 / tiling.width) + Float32(spec.eps))

        fp8 = None if outputs.values is None else spec.quantize
        quantizer = fp8 and Quantizer(fp8, partition, row, outputs.values, outputs.scales, sequence)
        for chunk in partition.chunks:
            y = arithmetic.affine(v(chunk) * rstd, parameters(chunk), spec, inputs.x.dtype)
            load_ahead(chunk + 1)  # a load cannot overtake a store, which might overlap it
            if outputs.y is not None:
                partition.store(outputs.y, row, chunk, y)
            if quantizer:
                quantizer.store(chunk, arithmetic.rounded(y, element_type(spec.out_dtype)))
        if quantizer:
            quantizer.store_padding()
        if outputs.rstd is not None:
            partition.store_statistic(outputs.rstd, row, rstd)
        if outputs.mean is not None:
            partition.store_statistic(outputs.mean, row, mean)

    def _prenorm(self, reader: RowReader, inputs: ForwardInputs[Any], outputs: Any, chunk: int) -> Vector:
        """The value to normalise: `(x + x2) * x_scale + residual`, with its roundings."""
        v = reader.read("x", 0, chunk)
        if inputs.x2 is not None:
            v = arithmetic.rounded(v + reader.read("x2", 0, chunk), inputs.x.dtype)
        if self.spec.x_scale != 1:
            v = arithmetic.rounded(arithmetic.scaled(v, self.spec.x_scale), inputs.x.dtype)
        if inputs.residual is not None:
            v = v + reader.read("residual", 0, chunk)
        return arithmetic.rounded(v, outputs.new_residual.dtype) if self.spec.round_residual else v

    def _prenorm_dtype(self, inputs: ForwardInputs[Any]) -> Any:
        """The narrowest type that holds the value to normalise."""
        if inputs.residual is None:
            return inputs.x.dtype
        return element_type(self.spec.residual_dtype) if self.spec.round_residual else Float32

    def _parameter_row(self, extents: Extents, row: Row) -> Row:
        outer = row.index // (extents.shared * extents.inner) if self.rows.outer_rank else 0
        inner = row.index % extents.inner if self.rows.inner_rank else 0
        return Row(extents.parameter_row(outer, inner), row.live if self.rows.outer_rank else True)


def _centre(
    partition: ThreadPartition, row_sums: RowSums, v: Chunks, dtype: Any
) -> tuple[Chunks, Float32, Float32]:
    """The centred row, its mean and its sum of squares.

    A sum that rounds leaves the mean a few places off, which `rstd` would magnify in a nearly constant row.
    Such a row of 16-bit values adds up exactly: in float32 or, if it is very wide, with its warps' sums in
    float64. For float32 values, the second reduction also sums the deviations, and their mean corrects it.
    """
    width, chunks = partition.tiling.width, partition.chunks
    partial = add_all(map(v, chunks))
    if dtype is Float32 or width <= _EXACT_TERMS[dtype]:
        mean = row_sums(0, partial)[0] / Float32(width)
    else:
        mean = Float32(row_sums(0, partial, dtype=Float64)[0] * Float64(1 / width))
    deviation = functools.partial(_less, partition, v, mean)
    if dtype is not Float32:
        return deviation, mean, row_sums(1, add_all(d * d for d in map(deviation, chunks)))[0]

    excess = squares = None
    for d in map(deviation, chunks):
        excess, squares = (d, d * d) if excess is None else (excess + d, squares + d * d)
    total, squares = row_sums(1, excess, squares)
    correction = arithmetic.divided(total, width)
    squares = cute.arch.fmax(squares - correction * total, Float32(0), nan=True)
    return lambda chunk: deviation(chunk) - correction, mean + correction, squares


def _less(partition: ThreadPartition, v: Chunks, mean: Float32, chunk: int) -> Vector:
    """Zeros past the row's end stay zero."""
    return v(chunk) - control.select(partition.inside(chunk), mean, Float32(0))


@cute.kernel
def _kernel(
    forward: cutlass.Constexpr, inputs: Any, outputs: Any, extents: Any, count: Uint32, sequence: Any
) -> None:
    forward.run(inputs, outputs, extents, count, sequence)
