"""Respells the user's code so that the kernels can reach more of it.

These rules run before any derivative, so the backward pass and what it keeps take the new form too. None
changes what an array is sharded along, or makes XLA do more where no kernel runs.
"""

from jaxnorm.core.body import Body
from jaxnorm.fusion.sealed import sealed, unsealed
from jaxnorm.fusion.trace.simplify import adapters, rolls, transposes

# Each gives the equations that replace some of a body's.
RULES = (
    rolls.as_swaps,
    transposes.with_weights_on_the_right,
    transposes.with_ranks_last,
    adapters.with_scales_inside,
    adapters.with_biases_last,
    transposes.postponed,
)


def simplified(body: Body) -> Body:
    body = sealed(body)
    for rule in RULES:
        if replacements := list(rule(body)):
            body = body.pruned(replacements).inlined(lambda _: False).pruned()
    return body.replace(eqns=list(map(unsealed, body.eqns)))
