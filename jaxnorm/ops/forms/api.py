"""The public norm forms. Each computes in float32, rounds only its results, and is one kernel a pass.

They share these keywords, which mean what they do in `rms_norm`:

    eps: Added to the mean of squares.
    weight_offset: Added to each weight in float32; Gemma's is 1.
    out_dtype: Of the first result. By default the dtype that `x` and `gate` or `residual` promote to.
    quantize: An `Fp8`, to get the first result as a `Quantized`.
    backend: `"auto"`, `"cuda"` or `"reference"`; `None` takes the ambient choice.
"""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.backends.reference import forms as reference
from jaxnorm.ops import checks
from jaxnorm.ops.forms.arguments import Options, call
from jaxnorm.ops.quantized import Quantized
from jaxnorm.spec.fp8 import Fp8


class _Keywords(TypedDict, total=False):
    """For the overloads, which tell type checkers that only `quantize` makes a `Quantized`."""

    eps: float
    weight_offset: float
    out_dtype: DTypeLike | None
    backend: str | None


class _GatedKeywords(_Keywords, total=False):
    activation: Callable[[jax.Array], jax.Array]
    gate_first: bool


class _RotaryKeywords(_Keywords, total=False):
    interleaved: bool


@overload
def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    quantize: None = None,
    **options: Unpack[_GatedKeywords],
) -> jax.Array: ...
@overload
def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    quantize: Fp8,
    **options: Unpack[_GatedKeywords],
) -> Quantized: ...
def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gate_first: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Any:
    """`rms_norm(x, weight) * activation(gate)`, as in Qwen3-Next.

    Args:
        x: Of shape `(..., N)`.
        gate: Of the shape of `x`.
        weight: Broadcasts to `x`. For a norm over groups, reshape `x` to `(..., groups, size)`.
        activation: A `jax.numpy` function of the float32 gate that keeps its shape. It may have a custom
            derivative, and close over arrays, which get gradients. The kernel has the pointwise operations of
            `flex_gemm`'s epilogues.
        gate_first: Computes `rms_norm(x * activation(gate), weight)` instead, as in Mamba-2.

    Example:
        y = jaxnorm.gated_rms_norm(x, z, weight, gate_first=True)
    """
    if not callable(activation):
        raise TypeError(f"activation must be a function, got {activation!r}. Pass one such as jax.nn.silu.")
    arrays = {"x": x, "gate": gate, "weight": weight}
    options = Options(eps, weight_offset, out_dtype, quantize, backend)
    settings = {"activation": activation, "gate_first": checks.switch("gate_first", gate_first)}
    return call("gated_rms_norm", reference.gated, arrays, options, **settings)[0]


@overload
def rms_norm_add(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    quantize: None = None,
    **options: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def rms_norm_add(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    quantize: Fp8,
    **options: Unpack[_Keywords],
) -> Quantized: ...
def rms_norm_add(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Any:
    """`residual + rms_norm(x, weight)`, as in OLMo 2. To add first, use `fused_add_rms_norm`.

    Args:
        x: Of shape `(..., N)`.
        residual: Of the shape of `x`.
        weight: Broadcasts to `x`.

    Example:
        hidden = jaxnorm.rms_norm_add(attention(hidden), hidden, weight)
    """
    arrays = {"x": x, "residual": residual, "weight": weight}
    options = Options(eps, weight_offset, out_dtype, quantize, backend)
    return call("rms_norm_add", reference.added, arrays, options)[0]


@overload
def sandwich_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    post_weight: ArrayLike | None,
    weight: ArrayLike | None,
    *,
    quantize: None = None,
    **options: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def sandwich_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    post_weight: ArrayLike | None,
    weight: ArrayLike | None,
    *,
    quantize: Fp8,
    **options: Unpack[_Keywords],
) -> tuple[Quantized, jax.Array]: ...
def sandwich_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    post_weight: ArrayLike | None,
    weight: ArrayLike | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> tuple[Any, jax.Array]:
    """`(rms_norm(s, weight), s)` for `s = residual + rms_norm(x, post_weight)`, as in Gemma.

    The second norm reads the unrounded `s`, so the last bit can differ from that of the formula in bfloat16.

    Args:
        x: A sublayer's result, of shape `(..., N)`.
        residual: Of the shape of `x`. `s` has the dtype that the two promote to.
        post_weight: Of the norm after that sublayer. Broadcasts to `x`.
        weight: Of the norm before the next sublayer. Broadcasts to `x`.

    Example:
        y, hidden = jaxnorm.sandwich_rms_norm(attended, hidden, post, pre, weight_offset=1.0)
    """
    arrays = {"x": x, "residual": residual, "post_weight": post_weight, "weight": weight}
    options = Options(eps, weight_offset, out_dtype, quantize, backend)
    y, new_residual = call("sandwich_rms_norm", reference.sandwich, arrays, options)
    return y, new_residual


@overload
def rotary_rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    quantize: None = None,
    **options: Unpack[_RotaryKeywords],
) -> jax.Array: ...
@overload
def rotary_rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    quantize: Fp8,
    **options: Unpack[_RotaryKeywords],
) -> Quantized: ...
def rotary_rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    interleaved: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    quantize: Fp8 | None = None,
    backend: str | None = None,
) -> Any:
    """The rotary embedding of `rms_norm(x, weight)`, as for Qwen3's queries and keys.

    A pair `(a, b)` becomes `(a cos - b sin, b cos + a sin)`. One thread of the kernel holds both, so an `R`
    with few factors of two takes the reference. With heads of 128, `R` must be a multiple of 4.

    Args:
        x: Of shape `(..., N)`, with a head in each row.
        weight: Broadcasts to `x`.
        cos, sin: Of shape `(..., R)`, and broadcast against the rows of `x`. Feature `i < R` turns with
            feature `i + R`, and those from `2 R` on stay as they are.
        interleaved: Feature `2 i` turns with `2 i + 1` instead.

    Example:
        q = jaxnorm.rotary_rms_norm(q, weight, cos[:, None], sin[:, None])  # q is (batch, sequence, heads, N)
    """
    arrays = {"x": x, "weight": weight, "cos": cos, "sin": sin}
    options = Options(eps, weight_offset, out_dtype, quantize, backend)
    interleaved = checks.switch("interleaved", interleaved)
    return call("rotary_rms_norm", reference.rotary, arrays, options, interleaved=interleaved)[0]
