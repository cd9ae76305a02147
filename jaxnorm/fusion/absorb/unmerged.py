"""Keeps XLA from merging GEMMs where that would copy more than it saves.

XLA runs GEMMs that share an operand as one, by concatenating their other operands and slicing the product.
Within its own fusions that is free, but a kernel's arrays have to be copied. For the gradients of Qwen3's
weights of k and v, that copy takes as long as one of the two GEMMs.
"""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, variables
from jaxnorm.core.op import op_p
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.factors import fits_kernel

_SMALL_BYTES = 8 * 2**20  # GEMMs that share less than this gain more from a single launch.


def kept_apart(body: Body, devices: int) -> Body:
    """On a mesh nothing is done, since XLA would gather a sharded operand again behind each barrier."""
    if devices > 1 or not any(eqn.primitive is op_p for eqn in body.eqns):
        return body
    in_memory = storage.read_from_memory(body)

    def loses_by_merging(dot: JaxprEqn) -> bool:
        """Merging saves one read of the shared operand, and a copy costs a read and a write."""
        operands = variables(dot.invars)
        for shared, own in (operands, operands[::-1]):
            copied = sum(storage.byte_size(var) for var in (own, *dot.outvars) if var in in_memory)
            axes = [_contracted(eqn, shared) for eqn in set(body.readers_of(shared)) if fits_kernel(eqn)]
            has_sibling = axes.count(_contracted(dot, shared)) > 1
            if has_sibling and _SMALL_BYTES <= storage.byte_size(shared) < 2 * copied:
                return True
        return False

    eqns = []
    for eqn in body.eqns:
        eqns += _behind_barrier(eqn) if fits_kernel(eqn) and loses_by_merging(eqn) else [eqn]
    return body.replace(eqns=eqns)


def _contracted(dot: JaxprEqn, operand: Var) -> tuple[int, ...]:
    return tuple(dot.params["dimension_numbers"][0][dot.invars.index(operand)])


def _behind_barrier(dot: JaxprEqn) -> list[JaxprEqn]:
    """The barrier takes both operands, since XLA would merge equal barriers of the shared one."""
    hidden: list[Any] = [Var(operand.aval) for operand in dot.invars]
    return [dot.replace(dot.invars, hidden, lax.optimization_barrier_p, {}), dot.replace(hidden)]
