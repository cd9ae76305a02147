"""The chains, in plain JAX under `fuse`. The package's docstring has the arithmetic."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.core.calls import planned_calls
from jaxnorm.fold import arguments
from jaxnorm.fold.linear import Gated, Linear, checked_linear, linears, saved
from jaxnorm.fold.projections import Normalised, Projection
from jaxnorm.fusion.api import fuse
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.api import flex_gemm
from jaxnorm.ops.norm.api import rms_norm
from jaxnorm.sharding import partitions, with_partitions


def linear_norm_linear(
    x: ArrayLike | Gated,
    linear: ArrayLike | Linear,
    residual: ArrayLike,
    gain: ArrayLike,
    projections: Any,
    *,
    eps: float = 1e-6,
    fold: bool | None = None,
    backend: str | None = None,
) -> tuple[Any, jax.Array]:
    """`projections` of `rms_norm(s, gain)`, and the new residual `s = residual + x @ linear`.

    Args:
        x: Of shape `(..., K)` and of the dtype of all the matrices, or the `Gated` of an earlier chain.
        linear: A `(K, D)` matrix, or a `Linear`.
        residual: Of shape `(..., D)`. The new residual has its dtype.
        gain: The norm's weight, of shape `(D,)`.
        projections: A `(D, N)` matrix, `Linear`, `HeadNorm`, `SwiGLU` or `Fused`, or any tuple, list or
            dict of them. The results have the same structure.
        fold: Whether the norm goes into the GEMMs or is a kernel between them. `None` means `True`, except
            under `"auto"` where the GEMM kernel does not run. A chain in float16 is never folded.
        backend: As for `fuse`, and in a `Fused` projection as for `flex_gemm`.

    Example:
        hidden, s = linear_norm_linear(attended, w_out, s, mlp_gain, SwiGLU(w_gate, w_up))
        (q, k, v), s = linear_norm_linear(hidden, w_down, s, attention_gain, (w_q, w_k, w_v))
    """
    x = arguments.rows("x", x.value if isinstance(x, Gated) else x)
    layer = checked_linear("linear", linear, x.shape[-1], x.dtype)
    residual = arguments.array("residual", residual, (*x.shape[:-1], layer.kernel.shape[1]))
    fold = None if fold is None else checks.switch("fold", fold)
    norm = _checked_norm(residual, gain, projections, eps, backend, x.dtype)
    (x, residual), (layer, norm) = arguments.placed((x, residual), (layer, norm))
    layer = layer.with_columns_like(residual)
    if x.dtype == jnp.float16:  # The stream times the gain can leave its range before rstd brings it back.
        fold = False
    elif fold is None:
        fold = norm.backend in ("cuda", "reference") or _has_gemm_kernels(x, layer, residual, norm)

    def chain() -> tuple[Any, jax.Array]:
        stream = with_partitions(layer.apply(x, residual.dtype) + residual, partitions(residual))
        if not fold:
            return norm.separate(stream), stream
        stream = saved(stream)
        return norm.folded(stream), stream

    return fuse(chain, norm.backend)()


def norm_linear(
    x: ArrayLike, gain: ArrayLike, projections: Any, *, eps: float = 1e-6, backend: str | None = None
) -> tuple[Any, jax.Array]:
    """`projections` of `rms_norm(x, gain)`, and `x`, for a first layer: the norm is a kernel of its own.

    Continue the residual from the `x` that is returned, and its gradient is added in that kernel.
    The arguments are those of `linear_norm_linear`.
    """
    x = arguments.rows("x", x)
    x, norm = arguments.placed(x, _checked_norm(x, gain, projections, eps, backend))
    return fuse(lambda: (norm.separate(x), x), norm.backend)()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ProjectedNorm:
    """The norm and the layers that read it. `projections` has the caller's structure."""

    gain: jax.Array
    projections: Any
    eps: float = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})

    def folded(self, stream: jax.Array) -> Any:
        """`rstd` is one number a row, so it may wait until after the next GEMMs."""
        stream = stream.astype(jnp.float32)
        squares = saved(jnp.square(stream).sum(-1, keepdims=True))
        # The second sum has one term. Without it, `explain` would list this as a norm that `fuse` missed.
        rstd = lax.rsqrt(squares.sum(-1, keepdims=True) / self.gain.size + self.eps)
        rows = stream * arguments.broadcastable(self.gain, stream)
        return self._projected(rows.astype(self._dtype), rstd)

    def separate(self, stream: jax.Array) -> Any:
        rows = rms_norm(stream, self.gain, eps=self.eps, out_dtype=self._dtype, backend=self.backend)
        return self._projected(rows, None)

    @property
    def _dtype(self) -> Any:
        return linears(self.projections)[0].kernel.dtype

    def _projected(self, rows: jax.Array, rstd: jax.Array | None) -> Any:
        project = Normalised(rows, rstd, self.backend).project
        return jax.tree.map(project, self.projections, is_leaf=_is_projection)


def _checked_norm(
    stream: jax.Array, gain: Any, projections: Any, eps: float, backend: str | None, dtype: Any = None
) -> _ProjectedNorm:
    """Without a `dtype`, the first matrix sets it for the others."""
    if not (arrays := jax.tree.leaves(projections, is_leaf=_is_flax)):
        raise ValueError(f"projections must hold at least one matrix, got {projections!r}.")
    width, dtype = stream.shape[-1], dtype or arguments.array("projections", arrays[0]).dtype

    def checked(path: Any, node: Any) -> Linear | Projection:
        name = f"projections{jax.tree_util.keystr(path)}"
        if isinstance(node, Projection):
            return node.checked(name, width, dtype)
        return checked_linear(name, node, width, dtype)

    projections = jax.tree.map_with_path(checked, projections, is_leaf=_is_projection)
    checks.fits_float32("eps", eps := checks.eps(eps))
    gain = arguments.array("gain", gain, (width,))
    return _ProjectedNorm(gain, projections, eps, requested_backend(backend))


def _has_gemm_kernels(x: jax.Array, layer: Linear, residual: jax.Array, norm: _ProjectedNorm) -> bool:
    """Without the kernel, each product would need a pass of its own for the factor `rstd`."""

    def gemms() -> list[jax.Array]:
        def scaled(product: jax.Array) -> jax.Array:
            return (product * residual.sum(-1, keepdims=True)).astype(x.dtype)

        rows = flex_gemm(x, layer.kernel, scaled, backend="auto")
        return [flex_gemm(rows, p.kernel, scaled, backend="auto") for p in linears(norm.projections)]

    return norm.backend == "auto" and all(call.plan.call for call in planned_calls(gemms))


def _is_flax(node: Any) -> bool:
    """Flax's parameters and layers are pytrees too, but no containers to put results in."""
    return hasattr(node, "__jax_array__") or callable(node)


def _is_projection(node: Any) -> bool:
    return isinstance(node, Projection | Linear) or _is_flax(node)
