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

from jaxnorm.backends import choice
from jaxnorm.backends.reference.loss import softcap_slope
from jaxnorm.core import planning
from jaxnorm.ops.loss import argmax
from jaxnorm.ops.loss.head import GROUP, HeadShard, weighted
from jaxnorm.spec.loss import LossOutputs

# The backward pass multiplies x by a cotangent over the row's total. Up to this total, which is a loss of
# 44 nats, half of float32's exponents are left for those two.
_LARGEST_TOTAL = 2.0**64
# A borrowed label's logit is only ever too low: by up to 35 nats in GPT-2.
_HEADROOM = 32.0


class _Pass(NamedTuple):
    """What one run of the GEMM gives. The sums are over the whole vocabulary."""

    shift: Any = None
    others: Any = None
    logit_sum: Any = None
    moment: Any = None  # the sum of exp(z - shift) * (z - shift), over the same columns as `others`
    exponentials: Any = None
    slopes: Any = None
    top: Any = None

    def total(self, label_logit: jax.Array) -> jax.Array:
        return self.others + jnp.exp(label_logit - self.shift)


def forward(head: HeadShard, wanted: Collection[str], axes: tuple[Hashable, ...]) -> LossOutputs:
    """At least the `wanted` fields of `LossOutputs`. The mesh's `axes` shard the vocabulary."""
    has_label, is_skipped = head.has_label, head.is_skipped
    label_logit, found = (_shifted_by_maxima if head.is_small else _shifted_by_label)(head, wanted, axes)
    shift = found.shift
    total = found.total(label_logit)
    log_total = jnp.where(shift == label_logit, jnp.log1p(found.others), jnp.log(total))
    mean_logit = entropy = None
    if "mean_logit" in wanted:
        mean_logit = jnp.where(is_skipped, 0, found.logit_sum / head.spec.vocabulary)
    if "entropy" in wanted:
        moment = found.moment + weighted(jnp.exp(label_logit - shift), label_logit - shift)
        entropy = jnp.where(is_skipped | (total == 0), 0, jnp.maximum(log_total - moment / total, 0))
    return LossOutputs(
        losses=jnp.where(has_label, shift - label_logit + log_total, 0),
        lse=jnp.where(is_skipped, 0, shift + log_total),
        mean_logit=mean_logit,
        entropy=entropy,
        predicted=found.top and found.top.column,
        top_logit=found.top and found.top.logit,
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
        def epilogue(part: HeadShard, z: jax.Array) -> _Pass:
            blank = is_blank[..., None]
            is_left_out, gaps = part.is_label() | blank, z - shift[..., None]
            exponentials = part.without_padding(jnp.where(is_left_out, 0, jnp.exp(gaps)))
            return _reduced(part, z, gaps, exponentials, part.row_sums, wanted, blank)

        def of_columns(part: HeadShard) -> _Pass:
            found = part.map_logits(epilogue)
            return found._replace(top=found.top and argmax.of_row(part, found.top))

        found = _over_columns(head, of_columns, _merged)
        others, logit_sum, moment = lax.psum((found.others, found.logit_sum, found.moment), axes)
        top = found.top and argmax.across(found.top, axes, head.spec.vocabulary)
        return _Pass(shift, others, logit_sum, moment, found.exponentials, found.slopes, top)

    def row_maxima(columns: HeadShard) -> jax.Array:
        return columns.map_logits(lambda part, z: part.without_padding(z, -jnp.inf).max(-1))

    def is_out_of_range(found: _Pass) -> jax.Array:
        total = found.total(label_logit)
        return ~is_blank & ~((total > 1 / _LARGEST_TOTAL) & (total < _LARGEST_TOTAL))

    def redo(state: tuple[Any, _Pass]) -> tuple[Any, _Pass]:
        maximum = _largest(_over_columns(head, row_maxima, jnp.maximum), axes)
        maximum = jnp.where(maximum == -jnp.inf, 0, maximum)  # a bias may mask all of one device's columns
        return False, exponentiate(jnp.where(is_out_of_range(state[1]), maximum, guess))

    # This loop runs at most once. Unlike a `cond`, it lets XLA overwrite the matrices in place.
    first = exponentiate(guess)
    _, found = lax.while_loop(lambda state: state[0], redo, (is_out_of_range(first).any(), first))
    return label_logit, found


def _shifted_by_maxima(
    head: HeadShard, wanted: Collection[str], axes: tuple[Hashable, ...]
) -> tuple[jax.Array, _Pass]:
    width = head.width
    if head.backend != "reference" and width % GROUP:
        head = head.padded()
    group = _group(head)

    def group_sums(matrix: jax.Array) -> jax.Array:
        return head.grouped(matrix, group).sum(-1)

    def epilogue(part: HeadShard, z: jax.Array) -> tuple[jax.Array, _Pass]:
        groups, is_label = part.grouped(part.without_padding(z, -jnp.inf), group), part.is_label()
        maxima = jnp.maximum(groups.max(-1), jnp.finfo(z.dtype).min)  # a bias may mask a whole group
        gaps = (groups - maxima[..., None]).reshape(z.shape)
        found = _reduced(part, z, gaps, jnp.where(is_label, 0, jnp.exp(gaps)), group_sums, wanted)
        return group_sums(part.without_padding(jnp.where(is_label, z, 0))), found._replace(shift=maxima)

    label_logits, found = head.map_logits(epilogue)
    own_shift, others, label_logit = _joined_groups(found.shift, found.others, label_logits)
    shift = _largest(own_shift, axes)
    others = others * jnp.exp(own_shift - shift) if axes else others
    scales = jnp.exp(gaps := found.shift - shift[..., None])
    moment = None
    if found.moment is not None:
        moment = (scales * found.moment + weighted(scales * found.others, gaps)).sum(-1)
    label_logit, others, logit_sum, moment = lax.psum((label_logit, others, found.logit_sum, moment), axes)
    top = found.top and argmax.across(argmax.of_row(head, found.top), axes, head.spec.vocabulary)
    is_blank = _is_blank(head, shift + others)[..., None]

    def finished(matrix: jax.Array) -> jax.Array:
        return jnp.where(is_blank, 0, matrix[..., :width]).astype(head.stored_dtype)

    exponentials = found.exponentials
    if exponentials is not None:  # XLA merges this pass into the one that the backward pass makes
        exponentials = exponentials.astype(scales.dtype) * jnp.repeat(scales, group, -1)
    exponentials, slopes = jax.tree.map(finished, (exponentials, found.slopes))
    found = _Pass(shift, others, logit_sum, moment, exponentials, slopes, top)
    return jnp.where(head.has_label, label_logit, -jnp.inf), found


def _group(head: HeadShard) -> int:
    """How many columns share a shift. With one each, XLA reads its logits once, which pays only on a GPU."""
    if head.backend != "reference":
        return GROUP
    on_gpu = choice.automatic_backend(planning.likely_target().platform) == "cuda"
    return 1 if on_gpu and not head.may_be_sharded else head.width


def _joined_groups(maxima: jax.Array, sums: jax.Array, label_logits: jax.Array) -> list[jax.Array]:
    """Each row's maximum, its sum when shifted by that, and its label's logit, in one pass."""

    def joined(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
        lower, higher = (jnp.where(a[0] < b[0], *pair) for pair in ((a[1], b[1]), (b[1], a[1])))
        return [jnp.maximum(a[0], b[0]), higher + lower * jnp.exp(-jnp.abs(a[0] - b[0])), a[2] + b[2]]

    starts = [maxima.dtype.type(start) for start in (jnp.finfo(maxima.dtype).min, 0, 0)]
    return lax.reduce([maxima, sums, label_logits], starts, joined, [maxima.ndim - 1])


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


def _reduced(
    head: HeadShard,
    z: jax.Array,
    gaps: jax.Array,
    exponentials: jax.Array,
    sums: Callable[[jax.Array], jax.Array],
    wanted: Collection[str],
    is_blank: Any = False,
) -> _Pass:
    """The rest of either epilogue, once it has exponentiated the `gaps` between the logits and the shift."""
    others = sums(exponentials)
    moment = slopes = None
    if "entropy" in wanted:
        may_be_masked = head.bias is not None or head.end is not None
        moment = sums(weighted(exponentials, gaps) if may_be_masked else exponentials * gaps)
    if head.spec.softcap is not None:
        slopes = head.without_padding(jnp.where(is_blank, 0, softcap_slope(z, head.spec)))
        exponentials *= slopes
    return _Pass(
        others=others,
        logit_sum=head.without_padding(z).sum(-1) if "mean_logit" in wanted else None,
        moment=moment,
        exponentials=exponentials.astype(head.stored_dtype) if "exponentials" in wanted else None,
        slopes=slopes.astype(head.stored_dtype) if slopes is not None and "slopes" in wanted else None,
        top=argmax.of_groups(head, z) if "predicted" in wanted or "top_logit" in wanted else None,
    )


def _over_columns(head: HeadShard, function: Callable[[HeadShard], Any], merge: Callable[..., Any]) -> Any:
    """XLA's GEMM writes out the logits, so to save that memory it takes a chunk of columns at a time."""
    if head.backend != "reference" or not head.spec.recompute:
        return function(head)
    return head.fold_chunks(function, lambda earlier, chunk, _: merge(earlier, function(chunk)))


def _merged(earlier: _Pass, later: _Pass) -> _Pass:
    sums = jax.tree.map(jnp.add, earlier._replace(top=None), later._replace(top=None))
    return sums._replace(top=earlier.top and argmax.first_of(earlier.top, later.top))
