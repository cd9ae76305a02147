"""What a call of `linear_cross_entropy` computes, and the arrays that it computes with."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

NO_LABEL = -1


@dataclass(frozen=True)
class LossSpec:
    """The options of a call.

    Attributes:
        vocabulary: V. Any columns of the weight beyond it are padding, and hold zeros.
        logit_scale: 1 if it is traced, and so is among the inputs.
        skips_unlabelled: Whether all results of a token with no label are 0, and not only its loss.
        precision: The call's `jax.default_matmul_precision`, which may have ended when its GEMMs are traced.
        product_scale: It multiplies `x @ weight` before the bias is added. Only `fuse` has one.
    """

    vocabulary: int
    transpose_weight: bool
    logit_scale: float
    softcap: float | None
    skips_unlabelled: bool
    recompute: bool
    checkpoint_name: str | None
    precision: str | None
    product_scale: float = 1.0

    @property
    def vocabulary_axis(self) -> int:
        """The axis of the weight that runs over the vocabulary."""
        return -2 if self.transpose_weight else -1


class LossInputs(NamedTuple):
    """Arrays, or their types or gradients. The labels are int32, and any outside [0, V) means none.

    The leading axes that `vmap` gives the weight are those of the bias too, and the first of `x`.
    """

    x: Any
    weight: Any
    bias: Any = None
    labels: Any = None
    scale: Any = None  # a traced `logit_scale`, repeated for each token


class LossOutputs(NamedTuple):
    """The results of the forward pass. Those that nothing reads are None.

    The first four are differentiable, and those from `shift` on are what the backward pass needs. All hold
    one number a token, but for the last two, which are tokens x V.
    """

    losses: Any = None  # with no label smoothing
    lse: Any = None
    mean_logit: Any = None  # label smoothing is made from this
    entropy: Any = None
    predicted: Any = None  # the int32 column of the largest logit
    top_logit: Any = None  # that logit, by which the parts of a `shard_map` are compared
    shift: Any = None  # any number that keeps exp(z - shift) in range
    label_logit: Any = None  # minus infinity where there is no label
    # The sum of exp(z - shift) over all columns but the label's. So 1 - p is exact however near p is to 1.
    others: Any = None
    exponentials: Any = None  # exp(z - shift) times the softcap's slope, and 0 at the label
    slopes: Any = None  # the softcap's slope alone


def only(outputs: LossOutputs, names: Collection[str]) -> LossOutputs:
    return LossOutputs(**{name: getattr(outputs, name) for name in names})


def is_valid_label(labels: Any, spec: LossSpec) -> Any:
    return (labels >= 0) & (labels < spec.vocabulary)


def accumulator_dtype(x_dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if x_dtype == jnp.float64 else jnp.float32)


def stored_dtype(x_dtype: Any) -> Any:
    """Of a tokens x V matrix. float16 lacks the range for exponentials and for their gradients."""
    return jnp.dtype(jnp.float32) if x_dtype == jnp.float16 else x_dtype
