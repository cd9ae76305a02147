"""A vocabulary that a `shard_map` has split: each device takes the loss of its own columns."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.spec.loss import LossOutputs


def combined(part: LossOutputs, holds_label: jax.Array, axis_name: tuple[Hashable, ...]) -> LossOutputs:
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
    return LossOutputs(losses, top + log_total, mean_logit)
