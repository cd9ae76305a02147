"""A GEMM with an epilogue, as a kernel sees it."""

from dataclasses import dataclass

from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.program import Program

SCALE_BLOCK = 128  # FP8 factors have a scale for this much of K, and `b` for this much of N


@dataclass(frozen=True)
class GemmCall:
    """`batch` products of (rows, k) by (k, halves, cols), or (halves, cols, k) if transposed.

    With several `devices`, XLA may run any part of the batch on each. FP8 factors have `factor_specs`.
    With several `terms`, each has factors of its own, their products are added, and `k` is their total.
    """

    program: Program
    dtype: str
    transpose_b: bool
    batch: int
    rows: int
    cols: int
    k: int
    devices: int
    operand_shapes: tuple[tuple[int, ...], ...]
    result_shapes: tuple[tuple[int, ...], ...]
    factor_specs: tuple[Fp8, Fp8] | None = None
    terms: int = 1
    b_arrays: int = 1  # 2 if each half of `b` is an array of its own
