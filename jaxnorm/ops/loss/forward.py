"""The forward pass on one device: one GEMM, whose epilogue exponentiates the logits and sums them.

Softmax is usually shifted by the row's maximum, which a tile of the GEMM cannot know. The label's logit
is known beforehand and does as well, unless a loss is so large that the exponentials leave their range.
Then the maximum is found, and the GEMM is run again.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.loss import softcap_slope
from jaxnorm.ops.loss.head import Head
from jaxnorm.spec.loss import Outputs

# The backward pass multiplies x by a cotangent over the row's total. Up to this total, which is a loss of
# 44 nats, half of float32's exponents are left for those two.
_LARGEST_TOTAL = 2.0**64
# A borrowed label's logit is only ever too low: by up to 35 nats in GPT-2.
_HEADROOM = 32.0


class _Pass(NamedTuple):
    """What one run of the GEMM gives. The sums are over the whole vocabulary."""

    shift: Any
    others: Any
    logit_sum: Any
    exponentials: Any
    slopes: Any


def forward(head: Head, wanted: Collection[str], axes: tuple[Hashable, ...]) -> Outputs:
    """At least the `wanted` fields of `Outputs`. The mesh's `axes` shard the vocabulary."""
    has_label = head.has_label
    guess = _guess_shift(head, axes)
    label_logit = jnp.where(has_label, guess, -jnp.inf)
    is_skipped = ~has_label & head.spec.skips_unlabelled
    # These rows are stored as zeros, so that a NaN in a token that is masked later spoils no gradient.
    is_blank = is_skipped | jnp.isnan(guess)

    def exponentiate(shift: jax.Array) -> _Pass:
        found = _over_columns(head, lambda part, z: _epilogue(part, z, shift, is_blank, wanted), jnp.add)
        others, logit_sum = lax.psum((found.others, found.logit_sum), axes)
        return found._replace(shift=shift, others=others, logit_sum=logit_sum)

    def total(found: _Pass) -> jax.Array:
        return found.others + jnp.exp(label_logit - found.shift)

    def is_out_of_range(found: _Pass) -> jax.Array:
        return ~is_blank & ~((total(found) > 1 / _LARGEST_TOTAL) & (total(found) < _LARGEST_TOTAL))

    def redo(state: tuple[Any, _Pass]) -> tuple[Any, _Pass]:
        maximum = _over_columns(head, lambda part, z: part.without_padding(z, -jnp.inf).max(-1), jnp.maximum)
        maximum = lax.pmax(maximum, axes) if axes else maximum
        maximum = jnp.where(maximum == -jnp.inf, 0, maximum)  # a bias may mask all of one device's columns
        return False, exponentiate(jnp.where(is_out_of_range(state[1]), maximum, guess))

    # This loop runs at most once. Unlike a `cond`, it lets XLA overwrite the matrices in place.
    first = exponentiate(guess)
    _, found = lax.while_loop(lambda state: state[0], redo, (is_out_of_range(first).any(), first))

    shift = found.shift
    log_total = jnp.where(shift == label_logit, jnp.log1p(found.others), jnp.log(total(found)))
    return Outputs(
        losses=jnp.where(has_label, shift - label_logit + log_total, 0),
        lse=jnp.where(is_skipped, 0, shift + log_total),
        mean_logit=jnp.where(is_skipped, 0, found.logit_sum / head.spec.vocabulary)
        if "mean_logit" in wanted
        else None,
        shift=shift,
        label_logit=label_logit,
        others=found.others,
        exponentials=found.exponentials,
        slopes=found.slopes,
    )


def _guess_shift(head: Head, axes: tuple[Hashable, ...]) -> jax.Array:
    """The label's logit. A token with no label borrows the lowest label, which tends to be a common word."""
    has_label = head.has_label
    lowest = jnp.where(has_label, head.labels, head.spec.vocabulary).min() % head.spec.vocabulary
    logit = lax.psum(head.logits_at(jnp.where(has_label, head.labels, lowest)), axes)
    return jnp.where(has_label, logit, logit + _HEADROOM)


def _epilogue(
    head: Head, z: jax.Array, shift: jax.Array, is_blank: jax.Array, wanted: Collection[str]
) -> _Pass:
    is_blank = is_blank[..., None]
    exponentials = head.without_padding(
        jnp.where(head.is_label() | is_blank, 0, jnp.exp(z - shift[..., None]))
    )
    others = head.row_sums(exponentials)
    slopes = None
    if head.spec.softcap is not None:
        slopes = head.without_padding(jnp.where(is_blank, 0, softcap_slope(z, head.spec)))
        exponentials *= slopes
    return _Pass(
        shift=None,
        others=others,
        logit_sum=head.without_padding(z).sum(-1) if "mean_logit" in wanted else None,
        exponentials=exponentials.astype(head.stored_dtype) if "exponentials" in wanted else None,
        slopes=slopes.astype(head.stored_dtype) if slopes is not None and "slopes" in wanted else None,
    )


def _over_columns(head: Head, epilogue: Callable[[Head, jax.Array], Any], combine: Callable[..., Any]) -> Any:
    """XLA's GEMM writes out the logits, so to save that memory it takes a chunk of columns at a time."""
    if head.backend != "reference" or not head.spec.recompute:
        return head.map_logits(epilogue)
    return head.fold_chunks(
        lambda chunk: chunk.map_logits(epilogue),
        lambda earlier, chunk, _: jax.tree.map(combine, earlier, chunk.map_logits(epilogue)),
    )
