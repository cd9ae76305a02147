"""Tells the kernels in a `scan` which of their arrays are steps of the loop's stacks; see core/stacks.py."""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Body, variables
from jaxnorm.core.op import op_p
from jaxnorm.core.stacks import Stacked, stacked_values
from jaxnorm.fusion import storage
from jaxnorm.fusion.region import region_p
from jaxnorm.jax_internals import SCANS, with_bodies

_SMALL_BYTES = 2**20  # XLA copies all the smaller steps in a few launches.


def with_stacks_named(eqn: JaxprEqn) -> JaxprEqn:
    """Tells a `scan`'s regions which of their arrays it stacks. No transform may follow."""
    # A loop that XLA removes leaves the user's own slices next to the kernels.
    if eqn not in SCANS or eqn.params["unroll"] != 1 or not isinstance(length := eqn.params["length"], int):
        return eqn

    def named(jaxpr: Any) -> Any:
        body = Body(list(jaxpr.invars), list(jaxpr.outvars), list(jaxpr.eqns))
        sides = ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
        flags = (tuple(a.aval.ndim > b.aval.ndim for a, b in zip(*side, strict=True)) for side in sides)
        steps = stacked_values(body, Stacked(*flags))

        def told(region: JaxprEqn) -> JaxprEqn:
            settings = dataclasses.replace(region.params["settings"], stacked=_among(region, steps))
            return region.replace(params=region.params | {"settings": settings})

        return jaxpr.replace(eqns=[told(own) if own.primitive is region_p else own for own in body.eqns])

    return with_bodies(eqn, named) if length > 1 else eqn


def with_kernels_told(body: Body, stacked: Stacked) -> Body:
    steps = {var for var in stacked_values(body, stacked) if storage.byte_size(var) >= _SMALL_BYTES}

    def told(call: JaxprEqn) -> JaxprEqn:
        binding = dataclasses.replace(call.params["binding"], stacked=_among(call, steps))
        return call.replace(params=call.params | {"binding": binding})

    return body.replace(eqns=[told(eqn) if steps and eqn.primitive is op_p else eqn for eqn in body.eqns])


def _among(eqn: JaxprEqn, steps: set[Any]) -> Stacked:
    operands = tuple(not steps.isdisjoint(variables([atom])) for atom in eqn.invars)
    return Stacked(operands, tuple(var in steps for var in eqn.outvars))
