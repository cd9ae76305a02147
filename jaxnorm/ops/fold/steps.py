"""The GEMMs and the norm passes that a chain is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxnorm.backends.reference import norm as reference
from jaxnorm.backends.reference.gemm import product
from jaxnorm.ops.explain import mark_reference
from jaxnorm.ops.gemm.api import call as call_gemm
from jaxnorm.ops.gemm.vjp import bare_gemm
from jaxnorm.ops.norm import primitives
from jaxnorm.sharding import partitions, shard_counts, with_partitions
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, Gradients, NormSpec

_GROUP_COLS = 64  # of a partial sum: the most that divides every tile of the kernel


@dataclass(frozen=True)
class Steps:
    """Runs them on a back end. Without `fuse`, epilogues are left to XLA, after a plain GEMM."""

    backend: str
    fuse: bool

    def gemm(
        self, a: jax.Array, b: jax.Array, epilogue: Callable[..., Any], transpose_b: bool = False
    ) -> Any:
        if self.fuse:  # a `custom_vjp` inside the chain's own would rule out forward over reverse
            return call_gemm(bare_gemm, a, b, epilogue, transpose_b, self.backend)
        return epilogue(wide(dot(a, b, transpose_b)))

    def norm(
        self, x: jax.Array, residual: jax.Array | None, gain: jax.Array, eps: float, dtype: Any
    ) -> tuple[Any, Any, Any]:
        """The normalised rows, the stream and `rstd`."""
        inputs = ForwardInputs(x, residual=residual, weight=_beside(gain, x))
        spec = _rms_norm(eps, dtype, None if residual is None else residual.dtype)
        if self.backend == "reference":
            inputs = inputs._replace(x=mark_reference(x, spec.name, self.backend))
            outputs = reference.forward(inputs, spec, statistics=True)
        else:
            outputs = primitives.forward(inputs, spec, True, self.backend)
        return outputs.y, x if residual is None else outputs.new_residual, outputs.rstd

    def norm_backward(
        self,
        stream: jax.Array,
        rstd: jax.Array,
        gain: jax.Array,
        dy: jax.Array,
        dnew_residual: jax.Array | None,
    ) -> tuple[Any, Any, Any]:
        """The stream's cotangent, in the dtype of `dy` and in its own, and that of the gain."""
        inputs = BackwardInputs(stream, dy, rstd, None, dnew_residual, _beside(gain, stream))
        dtypes = BackwardOutputs(dy.dtype, None if stream.dtype == dy.dtype else stream.dtype, gain.dtype)
        spec = _rms_norm(0.0, dy.dtype, None)  # eps is in rstd
        dx, dnew_residual, dgain, _ = primitives.backward(
            inputs, spec, Gradients(dtypes, dy.dtype, ()), self.backend
        )
        assert dgain is not None
        return dx, dx if dnew_residual is None else dnew_residual, dgain.reshape(gain.shape)


def _rms_norm(eps: float, out_dtype: Any, residual_dtype: Any) -> NormSpec:
    return NormSpec(
        center=False,
        axes=(-1,),
        eps=eps,
        weight_offset=0.0,
        x_scale=1.0,
        out_scale=1.0,
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        round_before_weight=False,
        round_residual=residual_dtype is not None,
        quantize=None,
    )


def dot(a: jax.Array, b: jax.Array, transpose_b: bool = False) -> jax.Array:
    """XLA's GEMM, rounded to the dtype of its factors."""
    return product(a, b, transpose_b, a.dtype)


def wide(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32)


def row(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A parameter in float32, with the rank of `like`."""
    return _beside(wide(vector), like)


def _beside(parameter: jax.Array, like: jax.Array) -> jax.Array:
    """With the rank of `like`, and gathered if an Explicit mesh splits the two differently."""
    if partitions(parameter) != partitions(like)[-parameter.ndim :]:
        parameter = with_partitions(parameter, (None,) * parameter.ndim)
    return lax.broadcast_to_rank(parameter, like.ndim)


def split_last(array: jax.Array, size: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def local_extent(array: jax.Array, axis: int) -> int:
    """The part of an axis that one device of an Explicit mesh holds."""
    return array.shape[axis] // shard_counts(array)[axis]


def sharded_like(array: jax.Array, like: jax.Array) -> jax.Array:
    return with_partitions(array, partitions(like))


def partial_sums(terms: jax.Array) -> jax.Array:
    """As much of each row's sum as one tile of a GEMM can take."""
    return split_last(terms, math.gcd(local_extent(terms, -1), _GROUP_COLS)).sum(-1)


def given(cotangent: Any) -> Any:
    """None for the cotangent of a result that nothing reads."""
    return None if isinstance(cotangent, SymbolicZero) else cotangent


def or_zeros(cotangent: Any, like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like) if isinstance(cotangent, SymbolicZero) else cotangent
