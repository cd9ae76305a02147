"""The pointwise steps of a program on one thread's registers, and the formats in memory."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, cute

from jaxnorm.backends.cuda.control import select
from jaxnorm.backends.cuda.ptx.assembly import Scalar, pure
from jaxnorm.spec.program import HALF_TYPES, Step

REGISTER_TYPES = {"float32": Float32, "int32": Int32, "uint32": Int32, "bool": Boolean}
REGISTER_TYPES |= {"bfloat16x2": Int32, "float16x2": Int32}
PTX_TYPES = {"float32": "f32", "int32": "s32", "uint32": "u32", "int16": "s16", "uint16": "u16"}
PTX_TYPES |= {"int8": "s8", "uint8": "u8", "bool": "pred", "bfloat16x2": "bf16x2", "float16x2": "f16x2"}

_LOG2_E = "0f3FB8AA3B"
_ONE = "0f3F800000"
_LEAST_POWER = 1 << 22  # the bits of 2^-127, which is the highest bit of the mantissa

# `{t}` is the PTX type of the arguments. Division, exp and the roots are the hardware's, good to 2 ulp
# as in XLA's own code. Without a rounding suffix ptxas may fuse a multiply and an add.
_FLOAT = {
    "add": "add.f32 $0, $1, $2;",
    "sub": "sub.f32 $0, $1, $2;",
    "mul": "mul.f32 $0, $1, $2;",
    "div": "div.full.f32 $0, $1, $2;",
    "max": "max.NaN.f32 $0, $1, $2;",
    "min": "min.NaN.f32 $0, $1, $2;",
    "neg": "neg.f32 $0, $1;",
    "abs": "abs.f32 $0, $1;",
    "sign": f".reg .pred p; setp.ne.f32 p, $1, 0f00000000; .reg .f32 s; copysign.f32 s, $1, {_ONE};"
    " selp.f32 $0, s, $1, p;",
    "floor": "cvt.rmi.f32.f32 $0, $1;",
    "ceil": "cvt.rpi.f32.f32 $0, $1;",
    "round_even": "cvt.rni.f32.f32 $0, $1;",
    "round_away": ".reg .f32 h; copysign.f32 h, $1, 0f3F000000; add.rz.f32 h, $1, h; cvt.rzi.f32.f32 $0, h;",
    "sqrt": "sqrt.approx.f32 $0, $1;",
    "rsqrt": "rsqrt.approx.f32 $0, $1;",
    "exp2": "ex2.approx.ftz.f32 $0, $1;",
    "exp": f"mul.f32 $0, $1, {_LOG2_E}; ex2.approx.ftz.f32 $0, $0;",
    "logistic": f"neg.f32 $0, $1; mul.f32 $0, $0, {_LOG2_E}; ex2.approx.ftz.f32 $0, $0;"
    f" add.f32 $0, $0, {_ONE}; rcp.approx.ftz.f32 $0, $0;",
    "fast_tanh": "tanh.approx.f32 $0, $1;",
    "is_finite": "testp.finite.f32 $0, $1;",
    "ne": "setp.neu.f32 $0, $1, $2;",
}
_INTEGER = {
    "add": "add.s32 $0, $1, $2;",
    "sub": "sub.s32 $0, $1, $2;",
    "mul": "mul.lo.s32 $0, $1, $2;",
    "max": "max.{t} $0, $1, $2;",
    "min": "min.{t} $0, $1, $2;",
    "neg": "neg.s32 $0, $1;",
    "abs": "abs.s32 $0, $1;",
    "and": "and.b32 $0, $1, $2;",
    "or": "or.b32 $0, $1, $2;",
    "xor": "xor.b32 $0, $1, $2;",
    "not": "not.b32 $0, $1;",
    "shift_left": "shl.b32 $0, $1, $2;",
    "shift_right_logical": "shr.u32 $0, $1, $2;",
    "shift_right_arithmetic": "shr.s32 $0, $1, $2;",
}
_ANY_NUMBER = {op: f"setp.{op}.{{t}} $0, $1, $2;" for op in ("eq", "ne", "lt", "le", "gt", "ge")}
_ANY_NUMBER["bitcast_convert_type"] = "mov.b32 $0, $1;"
_BOOL = {op: f"{op}.pred $0, $1, $2;" for op in ("and", "or", "xor")} | {"not": "not.pred $0, $1;"}
# The suffix keeps ptxas from fusing these, which would skip a rounding.
_PAIR = {op: f"{op}.rn.{{t}} $0, $1, $2;" for op in ("add", "sub", "mul")}
_INSTRUCTIONS = {
    "bfloat16x2": _PAIR,
    "float16x2": _PAIR,
    "float32": _ANY_NUMBER | _FLOAT,
    "int32": _ANY_NUMBER | _INTEGER,
    "uint32": _ANY_NUMBER | _INTEGER,
    "bool": _BOOL,
}


def constant(dtype: str, bits: int) -> Scalar:
    if dtype == "bool":
        return Boolean(bool(bits))
    if dtype == "float32":
        return pure(f"mov.f32 $0, 0f{bits:08X};", Float32)
    return Int32(struct.unpack("i", struct.pack("I", bits))[0])


def operate(op: str, dtype: str, result: type, *args: Scalar) -> Scalar:
    """Apply the JAX primitive named `op` to arguments of type `dtype`."""
    if op not in _INSTRUCTIONS[dtype]:
        return Float32(getattr(cute.math, op)(*args))  # libdevice
    return pure(_INSTRUCTIONS[dtype][op].replace("{t}", PTX_TYPES[dtype]), result, *args)


def apply(step: Step, arg_dtype: str, args: Sequence[Scalar]) -> Scalar:
    """Evaluate a pointwise step whose first argument has the type `arg_dtype`."""
    result = REGISTER_TYPES[step.dtype]
    match step.op:
        case "select_n":
            return select(args[0], args[2], args[1])
        case "mul" if step.detail == "rounded":
            return pure("mul.rn.f32 $0, $1, $2;", Float32, *args)
        case "convert":
            return _convert(args[0], arg_dtype, step.detail)
        case "narrow" if step.detail == "bfloat16":
            return pure(".reg .b32 w; cvt.rn.bf16x2.f32 w, $1, 0f00000000; mov.b32 $0, w;", Float32, *args)
        case "narrow" | "saturate":
            return unpack(step.detail, pack(step.detail, args, saturate=step.op == "saturate"), 0)
        case "inline_ptx":
            return _inline(step.detail[0], step.detail[1], args)
        case "to_exponent":
            return _exponent(args[0])
        case "from_exponent":
            return unpack("float8_e8m0fnu", args, 0)
    return operate(step.op, arg_dtype, result, *args)


def _inline(instructions: str, dtypes: Sequence[str], args: Sequence[Scalar]) -> Scalar:
    """The user's PTX, which sees each 16-bit value in a 16-bit register. `dtypes[i]` is that of `$i`."""
    narrow = [i for i, dtype in enumerate(dtypes) if dtype not in REGISTER_TYPES]
    args = [
        pack(dtype, [arg])[0] if dtype in HALF_TYPES else arg
        for dtype, arg in zip(dtypes[1:], args, strict=True)
    ]
    before = "".join(
        f".reg .b16 operand_{i}; " + f"cvt.u16.u32 operand_{i}, ${i}; " * (i > 0) for i in narrow
    )
    text = before + re.sub(
        r"\$(\d+)", lambda m: f"operand_{m[1]}" if int(m[1]) in narrow else m[0], instructions
    )
    if 0 not in narrow:
        return pure(text, REGISTER_TYPES[dtypes[0]], *args)
    return unpack(dtypes[0], [pure(f"{text} cvt.u32.u16 $0, operand_0;", Int32, *args)], 0)


def _convert(value: Scalar, source: str, target: str) -> Scalar:
    if source == "bool":
        kind = Float32 if target == "float32" else Int32
        return select(value, kind(1), kind(0))
    if target == "float32":
        return pure(f"cvt.rn.f32.{PTX_TYPES[source]} $0, $1;", Float32, value)
    if source == "float32":  # truncates and saturates, and NaN gives 0, as in XLA
        return pure(f"cvt.rzi.{PTX_TYPES[target]}.f32 $0, $1;", Int32, value)
    return unpack(target, [value], 0)


def pack(dtype: str, values: Sequence[Scalar], saturate: bool = False) -> list[Scalar]:
    """The 32-bit words that hold one or two neighbouring elements in memory, rounded to `dtype`."""
    if dtype == "float32":
        return [pure("mov.b32 $0, $1;", Int32, value) for value in values]
    if dtype in ("int32", "uint32"):
        return list(values)
    if dtype == "bool":
        values = [_convert(value, "bool", "int32") for value in values]
    if dtype == "float8_e4m3fn" and not saturate:  # the hardware always saturates, and JAX gives NaN
        values = [_unless_beyond(value, 464.0, Float32(math.nan)) for value in values]
    if dtype in ("bfloat16", "float16") and len(values) == 1:
        # ptxas pairs up lone casts of the accumulator next to its wgmma, and then serialises all wgmmas.
        values = [pure("add.rn.f32 $0, $1, 0f80000000;", Float32, *values)]
    low, high = values[0], values[-1]
    if dtype in ("bfloat16", "float16"):
        return [
            pure(f"cvt.rn.{'bf16' if dtype == 'bfloat16' else 'f16'}x2.f32 $0, $2, $1;", Int32, low, high)
        ]
    if dtype == "float8_e4m3fn":
        text = ".reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $2, $1; cvt.u32.u16 $0, h;"
        return [pure(text, Int32, low, high)]
    if dtype == "float8_e5m2":
        low, high = _e5m2(low, saturate), _e5m2(high, saturate)
    if dtype == "float8_e8m0fnu":
        low, high = _exponent(low), _exponent(high)
    return [pure(f"prmt.b32 $0, $1, $2, {'0x5410' if dtype.endswith('16') else '0x0040'};", Int32, low, high)]


def _unless_beyond(value: Scalar, limit: float, overflow: Scalar) -> Scalar:
    return select(operate("abs", "float32", Float32, value) > limit, overflow, value)


def _e5m2(value: Scalar, saturate: bool) -> Scalar:
    byte = pure(".reg .b16 h; cvt.rn.satfinite.e5m2x2.f32 h, $1, $1; cvt.u32.u16 $0, h;", Int32, value)
    if saturate:
        return byte
    overflows = operate("abs", "float32", Float32, value) >= 61440.0
    return select(overflows, byte + 1, byte)  # infinity follows the largest finite value


def _exponent(value: Scalar) -> Scalar:
    """The biased exponent of the nearest power of two, with ties going up. 255 is NaN."""
    bits = pure("mov.b32 $0, $1;", Int32, value)
    nearest = select(bits > _LEAST_POWER, (bits + _LEAST_POWER) >> 23, Int32(0))
    return select(operate("gt", "float32", Boolean, value, Float32(0)), nearest, Int32(255))


def unpack(dtype: str, words: Sequence[Scalar], index: int) -> Scalar:
    """The first or second element of what `pack` gives, widened."""
    word = words[0]
    match dtype:
        case "float32":
            return pure("mov.b32 $0, $1;", Float32, words[index])
        case "int32" | "uint32":
            return words[index]
        case "bfloat16":
            return unpack("float32", [word & -0x10000 if index else word << 16], 0)
        case "float16":
            return pure(f".reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{index};", Float32, word)
        case "float8_e4m3fn" | "float8_e5m2":
            text = f".reg .b16 h; cvt.u16.u32 h, $1; cvt.rn.f16x2.{dtype[7:11]}x2 $0, h;"
            return unpack("float16", [pure(text, Int32, word)], index)
        case "float8_e8m0fnu":  # the highest bit of the mantissa makes 2^-127 of 0, and NaN of 255
            byte = unpack("uint8", words, index)
            mantissa = select((byte == 0) | (byte == 255), Int32(_LEAST_POWER), Int32(0))
            return unpack("float32", [byte << 23 | mantissa], 0)
        case "bool":
            return unpack("uint8", words, index) != 0
    sign, width = PTX_TYPES[dtype][0], int(PTX_TYPES[dtype][1:])
    return pure(f"bfe.{sign}32 $0, $1, {index * width}, {width};", Int32, word)
