"""Turns 16-bit factors into the FP8 ones that the kernel multiplies in their place.

`a` gets a scale for each 128 of K, and `b` one for each block of 128 x 128. On one device, and where a mesh
`splits_only_tokens`, `fuse` makes these casts calls of their own, which GEMMs can share. Elsewhere each
device casts its shards just before its GEMM. Either way, the same arrays cross the network as without FP8.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxnorm.backends.base import Type
from jaxnorm.ops.cast import Cast
from jaxnorm.sharding import mesh_axes, reshaped_by_rows, shard_counts
from jaxnorm.spec.cast import BLOCKS, GROUPS, TILE
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import Factor, Term


def splits_only_tokens(tokens: int, *types: Any) -> bool:
    """Whether an Explicit mesh shards these arrays alike, on their first axis alone and in whole tiles."""
    first = mesh_axes(types[0])[0]
    return (
        all(own.sharding.mesh.are_all_axes_explicit for own in types)
        and all(mesh_axes(own) == [first, *[()] * (own.ndim - 1)] for own in types)
        and (shards := shard_counts(types[0])[0]) > 1
        and tokens % (shards * TILE) == 0
    )


def cast_op(spec: Fp8, k_major: bool, dtype: jax.typing.DTypeLike) -> Cast:
    """The cast of a matrix that has K last, or else first. Its result has K last.

    The cotangent of a float32 product passes through bfloat16, since the cast's kernel works in 16 bits.
    """
    narrow = "float16" if dtype == jax.numpy.float16 else "bfloat16"
    return Cast(spec if k_major else None, None if k_major else spec, narrow, "auto")


def cast_factor(factor: Factor, k: int, spec: Fp8) -> Factor:
    """Matrices of FP8 from arrays whose last axes, or else whose first, hold the `k` elements of K."""
    op, shape = cast_op(spec, factor.k_major, factor.dtype), (-1, k) if factor.k_major else (k, -1)
    pairs = (op.bare(reshaped_by_rows(array, shape))[not factor.k_major] for array in factor.values)
    values, scales = zip(*pairs, strict=True)
    return Factor(values, True, spec, scales, (None,) * len(values))


def cast_shard(term: Term) -> Term:
    """For a term as a `GemmCall` has it, with a batch of one."""
    a, b = term
    k, columns = a.shape[-1], b.shape[1:3] if b.k_major else b.shape[2:]

    def arranged(factor: Factor, *own: int) -> Factor:
        values = tuple(array.reshape(1, *own, -1) for array in factor.values)
        scales = tuple(array[None, None] for array in factor.scales)
        return dataclasses.replace(factor, values=values, scales=scales, unquantized=())

    return Term(
        arranged(cast_factor(a, k, GROUPS), a.shape[1]), arranged(cast_factor(b, k, BLOCKS), *columns)
    )


def cast_shards(terms: Sequence[Term], may_cast: Sequence[bool]) -> tuple[Term, ...]:
    """The terms may hold arrays or types."""

    def cast(term: Term) -> Term:
        if not isinstance(term.a.values[0], Type):
            return cast_shard(term)
        return jax.tree.map(lambda found: Type(found.shape, found.dtype), jax.eval_shape(cast_shard, term))

    return tuple(cast(term) if flag else term for term, flag in zip(terms, may_cast, strict=True))
