"""Arranges the gathers that repeat the tokens for the ragged GEMMs, where those do not gather them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, renamed, replacement, traced, type_of, variables
from jaxnorm.fusion.absorb.gathers import ragged_inputs
from jaxnorm.fusion.absorb.ragged_factors import RaggedAxes, fits_kernel
from jaxnorm.fusion.dispatch import dispatch, dispatch_p
from jaxnorm.fusion.sealed import seal


def arranged(body: Body, is_repeated: bool) -> Body:
    """A checkpoint's backward pass has just made its own copy of the tokens, and may as well read that."""
    changed, tied = list[JaxprEqn](), set[JaxprEqn]()
    for eqn in body.eqns:
        readers = body.readers_of(eqn.outvars[0]) if eqn.primitive is dispatch_p else []
        if readers and eqn.params["k"] > 1 and all(ragged_inputs(r) or fits_kernel(r) for r in readers):
            if not (is_repeated or readers[0] in tied or any(map(_cuts_rows, readers))):
                tied.add(
                    readers[0]
                )  # If both of its factors are dispatches, only one can wait for the other.
                eqn, *others = _delayed(eqn, readers[0])
                changed += others
            changed.append(_in_pairs(eqn))
    return body.pruned(changed) if changed else body


def _cuts_rows(product: JaxprEqn) -> bool:
    inputs = ragged_inputs(product)
    return inputs.terms[0].a.k_major if inputs else RaggedAxes.of(product).cuts_rows


def _delayed(eqn: JaxprEqn, gradient: JaxprEqn) -> list[JaxprEqn]:
    """Ties a dispatch to the other factor of the weights' gradient that reads it.

    XLA would otherwise notice that the forward pass has made the same array, and keep that one all the time.
    """
    inputs = ragged_inputs(gradient)
    factors = [factor.values[0] for factor in inputs.terms[0]] if inputs else gradient.invars[:2]
    others = set(variables(factors)) - set(eqn.outvars)
    if len(others) != 1:
        return [eqn]
    (tokens, order), (cotangent,) = eqn.invars, others
    late = [Var(tokens.aval), Var(cotangent.aval)]
    return [
        eqn.replace([late[0], order]),
        seal(eqn.replace([tokens, cotangent], late, lax.optimization_barrier_p, {})),
        gradient.replace(renamed(gradient.invars, {cotangent: late[1]})),
    ]


def _in_pairs(eqn: JaxprEqn) -> JaxprEqn:
    """Each of XLA's threads moves four elements. In 16 bits, too few bytes would be on their way at once."""
    rows = type_of(eqn.outvars[0])

    def moved(tokens: jax.Array, order: jax.Array) -> list[jax.Array]:
        pairs = lax.bitcast_convert_type(tokens.astype(rows.dtype).reshape(len(tokens), -1, 2), jnp.uint32)
        return [
            lax.bitcast_convert_type(dispatch(pairs, order, eqn.params["k"]), rows.dtype).reshape(rows.shape)
        ]

    return (
        eqn
        if rows.shape[-1] % 2
        else replacement(traced(moved, eqn.invars, eqn), eqn.invars, eqn.outvars, eqn)
    )
