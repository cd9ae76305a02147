"""Each token's largest logit and its column, the first of equals."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.ops.loss.head import GROUP, KERNEL_COLUMNS, HeadShard


class Top(NamedTuple):
    logit: jax.Array
    column: jax.Array


def of_groups(head: HeadShard, z: jax.Array) -> Top:
    """The epilogue's part: one for each group of columns. The kernel reduces only floats."""
    group = _group(head)
    groups = head.grouped(head.without_padding(z, -jnp.inf), group)
    places = jnp.arange(group, dtype=jnp.int32 if head.backend == "reference" else z.dtype)
    maxima = groups.max(-1)
    is_largest = groups == maxima[..., None]
    return Top(
        maxima,
        jnp.where(is_largest, jnp.expand_dims(places, range(z.ndim)), places.dtype.type(group)).min(-1),
    )


def of_row(head: HeadShard, groups: Top) -> Top:
    """XLA's part, with the column counted over the whole vocabulary."""
    best = groups.logit.argmax(-1, keepdims=True).astype(jnp.int32)
    logit, place = (jnp.take_along_axis(array, best, -1, mode="clip")[..., 0] for array in groups)
    place = jnp.where(jnp.isnan(logit), 0, place.astype(jnp.int32))  # A group with a NaN names no place.
    column = head.first_column + best[..., 0] * _group(head) + place
    return Top(logit, jnp.minimum(column, head.spec.vocabulary - 1))


def first_of(earlier: Top, later: Top) -> Top:
    is_later = later.logit > earlier.logit
    return Top(jnp.maximum(earlier.logit, later.logit), jnp.where(is_later, later.column, earlier.column))


def across(top: Top, axes: tuple[Hashable, ...], vocabulary: int) -> Top:
    """Over the mesh axes that shard the vocabulary."""
    if not axes:
        return top
    largest = lax.pmax(top.logit, axes)
    return Top(largest, lax.pmin(jnp.where(top.logit < largest, vocabulary - 1, top.column), axes))


def _group(head: HeadShard) -> int:
    if head.backend == "reference":
        return head.width
    return GROUP if head.width % KERNEL_COLUMNS else math.gcd(head.width, GROUP)  # the first is padded
