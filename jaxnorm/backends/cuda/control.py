"""Run-time control flow, for kernels written as plain Python.

Python runs while CuTeDSL traces a kernel, so its loops unroll and its `if`s pick code. What is to be
decided on the GPU goes through these functions.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

Predicate = Any  # a run-time Boolean, or True where it is known to hold


def both(a: Predicate, b: Predicate) -> Predicate:
    return b if a is True else a if b is True else a & b


def select(condition: Predicate, if_true: Any, if_false: Any) -> Any:
    return if_true if condition is True else type(if_true)(cutlass.select_(condition, if_true, if_false))


@cute.jit
def when(condition: Boolean, body: cutlass.Constexpr[Callable[[], None]]) -> None:
    if condition:
        body()


@cute.jit
def either(
    condition: Boolean,
    if_true: cutlass.Constexpr[Callable[[], None]],
    if_false: cutlass.Constexpr[Callable[[], None]],
) -> None:
    if condition:
        if_true()
    else:
        if_false()


@cute.jit
def loop(start: Int32, stop: Int32, step: Int32, body: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
    """A loop that is not unrolled, and carries no values from one round to the next."""
    for index in cutlass.range(start, stop, step, unroll=1):
        body(index)


def repeat(count: Int32, body: Callable[[Int32], None]) -> None:
    loop(0, count, 1, body)


@cute.jit
def total(
    stop: Int32, step: cutlass.Constexpr[int], term: cutlass.Constexpr[Callable[[Int32], Int32]]
) -> Int32:
    """The sum of `term(index)` over `range(0, stop, step)`."""
    so_far = Int32(0)
    for index in cutlass.range(0, stop, step, unroll=1):
        so_far += term(index)
    return so_far


@cute.jit
def loop_while_below(
    start: Int32,
    step: cutlass.Constexpr[int],
    fetch: cutlass.Constexpr[Callable[[Int32], Int32]],
    limit: Int32,
    body: cutlass.Constexpr[Callable[[Int32, Int32], None]],
) -> Int32:
    """Calls `body(index, fetch(index))` until a fetched value reaches `limit`. Returns that index."""
    index = start
    value = fetch(index)
    while value < limit:
        body(index, value)
        index += step
        value = fetch(index)
    return index
