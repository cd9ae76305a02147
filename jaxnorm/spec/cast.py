"""How FP8 training casts an array to a GEMM's factor, in one orientation or in both."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxnorm.spec.fp8 import VALUES_DTYPE, Fp8

TILE = 128  # A square of this side holds whole groups and blocks in both orientations.

# Scales are powers of two. They need no division, and a value times its scale is exact in bfloat16.
GROUPS = Fp8(scale_format="pow2")
BLOCKS = Fp8(scale_format="pow2", block_rows=TILE)


class Casts(NamedTuple):
    """Each is a pair of values and scales, or None. Zeros pad the values' last axis to whole groups."""

    plain: Any  # (*rows, columns) with `GROUPS`. With `BLOCKS`, all the rows are one axis.
    transposed: Any  # (columns, all the rows)


@dataclass(frozen=True)
class CastSpec:
    """Each orientation is `GROUPS`, `BLOCKS` or None."""

    plain: Fp8 | None
    transposed: Fp8 | None
    dtype: str  # a wider array is first rounded to this

    def __post_init__(self) -> None:
        if not (self.plain or self.transposed) or {self.plain, self.transposed} - {GROUPS, BLOCKS, None}:
            raise ValueError(f"A cast needs GROUPS or BLOCKS, got {self.plain} and {self.transposed}.")

    @property
    def spans_rows(self) -> bool:
        """Whether any scale belongs to more than one row."""
        return (self.plain, self.transposed) != (GROUPS, None)

    @property
    def spec(self) -> "CastSpec":
        """These fields alone, without those of an op that has them."""
        return CastSpec(self.plain, self.transposed, self.dtype)

    def why_no_rounding(self, dtype: Any) -> str | None:
        """Kernels hold an array of this dtype in 16 bits while they cast it."""
        if self.dtype in ("bfloat16", "float16") and str(dtype) in (self.dtype, "float32"):
            return None
        return f"the kernel casts a 16-bit float, or rounds float32 to one; got {dtype} as {self.dtype}"

    def types(self, rows: int, cols: int) -> Casts:
        """Those of a matrix's results."""

        def pair(spec: Fp8, lines: int, length: int) -> tuple[jax.ShapeDtypeStruct, ...]:
            shape = lines, length + -length % TILE
            scales = jax.ShapeDtypeStruct(spec.scales_shape(shape), spec.scales_dtype)
            return jax.ShapeDtypeStruct(shape, VALUES_DTYPE), scales

        return Casts(
            self.plain and pair(self.plain, rows, cols), self.transposed and pair(self.transposed, cols, rows)
        )
