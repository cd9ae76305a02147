"""The small typed program that the row kernel runs on each row of its operands."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.program import Step


class RowType(NamedTuple):
    """One row of an array in memory."""

    dtype: str
    columns: int
    repeat: int = 1  # 2 if each column stands at two neighbouring positions, as an interleaved cosine does

    @property
    def span(self) -> int:
        return self.columns * self.repeat


class Store(NamedTuple):
    step: int
    type: RowType


@dataclass(frozen=True)
class RowProgram:
    """Steps in order of evaluation. It does not depend on the number of rows.

    A step has a value at each position along the row, or one for the whole row if `varies.cols` is 0.
    Beside the constants and pointwise steps of a GEMM's program, there are these:

    | op | its value at position `p` | detail |
    | --- | --- | --- |
    | `load` | an operand's | its index in `operands` |
    | `sum` | the sum of the argument over its positions | how many those are |
    | `shift` | the argument's at `p + offset` | the offset |
    | `concatenate` | that of the argument within which `p` lies | each argument's span |
    | `pick` | the argument's at the even or the odd position of the pair that holds `p` | 0 or 1 |
    | `join` | the first argument's if `p` is even, else the second's | |
    """

    steps: tuple[Step, ...]
    operands: tuple[RowType, ...]
    stores: tuple[Store, ...]  # written for each row
    column_sums: tuple[Store, ...]  # summed down the rows that share a parameter
    quantized: Store | None = None
    fp8: Fp8 | None = None

    @property
    def results(self) -> tuple[Store, ...]:
        return (*self.stores, *self.column_sums, *([self.quantized] if self.quantized else []))

    @functools.cached_property
    def rounds(self) -> list[int]:
        """For each step, how many reductions must finish, one after the other, before it is known."""
        rounds: list[int] = []
        for step in self.steps:
            rounds.append(max((rounds[arg] for arg in step.args), default=0) + (step.op == "sum"))
        return rounds

    def sums(self, round: int) -> list[int]:
        """The steps that share the reduction at the end of `round`."""
        return [n for n, step in enumerate(self.steps) if step.op == "sum" and self.rounds[n] == round + 1]

    @property
    def width(self) -> int:
        return max(self._spans, default=1)

    @property
    def granule(self) -> int | None:
        """Every cut of a row is at a multiple of this. None if the program cuts no row."""
        offsets = {step.detail for step in self.steps if step.op == "shift"}
        return math.gcd(*self._spans, *offsets) if offsets or len(self._spans) > 1 else None

    @property
    def has_pairs(self) -> bool:
        return any(step.op in ("pick", "join") for step in self.steps) or any(
            r.repeat > 1 for r in self._rows
        )

    @property
    def _rows(self) -> tuple[RowType, ...]:
        return (*self.operands, *(result.type for result in self.results))

    @property
    def _spans(self) -> set[int]:
        spans = {row.span for row in self._rows} - {1}
        for step in self.steps:
            spans.update({"sum": (step.detail,), "concatenate": step.detail}.get(step.op, ()))
        return spans
