"""The checks of `linear_cross_entropy`'s arguments."""

import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm.ops import checks
from jaxnorm.spec.loss import LossInputs, accumulator_dtype


def arrays(x: Any, weight: Any, bias: Any, labels: Any, transpose_weight: bool) -> LossInputs:
    x, weight = checks.float_array("x", x), checks.float_array("weight", weight)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., D), got a scalar.")
    width = x.shape[-1]
    if weight.ndim != 2 or weight.shape[transpose_weight] != width:
        wanted = f"(V, {width})" if transpose_weight else f"({width}, V)"
        is_transposed = weight.ndim == 2 and width in weight.shape
        remedy = f" Pass transpose_weight={not transpose_weight} for that layout." if is_transposed else ""
        raise ValueError(
            f"weight must have shape {wanted} for x of shape {x.shape}, got {weight.shape}.{remedy}"
        )
    vocabulary = weight.shape[not transpose_weight]
    if vocabulary == 0:
        raise ValueError(f"weight must have a vocabulary of at least one entry, got shape {weight.shape}.")
    if bias is not None and (bias := checks.float_array("bias", bias)).shape != (vocabulary,):
        raise ValueError(f"bias must have shape ({vocabulary},), one for each logit, got {bias.shape}.")
    return LossInputs(x, weight, bias, _labels(labels, x.shape))


def _labels(value: Any, x_shape: tuple[Any, ...]) -> jax.Array:
    if not isinstance(value, numbers.Integral) and not hasattr(value, "dtype"):
        raise TypeError(f"labels must be a JAX or NumPy array of integers, got {type(value).__name__}.")
    labels = jnp.asarray(value)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"labels must be integers, got {labels.dtype}. Pass each token's index, and not a one-hot row."
        )
    if labels.shape != x_shape[:-1]:
        raise ValueError(
            f"labels must have shape {x_shape[:-1]}, one for each token of x of shape {x_shape}, "
            f"got {labels.shape}."
        )
    return labels


class SplitScale(NamedTuple):
    """As a `logit_scale`, it lets `fuse` ask for `(x @ weight * before_bias + bias) * after_bias`."""

    before_bias: float
    after_bias: Any


def logit_scale(value: Any, inputs: LossInputs) -> tuple[float, LossInputs]:
    """A known number is compiled into the kernel. A traced one joins the inputs, and the number is 1."""
    if not isinstance(value, jax.core.Tracer):
        scale = checks.constant("logit_scale", value)
        checks.fits_float32("logit_scale", scale)
        return scale, inputs
    if value.ndim:
        raise ValueError(f"logit_scale must be a scalar, got an array of shape {value.shape}.")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"logit_scale must be a real number, got {value.dtype}.")
    return 1.0, inputs._replace(scale=jnp.asarray(value).astype(accumulator_dtype(inputs.x.dtype)))


def softcap(value: Any) -> float | None:
    if value is None:
        return None
    if (cap := checks.constant("softcap", value)) <= 0:
        raise ValueError(f"softcap must be positive, got {cap}. Pass None for no cap.")
    checks.fits_float32("softcap", cap)
    return cap


def label_smoothing(value: Any) -> float:
    if not 0 <= (share := checks.constant("label_smoothing", value)) <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {share}.")
    return share


def ignore_index(value: Any) -> int | None:
    if value is not None and (not isinstance(value, numbers.Integral) or isinstance(value, bool)):
        raise TypeError(f"ignore_index must be a Python integer or None, got {value!r}.")
    return None if value is None else int(value)


def checkpoint_name(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"checkpoint_name must be a string or None, got {value!r}.")
    return value


def axes(axis_name: Any) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
