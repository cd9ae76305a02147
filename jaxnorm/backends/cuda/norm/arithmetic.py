"""The arithmetic that the norm kernels share."""

from typing import Any

from cutlass import Float32

from jaxnorm.backends.cuda.ptx.assembly import pure
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.norm import NormSpec


def rounded(values: Vector, dtype: Any) -> Vector:
    return values if dtype is Float32 else Packed.of(values, dtype).unpack()


def scaled(values: Vector, factor: float) -> Vector:
    return values if factor == 1 else values * Float32(factor)


def divided(total: Float32, count: int) -> Float32:
    """`total / count`, exact where float32 can hold it. One Newton step costs less than a division."""
    estimate = total * Float32(1 / count)
    return _fused(_fused(estimate, Float32(-count), total), Float32(1 / count), estimate)


def _fused(a: Float32, b: Float32, c: Float32) -> Float32:
    """`a * b + c` with one rounding."""
    return pure("fma.rn.f32 $0, $1, $2, $3;", Float32, a, b, c)


def weighted(values: Vector, weight: Packed | None, spec: NormSpec) -> Vector:
    """`values * ((weight + weight_offset) * out_scale)`."""
    if weight is None:
        return scaled(values, spec.out_scale)
    factor = weight.unpack() + Float32(spec.weight_offset) if spec.weight_offset else weight.unpack()
    return values * scaled(factor, spec.out_scale)


def affine(h: Vector, parameters: list[Packed | None], spec: NormSpec, x_dtype: Any) -> Vector:
    """The result from the normalised value."""
    weight, bias = parameters
    y = weighted(rounded(h, x_dtype) if spec.round_before_weight else h, weight, spec)
    return y if bias is None else y + bias.unpack()


def ceil_div(count: Any, step: Any) -> Any:
    return (count + (step - 1)) // step
