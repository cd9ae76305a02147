"""Sums the gradient of each expert's bias on the ragged GEMM kernel.

The gradient of `table[index]` is a scatter-add, and with so few rows its atomic additions take longer than a
GEMM. Sorted by index, the rows form groups, and a group's sum is its product with a column of ones.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Body, is_by_rows, replacement, size, type_of
from jaxnorm.fusion import storage
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import RAGGED_DOTS
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.gemm import Factor, Term

_NARROWEST = 8  # The kernel takes no fewer columns.


def absorb(body: Body, planner: GroupPlanner) -> Body:
    """Takes the scatter-adds that have as many rows as a ragged dot. Over several devices it would gather."""
    counts = {type_of(eqn.invars[0]).shape[0] for eqn in body.eqns if eqn in RAGGED_DOTS}
    replacements = []
    for eqn in body.eqns if counts and planner.target.devices == 1 else ():
        if eqn.primitive is lax.scatter_add_p and is_by_rows(eqn):
            table, _, rows = eqn.invars
            is_small = size(table) * storage.COMPACT <= size(rows)
            if is_small and type_of(rows).ndim == type_of(table).ndim == 2 and size(rows, [0]) in counts:
                summed = functools.partial(_summed, eqn, planner.backend)
                if not isinstance(closed := planner.trace(summed, eqn.invars, eqn.outvars, eqn), str):
                    replacements.append(replacement(closed, eqn.invars, eqn.outvars, eqn))
    return body.pruned(replacements) if replacements else body


def _summed(
    scatter: JaxprEqn, backend: str, table: jax.Array, index: jax.Array, rows: jax.Array
) -> list[jax.Array]:
    count, index = len(table), index.ravel()
    inside = jnp.clip(index, 0, min(count - 1, jnp.iinfo(index.dtype).max))
    is_kept = (index == inside) | (scatter.params["mode"] == lax.GatherScatterMode.CLIP)
    index = jnp.where(is_kept, inside.astype(jnp.int32), count)  # Dropped rows lie past the last group.
    sizes = jnp.bincount(index, length=count).astype(jnp.int32)
    ones = jnp.ones((len(rows), _NARROWEST), rows.dtype)
    term = Term(Factor((rows[jnp.argsort(index)],), False), Factor((ones,), False))
    term, sizes = varying_alike((term, sizes))
    (sums,) = fused_gemm([term], lambda acc: [acc], backend, groups=sizes)
    return [(table.astype(jnp.float32) + sums[..., 0]).astype(table.dtype)]
