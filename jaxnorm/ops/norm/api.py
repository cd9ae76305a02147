"""The six public norms. They differ only in centring, in the residual and in one default."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.ops.norm.arguments import Add, Options, call
from jaxnorm.ops.norm.overloads import Axes, Normalised, typed_as_fused_add, typed_as_norm
from jaxnorm.spec.fp8 import Fp8


@typed_as_norm
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Normalised:
    """`x * rsqrt(mean(x**2) + eps) * weight + bias`, computed in float32.

    Args:
        x: bfloat16, float16, float32 or float64, as may be every other array.
        weight: Broadcasts against `x`: `(N,)` is shared, `(H, D)` per head, `(B, 1, N)` per sample.
        bias: Broadcasts against `x`.
        eps: Added to the variance.
        axis: The axis or axes to normalise over. Kernels serve the last ones.
        weight_offset: Added to the weight in float32.
        x2: Added to `x`. The sum is rounded to the dtype of `x`, and both get the same gradient.
        x_scale: Multiplies that sum, which is rounded again.
        out_scale: Multiplies the weight.
        out_dtype: Of the result. By default that of `x`.
        round_before_weight: Round the normalised value to the dtype of `x`, as Llama does.
        quantize: Return a `Quantized` in this format.
        backend: `"auto"`, `"cuda"`, `"ascend"` or `"reference"`. By default the ambient choice.

    Returns:
        An array of the shape of `x`, or a `Quantized`. Each gradient has the dtype and shape of its argument.
        With zero rows the results are empty, and the parameters' gradients are zero. For the backward pass it
        saves one array like `x`, the weight, and 4 bytes a row.

    Raises:
        TypeError: For a list, an integer, bool, complex or FP8 array, or a traced `eps`, offset or scale.
            Also for a Python or NumPy float in (0, 1e-3] as the weight or bias, which is taken for a
            misplaced `eps`.
        ValueError: For a 0-d `x`; an axis that is empty, out of range or repeated; a weight or bias that does
            not broadcast to `x`; an `x2` of another shape; a negative `eps`; or a number that is not finite.
        BackendError: When the call is lowered, if a back end that was asked for by name cannot serve it.

    Example:
        y = jaxnorm.rms_norm(jnp.ones((8, 4096), jnp.bfloat16), jnp.ones(4096))
    """
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    return call(x, x2, None, weight, bias, options, backend, center=False)[0]


@typed_as_norm
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Normalised:
    """`(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias`, with the arguments of `rms_norm`.

    The variance is taken after centring, so a large mean costs no precision. The backward pass reads the mean
    rounded to float32, which moves the normalised value by at most `2**-24 * abs(mean) * rstd`. With that
    mean, it saves 8 bytes a row.
    """
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    return call(x, x2, None, weight, bias, options, backend, center=True)[0]


@typed_as_fused_add
def fused_add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    residual_dtype: DTypeLike | None = None,
    round_residual: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> tuple[Normalised, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass, with the other arguments of `rms_norm`.

    The backward pass reads the returned sum if that is float32, if `x` and both residuals are bfloat16, or
    with `round_residual`. Otherwise the sum is also saved in float32, since in float16 it could overflow
    where `y` does not. With `backend="reference"`, the gradient is that of the unrounded sum.

    Args:
        residual: Of the shape of `x`. It is added in float32, after `x2` and `x_scale`.
        residual_dtype: Of the returned sum. By default that of `residual`.
        round_residual: Normalise the returned, rounded sum, as an unfused add and norm would.

    Example:
        y, residual = jaxnorm.fused_add_rms_norm(attention_output, residual, weight)
    """
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    add = Add(residual, residual_dtype, round_residual)
    return call(x, x2, add, weight, bias, options, backend, center=False)


@typed_as_fused_add
def fused_add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 0.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    residual_dtype: DTypeLike | None = None,
    round_residual: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> tuple[Normalised, jax.Array]:
    """`(layer_norm(x + residual), x + residual)`, with the arguments of `fused_add_rms_norm`."""
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    add = Add(residual, residual_dtype, round_residual)
    return call(x, x2, add, weight, bias, options, backend, center=True)


@typed_as_norm
def gemma_rms_norm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 1.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Normalised:
    """`rms_norm` with a zero-centred weight: it multiplies by `1 + weight`, formed in float32."""
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    return call(x, x2, None, weight, bias, options, backend, center=False)[0]


@typed_as_fused_add
def gemma_fused_add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    axis: Axes = -1,
    weight_offset: float = 1.0,
    x2: ArrayLike | None = None,
    x_scale: float = 1.0,
    out_scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
    round_before_weight: bool = False,
    residual_dtype: DTypeLike | None = None,
    round_residual: bool = False,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> tuple[Normalised, jax.Array]:
    """`fused_add_rms_norm` with the zero-centred weight of `gemma_rms_norm`."""
    options = Options(eps, axis, weight_offset, x_scale, out_scale, out_dtype, round_before_weight, quantize)
    add = Add(residual, residual_dtype, round_residual)
    return call(x, x2, add, weight, bias, options, backend, center=False)
