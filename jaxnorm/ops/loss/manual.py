"""A vocabulary that a `shard_map` has split: each device takes the loss of its own columns."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.ops.loss import argmax
from jaxnorm.spec.loss import LossOutputs


def combined(
    part: LossOutputs, holds_label: jax.Array, width: int, axis_name: tuple[Hashable, ...]
) -> LossOutputs:
    """The results over the whole vocabulary. Only the device that holds a token's label has a loss for it."""
    top = lax.pmax(lax.stop_gradient(part.lse), axis_name)
    # The label's device is summed apart from the others, so that a tiny loss keeps its digits.
    own_loss, own_lse, holders, others = lax.psum(
        (
            part.losses,
            jnp.where(holds_label, part.lse, 0),
            holds_label.astype(top.dtype),
            jnp.where(holds_label, 0, jnp.exp(part.lse - top)),
        ),
        axis_name,
    )
    gap = jnp.where(holders > 0, own_lse - top, -jnp.inf)
    log_total = jnp.log(others + jnp.exp(gap))
    ratio = others * jnp.exp(-jnp.where(gap == 0, gap, 0))
    losses = own_loss + jnp.where(gap == 0, jnp.log1p(ratio), log_total - gap)
    mean_logit = None if part.mean_logit is None else lax.pmean(part.mean_logit, axis_name)
    entropy = predicted = None
    # The entropy is that of choosing a device, plus the mean of the devices' own entropies.
    if part.entropy is not None:
        is_masked = part.lse == -jnp.inf
        log_share = jnp.where(is_masked, 0, part.lse - top - log_total)
        own = jnp.where(is_masked, 0, jnp.exp(log_share) * (part.entropy - log_share))
        entropy = lax.psum(own, axis_name)
    if part.predicted is not None:
        own_top = argmax.Top(
            lax.stop_gradient(part.top_logit), part.predicted + lax.axis_index(axis_name) * width
        )
        predicted = argmax.across(own_top, axis_name, width * lax.axis_size(axis_name)).column
    return LossOutputs(losses, top + log_total, mean_logit, entropy, predicted)
