"""The public chains."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.ops import checks
from jaxnorm.ops.fold import arguments, chain, choice
from jaxnorm.ops.fold.gated import Gated, value_of
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.ops.fold.projections import Projection, checked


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
    """`projections` of `rms_norm(stream, gain)`, and `stream = residual + x @ linear`, with no norm kernel.

    Args:
        x: Of shape `(..., K)` and of the dtype of all the matrices, or the `Gated` of an earlier chain.
        linear: A `(K, D)` matrix, or a `Linear`.
        residual: Of shape `(..., D)`. The new stream has its dtype.
        gain: The norm's weight, of shape `(D,)`.
        projections: A `(D, N)` matrix, `Linear`, `HeadNorm`, `SwiGLU` or `Fused`, or any tuple, list or
            dict of them. The results have the same structure.
        fold: Whether the norm goes into the GEMMs or is a kernel between them. `None` folds where
            the GEMM kernel runs. In float16 the forward pass is never folded.
        backend: As for `flex_gemm`.

    Example:
        hidden, stream = linear_norm_linear(attended, w_out, stream, mlp_gain, SwiGLU(w_gate, w_up))
        (q, k, v), stream = linear_norm_linear(hidden, w_down, stream, attention_gain, (w_q, w_k, w_v))
    """
    source = x if isinstance(x, Gated) else arguments.rows("x", x)
    *rows, depth = value_of(source).shape
    layer = arguments.linear("linear", linear, depth, value_of(source).dtype)
    stream = arguments.array("residual", residual, (*rows, layer.kernel.shape[1]))
    fold = None if fold is None else checks.switch("fold", fold)
    return _run(source, layer, stream, gain, projections, eps, fold, backend)


def norm_linear(
    x: ArrayLike, gain: ArrayLike, projections: Any, *, eps: float = 1e-6, backend: str | None = None
) -> tuple[Any, jax.Array]:
    """`projections` of `rms_norm(x, gain)`, and `x`, for a first layer: the norm is a kernel of its own.

    Continue the stream from the `x` that is returned, and its gradient is added in that kernel.
    The arguments are those of `linear_norm_linear`.
    """
    return _run(None, None, arguments.rows("x", x), gain, projections, eps, None, backend)


def _run(
    x: Any,
    linear: Linear | None,
    residual: jax.Array,
    gain: Any,
    projections: Any,
    eps: float,
    fold: bool | None,
    backend: str | None,
) -> tuple[Any, jax.Array]:
    given, tree = jax.tree.flatten_with_path(projections, _is_projection)
    if not given:
        raise ValueError(f"projections must hold at least one matrix, got {projections!r}.")
    names = [f"projections{jax.tree_util.keystr(path)}" for path, _ in given]
    first = next(iter(jax.tree.leaves((linear, projections))), None)
    width, dtype = residual.shape[-1], arguments.array(names[0], first).dtype
    listed = [checked(name, node, width, dtype) for name, (_, node) in zip(names, given, strict=True)]
    gain = arguments.array("gain", gain, (width,))
    checks.fits_float32("eps", eps := checks.eps(eps))

    (x, residual), (linear, gain, listed) = arguments.placed((x, residual), (linear, gain, listed))
    inputs = chain.Inputs(x, linear, residual, gain, [projection.explicit(residual) for projection in listed])
    options = choice.choose(inputs, dtype, eps, fold, requested_backend(backend))
    if options.steps.backend == "reference":
        (results, stream), _ = chain.forward(options, inputs)
    else:
        results, stream = chain.differentiable(options, inputs)
    return jax.tree.unflatten(tree, results), stream


def _is_projection(node: Any) -> bool:
    """Flax's parameters and layers are pytrees too, but no containers to put results in."""
    return isinstance(node, Projection | Linear) or hasattr(node, "__jax_array__") or callable(node)
