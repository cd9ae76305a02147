"""Keeps from the kernels the equations that XLA must get as they were written.

A sealed equation has a primitive that no rule knows, so it counts as work that no kernel can do.
"""

from typing import Any

from jax.extend.core import JaxprEqn, Primitive

from jaxnorm import jax_internals
from jaxnorm.core.body import Body, variables
from jaxnorm.jax_internals import BARRIERS, METADATA_TAGS


class Sealed(Primitive):
    """`instruction` is what the user has put on the equation, if that is the cause."""

    def __init__(self, eqn: JaxprEqn, instruction: str | None) -> None:
        name = jax_internals.name_of(eqn)
        super().__init__(f"{name} with {instruction}" if instruction else f"XLA's {name}")
        self.eqn, self.instruction, self.multiple_results = eqn, instruction, True

    def bind(self, *operands: Any, **params: Any) -> Any:
        return jax_internals.bind(self.eqn, operands)


def seal(eqn: JaxprEqn, instruction: str | None = None) -> JaxprEqn:
    return eqn.replace(primitive=Sealed(unsealed(eqn), instruction), params={})


def unsealed(eqn: JaxprEqn) -> JaxprEqn:
    if not isinstance(eqn.primitive, Sealed):
        return eqn
    return eqn.replace(primitive=eqn.primitive.eqn.primitive, params=eqn.primitive.eqn.params)


def sealed(body: Body) -> Body:
    """The body, with a seal on each barrier and on each equation that carries an instruction for XLA."""
    tagged = {var for eqn in body.eqns if eqn in METADATA_TAGS for var in variables(eqn.invars)}

    def as_needed(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.params.get("accuracy") is not None:
            return seal(eqn, "accuracy=")
        if not tagged.isdisjoint(eqn.outvars):
            return seal(eqn, "set_xla_metadata")
        instruction = jax_internals.annotation(eqn)
        return seal(eqn, instruction) if instruction or eqn in BARRIERS else eqn

    return body.replace(eqns=list(map(as_needed, body.eqns)))
