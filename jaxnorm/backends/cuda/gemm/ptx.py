"""Inline PTX for plain Python functions that run while CuTeDSL traces a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import arith, llvm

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
    types = [kind.mlir_type for kind in results]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        packed,
        [arg.ir_value() for arg in args],
        f"{{ {text} }}",
        ",".join(constraints + ["~{memory}"] * volatile),
        has_side_effects=volatile,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]
    return [kind(value) for kind in results]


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
    quotient = Int32(arith.divui(Int32(dividend).ir_value(), Int32(divisor).ir_value()))
    return quotient, dividend - quotient * divisor
