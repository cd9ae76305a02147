"""Linear, residual add, RMSNorm and projections, and their gradient. docs/folding.md has the arithmetic."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.compiler.markers import keep_in_kernel
from jaxnorm.core.op import Broadcast, Composite, Op
from jaxnorm.ops.fold.arrays import broadcastable, sharded_like, to_float32
from jaxnorm.ops.fold.gated import batched, linear_backward, value_of
from jaxnorm.ops.fold.kernels import Kernels
from jaxnorm.ops.fold.linear import Linear, is_linear, linears
from jaxnorm.ops.fold.projections import Normalised, Projection
from jaxnorm.sharding import partitions, shard_counts

_WARP_ROWS = 16  # with fewer to a group, the partial sums of the norm weight's gradient are too large


class Inputs(NamedTuple):
    """Without `x` and `linear`, the chain starts at the norm."""

    x: Any
    linear: Linear | None
    residual: Any
    weight: jax.Array  # the norm's
    projections: list[Projection]


class Saved(NamedTuple):
    inputs: Inputs
    new_residual: jax.Array
    rstd: jax.Array
    normalised: jax.Array | None  # if a norm kernel made it
    projections: list[Any]


@dataclass(frozen=True)
class Chain(Composite):
    """From `Inputs` to the list of the projections' results, and the new residual."""

    kernels: Kernels
    eps: float
    folds_forward: bool
    folds_backward: bool  # where the projections allow it

    def reference(self, inputs: Inputs) -> tuple[list[Any], jax.Array]:
        return self.forward(inputs, None)[0]

    def batch(self, inputs: Inputs, mapped: Inputs, broadcast: Broadcast) -> tuple[Op, Inputs] | None:
        """The examples become rows, unless they have layers of their own."""
        if any(jax.tree.leaves((mapped.linear, mapped.weight))):
            return None
        x, residual = batched((inputs.x, inputs.residual), (mapped.x, mapped.residual), broadcast)
        projections: list[Any] = [
            p.batched(m, residual) for p, m in zip(inputs.projections, mapped.projections, strict=True)
        ]
        if not all(projections):
            return None
        return self, inputs._replace(x=x, residual=residual, projections=projections)

    def forward(self, inputs: Inputs, wanted: Any) -> tuple[Any, Saved]:
        x, linear, residual, weight, projections = inputs
        kernels, dtype = self.kernels, linears(projections)[0].kernel.dtype
        linear = linear and linear.gathered_to_match(1, partitions(residual)[-1])
        if linear is None:
            rows, total, rstd = kernels.norm(residual, None, weight, self.eps, dtype)
        elif not self.folds_forward:
            rows, total, rstd = kernels.norm(
                linear.apply(value_of(x), kernels), residual, weight, self.eps, dtype
            )
        else:

            def epilogue(acc: jax.Array) -> tuple[jax.Array, ...]:
                s = round_to(linear.biased(acc) + to_float32(residual), residual.dtype)
                weighted = s * broadcastable(to_float32(weight), s)
                return weighted.astype(dtype), s.astype(residual.dtype), (s * s).sum(-1, keepdims=True)

            rows, total, squares = kernels.row_parallel_gemm(value_of(x), linear.kernel, epilogue)
            rstd = lax.rsqrt(squares / weight.size + self.eps)

        normalised = Normalised(rows, rstd, self.folds_forward, kernels)
        results, saved = zip(*(projection.forward(normalised) for projection in projections), strict=True)
        total, kept = sharded_like(total, residual), None if self.folds_forward else rows
        return (list(results), total), Saved(inputs._replace(residual=None), total, rstd, kept, list(saved))

    def backward(self, saved: Saved, cotangents: Any, wanted: Any) -> Inputs:
        (x, linear, _, weight, projections), total, kernels = saved.inputs, saved.new_residual, self.kernels
        dresults, dtotal = cotangents
        each = zip(projections, saved.projections, dresults, strict=True)
        dprojections, dots = zip(
            *(p.backward(kept, dresult, kernels) for p, kept, dresult in each), strict=True
        )
        factors = _factors(dprojections, projections, total)

        has_row_groups = total.ndim > 1 and total.shape[-2] // shard_counts(total)[-2] % _WARP_ROWS == 0
        if self.folds_backward and all(term is not None for term in dots) and has_row_groups:
            dsum, dresidual, dweight, normalised = self._folded_backward(
                saved, factors, sum(dots[1:], dots[0]), dtotal
            )
        else:
            if (normalised := saved.normalised) is None:
                normalised = to_float32(total) * saved.rstd * broadcastable(to_float32(weight), total)
                normalised = normalised.astype(linears(projections)[0].kernel.dtype)
            dy = self._input_cotangent(factors) if factors else jnp.zeros_like(normalised)
            dsum, dresidual, dweight = kernels.norm_backward(total, saved.rstd, weight, dy, dtotal)

        def finish(layer: Any, gradient: Any) -> Any:
            if not is_linear(layer):
                return gradient
            return Linear(None) if gradient.kernel is None else layer.gradient(normalised, gradient.kernel)

        dx, dlinear = (None, None) if linear is None else linear_backward(kernels, x, linear, dsum)
        finished = jax.tree.map(finish, projections, list(dprojections), is_leaf=is_linear)
        return Inputs(dx, dlinear, sharded_like(dresidual, total), sharded_like(dweight, weight), finished)

    def _folded_backward(
        self, saved: Saved, factors: list[Any], dots: jax.Array, dtotal: Any
    ) -> tuple[Any, ...]:
        """The norm's backward in the epilogue of the last GEMM of `dy`, which also remakes `y`.

        The backward needs the mean of `dy * y` over a whole row, which no tile sees. But that sum equals
        the projections' `dots`, so it is known before the GEMM starts.
        """
        total, rstd, weight = saved.new_residual, saved.rstd, saved.inputs.weight
        *others, (dz, kernel) = factors
        earlier = self._input_cotangent(others) if others else None
        mean = dots / weight.size

        def epilogue(acc: jax.Array) -> tuple[Any, ...]:
            dy = acc if earlier is None else acc + to_float32(earlier)
            h, w = to_float32(total) * rstd, broadcastable(to_float32(weight), acc)
            ds = (dy * w - h * mean) * rstd
            ds = ds if dtotal is None else ds + to_float32(dtotal)
            rounded = {dtype: ds.astype(dtype) for dtype in (dz.dtype.name, total.dtype.name)}
            return rounded, (dy * h).sum(range(acc.ndim - 1)), keep_in_kernel(h * w, acc).astype(dz.dtype)

        ds, dweight, normalised = self.kernels.row_parallel_gemm(dz, kernel, epilogue, transpose_b=True)
        return ds[dz.dtype.name], ds[total.dtype.name], dweight, normalised

    def _input_cotangent(self, factors: list[Any]) -> jax.Array:
        """XLA folds the sum so far into each GEMM, but only if the GEMM is the add's first operand."""
        terms = (self.kernels.dot(dz, kernel, transpose_b=True) for dz, kernel in factors)
        return functools.reduce(lambda total, term: term + total, terms)


def _factors(dprojections: Any, projections: Any, new_residual: jax.Array) -> list[Any]:
    """`dz` and the kernel of each layer whose result is read."""
    layers = linears(projections)
    splits = partitions(new_residual)[-1], *(partitions(layer.kernel)[0] for layer in layers)
    pairs = zip(linears(dprojections), layers, strict=True)
    return [
        (dz.kernel, layer.gathered_to_match(0, *splits).kernel)
        for dz, layer in pairs
        if dz.kernel is not None
    ]
