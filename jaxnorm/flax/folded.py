"""NNX modules that run Flax's own `Linear` and `RMSNorm` layers as one folded chain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from jaxnorm import fold
from jaxnorm.flax.nnx_norms import RMSNorm
from jaxnorm.fold.linear import linears
from jaxnorm.fold.projections import Projection
from jaxnorm.ops import checks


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
    """A projection: `linear`, then a function or a module of its float32 result, as for `flex_gemm`.

    The epilogue may read a module's state, but not change it as `nnx.Dropout` does. Draw the key outside.
    """

    def __init__(self, linear: nnx.Linear, epilogue: Callable[[jax.Array], Any]) -> None:
        self.linear, self.epilogue = linear, epilogue

    def unwrapped(self, dtype: Any) -> fold.Fused:
        return fold.Fused(_linear(self.linear, dtype), self.epilogue)


class LinearNormLinear(nnx.Module):
    """`stream = residual + linear(x)`, then `projections` of `norm(stream)`: `fold.linear_norm_linear`.

    It holds the layers that it is given and has no other parameters. It follows their `dtype`, `epsilon`,
    biases and scales, and all its `Linear` layers must compute in one dtype.

    It reads the layers' parameters and never calls the layers. So it raises an error for a subclass of a
    layer, for a model that Qwix has changed, and for a setting that it would ignore, such as `precision`,
    `reduction_axes` or a norm's own `backend`. Use `jax.default_matmul_precision` and this module's
    `backend`.

    Args:
        projections: An `nnx.Linear`, `HeadNorm`, `SwiGLU` or `Fused`, or a tuple, list or dict of them. For
            an `nnx.List` or an `nnx.Dict`, the results come in a list or a dict.

    Example:
        mlp = LinearNormLinear(out, norm, SwiGLU(gate, up))
        hidden, stream = mlp(attended, stream)
        y = down(hidden.value)  # A plain layer takes no `Gated`.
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
        x = jnp.asarray(x.value if isinstance(x, fold.Gated) else x)
        linear = _linear(self.linear, x.dtype)
        dtype, residual = linear.kernel.dtype, checks.float_array("residual", residual)
        chain = partial(fold.linear_norm_linear, x.astype(dtype), linear, fold=self.fold)
        return _run(self, chain, residual.astype(checks.promoted(residual.dtype, dtype)), linear)


class NormLinear(nnx.Module):
    """`projections` of `norm(x)`, and `x`, for a first layer: `fold.norm_linear`."""

    def __init__(self, norm: nnx.RMSNorm, projections: Any, *, backend: str | None = None) -> None:
        self.norm, self.projections, self.backend = norm, nnx.data(projections), backend

    def __call__(self, x: jax.Array) -> tuple[Any, jax.Array]:
        return _run(self, fold.norm_linear, checks.float_array("x", x))


def _run(
    module: LinearNormLinear | NormLinear, chain: Callable[..., Any], stream: jax.Array, first: Any = None
) -> tuple[Any, jax.Array]:
    """Calls `chain` with the arrays of the module's norm and projections, which follow `first`."""
    gain, dtype = _gain(module.norm), _result_dtype(module.norm, stream)
    held = _with_plain_containers(module.projections)
    projections = jax.tree.map(partial(_unwrapped, input_dtype=dtype), held, is_leaf=_is_layer)
    computed = {linear.kernel.dtype for linear in linears((first, projections))}
    if len(computed) > 1:
        raise TypeError(
            "The Linear layers of a folded chain must compute in one dtype, got "
            f"{' and '.join(sorted(map(str, computed)))}. Give them all the same dtype=."
        )

    def as_in_flax(layer: Any, result: Any) -> Any:
        return result.astype(_result_dtype(layer.norm, result)) if isinstance(layer, HeadNorm) else result

    options = {"eps": module.norm.epsilon, "backend": module.backend}
    results, stream = chain(stream, gain, projections, **options)
    return jax.tree.map(as_in_flax, held, results, is_leaf=_is_layer), stream


def _is_layer(node: Any) -> bool:
    return isinstance(node, nnx.Module | Projection)


def _unwrapped(layer: Any, input_dtype: Any) -> Any:
    if isinstance(layer, Projection):
        name = type(layer).__name__
        raise TypeError(f"A folded module takes jaxnorm.flax.nnx.{name}, got jaxnorm.fold.{name}.")
    if isinstance(layer, HeadNorm | SwiGLU | Fused):
        return layer.unwrapped(input_dtype)
    return _linear(layer, input_dtype)


def _with_plain_containers(projections: Any) -> Any:
    """`nnx.List` and `nnx.Dict` as a list and a dict, which can hold the results."""

    def plain(node: Any) -> Any:
        if isinstance(node, nnx.List | nnx.Dict):
            return _with_plain_containers(list(node) if isinstance(node, nnx.List) else dict(node))
        return node

    return jax.tree.map(plain, projections, is_leaf=_is_layer)


def _result_dtype(norm: Any, x: jax.Array) -> Any:
    return dtypes.canonicalize_dtype(x, _value(norm.scale), dtype=norm.dtype)


def _linear(layer: Any, input_dtype: Any) -> fold.Linear:
    """The parameters, cast as Flax casts them for an input of this dtype."""
    if type(layer) is not nnx.Linear:
        raise TypeError(f"A folded chain takes nnx.Linear itself, got {type(layer).__name__}.")
    _require_no_adapters(layer)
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
    if type(norm) not in (nnx.RMSNorm, RMSNorm):
        raise TypeError(
            f"A folded chain takes Flax's or jaxnorm's RMSNorm itself, got {type(norm).__name__}."
        )
    _require_defaults(
        norm,
        reduction_axes=-1,
        feature_axes=-1,
        axis_name=None,
        promote_dtype=dtypes.promote_dtype,
        backend=None,
    )
    if norm.scale is None:
        return jnp.ones(norm.num_features, jnp.float32)
    scale = jnp.asarray(norm.scale[...], norm.dtype)
    return 1 + scale.astype(jnp.float32) if getattr(norm, "zero_centered_scale", False) else scale


def _value(parameter: Any) -> jax.Array | None:
    return None if parameter is None else parameter[...]


def _require_no_adapters(layer: nnx.Linear) -> None:
    """A chain reads a layer's kernel and never calls the layer, so it would miss what hooks that call."""
    if hasattr(layer, "qwix_path"):  # Qwix sets this on every layer before it creates any adapter
        raise TypeError(
            "A folded chain cannot apply Qwix's LoRA adapters or quantization, because it never calls its "
            "Linear layers. In a model that Qwix has changed, call the layers themselves."
        )
    variables = {name for name, value in vars(layer).items() if isinstance(value, nnx.Variable)}
    if others := sorted(variables - {"kernel", "bias"}):
        raise TypeError(
            f"A folded chain reads only the kernel and bias of a Linear, so it would ignore "
            f"{', '.join(others)}. Merge them into the kernel and delete them, or call the layers themselves."
        )


def _require_defaults(layer: Any, **defaults: Any) -> None:
    for name, default in defaults.items():
        if (value := getattr(layer, name, default)) != default:
            raise ValueError(
                f"A folded chain needs the default {name} of {type(layer).__name__}, got {value!r}."
            )
