"""FP8 scales inside a kernel: their arithmetic, which docs/fp8.md defines, and their place in memory."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.ptx import assembly
from jaxnorm.spec.fp8 import FP8_MAX, NAN_BITS, Fp8


def inverse_scale(amax: Float32, spec: Fp8) -> Float32:
    """What a group's elements are multiplied by, before their conversion to FP8."""
    if spec.scale_format == "float32":
        return Float32(FP8_MAX) / amax
    return cute.arch.rcp_approx(_power_of_two_bits(amax).bitcast(Float32))  # exact for a power of two


def stored_scale(amax: Float32, spec: Fp8) -> Int32:
    """The bits of a group's scale, as memory holds them."""
    if spec.scale_format == "float32":
        return (amax / Float32(FP8_MAX)).bitcast(Int32)
    bits = _power_of_two_bits(amax)
    return bits >> 23 if spec.scale_format == "ue8m0" else bits


def float_bits(stored: Int32, spec: Fp8) -> Int32:
    """A stored scale as the bits of a float32."""
    if spec.scale_format != "ue8m0":
        return stored
    return control.select(stored < 255, stored << 23, Int32(NAN_BITS))


def _power_of_two_bits(amax: Float32) -> Int32:
    """The least power of two that is at least `amax / 448`. NaN and infinity stay as they are."""
    bits, infinity = (amax * Float32(1 / FP8_MAX)).bitcast(Int32), 0x7F800000
    return control.select(bits < infinity, (bits + 0x7FFFFF) & infinity, bits)


class ScaleArray:
    """One batch entry of scales of shape (batch, sequences, *layout). Offsets are in bytes.

    `rows` and `groups` are the extents of one sequence's scales, with the layout's padding.
    """

    def __init__(self, spec: Fp8, array: cute.Tensor, batch: Any) -> None:
        _, self.sequences, outer, inner = array.shape
        word_bytes, by_rows = spec.scales_dtype.itemsize, spec.scale_layout == "row"
        self.spec, self.scale_bytes = spec, word_bytes // spec.scales_per_word
        self.rows, self.groups = (outer, inner) if by_rows else (inner, outer * spec.scales_per_word)
        self._row_stride = inner * word_bytes if by_rows else word_bytes
        self._word_stride = word_bytes if by_rows else inner * word_bytes
        self._sequence_stride = outer * inner * word_bytes
        self._start = array.iterator.toint() + Int64(batch) * Int64(self.sequences * self._sequence_stride)

    def row_offset(self, sequence: Any, row: Any) -> Int32:
        return sequence * self._sequence_stride + row * self._row_stride

    def address(self, row_offset: Int32, group: Int32) -> Int64:
        word, byte = assembly.divide(group, self.spec.scales_per_word)
        return Int64(self._start + Int64(row_offset + word * self._word_stride + byte))
