"""Sums a small table's gradient in float32.

The gradient of an embedding adds each token's row to the table. XLA's 16-bit atomic additions are loops
that retry when they collide, and with few rows, as in a model of bytes, they collide all the time. An
addition in float32 is one instruction, and its sum does not stop growing after a few hundred terms.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Body, replacement, size, traced, type_of
from jaxnorm.fusion.planner import GroupPlanner

_UPDATES_PER_ELEMENT = 4  # With fewer, collisions are rare and the table's casts are a noticeable cost.


def widen(body: Body, planner: GroupPlanner) -> Body:
    crowded = [eqn for eqn in body.eqns if _is_crowded(eqn, planner.target.devices)]
    return body.pruned(list(map(_in_float32, crowded))) if crowded else body


def _is_crowded(eqn: JaxprEqn, devices: int) -> bool:
    if eqn.primitive is not jax.lax.scatter_add_p:
        return False
    table, _, updates = eqn.invars
    is_narrow = type_of(table).dtype in (jnp.bfloat16, jnp.float16)
    return is_narrow and size(updates) >= _UPDATES_PER_ELEMENT * devices * size(table)


def _in_float32(scatter: JaxprEqn) -> JaxprEqn:
    """Every parameter but the addition itself is kept, such as the sharding of the result."""

    def add(table: jax.Array, indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
        operands = table.astype(jnp.float32), indices, updates.astype(jnp.float32)
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        params = scatter.params | {"update_jaxpr": jax.make_jaxpr(jax.lax.add)(scalar, scalar).jaxpr}
        return [scatter.primitive.bind(*operands, **params).astype(table.dtype)]

    return replacement(traced(add, scatter.invars, scatter), scatter.invars, scatter.outvars, scatter)
