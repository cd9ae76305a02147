"""A GEMM with an epilogue, as a kernel sees it."""

from dataclasses import dataclass

from jaxnorm.spec.epilogue.program import Program


@dataclass(frozen=True)
class GemmCall:
    """`batch` products of (rows, depth) by (depth, halves, cols), or (halves, cols, depth) if transposed.

    With several `devices`, XLA may run any part of the batch on each.
    """

    program: Program
    dtype: str
    transpose_b: bool
    batch: int
    rows: int
    cols: int
    depth: int
    devices: int
    operand_shapes: tuple[tuple[int, ...], ...]
    result_shapes: tuple[tuple[int, ...], ...]
