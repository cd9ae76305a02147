"""Checks a chain's arrays, and puts its parameters where its rows are."""

from typing import Any

import jax
from jax import lax

from jaxnorm.ops import checks
from jaxnorm.sharding import partitions, replicated, varying_alike, with_partitions


def array(name: str, value: Any, shape: tuple[Any, ...] | None = None) -> jax.Array:
    checked = checks.float_array(name, value)
    if checked.dtype.itemsize > 4:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {checked.dtype}.")
    if shape not in (None, checked.shape):
        raise ValueError(f"{name} must have shape {shape}, got {checked.shape}.")
    return checked


def rows(name: str, value: Any) -> jax.Array:
    checked = array(name, value)
    if checked.ndim == 0 or checked.shape[-1] == 0:
        raise ValueError(f"{name} must have a last axis that is not empty, got shape {checked.shape}.")
    return checked


def placed(activations: Any, parameters: Any) -> tuple[Any, Any]:
    """Splits all rows alike, gathers FSDP parameters, and aligns `shard_map`'s varying axes."""
    leaves = jax.tree.leaves(activations)
    leader = next((leaf for leaf in leaves if any(partitions(leaf)[:-1])), leaves[0])
    splits, mesh = partitions(leader)[:-1], jax.typeof(leader).sharding.mesh

    def free(entry: Any) -> Any:
        axes = tuple(axis for axis in jax.tree.leaves(entry) if axis not in jax.tree.leaves(splits))
        return axes[0] if len(axes) == 1 else axes or None

    activations = jax.tree.map(
        lambda a: with_partitions(a, (*splits, free(partitions(a)[-1])), mesh), activations
    )
    parameters = jax.tree.map(lambda p: with_partitions(p, tuple(map(free, partitions(p)))), parameters)
    return varying_alike((activations, parameters))


def broadcastable(parameter: jax.Array, like: jax.Array) -> jax.Array:
    """A gain or a bias in float32 and with the rank of `like`, gathered if the two are split differently."""
    if partitions(parameter) != partitions(like)[-parameter.ndim :]:
        parameter = replicated(parameter)
    return lax.broadcast_to_rank(parameter.astype("float32"), like.ndim)
