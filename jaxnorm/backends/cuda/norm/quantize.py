"""The forward kernel's last step: FP8 values, and their scales in any layout."""

from functools import partial, reduce
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.norm import arithmetic
from jaxnorm.backends.cuda.norm.reduce import across_lanes
from jaxnorm.backends.cuda.norm.tile import Row, ThreadPartition
from jaxnorm.backends.cuda.ptx import vectors
from jaxnorm.backends.cuda.ptx.vectors import Vector
from jaxnorm.backends.cuda.scales import inverse_scale, stored_scale
from jaxnorm.spec.fp8 import Fp8

_max = partial(cute.arch.fmax, nan=True)


class Quantizer:
    """Quantises one row. A group is the vectors of one batch of chunks in a run of neighbouring lanes.

    A batch is a single chunk, unless chunks are narrower than a group.
    """

    def __init__(
        self,
        fp8: Fp8,
        partition: ThreadPartition,
        row: Row,
        values: cute.Pointer,
        scales: cute.Pointer,
        sequence: cute.FastDivmodDivisorV2,
    ) -> None:
        self._fp8, self._partition, self._row, self._values = fp8, partition, row, values
        self._batch_chunks = max(1, fp8.group_size // partition.tiling.chunk_width)
        self._batches = range(partition.tiling.chunks // self._batch_chunks)
        self._waiting: list[tuple[int, Vector]] = []
        self._lanes = fp8.group_size // (partition.tiling.vector * self._batch_chunks)
        self._lane = partition.thread % self._lanes
        self._kept = Float32(0)
        self._groups = partition.tiling.width // fp8.group_size
        self._scale_bytes = 1 if fp8.scale_format == "ue8m0" else 4
        self._word_bytes = self._scale_bytes * fp8.scales_per_word
        self._words = -(-self._groups // fp8.scales_per_word)
        if fp8.scale_layout == "row":
            first_word, self._word_stride = Int64(row.index) * self._words, Int64(1)
        else:
            length = Uint32(sequence.divisor)
            padded = arithmetic.ceil_div(length, fp8.row_alignment) * fp8.row_alignment
            batch, position = map(Uint32, divmod(Int32(row.index), sequence))
            self._word_stride = Int64(padded)
            first_word = Int64(batch) * self._word_stride * self._words + Int64(position)
            self._padding_rows = control.select(position == length - 1, padded - length, Uint32(0))
        self._first_scale = scales.toint() + first_word * self._word_bytes

    def store(self, chunk: int, y: Vector) -> None:
        """Call it for each chunk in order."""
        self._waiting.append((chunk, y))
        if len(self._waiting) < self._batch_chunks:
            return
        magnitudes = (
            cute.math.absf(value) for _, part in self._waiting for value in vectors.elements_of(part)
        )
        amax = across_lanes(reduce(_max, magnitudes, Float32(self._fp8.amax_floor)), self._lanes, _max)
        inverse = inverse_scale(amax, self._fp8)
        for own, part in self._waiting:
            self._partition.store(self._values, self._row, own, part * inverse)  # the conversion saturates
        self._waiting.clear()

        # A group's lanes take turns to keep its amax, so that one division and one store serve many batches.
        batch = chunk // self._batch_chunks
        turn = batch % self._lanes
        self._kept = control.select(self._lane == turn, amax, self._kept) if turn else amax
        if turn == self._lanes - 1 or batch == self._batches[-1]:
            self._store_scales(batch - turn, stored_scale(self._kept, self._fp8))

    def store_padding(self) -> None:
        """Zeros for the groups that fill the last word, and for the rows after a sequence's last."""

        def pad_row(index: Int32) -> None:
            for first_batch in self._batches[:: self._lanes]:
                self._store_scales(first_batch, Int32(0), index + 1)
            self._pad_groups(index + 1)

        self._pad_groups(0)
        if self._fp8.row_alignment > 1:
            control.repeat(Int32(self._padding_rows), pad_row)

    def _store_scales(self, first_batch: int, bits: Int32, rows_on: Any = 0) -> None:
        """Lane `i` of each group stores the scale of batch `first_batch + i`."""
        partition, size = self._partition, self._fp8.group_size
        groups_a_batch = partition.tiling.chunk_width * self._batch_chunks // size
        group = partition.column // size + (self._lane + first_batch) * groups_a_batch
        live = control.both(self._row.live, group < self._groups)
        vectors.store_bits(self._address(group, rows_on), bits, self._scale_bytes, live)

    def _pad_groups(self, rows_on: Any) -> None:
        for group in range(self._groups, self._words * self._fp8.scales_per_word):
            live = control.both(self._row.live, self._partition.column == 0)
            vectors.store_bits(self._address(group, rows_on), Int32(0), 1, live)

    def _address(self, group: Any, rows_on: Any) -> Int64:
        word, byte = group // self._fp8.scales_per_word, group % self._fp8.scales_per_word
        return (
            self._first_scale + (Int64(word) * self._word_stride + rows_on) * self._word_bytes + Int64(byte)
        )
