"""The labels' own terms of the weight's gradient, for labels that few tokens have.

The GEMM reads x times a factor, rounded to bfloat16. Early in training a rare word's gradient is little
more than one such row, and would be rounded twice. So these terms are added after the GEMM, in float32.
A common word's terms stay in the GEMM, where they largely cancel its softmax terms before any rounding.
"""

import jax
import jax.numpy as jnp

from jaxnorm.ops.loss.head import HeadShard

_MOST_TOKENS = 4  # the most tokens that a rare label has


def has_rare_label(head: HeadShard) -> jax.Array:
    columns = head.label_columns
    counts = jnp.zeros(head.width + 1, jnp.int32).at[columns].add(1)
    return (columns < head.width) & (counts[columns] <= _MOST_TOKENS)


def with_label_terms(
    dweight: jax.Array, head: HeadShard, is_rare: jax.Array, at_label: jax.Array
) -> jax.Array:
    """Adds `at_label * x` to the column of each rare label, in a fixed order and with no atomic adds."""
    columns = jnp.where(is_rare, head.label_columns, head.width).ravel()
    places = jnp.arange(columns.size, dtype=jnp.int32)
    columns, tokens, factors = jax.lax.sort((columns, places, at_label.ravel()), num_keys=2)
    x = head.x.reshape(columns.size, head.x.shape[-1])

    def term(offset: int) -> jax.Array:
        """The term of the token that many places later, if it has the same label."""
        is_same = jnp.take(columns, places + offset, fill_value=-1) == columns
        token, factor = (jnp.take(array, places + offset, mode="clip") for array in (tokens, factors))
        row = jnp.take(x, token, axis=0, mode="clip").astype(factor.dtype)
        return jnp.where(is_same[:, None], factor[:, None] * row, 0)

    # The first token of each label now holds the sum, and is the only one to write.
    sums = sum(map(term, range(1, _MOST_TOKENS)), term(0))
    is_first = (places == 0) | (jnp.take(columns, places - 1, mode="clip") != columns)
    targets = jnp.where(is_first, columns, head.width)
    if head.spec.transpose_weight:
        rows = jnp.take(dweight, columns, axis=0, mode="clip").astype(sums.dtype) + sums
        return dweight.at[targets].set(rows.astype(dweight.dtype), mode="drop")
    # A column is scattered all over memory, so one pass over the whole gradient is quicker.
    sources = jnp.full(head.width, columns.size, jnp.int32).at[targets].set(places, mode="drop")
    # The barrier makes XLA really transpose the sums, so that the pass reads them along rows.
    sums = jax.lax.optimization_barrier(sums.T.ravel()).reshape(sums.T.shape)
    terms = jnp.take(sums, sources, axis=1, fill_value=0)
    return (dweight.astype(terms.dtype) + terms).astype(dweight.dtype)
