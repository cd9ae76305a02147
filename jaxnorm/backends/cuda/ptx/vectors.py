"""Vectors in registers, and the predicated instructions that load and store them."""

from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int16, Int32, Int64

from jaxnorm.backends.cuda.control import Predicate, select

Vector: TypeAlias = cute.TensorSSA  # float32 values in registers


def vector_of(values: list[Float32]) -> Vector:
    registers = cute.make_rmem_tensor(len(values), Float32)
    for index, value in enumerate(values):
        registers[index] = value
    return registers.load()


def elements_of(values: Vector) -> list[Float32]:
    return [values[index] for index in range(cute.size(values.shape))]


class Packed:
    """A vector in registers, in the dtype that memory holds it in."""

    def __init__(self, dtype: Any, length: int) -> None:
        self.bytes = length * dtype.width // 8
        self._word = Int32 if self.bytes >= 4 else Int16
        self._words = cute.make_rmem_tensor(max(1, self.bytes // 4), self._word)
        self._values = cute.make_tensor(cute.recast_ptr(self._words.iterator, dtype=dtype), length)

    @classmethod
    def of(cls, values: Vector, dtype: Any) -> "Packed":
        packed = cls(dtype, cute.size(values.shape))
        packed._values.store(values.to(dtype))
        return packed

    def unpack(self) -> Vector:
        if self._values.element_type is not BFloat16 or self.bytes < 4:
            return self._values.load().to(Float32)
        # One instruction an element, where the generic conversion takes one and a half. Being opaque, it
        # also stays where it is written, so values that are unpacked twice wait packed in between.
        code = "shl.b32 {$w0}, {$r0}, 16; and.b32 {$w1}, {$r0}, 0xffff0000;"
        words = (self._words[index] for index in range(self.bytes // 4))
        pairs = [
            cute.arch.inline_ptx(code, write_only_types=[Int32, Int32], read_only_args=[w]) for w in words
        ]
        return vector_of([half.bitcast(Float32) for pair in pairs for half in pair])

    def load(self, space: str, address: Any, live: Predicate = True) -> "Packed":
        """Reads zeros where not `live`."""
        for piece, words in enumerate(self._pieces()):
            names = [f"{{$w{index}}}" for index in range(len(words))]
            code = f"ld.{space}{self._shape(names)}, [{{$r0}}];"
            if live is not True:
                zeros = "".join(f"mov.b{self._word.width} {name}, 0; " for name in names)
                code = zeros + _guarded(code, "{$r1}")
            operands = [address + piece * 16] + ([] if live is True else [Int32(live)])
            loaded = cute.arch.inline_ptx(
                code, write_only_types=[self._word] * len(words), read_only_args=operands
            )
            for index, word in zip(words, loaded if len(words) > 1 else [loaded], strict=True):
                self._words[index] = word
        return self

    def store(self, space: str, address: Any, live: Predicate = True) -> None:
        for piece, words in enumerate(self._pieces()):
            operation, operands = self._shape([f"{{$r{1 + i}}}" for i in range(len(words))]).split(" ", 1)
            arguments = [address + piece * 16, *(self._words[index] for index in words)]
            _emit(f"st.{space}{operation} [{{$r0}}], {operands};", arguments, live)

    def _pieces(self) -> list[range]:
        words = cute.size(self._words)
        return [range(start, min(start + 4, words)) for start in range(0, words, 4)]

    def _shape(self, names: list[str]) -> str:
        kind = f".b{self._word.width}"
        return f"{kind} {names[0]}" if len(names) == 1 else f".v{len(names)}{kind} {{ {', '.join(names)} }}"


def store_bits(address: Int64, bits: Int32, size: int, live: Predicate) -> None:
    """Stores the low `size` bytes of `bits` to global memory."""
    _emit(f"st.global.b{8 * size} [{{$r0}}], {{$r1}};", [address, bits], live)


def copy_async(shared: Int32, source: Int64, size: int, live: Predicate, copies: Predicate = True) -> None:
    """Where `copies`, starts a copy of 4 to 32 bytes to shared memory: of zeros, where not `live`."""
    cache = "cg" if size == 16 else "ca"  # only 16-byte copies may bypass L1, and two of them share a sector
    piece = min(size, 16)
    code = f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {piece}{'' if live is True else ', {$r2}'};"
    bytes_read = [] if live is True else [select(live, Int32(piece), Int32(0))]
    for offset in range(0, size, piece):
        _emit(code, [shared + offset, source + offset, *bytes_read], copies)


def prefetch_line(address: Int64, live: Predicate) -> None:
    _emit("prefetch.global.L2 [{$r0}];", [address], live)


def _emit(code: str, arguments: list[Any], live: Predicate) -> None:
    if live is not True:
        code, arguments = _guarded(code, f"{{$r{len(arguments)}}}"), [*arguments, Int32(live)]
    cute.arch.inline_ptx(code, read_only_args=arguments)


def _guarded(code: str, flag: str) -> str:
    return f"{{ .reg .pred live; setp.ne.b32 live, {flag}, 0; @live {code} }}"
