"""The small typed program that a GEMM kernel runs on its accumulator.

Every value of a program is a matrix of the accumulator's shape that is constant along some bits of
the row and column index. The maximum of each group of 128 columns ignores the low seven column
bits, a bias ignores every row bit, and the even columns ignore column bit 0. Seen so, reshapes and
broadcasts cost nothing, and a program does not depend on M or N.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxnorm.spec.cast import TILE, CastSpec

HALF_TYPES = ("bfloat16", "float16")


class Bits(NamedTuple):
    """A position in the accumulator, or a mask of positions' bits. A mask of -1 has every bit.

    Where a program splits the columns into two halves, `half` tells which and `cols` counts within it.
    """

    rows: int = 0
    half: int = 0
    cols: int = 0

    def __or__(self, other: Bits) -> Bits:
        return Bits(self.rows | other.rows, self.half | other.half, self.cols | other.cols)

    def __and__(self, other: Bits) -> Bits:
        return Bits(self.rows & other.rows, self.half & other.half, self.cols & other.cols)

    def __invert__(self) -> Bits:
        return Bits(~self.rows, ~self.half, ~self.cols)

    def __bool__(self) -> bool:
        return any(self)

    def singles(self) -> Iterator[Bits]:
        """Each bit of a finite mask on its own."""
        for axis, mask in zip(self._fields, self, strict=True):
            yield from (Bits(**{axis: 1 << i}) for i in range(mask.bit_length()) if mask >> i & 1)


class Step(NamedTuple):
    """One operation. Values are float32, int32, uint32 or bool; narrower types are widened.

    | op | meaning | detail |
    | --- | --- | --- |
    | `acc` | the accumulator | |
    | `constant` | | its 32 bits |
    | `load` | a captured array | its index in `Program.operands` |
    | `reduce` | combine over some bits | (the pointwise op that combines, the bits) |
    | `pick` | the value where one bit is clear or set | (the bit, whether it is set) |
    | `join` | the first argument where a bit is clear, else the second | the bit |
    | `convert` | change type | the dtype, which may be a narrower integer |
    | `narrow` | round to a narrower type | the dtype |
    | `saturate` | the same, clamping to the finite range | the dtype |
    | `to_exponent`, `from_exponent` | between a `float8_e8m0fnu` value and its byte | |
    | `mul` | a product | `"rounded"` if no sum may use its unrounded bits |
    | `fast_tanh` | `tanh` to a relative error of 2^-11 | |
    | `inline_ptx` | | (the user's instructions, the dtypes of their result and arguments) |
    | any other | the pointwise JAX primitive of that name | |
    """

    op: str
    dtype: str
    args: tuple[int, ...]
    varies: Bits
    detail: Any = None


class Matrix(NamedTuple):
    """An array in memory, of shape (batch, rows, halves, columns), indexed by the bits in `varies` alone.

    An operand may be a table with any number of rows. Its `index_operand` then holds the row to read.
    A result with a `cast` is not stored itself. Its `Casts` are, each with a leading batch of one.
    """

    dtype: str
    varies: Bits
    index_operand: int | None = None
    cast: CastSpec | None = None


@dataclass(frozen=True)
class Program:
    """Steps in order of evaluation; `results[i]` is stored from the step numbered `stored[i]`.

    Storing rounds to the result's dtype. `product_dtype` is a 16-bit type if the epilogue rounds the product
    to it before anything else, so that an unfused GEMM could store it in that type. `must_round`
    tells that XLA would have to keep a rounding, which cuBLAS's epilogues cannot. No kernel reads these two.
    """

    steps: tuple[Step, ...]
    operands: tuple[Matrix, ...]
    results: tuple[Matrix, ...]
    stored: tuple[int, ...]
    halves: int = 1
    product_dtype: str = "float32"
    must_round: bool = False

    @property
    def crossed(self) -> Bits:
        """The bits across which values are exchanged. They must lie inside one tile."""
        bits = Bits()
        for step in self.steps:
            if step.op == "reduce":
                bits |= step.detail[1]
            elif step.op == "pick":
                bits |= step.detail[0]
            elif step.op == "join":
                bits |= step.detail
        return bits

    @property
    def joined(self) -> Bits:
        """The bits along which pieces are concatenated."""
        return functools.reduce(
            Bits.__or__, (step.detail for step in self.steps if step.op == "join"), Bits()
        )

    @property
    def casts(self) -> dict[int, CastSpec]:
        """Those of the results that have one."""
        return {i: matrix.cast for i, matrix in enumerate(self.results) if matrix.cast}

    @property
    def row_period(self) -> int:
        """The rows may be cut at any multiple of this without changing what the program computes."""
        return max(TILE if self.casts else 1, *(period(step.varies.rows) for step in self.steps))

    @property
    def col_period(self) -> int:
        """The same for the columns."""
        return max(TILE if self.casts else 1, *(period(step.varies.cols) for step in self.steps))


def period(mask: int) -> int:
    """From this bit upwards, a mask has either every bit or none."""
    return 1 << (mask if mask >= 0 else ~mask).bit_length()


def compress(index: Any, mask: int) -> Any:
    """Gather the bits of `index` that `mask` has: where a `Matrix` keeps that row or column.

    `index` is an int, an integer array or an integer of the kernel's.
    """
    packed, width = index * 0, 0
    while mask:
        start = (mask & -mask).bit_length() - 1
        run = mask >> start
        if run == -1:
            return packed | (index >> start << width)
        length = (~run & (run + 1)).bit_length() - 1
        packed = packed | ((index >> start & (1 << length) - 1) << width)
        width += length
        mask = mask >> start + length << start + length
    return packed
