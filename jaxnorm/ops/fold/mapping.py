"""An identity after which either all arrays are mapped by a `vmap`, or none.

Mapping a `custom_vjp` counts the cotangent of a result that all examples share once for each of them.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

Tree = TypeVar("Tree")


def mapped_alike(arrays: Tree) -> Tree:
    leaves, tree = jax.tree.flatten(arrays)
    return jax.tree.unflatten(tree, _alike_p.bind(*leaves))


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[Any]) -> Any:
    if all(dim is None for dim in dims):
        return _alike_p.bind(*arrays), dims
    pairs = zip(arrays, dims, strict=True)
    fronted = [batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis) for array, dim in pairs]
    return _alike_p.bind(*fronted), [0] * len(arrays)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes one more argument before it
    inputs, outputs = (list(compress(side, used)) for side in (equation.invars, equation.outvars))
    return used, equation.replace(invars=inputs, outvars=outputs) if outputs else None


_alike_p = Primitive("jaxnorm_mapped_alike")
_alike_p.multiple_results = True
_alike_p.def_impl(lambda *arrays: arrays)
_alike_p.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_alike_p, lambda _, *arrays: arrays)
ad.primitive_jvps[_alike_p] = lambda primals, tangents: (_alike_p.bind(*primals), tangents)
batching.fancy_primitive_batchers[_alike_p] = _batch
partial_eval.dce_rules[_alike_p] = _drop_unused
