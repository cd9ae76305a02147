"""Small array helpers that keep a chain's types consistent on an Explicit mesh."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.sharding import partitions, with_partitions


def to_float32(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32)


def broadcastable(parameter: jax.Array, like: jax.Array) -> jax.Array:
    """The parameter with the rank of `like`, gathered if an Explicit mesh splits the two differently."""
    if partitions(parameter) != partitions(like)[-parameter.ndim :]:
        parameter = with_partitions(parameter, (None,) * parameter.ndim)
    return lax.broadcast_to_rank(parameter, like.ndim)


def sharded_like(array: jax.Array, like: jax.Array) -> jax.Array:
    return with_partitions(array, partitions(like))


def split_last(array: jax.Array, size: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)
