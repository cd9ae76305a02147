"""Linear, residual add, RMSNorm and projections, and their gradient. docs/folding.md has the arithmetic."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.ops.fold.gated import linear_backward, value_of
from jaxnorm.ops.fold.linear import Linear, is_linear, linears
from jaxnorm.ops.fold.mapping import mapped_alike
from jaxnorm.ops.fold.projections import Normalised, Projection
from jaxnorm.ops.fold.steps import Steps, dot, given, local_extent, partial_sums, row, sharded_like, wide
from jaxnorm.sharding import partitions

_GROUP_ROWS = 16  # of a partial sum of the gain's gradient: one warp's, since more would spill registers


@dataclass(frozen=True)
class Options:
    steps: Steps
    eps: float
    fold: bool  # the norm's forward pass
    fold_backward: bool  # and its backward pass, where the projections allow
    precision: str | None  # `jax.default_matmul_precision` at the call


class Inputs(NamedTuple):
    """Without `x` and `linear`, the chain starts at the norm."""

    x: Any
    linear: Linear | None
    residual: Any
    gain: jax.Array
    projections: list[Projection]


class Saved(NamedTuple):
    inputs: Inputs
    stream: jax.Array
    rstd: jax.Array
    normalised: jax.Array | None  # if a norm kernel made it
    projections: list[Any]


def forward(options: Options, inputs: Inputs) -> tuple[tuple[list[Any], Any], Saved]:
    """The projections' results and the stream, and what the backward pass needs."""
    x, linear, residual, gain, projections = inputs
    steps, dtype = options.steps, linears(projections)[0].kernel.dtype
    linear = linear and linear.meeting(1, partitions(residual)[-1])
    if linear is None:
        rows, stream, rstd = steps.norm(residual, None, gain, options.eps, dtype)
    elif not options.fold:
        rows, stream, rstd = steps.norm(linear.apply(value_of(x)), residual, gain, options.eps, dtype)
    else:

        def epilogue(acc: jax.Array) -> tuple[jax.Array, ...]:
            s = round_to(linear.biased(acc) + wide(residual), residual.dtype)
            return (s * row(gain, s)).astype(dtype), s.astype(residual.dtype), partial_sums(s * s)

        rows, stream, squares = steps.gemm(value_of(x), linear.kernel, epilogue)
        rstd = lax.rsqrt(squares.sum(-1, keepdims=True) / gain.size + options.eps)

    normalised = Normalised(rows, rstd, options.fold, steps)
    results, saved = zip(*(projection.forward(normalised) for projection in projections), strict=True)
    stream = sharded_like(stream, residual)
    outputs = mapped_alike((list(results), stream))
    kept = None if options.fold else rows
    return outputs, Saved(inputs._replace(residual=None), stream, rstd, kept, list(saved))


def _backward(options: Options, saved: Saved, cotangents: Any) -> tuple[Inputs]:
    (x, linear, _, gain, projections), steps = saved.inputs, options.steps
    dresults, dstream = cotangents[0], given(cotangents[1])
    each = zip(projections, saved.projections, dresults, strict=True)
    dprojections, dots = zip(*(p.backward(kept, dresult, steps) for p, kept, dresult in each), strict=True)
    factors = _factors(dprojections, projections, saved.stream)

    has_row_groups = saved.stream.ndim > 1 and local_extent(saved.stream, -2) % _GROUP_ROWS == 0
    if options.fold_backward and all(term is not None for term in dots) and has_row_groups:
        dsum, dresidual, dgain, normalised = _folded_backward(
            steps, saved, factors, sum(dots[1:], dots[0]), dstream
        )
    else:
        if (normalised := saved.normalised) is None:
            dtype = linears(projections)[0].kernel.dtype
            normalised = (wide(saved.stream) * saved.rstd * row(gain, saved.stream)).astype(dtype)
        dy = _input_cotangent(factors) if factors else jnp.zeros_like(normalised)
        dsum, dresidual, dgain = steps.norm_backward(saved.stream, saved.rstd, gain, dy, dstream)

    def finish(layer: Any, gradient: Any) -> Any:
        if not is_linear(layer):
            return gradient
        return None if given(gradient.kernel) is None else layer.gradient(normalised, gradient.kernel)

    dx, dlinear = (None, None) if linear is None else linear_backward(x, linear, dsum)
    finished = jax.tree.map(finish, projections, list(dprojections), is_leaf=is_linear)
    return (Inputs(dx, dlinear, sharded_like(dresidual, saved.stream), sharded_like(dgain, gain), finished),)


def _factors(dprojections: Any, projections: Any, stream: jax.Array) -> list[Any]:
    """`dz` and the kernel of each layer whose result is read."""
    layers = linears(projections)
    splits = partitions(stream)[-1], *(partitions(layer.kernel)[0] for layer in layers)
    pairs = zip(linears(dprojections), layers, strict=True)
    return [
        (dz.kernel, layer.meeting(0, *splits).kernel) for dz, layer in pairs if given(dz.kernel) is not None
    ]


def _folded_backward(
    steps: Steps, saved: Saved, factors: list[Any], dots: jax.Array, dstream: jax.Array | None
) -> tuple[Any, ...]:
    """The norm's backward in the epilogue of the last GEMM of `dy`, which also remakes the normalised rows.

    Its one sum over a whole row, of `dy * y`, is known beforehand: it equals the projections' `dots`.
    """
    stream, rstd, gain = saved.stream, saved.rstd, saved.inputs.gain
    *others, (dz, kernel) = factors
    earlier = _input_cotangent(others) if others else None
    mean = dots / gain.size

    def epilogue(acc: jax.Array) -> tuple[Any, ...]:
        dy = acc if earlier is None else acc + wide(earlier)
        h, w = wide(stream) * rstd, row(gain, acc)
        ds = (dy * w - h * mean) * rstd
        ds = ds if dstream is None else ds + wide(dstream)
        *outer, rows, width = acc.shape
        dgains = (dy * h).reshape(*outer, rows // _GROUP_ROWS, _GROUP_ROWS, width).sum(-2)
        rounded = {dtype: ds.astype(dtype) for dtype in (dz.dtype.name, stream.dtype.name)}
        # What does not depend on `acc` would be left to XLA.
        y = jnp.where(sharded_like(acc > 0, ds), sharded_like(h * w, ds), sharded_like(h * w, ds))
        return rounded, dgains, y.astype(dz.dtype)

    ds, dgains, normalised = steps.gemm(dz, kernel, epilogue, transpose_b=True)
    dgain = dgains.sum(range(dgains.ndim - 1)).astype(gain.dtype)
    return ds[dz.dtype.name], ds[stream.dtype.name], dgain, normalised


def _input_cotangent(factors: list[Any]) -> jax.Array:
    """XLA folds the sum so far into each GEMM, but only if the GEMM is the add's first operand."""
    terms = (dot(dz, kernel, transpose_b=True) for dz, kernel in factors)
    return functools.reduce(lambda total, term: term + total, terms)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(options: Options, inputs: Inputs) -> tuple[list[Any], Any]:
    return forward(options, inputs)[0]


def _forward_rule(options: Options, primals: Any) -> Any:
    with jax.default_matmul_precision(options.precision):
        return forward(options, custom_vjp_primal_tree_values(primals))


def _backward_rule(options: Options, saved: Saved, cotangents: Any) -> tuple[Inputs]:
    with jax.default_matmul_precision(options.precision):
        return _backward(options, saved, cotangents)


# The rules are traced later, when a `with jax.default_matmul_precision` around the call may have ended.
differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
