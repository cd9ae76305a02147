"""An elementwise escape hatch for epilogues."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxnorm.compiler.graph import Graph, trace
from jaxnorm.sharding import varying_alike

_REGISTER_TYPES = ("float32", "int32", "uint32", "bfloat16", "float16", "int16", "uint16")


def inline_ptx(instructions: str, *args: ArrayLike, reference: Callable[..., jax.Array]) -> jax.Array:
    """Applies PTX to each element inside a `flex_gemm` kernel, and `reference` everywhere else.

    Args:
        instructions: PTX that writes `$0` and reads `$1`, `$2`, ... It may declare its own registers,
            and must have no side effects.
        args: Floats or integers of 16 or 32 bits that broadcast together. Each is in a register of its size.
        reference: The same elementwise function in `jax.numpy`, of the arguments alone. It gives the
            result's dtype, which is such a type too, and the gradient.

    Example:
        jaxnorm.inline_ptx("tanh.approx.f32 $0, $1;", acc, reference=jnp.tanh)
    """
    if not isinstance(instructions, str):
        raise TypeError(f"instructions must be a string of PTX, got {type(instructions).__name__}.")
    instructions = re.sub(r"//.*", "", instructions)  # a last comment would swallow the kernel's own brace
    named = {int(number) for number in re.findall(r"\$(\d+)", instructions)}
    if not args or 0 not in named or max(named) > len(args):
        raise ValueError(
            f"instructions must write $0 from one or more arguments, $1 and up; got {len(args)} arguments "
            f"for {instructions!r}."
        )
    arrays = varying_alike(jnp.broadcast_arrays(*args))
    # It is traced now, since what it closes over may change before the call is lowered.
    traced = trace(reference, *arrays)[0]
    if [aval.shape for aval in traced.out_avals] != [arrays[0].shape]:
        raise ValueError(
            f"reference must return one array of shape {arrays[0].shape}, got {traced.out_avals}."
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ValueError("reference must not close over traced arrays; pass them as arguments.")
    dtype = traced.out_avals[0].dtype
    for found in (dtype, *(array.dtype for array in arrays)):
        if found.name not in _REGISTER_TYPES:
            raise TypeError(f"inline_ptx takes and returns {', '.join(_REGISTER_TYPES)}, got {found}.")
    graph = Graph(jaxpr_as_fun(traced), *arrays)
    return _inline_ptx_p.bind(*arrays, instructions=instructions, reference=graph, dtype=dtype)


def _meaning(*args: Any, reference: Graph, **_: Any) -> jax.Array:
    if jax.typeof(args[0]).sharding.mesh.empty and not reference.jaxpr.in_avals[0].sharding.mesh.empty:
        # XLA's part of an epilogue is traced again with no sharding in its types.
        return reference.evaluate(reference.outputs, dict(zip(reference.inputs, args, strict=True)))[0]
    return reference(*args)[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    _, tangent = jax.jvp(partial(_meaning, **parameters), list(primals), tangents)
    return _inline_ptx_p.bind(*primals, **parameters), tangent


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], **parameters: Any) -> Any:
    if all(dim is None for dim in dims):
        return _inline_ptx_p.bind(*args, **parameters), None
    front = partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    args = list(map(front, args, dims))
    reference = parameters["reference"].mapped(args, [True] * len(args))
    return _inline_ptx_p.bind(*args, **parameters | {"reference": reference}), 0


_inline_ptx_p = Primitive("inline_ptx")
_inline_ptx_p.def_impl(_meaning)
_inline_ptx_p.def_abstract_eval(lambda first, *_, dtype, **__: first.update(dtype=dtype, weak_type=False))
mlir.register_lowering(_inline_ptx_p, mlir.lower_fun(_meaning, multiple_results=False))
ad.primitive_jvps[_inline_ptx_p] = _jvp
batching.fancy_primitive_batchers[_inline_ptx_p] = _batch
