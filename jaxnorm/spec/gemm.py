"""A GEMM with an epilogue, as a kernel sees it."""

from dataclasses import dataclass

from jaxnorm.spec.program import Program


@dataclass(frozen=True)
class GemmCall:
    """`batch` products of (rows, k) by (k, halves, cols), or (halves, cols, k) if transposed.

    With several `devices`, XLA may run any part of the batch on each.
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
