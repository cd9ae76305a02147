"""Each token's largest logit and its column, the first of equals. As in JAX, a NaN is the largest."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm.backends.reference.loss import first_largest
from jaxnorm.ops.loss.head import KERNEL_COLUMNS, HeadShard

_GROUP = 64  # columns. The width of every tile of the kernel is a multiple of this.
_THREADS = 4  # Each holds two neighbours out of every eight columns of a row.


class Top(NamedTuple):
    logit: jax.Array
    column: jax.Array


def of_groups(head: HeadShard, z: jax.Array) -> Top:
    """The epilogue's part: the largest of each group of columns. The kernel reduces only floats."""
    group = _group(head)
    groups = head.grouped(head.without_padding(z, -jnp.inf), group)
    if head.backend == "reference":
        places = jnp.expand_dims(jnp.arange(group, dtype=jnp.int32), range(z.ndim))
        return Top(*first_largest(groups, places, groups.max(-1)))
    # Each thread searches its own columns, and only then do the threads compare what they found.
    blocks = (2,) * ((group // KERNEL_COLUMNS).bit_length() - 1)
    bits = groups.reshape(*groups.shape[:-1], *blocks, _THREADS, 2)
    own = _bisected(bits, [*range(z.ndim, bits.ndim - 2), bits.ndim - 1])
    logits, places = (array.reshape(*groups.shape[:-1], _THREADS) for array in own)
    places += np.arange(0, KERNEL_COLUMNS, 2, dtype=z.dtype).reshape((1,) * z.ndim + (-1,))
    maxima = logits.max(-1)
    first = jnp.where(_holds(logits, maxima[..., None]), places, z.dtype.type(group)).min(-1)
    return Top(maxima, first.astype(jnp.uint8))


def _bisected(z: jax.Array, axes: Sequence[int]) -> Top:
    """The largest over `axes`, each of length 2, and how far it lies from the first element in memory.

    It walks down the tree of maxima, for less than half the instructions of testing every element.
    """
    top, first_halves = z, []
    for axis in reversed(axes):
        first, second = _halves(top, axis)
        top = jnp.maximum(first, second)
        first_halves.append(first)
    place, is_first = jnp.zeros_like(top), dict[int, jax.Array]()
    for axis, first in zip(axes, reversed(first_halves), strict=True):
        for decided, choice in is_first.items():
            first = jnp.where(choice, *_halves(first, decided))
        is_first[axis] = _holds(first, top)
        place = jnp.where(is_first[axis], place, place + math.prod(z.shape[axis + 1 :]))
    return Top(top, place)


def _halves(array: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    return lax.index_in_dim(array, 0, axis), lax.index_in_dim(array, 1, axis)


def _holds(part: jax.Array, whole: jax.Array) -> jax.Array:
    """From their maxima, whether a part of some columns holds the largest of them all."""
    return (part == whole) | jnp.isnan(part)


def of_row(head: HeadShard, groups: Top) -> Top:
    """XLA's part, with the column counted over the whole vocabulary."""
    best = groups.logit.argmax(-1, keepdims=True).astype(jnp.int32)
    logit, place = (jnp.take_along_axis(array, best, -1, mode="clip")[..., 0] for array in groups)
    column = head.first_column + best[..., 0] * _group(head) + place.astype(jnp.int32)
    return Top(logit, jnp.minimum(column, head.spec.vocabulary - 1))


def first_of(earlier: Top, later: Top) -> Top:
    is_later = ~(later.logit <= earlier.logit) & ~jnp.isnan(earlier.logit)
    return Top(jnp.maximum(earlier.logit, later.logit), jnp.where(is_later, later.column, earlier.column))


def across(top: Top, axes: tuple[Hashable, ...], vocabulary: int) -> Top:
    """Over the mesh axes that shard the vocabulary."""
    if not axes:
        return top
    # `pmax` may drop a NaN. So it travels as infinity, and its column is made negative to come first.
    is_nan = jnp.isnan(top.logit)
    largest = lax.pmax(jnp.where(is_nan, jnp.inf, top.logit), axes)
    own = jnp.where(top.logit < largest, vocabulary - 1, top.column)
    column = lax.pmin(jnp.where(is_nan, own - vocabulary, own), axes)
    return Top(largest - jnp.where(column < 0, largest, 0), column % vocabulary)


def _group(head: HeadShard) -> int:
    if head.backend == "reference":
        return head.width
    return _GROUP if head.width % KERNEL_COLUMNS else math.gcd(head.width, _GROUP)  # the first is padded
