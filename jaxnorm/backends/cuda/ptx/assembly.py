"""Emits PTX on scalars in registers, and moves scalars between the lanes of a warp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from jaxnorm.backends.cuda import cutedsl
from jaxnorm.backends.cuda.control import select

Scalar = Any  # one of the four types below, in a register
_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l", Boolean: "b"}


def pure(text: str, result: type, *args: Scalar) -> Scalar:
    """Instructions that compute `$0` from `$1`, `$2`, ... and do nothing else."""
    return _asm(text, [result], args, volatile=False)[0]


def effect(text: str, results: Sequence[type], *args: Scalar) -> list[Scalar]:
    """Instructions that touch memory or other lanes, and so must stay where they are."""
    return _asm(text, results, args, volatile=True)


def _asm(text: str, results: Sequence[Any], args: Sequence[Scalar], volatile: bool) -> list[Scalar]:
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[type(arg)] for arg in args]
    return cutedsl.inline_asm(
        f"{{ {text} }}", ",".join(constraints + ["~{memory}"] * volatile), results, args, volatile
    )


def operand_list(first: int, count: int) -> str:
    """`{$first, ...}`, as vector instructions take their registers."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def pinned(value: Int32) -> Int32:
    """The same in all lanes, and computed here: the compiler would put it off until its first use."""
    return shuffle("idx", value, 0)


def shuffle(mode: str, value: Scalar, lane: Scalar) -> Scalar:
    """The value of the lane at an index (`idx`), or at an exclusive-or distance (`bfly`)."""
    if isinstance(value, Boolean):
        return shuffle(mode, select(value, Int32(1), Int32(0)), lane) != 0
    return effect(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", [type(value)], value, Int32(lane))[0]


def divide(dividend: Scalar, divisor: Scalar) -> tuple[Scalar, Scalar]:
    """Quotient and remainder of non-negative integers, without the sign handling of `//`."""
    quotient = cutedsl.unsigned_quotient(dividend, divisor)
    return quotient, dividend - quotient * divisor
