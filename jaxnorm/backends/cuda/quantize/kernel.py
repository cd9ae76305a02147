"""Quantises a matrix to FP8 in one pass. A thread block reads one tile into registers and writes it once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.ptx import assembly, memory, vectors
from jaxnorm.backends.cuda.scales import ScaleArray, inverse_scale, stored_scale
from jaxnorm.spec.fp8 import Fp8

_VECTOR = 16  # the neighbouring elements of a row that one thread holds, and stores at once
_max = partial(cute.arch.fmax, nan=True)


@dataclass(frozen=True)
class QuantizeKernel:
    """From `x` (batch, sequences, S, N) to values of that shape and scales (batch, sequences, *layout).

    Where rows share their scales, `tile_rows` must be `spec.block_rows`.
    """

    spec: Fp8
    tile_rows: int
    tile_cols: int
    threads: int
    pdl: bool

    @cute.jit
    def __call__(self, stream: Any, operands: Sequence[cute.Tensor], results: Sequence[cute.Tensor]) -> None:
        x, scales = operands[0], ScaleArray(self.spec, results[1], 0)
        # The tiles cover the padding of the scales too, which they fill with zeros.
        down = cute.ceil_div(scales.rows, self.tile_rows // self.spec.block_rows)
        across = cute.ceil_div(scales.groups, self.tile_cols // self.spec.group_size)
        _kernel.set_name_prefix("jaxnorm_quantize", remove_cutlass_symbol=True, keep_mangled_name=False)
        _kernel(self, x, results[0], results[1], down, across).launch(
            grid=[x.shape[0] * x.shape[1] * down * across, 1, 1],
            block=[self.threads, 1, 1],
            stream=stream,
            use_pdl=self.pdl,
        )


@cute.kernel
def _kernel(
    kernel: cutlass.Constexpr,
    x: cute.Tensor,
    values: cute.Tensor,
    scales: cute.Tensor,
    down: Int32,
    across: Int32,
) -> None:
    _Thread(kernel, x, values, scales, down, across).run()


class _Thread:
    """A thread holds the same few columns of several rows of its block's tile."""

    def __init__(
        self,
        kernel: QuantizeKernel,
        x: cute.Tensor,
        values: cute.Tensor,
        scales: cute.Tensor,
        down: Int32,
        across: Int32,
    ) -> None:
        self._kernel, self._spec, self._x, self._values = kernel, kernel.spec, x, values
        _, sequences, self._length, self._width = x.shape
        rest, tile_n = assembly.divide(cute.arch.block_idx()[0], across)
        matrix, self._tile_m = assembly.divide(rest, down)
        batch, self._sequence = assembly.divide(matrix, sequences)
        self._scales = ScaleArray(kernel.spec, scales, batch)
        self._first_row = Int64(matrix) * Int64(self._length)

        threads_across = kernel.tile_cols // _VECTOR
        self._threads_down = kernel.threads // threads_across
        self._down, self._across = assembly.divide(cute.arch.thread_idx()[0], threads_across)
        top = self._tile_m * kernel.tile_rows + self._down
        self._rows = [top + row for row in range(0, kernel.tile_rows, self._threads_down)]
        self._col = tile_n * kernel.tile_cols + self._across * _VECTOR
        self._group_lanes = kernel.spec.group_size // _VECTOR

    def run(self) -> None:
        if self._kernel.pdl:
            cute.arch.griddepcontrol_wait()
        held = [self._load(row) for row in self._rows]
        if self._kernel.pdl:
            cute.arch.griddepcontrol_launch_dependents()
        if self._spec.block_rows == 1:
            for row, vector in zip(self._rows, held, strict=True):
                amax = self._across_group(self._largest(vector))
                self._store_values(row, vector, inverse_scale(amax, self._spec))
                self._store_scale(row, amax)
        else:
            amax = self._across_rows(self._across_group(reduce(_max, map(self._largest, held))))
            inverse = inverse_scale(amax, self._spec)
            for row, vector in zip(self._rows, held, strict=True):
                self._store_values(row, vector, inverse)
            control.when(self._down == 0, lambda: self._store_scale(self._tile_m, amax))

    def _across_group(self, value: Float32) -> Float32:
        for bit in range(self._group_lanes.bit_length() - 1):
            value = _max(value, assembly.shuffle("bfly", value, 1 << bit))
        return value

    def _across_rows(self, value: Float32) -> Float32:
        """The maximum over the threads above and below this one, which meet in shared memory."""
        size = 4 * self._kernel.threads // self._group_lanes
        row_bytes = size // self._threads_down
        group, lane = assembly.divide(self._across, self._group_lanes)
        column = Int32(SmemAllocator().allocate(size, byte_alignment=4).toint()) + 4 * group
        memory.store_shared(column + self._down * row_bytes, 4, [value], lane == 0)
        cute.arch.barrier()
        return reduce(
            _max, (memory.load_shared(column + at, 4, Float32)[0] for at in range(0, size, row_bytes))
        )

    def _load(self, row: Int32) -> vectors.Packed:
        """Zeros outside the matrix."""
        return vectors.Packed(self._x.element_type, _VECTOR).load("global", *self._locate(self._x, row))

    def _store_values(self, row: Int32, vector: vectors.Packed, inverse: Float32) -> None:
        values = vectors.Packed.of(vector.unpack() * inverse, self._values.element_type)  # this saturates
        values.store("global", *self._locate(self._values, row))

    def _store_scale(self, row: Int32, amax: Float32) -> None:
        """A group's first lane stores the scale in that row of the scales, or zero in their padding."""
        scales, (group, place) = self._scales, assembly.divide(self._col, self._spec.group_size)
        is_real = (row * self._spec.block_rows < self._length) & (self._col < self._width)
        bits = control.select(is_real, stored_scale(amax, self._spec), Int32(0))
        address = scales.address(scales.row_offset(self._sequence, row), group)
        stores = (place == 0) & (row < scales.rows) & (group < scales.groups)
        vectors.store_bits(address, bits, scales.scale_bytes, stores)

    def _locate(self, array: cute.Tensor, row: Int32) -> tuple[Int64, control.Predicate]:
        """The address of this thread's elements of a row, and whether they exist."""
        offset = (self._first_row + Int64(row)) * Int64(self._width) + Int64(self._col)
        address = array.iterator.toint() + offset * (array.element_type.width // 8)
        return address, (row < self._length) & (self._col < self._width)

    def _largest(self, vector: vectors.Packed) -> Float32:
        magnitudes = map(cute.math.absf, vectors.elements_of(vector.unpack()))
        return reduce(_max, magnitudes, Float32(self._spec.amax_floor))
