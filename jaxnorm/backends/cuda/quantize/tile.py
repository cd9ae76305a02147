"""How 256 threads cast a tile of 128 x 128 to FP8 in both orientations, for the cast kernel and for a GEMM.

The threads form a square of 16 x 16, and each holds a *patch* of 8 x 8 elements. A *line* is a row of a
result: a row of the tile for the plain one, and a column for the transposed one. Converting to FP8 packs any
two numbers, so a thread transposes its patch for free. It then swaps the patch with the thread that mirrors
it in the diagonal. In either orientation, 16 neighbouring threads then store a whole line of 128 bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.ptx import assembly, memory, pointwise
from jaxnorm.backends.cuda.scales import inverse_scale, stored_scale
from jaxnorm.spec.cast import BLOCKS, TILE, Casts, CastSpec
from jaxnorm.spec.fp8 import Fp8

PATCH, SIDE = 8, 16
THREADS = SIDE * SIDE
SLOT_BYTES = 16  # Threads pass one another four words at a time.

# Each row of threads has its own stretch of shared memory. That starts with four *boards* of one slot a
# thread, which first hold maxima and then patches. The inverse scales of 8 rows and of 8 columns follow.
_BOARD_BYTES = SIDE * SLOT_BYTES
_INVERSES = 4 * _BOARD_BYTES
STRETCH_BYTES = _INVERSES + 2 * PATCH * 4

Patch = Sequence[Sequence[Int32]]  # eight rows of four words, each a pair of 16-bit elements


class _Result:
    """A tile's part of one orientation. The tile may lie partly or wholly outside the arrays."""

    def __init__(self, fp8: Fp8, arrays: Sequence[cute.Tensor], tile_down: Int32, tile_across: Int32) -> None:
        self.fp8, (self._values, self._scales) = fp8, arrays
        self._tile_down, self._tile_across = tile_down, tile_across
        lines, self._length = self._values.shape[-2:]
        self._lines = control.select(tile_across * TILE < self._length, lines - tile_down * TILE, Int32(0))

    def store_values(self, down: Int32, across: Int32, patch: Sequence[Sequence[Int32]]) -> None:
        line, length = Int64(self._tile_down * TILE + down * PATCH), Int64(self._length)
        address = self._values.iterator.toint() + line * length + (self._tile_across * TILE + across * PATCH)
        remaining = self._lines - down * PATCH
        for i, words in enumerate(patch):
            memory.store_global(Int64(address + i * length), 0, PATCH, remaining > i, words)

    def store_scale(self, line: Int32, amax: Float32) -> None:
        row, stores = self._tile_down * TILE + line, line < self._lines
        if self.fp8 == BLOCKS:
            row, stores = self._tile_down, stores & (line == 0)
        offset = Int64(row) * Int64(self._scales.shape[-1]) + Int64(self._tile_across)
        address = Int64(self._scales.iterator.toint() + 4 * offset)
        memory.store_global(address, 0, 4, stores, [stored_scale(amax, self.fp8)])


class TileCaster:
    """One thread's part in casting tiles.

    The stretches start at `shared`, `pitch` bytes apart. That must be an odd number of slots, which keeps
    the accesses down a board free of bank conflicts. `meet` is a barrier for all the threads.

    A warp touches other warps' stretches only between the first barrier of a `run` and the last. So it may
    use its own two for anything else before and after.
    """

    def __init__(
        self, spec: CastSpec, thread: Int32, shared: Int32, pitch: int, meet: Callable[[], None]
    ) -> None:
        assert pitch >= STRETCH_BYTES and pitch % (2 * SLOT_BYTES) == SLOT_BYTES
        self._spec, self._thread, self._shared, self._pitch, self._meet = spec, thread, shared, pitch, meet
        self._down, self._across = assembly.divide(thread, SIDE)

    def run(self, patch: Patch, arrays: Casts, tile_m: Int32, tile_n: Int32) -> None:
        spec, down, across = self._spec, self._down, self._across
        plain = spec.plain and _Result(spec.plain, arrays.plain, tile_m, tile_n)
        transposed = spec.transposed and _Result(spec.transposed, arrays.transposed, tile_n, tile_m)
        sides = [(side, result) for side, result in enumerate((plain, transposed)) if result]

        of_columns = [self._largest(words) for words in zip(*patch, strict=True)]
        of_all_columns = self._of_all_columns(of_columns) if BLOCKS in (spec.plain, spec.transposed) else []
        for side, result in sides:
            maxima = of_all_columns if result.fp8 == BLOCKS else of_columns if side else self._of_rows(patch)
            memory.store_shared(self._slot(down, across, side), SLOT_BYTES, maxima)
        self._meet()
        for side, result in sides:
            control.when(self._thread >> 7 == side, functools.partial(self._find_scale, side, result))
        self._meet()

        elements = [[pointwise.unpack(spec.dtype, [w], i) for w in row for i in (0, 1)] for row in patch]
        if plain:
            plain.store_values(down, across, self._converted(elements, down, 0))
        if transposed:
            lines = self._converted(list(zip(*elements, strict=True)), across, 1)
            for board in range(PATCH // 2):
                words = [*lines[2 * board], *lines[2 * board + 1]]
                memory.store_shared(self._slot(across, down, board), SLOT_BYTES, words)
        self._meet()
        if transposed:
            slots = (memory.load_shared(self._slot(down, across, b), SLOT_BYTES) for b in range(PATCH // 2))
            transposed.store_values(down, across, [line for slot in slots for line in (slot[:2], slot[2:])])

    def _of_rows(self, patch: Patch) -> list[Int32]:
        """The maxima of the patch's rows, in pairs."""
        rows = list(map(self._largest, patch))
        return [self._folded(upper, lower) for upper, lower in zip(rows[::2], rows[1::2], strict=True)]

    def _of_all_columns(self, of_columns: Sequence[Int32]) -> list[Int32]:
        """The maximum of this row of threads, in place of that of each column."""
        largest = self._largest(of_columns)
        largest = self._folded(largest, largest)
        for distance in (1, 2, 4, 8):
            largest = self._largest([largest, assembly.shuffle("bfly", largest, distance)])
        return [largest] * len(of_columns)

    def _find_scale(self, side: int, result: _Result) -> None:
        """For one line, from the maxima of its 16 patches. Every line of a block finds the same."""
        line = self._thread & (TILE - 1)
        own, place = assembly.divide(line, PATCH)
        runs_down = side or result.fp8 == BLOCKS
        slots = (self._slot(i, own, side) if runs_down else self._slot(own, i, side) for i in range(SIDE))
        largest = self._largest([memory.load_shared(slot + 2 * place, 2)[0] for slot in slots])
        magnitude = cute.math.absf(pointwise.unpack(self._spec.dtype, [largest], 0))
        amax = cute.arch.fmax(magnitude, Float32(result.fp8.amax_floor), nan=True)
        memory.store_shared(self._inverses(own, side) + 4 * place, 4, [inverse_scale(amax, result.fp8)])
        result.store_scale(line, amax)

    def _converted(self, lines: Sequence[Sequence[Float32]], own: Int32, side: int) -> list[list[Int32]]:
        """Each of a patch's lines as two words of FP8. They are the tile's lines from `8 * own` on."""
        address = self._inverses(own, side)
        inverses = [
            v for at in (0, SLOT_BYTES) for v in memory.load_shared(address + at, SLOT_BYTES, Float32)
        ]
        return [
            [_packed([value * inverse for value in four]) for four in (line[:4], line[4:])]
            for line, inverse in zip(lines, inverses, strict=True)
        ]

    def _largest(self, words: Sequence[Int32]) -> Int32:
        """In each half, the largest magnitude with any sign, or else NaN."""
        text = f"max.NaN.xorsign.abs.{pointwise.PTX_TYPES[f'{self._spec.dtype}x2']} $0, $1, $2;"
        if len(words) == 1:
            return words[0]
        return assembly.pure(text, Int32, self._largest(words[::2]), self._largest(words[1::2]))

    def _folded(self, first: Int32, second: Int32) -> Int32:
        """The larger half of each of two words."""
        picks = (f"prmt.b32 $0, $1, $2, {halves};" for halves in ("0x5410", "0x7632"))
        return self._largest([assembly.pure(text, Int32, first, second) for text in picks])

    def _slot(self, down: Any, across: Any, board: int) -> Int32:
        return self._shared + down * self._pitch + across * SLOT_BYTES + board * _BOARD_BYTES

    def _inverses(self, own: Int32, side: int) -> Int32:
        return self._shared + own * self._pitch + (_INVERSES + side * PATCH * 4)


def _packed(four: Sequence[Float32]) -> Int32:
    """The conversion saturates, and keeps NaN."""
    text = (
        ".reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high};"
    )
    return assembly.pure(text, Int32, *four)
