"""The linear part of an op's derivative, as a primitive that its backward pass defines.

Reverse mode transposes the primitive, which calls the backward pass. A `custom_vjp` stops there, but this
primitive can also run: it is the transpose of that backward pass. So every op has forward mode too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm.jax_internals import register_pruning

# Maps what was saved and the results' cotangents to the inputs' gradients. In both, None stands for zero.
Backward = Callable[[Any, Sequence[Any]], list[Any]]


def linear_tangents(backward: Backward, saved: Any, tangents: list[Any], results: list[Any]) -> list[Any]:
    """The tangents of `results`. `backward` is hashable, and gives one gradient for each of `tangents`."""
    types = [jax.typeof(result).to_tangent_aval() for result in results]
    computed = tuple((i, aval) for i, aval in enumerate(types) if aval.dtype != jax.dtypes.float0)
    flat, tree = jax.tree.flatten(saved)
    found = _linear_p.bind(*flat, *tangents, linear=_Linear(backward, tree, len(results), computed))
    by_position = dict(zip(dict(computed), found, strict=True))
    return [by_position.get(i, ad.Zero(aval)) for i, aval in enumerate(types)]


@dataclasses.dataclass(frozen=True, repr=False)
class _Linear:
    """Its operands are the leaves of what was saved, and then the inputs' tangents."""

    backward: Backward
    saved: Any  # its tree
    result_count: int
    computed: tuple[tuple[int, Any], ...]  # the position and type of each result whose tangent this gives

    def __repr__(self) -> str:
        return "transposed_backward"

    def gradients(self, operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        given = dict(zip(dict(self.computed), cotangents, strict=True))
        saved = self.saved.unflatten(operands[: self.saved.num_leaves])
        return self.backward(saved, [given.get(i) for i in range(self.result_count)])

    def __call__(self, *operands: Any) -> list[jax.Array]:
        """The backward pass is linear, so its own pullback is its transpose, at any point."""
        zeros = [ad.instantiate_zeros(ad.Zero(aval)) for _, aval in self.computed]
        gradients, transposed = jax.vjp(functools.partial(self.gradients, operands), zeros)
        pairs = zip(gradients, operands[self.saved.num_leaves :], strict=True)
        return transposed([None if gradient is None else tangent for gradient, tangent in pairs])[0]


def _run(*operands: Any, linear: _Linear) -> list[jax.Array]:
    return linear(*operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    gradients = linear.gradients(operands, [None if type(c) is ad.Zero else c for c in cotangents])
    pairs = zip(operands, [None] * linear.saved.num_leaves + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(operand) else None for operand, gradient in pairs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    return jax.jvp(linear, list(primals), [ad.instantiate_zeros(tangent) for tangent in tangents])


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, linear: _Linear) -> Any:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*operands, linear=linear), [None] * len(linear.computed)
    return jax.vmap(linear, tuple(dims))(*operands), [0] * len(linear.computed)


def _pruned(equation: Any, used: list[bool]) -> Any:
    """A backward pass refuses a cotangent for FP8 values, so it must not get one that nothing reads."""
    linear = equation.params["linear"]
    linear = dataclasses.replace(linear, computed=tuple(compress(linear.computed, used)))
    outvars = list(compress(equation.outvars, used))
    return equation.replace(outvars=outvars, params={"linear": linear})


_linear_p = Primitive("jaxnorm_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(lambda *_, linear: [aval for _, aval in linear.computed])
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.fancy_primitive_batchers[_linear_p] = _batch
register_pruning(_linear_p, _pruned)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))
