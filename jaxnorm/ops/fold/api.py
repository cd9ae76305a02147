"""The public chains."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.core.calls import planned_calls
from jaxnorm.ops import checks
from jaxnorm.ops.fold import arguments
from jaxnorm.ops.fold.chain import Chain, Inputs
from jaxnorm.ops.fold.gated import Gated, GatedArrays, arrays_of, value_of
from jaxnorm.ops.fold.kernels import Kernels
from jaxnorm.ops.fold.linear import Linear, linears
from jaxnorm.ops.fold.projections import Fused, Projection, checked
from jaxnorm.ops.gemm.op import Gemm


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
        fold: Whether the norm goes into the GEMMs or is a kernel between them. `None` folds where
            the GEMM kernel runs. In float16 the forward pass is never folded.
        backend: As for `flex_gemm`.

    Example:
        hidden, s = linear_norm_linear(attended, w_out, s, mlp_gain, SwiGLU(w_gate, w_up))
        (q, k, v), s = linear_norm_linear(hidden, w_down, s, attention_gain, (w_q, w_k, w_v))
    """
    source = arrays_of(x) if isinstance(x, Gated) else arguments.rows("x", x)
    *rows, k = value_of(source).shape
    layer = arguments.linear("linear", linear, k, value_of(source).dtype)
    residual = arguments.array("residual", residual, (*rows, layer.kernel.shape[1]))
    fold = None if fold is None else checks.switch("fold", fold)
    return _run(source, layer, residual, gain, projections, eps, fold, backend)


def norm_linear(
    x: ArrayLike, gain: ArrayLike, projections: Any, *, eps: float = 1e-6, backend: str | None = None
) -> tuple[Any, jax.Array]:
    """`projections` of `rms_norm(x, gain)`, and `x`, for a first layer: the norm is a kernel of its own.

    Continue the residual from the `x` that is returned, and its gradient is added in that kernel.
    The arguments are those of `linear_norm_linear`.
    """
    return _run(None, None, arguments.rows("x", x), gain, projections, eps, None, backend)


def _run(
    x: Any,
    linear: Linear | None,
    residual: jax.Array,
    weight: Any,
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
    weight = arguments.array("gain", weight, (width,))
    checks.fits_float32("eps", eps := checks.eps(eps))

    (x, residual), (linear, weight, listed) = arguments.placed((x, residual), (linear, weight, listed))
    inputs = Inputs(x, linear, residual, weight, [projection.traced(residual) for projection in listed])
    has_effects = any(isinstance(p, Fused) and p.epilogue.jaxpr.effects for p in inputs.projections)
    chain = _choose(inputs, eps, fold, requested_backend(backend))
    # An op can have no side effects or collectives, so a chain with such an epilogue runs as its parts.
    is_op = chain.kernels.backend != "reference" and not has_effects
    results, residual = chain(inputs) if is_op else chain.reference(inputs)
    results = [Gated(r.value, r, chain.kernels) if isinstance(r, GatedArrays) else r for r in results]
    return jax.tree.unflatten(tree, results), residual


def _choose(inputs: Inputs, eps: float, fold: bool | None, backend: str) -> Chain:
    """Settled while tracing, since the two forms save different things. Each is right on any platform."""
    dtype = linears(inputs.projections)[0].kernel.dtype
    # No size is too large: on an H200 at width 4096 the forms tie, and the folded one keeps less memory.
    # In float16, the residual times the weight can overflow, or underflow, before rstd brings it back.
    folds_forward = fold is not False and inputs.linear is not None and dtype != "float16"
    fused = Chain(Kernels(backend), eps, folds_forward, folds_backward=fold is not False)
    if fold or backend in ("cuda", "reference"):
        return fused
    # Without the GEMM kernel, each epilogue would be a pass over a float32 product.
    if backend != "auto":
        reason = f"the {backend} back end has no GEMM"
    elif dtype == "float32":
        reason = (
            "the matrices are float32, and so are their GEMMs; the GEMM kernel takes bfloat16 and float16"
        )
    else:
        plans = [call.plan for call in planned_calls(fused.reference, inputs) if isinstance(call.op, Gemm)]
        if not (refusals := [plan.choice.reason for plan in plans if plan.call is None]):
            return fused
        reason = refusals[0]
    return Chain(Kernels(backend, f"the chain is not folded: {reason}"), eps, False, False)


def _is_projection(node: Any) -> bool:
    """Flax's parameters and layers are pytrees too, but no containers to put results in."""
    return isinstance(node, Projection | Linear) or hasattr(node, "__jax_array__") or callable(node)
