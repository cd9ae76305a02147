"""Builds the steps of a program, and spells JAX's pointwise primitives in them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm import jax_internals
from jaxnorm.compiler.graph import Operation
from jaxnorm.errors import Unsupported
from jaxnorm.spec.program import HALF_TYPES, Bits, Step

_FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
_EXPONENT_TYPE = "float8_e8m0fnu"  # for scales: it has only positive powers of two, and NaN
_NARROW_FLOATS = (*HALF_TYPES, *_FP8_TYPES, _EXPONENT_TYPE)
_NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")
_WIDENED = {dtype: dtype for dtype in ("float32", "int32", "uint32", "bool")}
_WIDENED |= dict.fromkeys(_NARROW_FLOATS, "float32") | dict.fromkeys(_NARROW_INTEGERS, "int32")

_ARITHMETIC = {"add", "sub", "mul", "neg", "max", "min", *jax_internals.COMPARISONS.names}
_LOGIC, _SHIFTS = jax_internals.LOGIC.names, jax_internals.SHIFTS.names
_ROUNDING = {"floor", "ceil", "round_even", "round_away"}
# The pointwise steps that a kernel must have, by the type of their arguments.
POINTWISE = {
    "float32": _ARITHMETIC | _ROUNDING | jax_internals.FUNCTIONS.names | {"abs", "div", "sign", "is_finite"},
    "int32": _ARITHMETIC | _LOGIC | _SHIFTS | {"abs"},
    "uint32": _ARITHMETIC | _LOGIC | _SHIFTS,
    "bool": _LOGIC,
}
_EXACT = {"neg", "abs", "max", "min", "sign", *_ROUNDING}  # floats need no rounding after these
# The primitives that the builder spells in those steps.
_SPELLED = jax_internals.Kind(jax_internals.POINTWISE, "inline_ptx")


def is_pointwise(equation: Any) -> bool:
    return equation in _SPELLED


def widened(dtype: Any) -> str:
    """The type of the steps that hold values of `dtype`."""
    if str(dtype) not in _WIDENED:
        raise Unsupported(f"it involves {dtype}, and the kernel has {', '.join(_WIDENED)}")
    return _WIDENED[str(dtype)]


class Builder:
    """Steps are named by their number. Equal steps are made once.

    With `fast_math`, 16-bit floats stay in float32 from step to step, and `tanh` is the hardware's.
    """

    def __init__(self, fast_math: bool = False) -> None:
        self._fast_math = fast_math
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def add(self, op: str, dtype: str, *args: int, detail: Any = None, varies: Bits | None = None) -> int:
        step = Step(op, dtype, args, self.varies(*args) if varies is None else varies, detail)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def varies(self, *args: int) -> Bits:
        return functools.reduce(Bits.__or__, (self.steps[arg].varies for arg in args), Bits())

    def constant(self, value: Any, dtype: Any) -> int:
        wide = np.asarray(value).astype(dtype).astype(widened(dtype))
        return self.add(
            "constant", widened(dtype), detail=int(wide if wide.dtype == bool else wide.view("u4"))
        )

    def operation(self, operation: Operation, args: Sequence[int]) -> int:
        """A pointwise operation of an epilogue, on the steps of its inputs."""
        source, target = operation.inputs[-1].dtype, operation.outputs[0].dtype
        if operation.name == "inline_ptx":
            dtypes = tuple(str(value.dtype) for value in (*operation.outputs, *operation.inputs))
            detail = operation.params["instructions"], dtypes
            return self.add(operation.name, widened(target), *args, detail=detail)
        if operation.params.get("accuracy") is not None:
            raise Unsupported("the kernel has one accuracy for each function; leave out accuracy=")
        if operation.params.get("out_dtype") is not None:  # JAX casts the arguments, not the result
            pairs = zip(args, operation.inputs, strict=True)
            args, source = [self.convert(arg, value.dtype, target) for arg, value in pairs], target
        return self.pointwise(operation.name, operation.params, args, source, target)

    def pointwise(
        self, op: str, params: dict[str, Any], args: Sequence[int], source: Any, target: Any
    ) -> int:
        """The JAX primitive `op`, with a last argument of dtype `source` and a result of dtype `target`."""
        result = widened(target)
        match op:
            case "optimization_barrier":  # XLA too keeps a rounding that comes before a barrier.
                return self.exact(args[0], target)
            case "convert_element_type":
                return self.convert(args[0], source, target)
            case "bitcast_convert_type" if {str(source), str(target)} <= {"float32", "int32", "uint32"}:
                return self.add(op, result, *args)
            case "bitcast_convert_type" if {str(source), str(target)} == {"uint8", _EXPONENT_TYPE}:
                return self.add("to_exponent" if result == "int32" else "from_exponent", result, *args)
            case "reduce_precision":
                return self._reduced(args[0], source, (params["exponent_bits"], params["mantissa_bits"]))
            case "select_n" if len(args) == 3 and self.steps[args[0]].dtype == "bool":
                return self.add(op, result, *args)
            case "tanh" if self._fast_math:
                return self.rounded(self.add("fast_tanh", result, *args), target)
            case "clamp":
                return self._apply("min", [self._apply("max", args[:2], target), args[2]], target)
            case "round":
                to_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
                return self._apply("round_even" if to_even else "round_away", args, target)
            case "square" | "integer_pow":
                return self._power(args[0], params.get("y", 2), target)
            case "one_minus_square":
                factors = [
                    self._apply(op, [self.constant(1, target), *args], target) for op in ("add", "sub")
                ]
                return self._apply("mul", factors, target)
            case "div" if self._is_power_of_two(args[1]):
                inverse = self.constant(1 / self._known(args[1]), "float32")
                return self._apply("mul", [args[0], inverse], target)
        if op in _SHIFTS and str(source) in _NARROW_INTEGERS:
            raise Unsupported(f"it shifts {source}; cast to int32 first")
        return self._apply("add" if op == "add_any" else op, args, target)

    def convert(self, arg: int, source: Any, target: Any) -> int:
        source, target = str(source), str(target)
        if source == target:
            return arg
        if target == "bool":
            return self._apply("ne", [arg, self.constant(0, source)], target)
        if widened(target) != "float32":
            return self.add("convert", widened(target), arg, detail=target)
        if (known := self._known(arg)) is not None:
            return self.constant(known, target)
        if widened(source) != "float32":
            arg = self.add("convert", "float32", arg, detail="float32")
        return self.rounded(arg, target)

    def rounded(self, arg: int, dtype: Any) -> int:
        """A widened result, brought back to the values of `dtype`."""
        dtype = str(dtype)
        if dtype in _NARROW_INTEGERS:
            return self.add("convert", "int32", arg, detail=dtype)
        if dtype not in _NARROW_FLOATS or (self._fast_math and dtype in HALF_TYPES):
            return arg
        if dtype in _FP8_TYPES and (unclamped := self._unclamped(arg, float(jnp.finfo(dtype).max))):
            return self.add("saturate", "float32", *unclamped, detail=dtype)
        return self.add("narrow", "float32", arg, detail=dtype)

    def exact(self, arg: int, dtype: Any) -> int:
        """A value of `dtype` that has the same bits for all its readers.

        `fast_math` may have left out its rounding, and ptxas would join a float32 product with a sum.
        """
        step = self.steps[arg]
        if str(dtype) == "float32" and step.op == "mul":
            return self.add("mul", "float32", *step.args, detail="rounded")
        is_rounded = step.op == "narrow" and step.detail == str(dtype)
        is_skipped = self._fast_math and str(dtype) in HALF_TYPES and not is_rounded
        return self.add("narrow", "float32", arg, detail=str(dtype)) if is_skipped else arg

    def _apply(self, op: str, args: Sequence[int], target: Any) -> int:
        types = {self.steps[arg].dtype for arg in args}
        if str(target) == _EXPONENT_TYPE:
            raise Unsupported(f"the kernel has no arithmetic in {target}; cast to float32 first")
        if len(types) > 1 or op not in POINTWISE[min(types)]:
            raise Unsupported(
                f"the kernel lacks it for {' and '.join(sorted(types))}; try jaxnorm.inline_ptx"
            )
        number = self.add(op, widened(target), *args)
        return number if op in _EXACT and types == {"float32"} else self.rounded(number, target)

    def _reduced(self, arg: int, dtype: Any, bits: tuple[int, int]) -> int:
        """`reduce_precision` works on the bits of `dtype`, so a narrow type's subnormals fare differently."""
        info = jnp.finfo(dtype)
        if str(dtype) != "float8_e4m3fn" and bits[0] >= info.nexp and bits[1] >= info.nmant:  # IEEE's alone
            return self.exact(arg, dtype)
        if str(dtype) == "float32" and bits == (8, 7):
            return self.add("narrow", "float32", arg, detail="bfloat16")
        if str(dtype) == "float32" and bits == (5, 10):
            return self._flushed(arg, 2**-14 - 2**-26, "float16")
        raise Unsupported("the kernel rounds only float32, to the bits of bfloat16 or float16")

    def _flushed(self, arg: int, least: float, dtype: str) -> int:
        """Rounded to `dtype`, with a signed zero for what is below `least`."""
        is_tiny = self.add("lt", "bool", self.add("abs", "float32", arg), self.constant(least, "float32"))
        zero = self.add("mul", "float32", arg, self.constant(0, "float32"))
        return self.add(
            "select_n", "float32", is_tiny, self.add("narrow", "float32", arg, detail=dtype), zero
        )

    def _power(self, arg: int, exponent: int, dtype: Any) -> int:
        if exponent < 0:
            return self._apply("div", [self.constant(1, dtype), self._power(arg, -exponent, dtype)], dtype)
        if exponent == 0:
            raise Unsupported("the exponent is 0; write the constant 1")
        if exponent == 1:
            return arg
        half = self._power(arg, exponent // 2, dtype)
        square = self._apply("mul", [half, half], dtype)
        return self._apply("mul", [square, arg], dtype) if exponent % 2 else square

    def _known(self, number: int) -> Any:
        step = self.steps[number]
        if step.op != "constant":
            return None
        return step.detail if step.dtype == "bool" else np.uint32(step.detail).view(step.dtype)

    def _is_power_of_two(self, number: int) -> bool:
        known = self._known(number)
        return isinstance(known, np.float32) and math.frexp(known)[0] == 0.5 and abs(math.log2(known)) < 127

    def _unclamped(self, number: int, limit: float) -> tuple[int, ...]:
        """The argument of a clamp to [-limit, limit], which the hardware's FP8 cast does for free."""
        bounds = {"min": limit, "max": -limit}
        while bounds:
            step = self.steps[number]
            bound = bounds.pop(step.op, math.nan)
            others = tuple(arg for arg in step.args if self._known(arg) != bound)
            if len(step.args) != 2 or len(others) != 1:
                return ()
            (number,) = others
        return (number,)
