"""Identities that tell the translator where a value of an epilogue should be computed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def keep_in_kernel(value: jax.Array, acc: jax.Array) -> jax.Array:
    """Returns `value`, and has the kernel compute it although it does not depend on the accumulator.

    That saves XLA a pass when the kernel loads the value's ingredients anyway. `value` has the shape of
    `acc`, and may have another dtype and sharding.
    """
    if value.shape != acc.shape:
        raise ValueError(f"value must have the shape of acc, {acc.shape}, got {value.shape}. Broadcast it.")
    return _keep_in_kernel_p.bind(value, acc)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    return _keep_in_kernel_p.bind(*primals), tangents[0]


def _transpose(cotangent: Any, value: Any, acc: Any) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(value) else None, None]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> Any:
    if all(dim is None for dim in dims):
        return _keep_in_kernel_p.bind(*args), None
    front = partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    return _keep_in_kernel_p.bind(*map(front, args, dims)), 0


_keep_in_kernel_p = Primitive("keep_in_kernel")
_keep_in_kernel_p.def_impl(lambda value, acc: value)
_keep_in_kernel_p.def_abstract_eval(lambda value, acc: value)
mlir.register_lowering(_keep_in_kernel_p, lambda context, value, acc: [value])
ad.primitive_jvps[_keep_in_kernel_p] = _jvp
ad.primitive_transposes[_keep_in_kernel_p] = _transpose
batching.fancy_primitive_batchers[_keep_in_kernel_p] = _batch
