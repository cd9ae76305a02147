"""Argument checks. Each error names the argument, what it was and what was needed."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.spec.fp8 import Fp8

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))
_FLOAT_NAMES = "bfloat16, float16, float32 or float64"
_LARGEST_USUAL_EPS = 1e-3  # other libraries take eps by position, where we take the weight or the bias


def float_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, list | tuple | str) or value is None:
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}.")
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}.") from error
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got {array.dtype}. Cast it with .astype first.")
    return array


def promoted(a: Any, b: Any) -> np.dtype:
    """As `jnp.promote_types`, but also where `jax_numpy_dtype_promotion` is strict."""
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.promote_types(a, b))


def factors(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
    a, b = float_array("a", a), float_array("b", b)
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}. Cast one with .astype.")
    return a, b


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got {value!r}.") from error
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, got {dtype}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def constant(name: str, value: Any) -> float:
    """A finite number that is known while tracing."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a Python number, got a traced value. It is compiled into the kernel: close "
            "over it, or name it in jit's static_argnames."
        )
    is_scalar_array = isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0
    is_real = isinstance(value, numbers.Real) or (is_scalar_array and not jnp.iscomplexobj(value))
    if not is_real or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def eps(value: Any) -> float:
    if (checked := constant("eps", value)) < 0:
        raise ValueError(f"eps must not be negative, got {checked}.")
    return checked


def not_an_eps(name: str, value: Any) -> None:
    """For a weight or a bias."""
    if isinstance(value, float | np.floating) and 0 < value <= _LARGEST_USUAL_EPS:
        raise TypeError(
            f"{name} got the number {value}, which looks like an eps. Pass eps={value} by keyword, or an "
            f"array if a constant {name} is meant."
        )


def row_fp8(quantize: Any, shape: tuple[Any, ...]) -> Fp8 | None:
    """A norm's `quantize`, for a result of this shape."""
    if quantize is None:
        return None
    if not isinstance(quantize, Fp8):
        raise TypeError(f"quantize must be a jaxnorm.Fp8 or None, got {quantize!r}.")
    if quantize.block_rows != 1:
        raise ValueError(
            f"A norm quantises each row on its own, but got block_rows={quantize.block_rows}. Pass "
            "block_rows=1, or give the norm's plain result to jaxnorm.quantize."
        )
    quantize.scales_shape(shape)  # raises if the groups do not fit
    return quantize


def rotary_tables(cos: jax.Array, sin: jax.Array, rows: tuple[Any, ...], width: Any) -> None:
    if cos.shape != sin.shape:
        raise ValueError(f"cos and sin must have one shape, got {cos.shape} and {sin.shape}.")
    if cos.ndim == 0 or not 0 < 2 * cos.shape[-1] <= width:
        raise ValueError(
            f"The last axis of cos and sin has one entry for each pair of features, so it must be from 1 to "
            f"{width // 2} for heads of {width}, got shape {cos.shape}. If your tables hold each angle "
            "twice, pass their first half, or with interleaved=True every other column."
        )
    pairs = zip(cos.shape[-2::-1], rows[::-1], strict=False)
    if cos.ndim - 1 > len(rows) or any(own != 1 and own != wanted for own, wanted in pairs):
        raise ValueError(
            f"cos and sin must broadcast against the rows, {rows}, in all but their last axis, got shape "
            f"{cos.shape}. Give them an axis of size 1 where heads share them, as in cos[:, None, :]."
        )


def fits_float32(name: str, number: float) -> None:
    if abs(number) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, in which this call computes, got {number}.")


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def negative_axes(axis: Any, shape: tuple[Any, ...]) -> tuple[int, ...]:
    """`axis` as ascending negative axes of a non-empty part of `shape`."""
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or not all(isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in axes):
        raise TypeError(f"axis must be an integer or a non-empty tuple of integers, got {axis!r}.")
    rank = len(shape)
    if not all(-rank <= a < rank for a in axes):
        raise ValueError(f"axis must lie in [{-rank}, {rank}) for x of shape {shape}, got {axis!r}.")
    negative = sorted({int(a) % rank - rank for a in axes})
    if len(negative) != len(axes):
        raise ValueError(f"axis must not repeat an axis of x, of shape {shape}, got {axis!r}.")
    if any(shape[a] == 0 for a in negative):
        raise ValueError(f"axis={axis!r} is empty in x of shape {shape}; a norm needs at least one element.")
    return tuple(negative)


def same_shape(name: str, array: jax.Array, shape: tuple[Any, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape of x, {shape}, got {array.shape}.")


def broadcasts(name: str, array: jax.Array, shape: tuple[Any, ...]) -> None:
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(own != 1 and own != wanted for own, wanted in pairs):
        raise ValueError(f"{name} must broadcast to the shape of x, {shape}, got {array.shape}.")
