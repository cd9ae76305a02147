"""NNX modules that run Flax's own `Linear` and `RMSNorm` layers as one folded chain."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from jaxnorm import fold


class HeadNorm(nnx.Module):
    """A projection: `linear`, then `norm` of each head, whose width is the norm's."""

    def __init__(self, linear: nnx.Linear, norm: nnx.RMSNorm) -> None:
        self.linear, self.norm = linear, norm

    def unwrapped(self, dtype: Any) -> fold.HeadNorm:
        return fold.HeadNorm(_linear(self.linear, dtype), _gain(self.norm), self.norm.epsilon)


class SwiGLU(nnx.Module):
    """A projection: `silu(gate(x)) * up(x)`, as a `jaxnorm.fold.Gated`."""

    def __init__(self, gate: nnx.Linear, up: nnx.Linear) -> None:
        self.gate, self.up = gate, up

    def unwrapped(self, dtype: Any) -> fold.SwiGLU:
        return fold.SwiGLU(_linear(self.gate, dtype), _linear(self.up, dtype))


class Fused(nnx.Module):
    """A projection: `linear`, then a function or a module of its float32 result, as for `flex_gemm`."""

    def __init__(self, linear: nnx.Linear, epilogue: Callable[[jax.Array], Any]) -> None:
        self.linear, self.epilogue = linear, epilogue

    def unwrapped(self, dtype: Any) -> fold.Fused:
        return fold.Fused(_linear(self.linear, dtype), self.epilogue)


class LinearNormLinear(nnx.Module):
    """`stream = residual + linear(x)`, then `projections` of `norm(stream)`: `fold.linear_norm_linear`.

    It holds the layers that it is given and has no other parameters.

    Args:
        projections: An `nnx.Linear`, `HeadNorm`, `SwiGLU` or `Fused`, or a tuple, list or dict of them.

    Example:
        mlp = LinearNormLinear(out, norm, SwiGLU(gate, up))
        hidden, stream = mlp(attended, stream)
    """

    def __init__(
        self,
        linear: nnx.Linear,
        norm: nnx.RMSNorm,
        projections: Any,
        *,
        fold: bool | None = None,
        backend: str | None = None,
    ) -> None:
        self.linear, self.norm, self.projections = linear, norm, nnx.data(projections)
        self.fold, self.backend = fold, backend

    def __call__(self, x: jax.Array | fold.Gated, residual: jax.Array) -> tuple[Any, jax.Array]:
        is_gated = isinstance(x, fold.Gated)
        linear = _linear(self.linear, jax.tree.leaves(x)[0].dtype)
        residual = residual.astype(jnp.result_type(residual, linear.kernel))
        return fold.linear_norm_linear(
            x if is_gated else jnp.asarray(x, linear.kernel.dtype),
            linear,
            residual,
            *_norm_and_projections(self, residual),
            eps=self.norm.epsilon,
            fold=self.fold,
            backend=self.backend,
        )


class NormLinear(nnx.Module):
    """`projections` of `norm(x)`, and `x`, for a first layer: `fold.norm_linear`."""

    def __init__(self, norm: nnx.RMSNorm, projections: Any, *, backend: str | None = None) -> None:
        self.norm, self.projections, self.backend = norm, nnx.data(projections), backend

    def __call__(self, x: jax.Array) -> tuple[Any, jax.Array]:
        return fold.norm_linear(
            x, *_norm_and_projections(self, x), eps=self.norm.epsilon, backend=self.backend
        )


def _norm_and_projections(chain: LinearNormLinear | NormLinear, stream: jax.Array) -> tuple[jax.Array, Any]:
    gain, norm = _gain(chain.norm), chain.norm
    dtype = dtypes.canonicalize_dtype(stream, _value(norm.scale), dtype=norm.dtype)

    def unwrapped(layer: Any) -> Any:
        return (
            layer.unwrapped(dtype) if isinstance(layer, HeadNorm | SwiGLU | Fused) else _linear(layer, dtype)
        )

    return gain, jax.tree.map(unwrapped, chain.projections, is_leaf=lambda node: isinstance(node, nnx.Module))


def _linear(layer: Any, input_dtype: Any) -> fold.Linear:
    """The parameters, cast as Flax casts them for an input of this dtype."""
    if type(layer) is not nnx.Linear:
        raise TypeError(f"A folded chain takes nnx.Linear itself, got {type(layer).__name__}.")
    _require_defaults(
        layer,
        precision=None,
        preferred_element_type=None,
        dot_general=jax.lax.dot_general,
        promote_dtype=dtypes.promote_dtype,
    )
    parameters = (jnp.zeros((), input_dtype), layer.kernel[...], _value(layer.bias))
    return fold.Linear(*dtypes.promote_dtype(parameters, dtype=layer.dtype)[1:])


def _gain(norm: Any) -> jax.Array:
    from jaxnorm.flax.nnx import RMSNorm  # which imports this module

    if type(norm) not in (nnx.RMSNorm, RMSNorm):
        raise TypeError(
            f"A folded chain takes Flax's or jaxnorm's RMSNorm itself, got {type(norm).__name__}."
        )
    _require_defaults(
        norm, reduction_axes=-1, feature_axes=-1, axis_name=None, promote_dtype=dtypes.promote_dtype
    )
    if norm.scale is None:
        return jnp.ones(norm.num_features, jnp.float32)
    scale = jnp.asarray(norm.scale[...], norm.dtype)
    return 1 + scale.astype(jnp.float32) if getattr(norm, "zero_centered_scale", False) else scale


def _value(parameter: Any) -> jax.Array | None:
    return None if parameter is None else parameter[...]


def _require_defaults(layer: Any, **defaults: Any) -> None:
    for name, default in defaults.items():
        if (value := getattr(layer, name, default)) != default:
            raise ValueError(
                f"A folded chain needs the default {name} of {type(layer).__name__}, got {value!r}."
            )
