"""Rewrites the routing of a mixture of experts, before JAX differentiates it."""

from jax import lax

from jaxnorm.core.body import Body
from jaxnorm.fusion.sealed import sealed, unsealed
from jaxnorm.fusion.trace.routing.moves import with_dispatches, with_summing_combines
from jaxnorm.fusion.trace.routing.scores import with_early_scores


def routed(body: Body) -> Body:
    if not any(eqn.primitive is lax.sort_p for eqn in body.eqns):
        return body
    body = with_summing_combines(with_early_scores(with_dispatches(sealed(body))))
    return body.replace(eqns=list(map(unsealed, body.eqns)))
