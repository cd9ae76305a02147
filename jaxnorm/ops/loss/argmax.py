"""Each token's largest logit and its column, the first of equals. As in JAX, a NaN is the largest."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.loss import first_largest
from jaxnorm.ops.loss.head import GROUP, KERNEL_COLUMNS, HeadShard


class Top(NamedTuple):
    logit: jax.Array
    column: jax.Array


def of_groups(head: HeadShard, z: jax.Array) -> Top:
    """The epilogue's part: the largest of each group of columns. The kernel reduces only floats."""
    group = _group(head)
    groups = head.grouped(head.without_padding(z, -jnp.inf), group)
    places = jnp.arange(group, dtype=jnp.int32 if head.backend == "reference" else z.dtype)
    maxima = groups.max(-1)
    places = jnp.expand_dims(places, range(z.ndim))
    if head.backend == "reference":
        return Top(*first_largest(groups, places, maxima))
    is_largest = (groups == maxima[..., None]) | jnp.isnan(groups)
    return Top(maxima, jnp.where(is_largest, places, places.dtype.type(group)).min(-1))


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
    return GROUP if head.width % KERNEL_COLUMNS else math.gcd(head.width, GROUP)  # the first is padded
