"""The list that `explain` returns, and the report that it prints."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_LINES_PER_REASON, _KERNEL_LINES = 4, 24
_KINDS = {"norm": "norm", "cross_entropy": "loss", "gemm": "GEMM", "dot": "GEMM"}  # by a part of the name


class _Fields(NamedTuple):
    operation: str  # such as "rms_norm" or "layer_norm_backward"
    shape: tuple[Any, ...]  # of the first operand
    dtype: np.dtype
    backend: str
    reason: str


class Call(_Fields):
    """One entry of an explanation. It unpacks into the five fields, and has two more attributes."""

    sizes: str = ""  # those that `shape` does not show, such as "N = 4096, K = 1024"
    source: str = ""  # the user's file, line and function

    def __str__(self) -> str:
        return f"{_what(self)}: {self.backend} ({self.reason})" + (self.source and f" at {self.source}")


class Explanation(list[Call]):
    """The calls in program order. It prints as a report, and `print(*calls, sep="\\n")` prints each one."""

    def __repr__(self) -> str:
        if not self:
            return "no jaxnorm calls"
        groups = defaultdict(list)
        for call in self:
            groups[call.backend, call.reason].append(call)
        lines = [_summary(self)]
        for (backend, reason), calls in sorted(
            groups.items(), key=lambda g: (_is_fused(g[1][0]), -_work(g[1]))
        ):
            is_fused = _is_fused(calls[0])
            lines += ["", f"On {backend} ({reason}):" if is_fused else f"Left to XLA ({reason}):"]
            lines += _listing(calls, _KERNEL_LINES if is_fused else _LINES_PER_REASON)
        return "\n".join(lines)


def _summary(calls: Sequence[Call]) -> str:
    def kind(call: Call) -> str:
        return next((name for part, name in _KINDS.items() if part in call.operation), "other")

    totals, fused = Counter(map(kind, calls)), Counter(kind(call) for call in calls if _is_fused(call))
    counts = ", ".join(f"{name} {fused[name]} of {total}" for name, total in totals.items())
    return f"Kernels run {fused.total()} of {len(calls)} calls: {counts}."


def _listing(calls: Sequence[Call], limit: int) -> Iterator[str]:
    """Calls that repeat share a line, and the largest work comes first."""
    repeats = defaultdict(list)
    for call in calls:
        source = call.source.removeprefix(os.path.join(os.getcwd(), ""))
        repeats[_what(call) + (source and f" at {source}")].append(call)
    ordered = sorted(repeats.items(), key=lambda item: -_work(item[1]))
    yield from (f"{len(same):5} x {line}" for line, same in ordered[:limit])
    if rest := sum(len(same) for _, same in ordered[limit:]):
        yield f"{rest:5} x smaller ones"


def _what(call: Call) -> str:
    return f"{call.operation} of {call.dtype}{list(call.shape)}" + (call.sizes and f", {call.sizes}")


def _is_fused(call: Call) -> bool:
    return call.backend != "reference"


def _work(calls: Sequence[Call]) -> int:
    """The elements of the first operands, times the columns of any product. It only orders the report."""

    def of_one(call: Call) -> int:
        columns = re.findall(r"\b[NV] = (\d+)", call.sizes)
        return math.prod(extent for extent in (*call.shape, *map(int, columns)) if isinstance(extent, int))

    return sum(map(of_one, calls))
