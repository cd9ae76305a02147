"""Lines in `explain` for the products and the bodies that `fuse` does not look at."""

from collections.abc import Iterable, Iterator

import jax
from jax.extend.core import JaxprEqn

from jaxnorm import jax_internals
from jaxnorm.core.body import Body, replacement_p, size
from jaxnorm.fusion.planner import Remark
from jaxnorm.fusion.region import region_p
from jaxnorm.fusion.sealed import Sealed, unsealed
from jaxnorm.fusion.trace.recognise import recognise
from jaxnorm.jax_internals import CUSTOM_CALLS, DOTS, OTHER_PRODUCTS, RAGGED_DOTS, REBUILDABLE, Kind

_PRODUCTS = Kind(DOTS, RAGGED_DOTS, OTHER_PRODUCTS)
_UNDERSTOOD = Kind(REBUILDABLE, CUSTOM_CALLS, region_p, replacement_p)


def remarks(eqns: Iterable[JaxprEqn]) -> Iterator[Remark]:
    """The equations are those of a `sealed` body."""
    for eqn in eqns:
        types = [atom.aval for atom in eqn.invars if isinstance(atom.aval, jax.core.ShapedArray)]
        if reason := _reason(eqn):
            operand = next(iter(types), jax.core.ShapedArray((), bool))
            yield Remark(jax_internals.name_of(unsealed(eqn)), operand, reason, eqn.source_info)


def inside_custom_calls(eqns: Iterable[JaxprEqn]) -> Iterator[Remark]:
    """The norms and losses in them stay as they are. Their GEMMs are fused once no derivative can follow."""
    for call in (eqn for eqn in eqns if eqn in CUSTOM_CALLS):
        body = Body.of(jax_internals.body_of(call)).inlined(jax_internals.is_plain_call).pruned()
        for match in recognise(body)[0]:
            reason = "it is inside a function with a custom derivative, which is kept as you wrote it"
            yield Remark(match.name, match.invars[0].aval, reason, call.source_info)


def _reason(sealed: JaxprEqn) -> str | None:
    eqn = unsealed(sealed)
    # The body of a scatter or of a reduction only combines two numbers.
    steps = (step for body in jax_internals.bodies(eqn) for step in body.eqns)
    has_body = any(size(var) > 1 for step in steps for var in step.outvars)
    if isinstance(seal := sealed.primitive, Sealed):
        is_listed = has_body or eqn in _PRODUCTS or seal.instruction == "accuracy="
        return f"a kernel would drop its {seal.instruction}" if is_listed else None
    if eqn in OTHER_PRODUCTS:
        return "fuse has kernels only for the products that are a dot_general or a ragged_dot"
    return "fuse does not look inside its body" if has_body and eqn not in _UNDERSTOOD else None
