"""Carries an epilogue's pinned values from the kernel to the backward pass.

XLA runs the epilogue again for its derivative, with other roundings and another `tanh`. It would then find
masks that differ from the kernel's. So it takes from the kernel each value on which the epilogue decides.
"""

from typing import Any

import jax

from jaxnorm.compiler import decisions
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.body import Body, variables
from jaxnorm.jax_internals import is_plain_call


class PinnedValues:
    def __init__(self, epilogue: Graph) -> None:
        self._epilogue = epilogue
        self._body = body = Body.of(epilogue.jaxpr).inlined(is_plain_call).pruned()
        once, of_kernel = decisions.computed_once(body.eqns), {body.invars[0]}
        for eqn in body.eqns:
            of_kernel.update(() if of_kernel.isdisjoint(variables(eqn.invars)) else eqn.outvars)
        self._variables = [var for var in body.makers if var in once and var in of_kernel]

    def with_results(self, *inputs: jax.Array) -> list[jax.Array]:
        """The epilogue's results, and then the pinned values."""
        if not self._variables:
            return self._epilogue(*inputs)
        body = self._body.replace(outvars=[*self._body.outvars, *self._variables])
        return body.evaluate(dict(zip(body.invars, inputs, strict=True)))

    def replayed(self) -> Graph:
        """The epilogue, with the pinned values as its last inputs. They take the place of its own."""

        def epilogue(*inputs: jax.Array) -> list[jax.Array]:
            count = len(self._body.invars)
            given = dict(zip(self._variables, inputs[count:], strict=True))
            return self._body.evaluate(
                dict(zip(self._body.invars, inputs[:count], strict=True)),
                change=lambda var, own: _instead_of(own, given[var]) if var in given else own,
            )

        types = (var.aval for var in (*self._body.invars, *self._variables))
        return Graph(epilogue, *types) if self._variables else self._epilogue


@jax.custom_jvp
def _instead_of(own: jax.Array, given: jax.Array) -> jax.Array:
    """`given`, with the derivative of `own`."""
    return given


@_instead_of.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _instead_of(*primals), tangents[0]
