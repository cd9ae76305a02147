"""The forward pass on one device: one GEMM, whose epilogue exponentiates the logits and sums them.

Softmax is usually shifted by the row's maximum, which a tile of the GEMM cannot know. There are two ways
round that, and both give the same `LossOutputs`.

A large head takes the label's logit, which is known beforehand. It does as well, unless a loss is so large
that the exponentials leave their range. Then the maximum is found, and the GEMM is run again.

On a small head, gathering the labels' weights and letting the host decide on that second run would cost more
than a pass over the logits. So each group of columns is shifted by its own maximum, and is rescaled later.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.loss import softcap_slope
from jaxnorm.ops.loss.head import HeadShard
from jaxnorm.spec.loss import LossOutputs

# The backward pass multiplies x by a cotangent over the row's total. Up to this total, which is a loss of
# 44 nats, half of float32's exponents are left for those two.
_LARGEST_TOTAL = 2.0**64
# A borrowed label's logit is only ever too low: by up to 35 nats in GPT-2.
_HEADROOM = 32.0
_GROUP = 128  # the columns that share a shift in a small head's kernel


class _Pass(NamedTuple):
    """What one run of the GEMM gives. The sums are over the whole vocabulary."""

    shift: Any
    others: Any
    logit_sum: Any
    exponentials: Any
    slopes: Any

    def total(self, label_logit: jax.Array) -> jax.Array:
        return self.others + jnp.exp(label_logit - self.shift)


def forward(head: HeadShard, wanted: Collection[str], axes: tuple[Hashable, ...]) -> LossOutputs:
    """At least the `wanted` fields of `LossOutputs`. The mesh's `axes` shard the vocabulary."""
    has_label, is_skipped = head.has_label, head.is_skipped
    label_logit, found = (_shifted_by_maxima if head.is_small else _shifted_by_label)(head, wanted, axes)
    shift = found.shift
    log_total = jnp.where(shift == label_logit, jnp.log1p(found.others), jnp.log(found.total(label_logit)))
    return LossOutputs(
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


def _shifted_by_label(
    head: HeadShard, wanted: Collection[str], axes: tuple[Hashable, ...]
) -> tuple[jax.Array, _Pass]:
    guess = _guess_shift(head, axes)
    label_logit = jnp.where(head.has_label, guess, -jnp.inf)
    is_blank = _is_blank(head, guess)

    def exponentiate(shift: jax.Array) -> _Pass:
        found = _over_columns(head, lambda part, z: _epilogue(part, z, shift, is_blank, wanted), jnp.add)
        others, logit_sum = lax.psum((found.others, found.logit_sum), axes)
        return found._replace(shift=shift, others=others, logit_sum=logit_sum)

    def is_out_of_range(found: _Pass) -> jax.Array:
        total = found.total(label_logit)
        return ~is_blank & ~((total > 1 / _LARGEST_TOTAL) & (total < _LARGEST_TOTAL))

    def redo(state: tuple[Any, _Pass]) -> tuple[Any, _Pass]:
        maximum = _over_columns(head, lambda part, z: part.without_padding(z, -jnp.inf).max(-1), jnp.maximum)
        maximum = _largest(maximum, axes)
        maximum = jnp.where(maximum == -jnp.inf, 0, maximum)  # a bias may mask all of one device's columns
        return False, exponentiate(jnp.where(is_out_of_range(state[1]), maximum, guess))

    # This loop runs at most once. Unlike a `cond`, it lets XLA overwrite the matrices in place.
    first = exponentiate(guess)
    _, found = lax.while_loop(lambda state: state[0], redo, (is_out_of_range(first).any(), first))
    return label_logit, found


def _shifted_by_maxima(
    head: HeadShard, wanted: Collection[str], axes: tuple[Hashable, ...]
) -> tuple[jax.Array, _Pass]:
    width, tokens = head.width, head.labels.shape
    if head.backend != "reference" and width % _GROUP:
        head = head.padded()
    group = width if head.backend == "reference" else _GROUP

    def grouped(matrix: jax.Array) -> jax.Array:
        return matrix.reshape(*tokens, head.width // group, group)

    def epilogue(part: HeadShard, z: jax.Array) -> tuple[jax.Array, _Pass]:
        groups, is_label = grouped(part.without_padding(z, -jnp.inf)), part.is_label()
        maxima = jnp.maximum(groups.max(-1), jnp.finfo(z.dtype).min)  # a bias may mask a whole group
        exponentials = jnp.where(is_label, 0, jnp.exp(groups - maxima[..., None]).reshape(z.shape))
        found = _Pass(maxima, grouped(exponentials).sum(-1), *_extras(part, z, exponentials, wanted))
        return grouped(part.without_padding(jnp.where(is_label, z, 0))).sum(-1), found

    label_logits, found = head.map_logits(epilogue)
    shift = _largest(found.shift.max(-1), axes)
    scales = jnp.exp(found.shift - shift[..., None])
    # As one reduction these are one kernel.
    parts, zero = [label_logits, scales * found.others], scales.dtype.type(0)
    sums = lax.reduce(parts, [zero, zero], lambda a, b: list(map(lax.add, a, b)), [len(tokens)])
    label_logit, others, logit_sum = lax.psum((*sums, found.logit_sum), axes)
    is_blank = _is_blank(head, shift + others)[..., None]

    def finished(matrix: jax.Array) -> jax.Array:
        return jnp.where(is_blank, 0, matrix[..., :width]).astype(head.stored_dtype)

    exponentials = found.exponentials
    if exponentials is not None:  # XLA merges this pass into the one that the backward pass makes
        exponentials = exponentials.astype(scales.dtype) * jnp.repeat(scales, group, -1)
    matrices = jax.tree.map(finished, (exponentials, found.slopes))
    return jnp.where(head.has_label, label_logit, -jnp.inf), _Pass(shift, others, logit_sum, *matrices)


def _is_blank(head: HeadShard, probe: jax.Array) -> jax.Array:
    """The rows that are stored as zeros, so that a NaN in a token that is masked later spoils no gradient."""
    return head.is_skipped | jnp.isnan(probe)


def _largest(maximum: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    return lax.pmax(maximum, axes) if axes else maximum


def _guess_shift(head: HeadShard, axes: tuple[Hashable, ...]) -> jax.Array:
    """The label's logit. A token with no label borrows the lowest label, which tends to be a common word."""
    has_label = head.has_label
    lowest = jnp.where(has_label, head.labels, head.spec.vocabulary).min() % head.spec.vocabulary
    logit = lax.psum(head.logits_at(jnp.where(has_label, head.labels, lowest)), axes)
    return jnp.where(has_label, logit, logit + _HEADROOM)


def _epilogue(
    head: HeadShard, z: jax.Array, shift: jax.Array, is_blank: jax.Array, wanted: Collection[str]
) -> _Pass:
    is_blank = is_blank[..., None]
    exponentials = head.without_padding(
        jnp.where(head.is_label() | is_blank, 0, jnp.exp(z - shift[..., None]))
    )
    return _Pass(None, head.row_sums(exponentials), *_extras(head, z, exponentials, wanted, is_blank))


def _extras(
    head: HeadShard, z: jax.Array, exponentials: jax.Array, wanted: Collection[str], is_blank: Any = False
) -> tuple[Any, Any, Any]:
    """The last three fields of `_Pass`, where they are wanted."""
    slopes = None
    if head.spec.softcap is not None:
        slopes = head.without_padding(jnp.where(is_blank, 0, softcap_slope(z, head.spec)))
        exponentials *= slopes
    return (
        head.without_padding(z).sum(-1) if "mean_logit" in wanted else None,
        exponentials.astype(head.stored_dtype) if "exponentials" in wanted else None,
        slopes.astype(head.stored_dtype) if slopes is not None and "slopes" in wanted else None,
    )


def _over_columns(
    head: HeadShard, epilogue: Callable[[HeadShard, jax.Array], Any], combine: Callable[..., Any]
) -> Any:
    """XLA's GEMM writes out the logits, so to save that memory it takes a chunk of columns at a time."""
    if head.backend != "reference" or not head.spec.recompute:
        return head.map_logits(epilogue)
    return head.fold_chunks(
        lambda chunk: chunk.map_logits(epilogue),
        lambda earlier, chunk, _: jax.tree.map(combine, earlier, chunk.map_logits(epilogue)),
    )
