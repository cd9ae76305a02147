"""The one way to define an op. docs/architecture.md shows how to add one.

An op states its reference, its kernel call, its batching and its backward pass. From those, the rules in
this file give it types, JAX's transforms and a lowering.
"""

import contextlib
import functools
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxnorm.core import lowering
from jaxnorm.core.contexts import explaining, inside_derivative
from jaxnorm.core.kernel_call import Plannable
from jaxnorm.core.linear import linear_tangents
from jaxnorm.core.stacks import NOT_STACKED, Stacked
from jaxnorm.jax_internals import register_pruning

# Errors and profiles then name the user's lines, not ours.
source_info_util.register_exclusion(os.path.join(Path(__file__).parents[1], ""))

Broadcast = Callable[[jax.Array], jax.Array]


class Op(Plannable):
    """A frozen dataclass that holds a call's options and no arrays. Its inputs and results are pytrees."""

    def __call__(self, inputs: Any) -> Any:
        return _bind(self, inputs, not inside_derivative.value)

    def bare(self, inputs: Any) -> Any:
        """The call with the reference's derivatives. Inside `forward` and `backward`, every call is bare."""
        return _bind(self, inputs, False)

    @abstractmethod
    def reference(self, inputs: Any) -> Any:
        """What the op means, in plain JAX. It also gives the results' types and the higher derivatives."""

    @abstractmethod
    def describe(self, types: Any) -> tuple[str, str]:
        """The op's name in `explain`, and any sizes that its first operand does not show."""

    def describe_reference(self, types: Any) -> tuple[str, str]:
        """The same for a call that the reference serves."""
        return self.describe(types)

    @abstractmethod
    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> "tuple[Op, Any] | None":
        """The op and the inputs that compute a whole `vmap` at once, with the mapped axis first.

        The inputs for which the pytree `mapped` holds True have that axis already, and `broadcast`
        gives it to another. None maps the reference instead.
        """

    def forward(self, inputs: Any, wanted: Any) -> tuple[Any, Any]:
        """The results, and a pytree for `backward`. In `wanted`, an input is its type, or None if fixed."""
        raise NotImplementedError

    def backward(self, saved: Any, cotangents: Any, wanted: Any) -> Any:
        """The inputs' gradients, in any float dtype. Among these and the cotangents, None means zero."""
        raise NotImplementedError

    def pruned(self, used: Sequence[bool], types: Any) -> "Op | None":
        """An op that gives only the `used` leaves of the results, if that saves work."""
        return None


@dataclass(frozen=True)
class Binding:
    """The rest of what an equation holds beside its op."""

    tree: Any  # of the inputs
    with_vjp: bool
    # Rules are traced later, when a `with jax.default_matmul_precision` around the call may have ended.
    precision: str | None
    site: str | None  # tells equal calls apart while `explain` runs
    stacked: Stacked = NOT_STACKED  # `fuse` sets it while lowering

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The settings under which the reference must be traced."""
        with jax.default_matmul_precision(self.precision), inside_derivative(not self.with_vjp):
            yield

    def __repr__(self) -> str:
        return "with_vjp" if self.with_vjp else "bare"


def calls_op(eqn: JaxprEqn, kind: Any) -> bool:
    """Whether an equation is a call of an op of this class."""
    return eqn.primitive is op_p and isinstance(eqn.params["op"], kind)


def inputs_of(call: JaxprEqn, leaves: Sequence[Any]) -> Any:
    """The pytree that a call's op takes, from a leaf for each of the equation's operands."""
    return call.params["binding"].tree.unflatten(leaves)


def _reference(op: Op, binding: Binding, *flat: Any) -> Any:
    with binding.context():
        return op.reference(binding.tree.unflatten(flat))


def _flat_reference(op: Op, binding: Binding) -> Callable[..., list[jax.Array]]:
    return lambda *flat: jax.tree.leaves(_reference(op, binding, *flat))


_trace = jax.make_jaxpr(_reference, static_argnums=(0, 1), return_shape=True)  # JAX caches it


def _bind(op: Op, inputs: Any, with_vjp: bool) -> Any:
    flat, tree = jax.tree.flatten(inputs)
    site = os.urandom(8).hex() if explaining.value else None
    binding = Binding(tree, with_vjp, jax.default_matmul_precision.value, site)
    results: Any = jax.tree.structure(_trace(op, binding, *map(jax.typeof, flat))[1])
    return results.unflatten(op_p.bind(*flat, op=op, binding=binding))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, binding: Binding) -> Any:
    """The op's own derivative enters only here, after any inner `vmap` has made its examples into rows.

    Mapping that derivative would give each example a weight gradient of its own, and only then sum them.
    """
    live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    if not binding.with_vjp or type(op).backward is Op.backward:
        function = _restricted(_flat_reference(op, binding), primals, list(live))
        _, result_tangents = jax.jvp(function, [primals[i] for i in live], list(live.values()))
        return op_p.bind(*primals, op=op, binding=binding), result_tangents

    wanted = tuple(jax.typeof(primal) if i in live else None for i, primal in enumerate(primals))
    with jax.default_matmul_precision(binding.precision), inside_derivative(True):
        results, saved = op.forward(binding.tree.unflatten(primals), binding.tree.unflatten(wanted))
    flat, tree = jax.tree.flatten(results)
    return flat, linear_tangents(_Backward(op, binding, wanted, tree), saved, list(live.values()), flat)


def _restricted(function: Callable[..., Any], arguments: Sequence[Any], free: list[int]) -> Any:
    """`function` of the arguments at the `free` positions, with the others fixed."""

    def restricted(*values: Any) -> Any:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(i, fixed) for i, fixed in enumerate(arguments)))

    return restricted


@dataclass(frozen=True)
class _Backward:
    """An op's backward pass, from the flat cotangents to a gradient or None for each differentiated input."""

    op: Op
    binding: Binding
    wanted: tuple[Any, ...]  # the type of each input that is differentiated, else None
    results: Any  # their tree

    def __call__(self, saved: Any, cotangents: Sequence[Any]) -> list[Any]:
        tree = self.binding.tree
        with jax.default_matmul_precision(self.binding.precision), inside_derivative(True):
            gradients = self.op.backward(
                saved, self.results.unflatten(cotangents), tree.unflatten(self.wanted)
            )
        # None may stand for a whole part of the inputs.
        whole = tree.unflatten([0] * tree.num_leaves)
        flat = tree.flatten_up_to(jax.tree.broadcast(gradients, whole, lambda part: part is None))
        pairs = ((gradient, aval.dtype) for gradient, aval in zip(flat, self.wanted, strict=True) if aval)
        return [g if g is None or g.dtype == dtype else g.astype(dtype) for g, dtype in pairs]


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Op, binding: Binding) -> list[Any]:
    linear = {i: a.aval for i, a in enumerate(operands) if ad.is_undefined_primal(a)}
    function = _restricted(_flat_reference(op, binding), operands, list(linear))
    transposed = jax.linear_transpose(function, *linear.values())
    results = dict(zip(linear, transposed([ad.instantiate_zeros(c) for c in cotangents]), strict=True))
    return [results.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, op: Op, binding: Binding) -> Any:
    if all(dim is None for dim in dims):
        results = op_p.bind(*operands, op=op, binding=binding)
        return results, [None] * len(results)

    def front(operand: jax.Array, dim: int | None = None) -> jax.Array:
        return batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)

    mapped = [dim is not None for dim in dims]
    flat = [
        operand if dim is None else front(operand, dim) for operand, dim in zip(operands, dims, strict=True)
    ]
    with jax.default_matmul_precision(binding.precision):
        if whole := op.batch(binding.tree.unflatten(flat), binding.tree.unflatten(mapped), front):
            results = jax.tree.leaves(_bind(*whole, binding.with_vjp))
        else:
            in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
            results = jax.vmap(_flat_reference(op, binding), in_axes)(*flat)
    return results, [0] * len(results)


def _pruned(equation: Any, used: list[bool]) -> Any:
    """XLA cannot see into a kernel, so results that nothing reads are removed here."""
    op, binding = equation.params["op"], equation.params["binding"]
    types = binding.tree.unflatten([operand.aval for operand in equation.invars])
    with equation.ctx.manager, binding.context():
        pruned = op.pruned(used, types)
    if pruned is None:
        return equation
    outvars = list(compress(equation.outvars, used))
    return equation.replace(outvars=outvars, params={"op": pruned, "binding": binding})


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Op, binding: Binding) -> Any:
    reference = _flat_reference(op, binding)
    return lowering.lower(ctx, operands, op, binding.tree, reference, binding.site, binding.stacked)


op_p = Primitive("jaxnorm")
op_p.multiple_results = True
op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
op_p.def_abstract_eval(lambda *types, op, binding: _trace(op, binding, *types)[0].out_avals)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.fancy_primitive_batchers[op_p] = _batch
register_pruning(op_p, _pruned)
# Equal calls share one function, so that a program holds each kernel once and not once a layer.
mlir.register_lowering(op_p, _lower, inline=False)
# This gives CUDA a branch of its own in an export.
mlir.register_lowering(op_p, _lower, platform="cuda", inline=False)
