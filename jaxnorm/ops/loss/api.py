"""The public `linear_cross_entropy`."""

from collections.abc import Hashable
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference import loss as reference
from jaxnorm.backends.reference.gemm import product_type
from jaxnorm.core import planning
from jaxnorm.core.notes import mark_reference
from jaxnorm.ops import checks
from jaxnorm.ops.loss import arguments, manual
from jaxnorm.ops.loss.arguments import SplitScale
from jaxnorm.ops.loss.head import KERNEL_COLUMNS, padded
from jaxnorm.ops.loss.op import NAME, Loss, sizes
from jaxnorm.sharding import partitions, shard_counts, varying_alike, with_partitions
from jaxnorm.spec.loss import NO_LABEL, LossInputs, LossOutputs, LossSpec, only


class _Options(TypedDict, total=False):
    transpose_weight: bool
    bias: ArrayLike | None
    logit_scale: ArrayLike
    softcap: float | None
    ignore_index: int | None
    label_smoothing: float
    recompute: bool
    checkpoint_name: str | None
    axis_name: Hashable | None
    backend: str | None


@overload
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    return_entropy: Literal[False] = False,
    return_argmax: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...
@overload
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    return_lse: Literal[True],
    return_entropy: Literal[False] = False,
    return_argmax: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    return_lse: bool = False,
    return_entropy: bool = False,
    return_argmax: bool = False,
    **options: Unpack[_Options],
) -> Any: ...
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    transpose_weight: bool = False,
    bias: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    return_lse: bool = False,
    return_entropy: bool = False,
    return_argmax: bool = False,
    recompute: bool = False,
    checkpoint_name: str | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> Any:
    """Each token's softmax cross-entropy, in float32, from a language model's last hidden state.

    The logits are `z = (x @ weight + bias) * logit_scale` in float32, then `softcap * tanh(z / softcap)`.
    The loss and both gradients take three GEMMs. A large head makes no pass over the logits, and a small
    one makes one.

    Args:
        x: Of shape `(..., D)`.
        weight: Of shape `(D, V)`. It is cast to the dtype of `x`, and its gradient has its own dtype.
        labels: Integers of shape `(...)`. One outside `[0, V)` gives its token NaN, unless it is ignored.
        transpose_weight: `weight` is `(V, D)`, as a tied embedding is. Unlike `weight.T`, it copies nothing.
        bias: Of shape `(V,)`. Minus infinity masks an entry, which then adds nothing to the entropy. The
            bias's gradient takes one more pass over the stored exponentials.
        logit_scale: A number, or a traced scalar such as one over a temperature, which gets a gradient.
        ignore_index: A token with this label has a loss of 0, and no gradient from it.
        label_smoothing: The share of each target that is spread evenly over the vocabulary.
        return_lse: Also return `logsumexp(z)`. It is differentiable, as a z-loss needs.
        return_entropy: Also return the entropy of each token's softmax, in nats. It is differentiable.
        return_argmax: Also return the int32 index of each token's largest logit, the first of equals.
        recompute: Keep nothing of size tokens x V, and pay a fourth GEMM. For `x` in float16, the two
            GEMMs of the backward pass are then in float32.
        checkpoint_name: The name under which a checkpoint policy sees what the backward pass keeps.
        axis_name: Inside `shard_map`, the mesh axis, or tuple of axes, that shards the vocabulary.
        backend: `"auto"`, `"cuda"` or `"reference"`; `None` takes the ambient choice.

    Returns:
        The losses, or a tuple of them and then the results that were asked for, in the order above.

    Example:
        losses = jaxnorm.linear_cross_entropy(hidden, embedding, targets, transpose_weight=True)
        loss = losses.sum() / (targets != -100).sum()
    """
    backend = requested_backend(backend)
    switches = {
        "lse": checks.switch("return_lse", return_lse),
        "entropy": checks.switch("return_entropy", return_entropy),
        "predicted": checks.switch("return_argmax", return_argmax),
    }
    extras = tuple(name for name, is_on in switches.items() if is_on)
    smoothing = arguments.label_smoothing(label_smoothing)
    transpose_weight = checks.switch("transpose_weight", transpose_weight)
    inputs = arguments.arrays(x, weight, bias, labels, transpose_weight)
    scales = logit_scale if isinstance(logit_scale, SplitScale) else SplitScale(1.0, logit_scale)
    constant_scale, inputs = arguments.logit_scale(scales.after_bias, inputs)
    axes = arguments.axes(axis_name)
    spec = LossSpec(
        vocabulary=inputs.weight.shape[0 if transpose_weight else 1],
        transpose_weight=transpose_weight,
        logit_scale=constant_scale,
        softcap=arguments.softcap(softcap),
        skips_unlabelled=not (extras or axes),
        recompute=checks.switch("recompute", recompute),
        checkpoint_name=arguments.checkpoint_name(checkpoint_name),
        precision=jax.default_matmul_precision.value,
        product_scale=scales.before_bias,
    )
    # With no `set_mesh`, only a jitted call can place a NumPy array on the other arguments' mesh.
    mesh = planning.mesh_of([jax.typeof(array) for array in jax.tree.leaves(inputs)])
    is_off_mesh = jax.sharding.get_abstract_mesh().empty and mesh.explicit_axes
    return (_jitted_results if is_off_mesh else _results)(
        inputs, spec, arguments.ignore_index(ignore_index), smoothing, extras, axes, backend
    )


def _results(
    inputs: LossInputs,
    spec: LossSpec,
    ignore_index: int | None,
    smoothing: float,
    extras: tuple[str, ...],
    axes: tuple[Hashable, ...],
    backend: str,
) -> Any:
    needs = {"losses", *extras, *(("lse", "mean_logit") if smoothing else ())}
    if axes:
        needs |= {"lse", "top_logit"} if "predicted" in needs else {"lse"}
    wanted = tuple(name for name in LossOutputs._fields if name in needs)

    inputs = _sharded_alike(inputs, spec)
    is_ignored = _equals(inputs.labels, ignore_index)
    has_label = ~is_ignored & _lies_below(inputs.labels, spec.vocabulary * _axis_size(axes))
    labels = inputs.labels.astype(jnp.int32)
    # The op ignores any label outside the vocabulary, and replacing those would cost a tiny head a launch.
    # It cannot tell an ignored label inside the vocabulary, or a 64-bit one that has wrapped round into it.
    if (ignore_index is not None and ignore_index >= 0) or inputs.labels.dtype.itemsize > 4:
        labels = jnp.where(has_label, labels, NO_LABEL)
    if not spec.skips_unlabelled:
        # A cotangent of zero does not stop a NaN in plain JAX, so such a token's x is replaced.
        is_spoiled = ~has_label & ~jnp.isfinite(inputs.x).all(-1)
        inputs = inputs._replace(x=jnp.where(is_spoiled[..., None], 0, inputs.x))
    if axes:
        columns = labels - lax.axis_index(axes) * spec.vocabulary
        holds_label = (columns >= 0) & (columns < spec.vocabulary)
        inputs = inputs._replace(labels=jnp.where(holds_label, columns, NO_LABEL))
        outputs = manual.combined(_outputs(inputs, spec, wanted, backend), holds_label, spec.vocabulary, axes)
    else:
        outputs = _outputs(inputs._replace(labels=labels), spec, wanted, backend)

    losses = outputs.losses
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * (outputs.lse - outputs.mean_logit)
    losses = nan_where(~(has_label | is_ignored), jnp.where(has_label, losses, 0))
    if not extras:
        return losses

    def extra(name: str) -> jax.Array:
        result = getattr(outputs, name)
        return jnp.where(is_spoiled, 0, result) if name == "predicted" else nan_where(is_spoiled, result)

    return losses, *map(extra, extras)


_jitted_results = jax.jit(_results, static_argnums=range(1, 7), inline=True)


def nan_where(condition: jax.Array, array: jax.Array) -> jax.Array:
    """A constant NaN would set off `jax_debug_nans` and `checkify` even where the condition never holds."""
    return jnp.where(condition, jnp.log(jnp.where(condition, -1.0, 1.0)), array)


def _outputs(inputs: LossInputs, spec: LossSpec, wanted: tuple[str, ...], backend: str) -> LossOutputs:
    inputs = varying_alike(inputs)
    if backend == "reference":  # plain JAX, which has forward mode too
        inputs = inputs._replace(x=mark_reference(inputs.x, NAME, backend, sizes=sizes(spec)))
        return only(
            (reference.forward_in_chunks if spec.recompute else reference.forward)(inputs, spec), wanted
        )
    # The op sums the weight's gradient over the devices, so it cannot give the type that `reduced` asks for.
    inputs = inputs._replace(weight=with_partitions(inputs.weight, partitions(inputs.weight)))
    if _gains_from_padding(inputs, spec, wanted):
        weight, bias = padded(inputs.weight, inputs.bias, spec)
        inputs = inputs._replace(weight=weight, bias=bias)
    return Loss(spec, wanted, backend)(inputs)


def _gains_from_padding(inputs: LossInputs, spec: LossSpec, wanted: tuple[str, ...]) -> bool:
    """The op would pad for the kernel by itself, but it would then copy the stored matrix to cut it back."""
    if not isinstance(spec.vocabulary, int) or spec.vocabulary % KERNEL_COLUMNS == 0 or spec.recompute:
        return False
    if shard_counts(inputs.weight)[spec.vocabulary_axis] > 1:
        return False
    plan = planning.plan(
        Loss(spec, wanted, "auto"), jax.tree.map(jax.typeof, inputs), planning.likely_target()
    )
    return plan.choice.name != "reference"


def _sharded_alike(inputs: LossInputs, spec: LossSpec) -> LossInputs:
    """On an Explicit mesh, shards the labels and scale like the logits' rows, and the bias like columns."""
    x, weight, bias, labels, scale = inputs
    scale = None if scale is None else jnp.broadcast_to(scale, labels.shape)
    logits = product_type(*varying_alike((x, weight.astype(x.dtype))), spec.transpose_weight)
    if not (mesh := logits.sharding.mesh).explicit_axes:
        return inputs._replace(scale=scale)
    *rows, columns = partitions(logits)
    bias = None if bias is None else with_partitions(bias, (columns,), mesh)
    labels, scale = jax.tree.map(lambda array: with_partitions(array, tuple(rows), mesh), (labels, scale))
    return LossInputs(x, weight, bias, labels, scale)


def _equals(labels: jax.Array, number: int | None) -> jax.Array:
    """A number that the labels' dtype cannot hold would wrap round: -100 is 156 in uint8."""
    limits = jnp.iinfo(labels.dtype)
    if number is None or not limits.min <= number <= limits.max:
        return jnp.zeros_like(labels, bool)
    return labels == labels.dtype.type(number)


def _lies_below(labels: jax.Array, vocabulary: Any) -> jax.Array:
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    return (labels >= 0) & (labels < vocabulary)


def _axis_size(axes: tuple[Hashable, ...]) -> int:
    try:
        return lax.axis_size(axes)
    except NameError as error:
        raise ValueError(
            f"axis_name must name axes of an enclosing shard_map, got {axes}. Leave it out under plain jit, "
            "where a sharded vocabulary needs no argument."
        ) from error
