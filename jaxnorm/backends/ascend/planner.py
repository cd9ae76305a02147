"""Fits a kernel's buffers into a vector core's unified buffer (UB)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from jaxnorm.errors import Unsupported

LANES = 64  # float32 values in a vector register
UB_BUDGET = 240 * 1024  # of 248 KB; the rest is left to the compiler

_BLOCK_BYTES = 32  # every UB buffer starts on such a block
_ROWS = (4, 3, 2, 1)
_ROWS_IF_NARROW = (64, 32, 16, 8)  # four narrow rows would make a tiny DMA transfer
_NARROW_TILE = 8192  # elements


class Role(Enum):
    INPUT = auto()  # the tile's rows of an operand, once for each pipeline stage
    OUTPUT = auto()  # likewise of a result
    SCRATCH = auto()  # the tile's rows of an intermediate value, shared by all stages
    PARAMETER = auto()  # one row of an operand, copied in before the first tile
    RESIDENT = auto()  # one row prepared from a parameter, if the tiling has room for it
    PARTIAL = auto()  # one row of sums over this core's tiles, copied out after the last
    PADDING = auto()  # one row of zeros, copied out to where a result's layout has no row


@dataclass(frozen=True)
class UbTiling:
    rows: int  # in a tile
    stages: int  # tiles in flight: with three, copying in, computing and copying out all overlap
    resident: bool


@dataclass(frozen=True)
class UbBuffer:
    """A UB buffer. Unless it is scratch, resident or padding, it mirrors the global array of its name."""

    name: str
    dtype: np.dtype
    columns: int
    role: Role
    per_row_scalar: bool = False  # a row statistic, which is not padded to whole registers

    def shape(self, tiling: UbTiling) -> tuple[int, int]:
        """Of one version."""
        if self.per_row_scalar:
            return round_up(tiling.rows, _BLOCK_BYTES // self.dtype.itemsize), 1
        per_tile = self.role in (Role.INPUT, Role.OUTPUT, Role.SCRATCH)
        return tiling.rows if per_tile else 1, round_up(self.columns, LANES)

    def versions(self, tiling: UbTiling) -> int:
        if self.role is Role.RESIDENT:
            return int(tiling.resident)
        return tiling.stages if self.role in (Role.INPUT, Role.OUTPUT) else 1


def ub_bytes(buffers: Sequence[UbBuffer], tiling: UbTiling) -> int:
    return sum(math.prod(b.shape(tiling)) * b.dtype.itemsize * b.versions(tiling) for b in buffers)


def choose_tiling(buffers: Sequence[UbBuffer]) -> UbTiling:
    """The most preferred tiling that fits. Raises `Unsupported` if none does."""
    width = max(buffer.columns for buffer in buffers)
    for tiling in _by_preference(width):
        if (needed := ub_bytes(buffers, tiling)) <= UB_BUDGET:
            return tiling
    raise Unsupported(
        f"one row of {width} needs {needed} bytes of the unified buffer, but a core has only {UB_BUDGET}"
    )


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _by_preference(width: int) -> Iterator[UbTiling]:
    """Overlap of copies with arithmetic comes first, then rows, then a third stage, then residency."""
    row_counts = (*(rows for rows in _ROWS_IF_NARROW if rows * width <= _NARROW_TILE), *_ROWS)
    for stage_counts in ((3, 2), (1,)):
        for rows in row_counts:
            for stages in stage_counts:
                yield UbTiling(rows, stages, resident=True)
                yield UbTiling(rows, stages, resident=False)
