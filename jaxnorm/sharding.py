"""What an array's type says about its sharding: Explicit mesh axes, and `shard_map`'s varying axes."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def partitions(array: Any) -> tuple[Any, ...]:
    """One `PartitionSpec` entry for each axis of an array or of its type."""
    aval = _type_of(array)
    return (*aval.sharding.spec.partitions, *[None] * aval.ndim)[: aval.ndim]


def mesh_axes(array: Any) -> list[tuple[Any, ...]]:
    """The Explicit mesh axes that shard each axis of an array or its type. One of size 1 does not count."""
    sizes = _type_of(array).sharding.mesh.shape
    return [tuple(name for name in jax.tree.leaves(entry) if sizes[name] > 1) for entry in partitions(array)]


def shard_counts(array: Any) -> list[int]:
    """Into how many parts an Explicit mesh cuts each axis of an array or of its type."""
    mesh = _type_of(array).sharding.mesh
    return [math.prod(mesh.shape[name] for name in names) for names in mesh_axes(array)]


def explicit_sharding(wanted: tuple[Any, ...], *arrays: jax.Array) -> NamedSharding | None:
    """`wanted` on the first of the arrays' meshes that has Explicit axes. A host array has no mesh."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((NamedSharding(mesh, PartitionSpec(*wanted)) for mesh in meshes if mesh.explicit_axes), None)


def has_stray_array(arrays: Any) -> bool:
    """Whether a host array must join the others' Explicit mesh, which without `set_mesh` takes a `jit`."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    is_mixed = any(mesh.explicit_axes for mesh in meshes) and any(mesh.empty for mesh in meshes)
    return is_mixed and jax.sharding.get_abstract_mesh().empty


def with_partitions(array: jax.Array, wanted: tuple[Any, ...], mesh: Any = None) -> jax.Array:
    """Reshards over the Explicit axes of `mesh`, by default the array's own, where the type differs."""
    sharding = jax.typeof(array).sharding
    if partitions(array) == wanted and not sharding.spec.reduced:
        return array
    return jax.reshard(array, NamedSharding(mesh or sharding.mesh, PartitionSpec(*wanted)))


def replicated(array: jax.Array) -> jax.Array:
    """The whole array on every device of its Explicit mesh."""
    return with_partitions(array, (None,) * array.ndim)


def reshaped_by_rows(array: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    """For an array that is sharded on its first axis at most. The result's first axis is sharded alike."""
    return reshaped(array, shape, (mesh_axes(array)[0] or None,))


def reshaped(array: jax.Array, shape: tuple[Any, ...], wanted: tuple[Any, ...]) -> jax.Array:
    """With these partitions on an Explicit mesh, where JAX cannot always infer them."""
    return jnp.reshape(array, shape, out_sharding=explicit_sharding(wanted, array))


def squeezed(array: jax.Array, axes: list[int]) -> jax.Array:
    """A mesh axis of size 1 may shard these axes, and the gradient of `lax.squeeze` would not put it back."""
    kept = tuple(None if axis in axes else entry for axis, entry in enumerate(partitions(array)))
    return lax.squeeze(array if kept == partitions(array) else with_partitions(array, kept), axes)


def varying_alike(arrays: Tree) -> Tree:
    """Inside `shard_map`, gives all arrays the same varying axes. It transposes to a weight's one `psum`."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    union = frozenset().union(*map(varying, jax.tree.leaves(arrays)))

    def vary(array: jax.Array) -> jax.Array:
        missing = union - varying(array)
        return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def _type_of(array: Any) -> Any:
    # `jax.typeof` refuses an argument that is a type already.
    return array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
