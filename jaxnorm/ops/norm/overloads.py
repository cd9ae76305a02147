"""Tells type checkers that a norm returns an array, or with `quantize` a `Quantized`."""

from collections.abc import Callable
from typing import Protocol, TypedDict, Unpack, cast, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.fp8 import Fp8

Axes = int | tuple[int, ...]
Normalised = jax.Array | Quantized


class _Keywords(TypedDict, total=False):
    eps: float
    axis: Axes
    weight_offset: float
    x2: ArrayLike | None
    x_scale: float
    out_scale: float
    out_dtype: DTypeLike | None
    round_before_weight: bool
    backend: str | None


class _AddKeywords(_Keywords, total=False):
    residual_dtype: DTypeLike | None
    round_residual: bool


class _Norm(Protocol):
    __name__: str

    @overload
    def __call__(
        self,
        x: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        quantize: None = None,
        **options: Unpack[_Keywords],
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        quantize: Fp8,
        **options: Unpack[_Keywords],
    ) -> Quantized: ...


class _AddNorm(Protocol):
    __name__: str

    @overload
    def __call__(
        self,
        x: ArrayLike,
        residual: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        quantize: None = None,
        **options: Unpack[_AddKeywords],
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        residual: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        quantize: Fp8,
        **options: Unpack[_AddKeywords],
    ) -> tuple[Quantized, jax.Array]: ...


def typed_as_norm(function: Callable[..., Normalised]) -> _Norm:
    return cast(_Norm, function)


def typed_as_fused_add(function: Callable[..., tuple[Normalised, jax.Array]]) -> _AddNorm:
    return cast(_AddNorm, function)
