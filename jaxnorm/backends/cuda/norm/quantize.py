"""The forward kernel's last step: FP8 values, and their scales in any layout."""

from functools import partial, reduce
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from jaxnorm.backends.cuda.norm import ptx
from jaxnorm.backends.cuda.norm.ptx import Predicate, Vector
from jaxnorm.backends.cuda.norm.reduce import across_lanes
from jaxnorm.backends.cuda.norm.tile import Row, Share
from jaxnorm.spec.fp8 import FP8_MAX, MIN_AMAX, Fp8

_max = partial(cute.arch.fmax, nan=True)


class Quantizer:
    """Quantises one row. A group is the same chunk's vectors in a run of neighbouring lanes."""

    def __init__(
        self, fp8: Fp8, share: Share, row: Row, values: cute.Pointer, scales: cute.Pointer, sequence: Uint32
    ) -> None:
        self._fp8, self._share, self._row, self._values = fp8, share, row, values
        self._groups = share.tiling.width // fp8.group_size
        self._scale_bytes = 1 if fp8.scale_format == "ue8m0" else 4
        self._word_bytes = self._scale_bytes * fp8.scales_per_word
        self._words = -(-self._groups // fp8.scales_per_word)
        if fp8.scale_layout == "row":
            first_word, self._word_stride = Int64(row.index) * self._words, Int64(1)
        else:
            padded = (sequence + (fp8.row_alignment - 1)) // fp8.row_alignment * fp8.row_alignment
            position = row.index % sequence
            first_word = Int64(row.index // sequence) * self._words * Int64(padded) + Int64(position)
            self._word_stride = Int64(padded)
            self._padding_rows = ptx.select(position == sequence - 1, padded - sequence, Uint32(0))
        self._first_scale = scales.toint() + first_word * self._word_bytes

    def store(self, chunk: int, y: Vector) -> None:
        largest = reduce(_max, (cute.math.absf(value) for value in ptx.elements_of(y)), Float32(MIN_AMAX))
        amax = across_lanes(largest, self._fp8.group_size // self._share.tiling.vector, _max)
        scale_bits, inverse = self._scale(amax)
        self._share.store(self._values, self._row, chunk, y * inverse)  # the conversion saturates
        self._store_scale(chunk, scale_bits, self._row.live)

    def store_padding(self) -> None:
        """Zeros for the groups that fill the last word, and for the rows after a sequence's last."""
        self._pad_groups(self._row.live, 0)
        if self._fp8.row_alignment == 1:
            return

        def pad_row(index: Int32) -> None:
            for chunk in self._share.chunks:
                self._store_scale(chunk, Int32(0), self._row.live, index + 1)
            self._pad_groups(self._row.live, index + 1)

        ptx.repeat(Int32(self._padding_rows), pad_row)

    def _scale(self, amax: Float32) -> tuple[Int32, Float32]:
        """The scale's stored bits, and what multiplies the values."""
        if self._fp8.scale_format == "float32":
            return (amax / Float32(FP8_MAX)).bitcast(Int32), Float32(FP8_MAX) / amax
        bits = (amax * Float32(1 / FP8_MAX)).bitcast(Int32)
        infinity = 0x7F800000
        bits = ptx.select(bits < infinity, (bits + 0x7FFFFF) & infinity, bits)
        inverse = cute.arch.rcp_approx(bits.bitcast(Float32))  # exact for a power of two
        return bits >> 23 if self._fp8.scale_format == "ue8m0" else bits, inverse

    def _store_scale(self, chunk: int, bits: Int32, live: Predicate, rows_on: Any = 0) -> None:
        share, size = self._share, self._fp8.group_size
        leads = ptx.both(share.column % size == 0, share.inside(chunk))
        group = share.column // size + chunk * share.tiling.chunk_width // size
        ptx.store_bits(self._address(group, rows_on), bits, self._scale_bytes, ptx.both(live, leads))

    def _pad_groups(self, live: Predicate, rows_on: Any) -> None:
        for group in range(self._groups, self._words * self._fp8.scales_per_word):
            ptx.store_bits(
                self._address(group, rows_on), Int32(0), 1, ptx.both(live, self._share.column == 0)
            )

    def _address(self, group: Any, rows_on: Any) -> Int64:
        word, byte = group // self._fp8.scales_per_word, group % self._fp8.scales_per_word
        return (
            self._first_scale + (Int64(word) * self._word_stride + rows_on) * self._word_bytes + Int64(byte)
        )
