"""The loss in plain JAX, which defines it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.gemm import product
from jaxnorm.sharding import explicit_sharding, partitions, shard_counts
from jaxnorm.spec.loss import (
    NO_LABEL,
    LossInputs,
    LossOutputs,
    LossSpec,
    accumulator_dtype,
    is_valid_label,
    stored_dtype,
)

_CHUNKS = 16


def scaled(z: jax.Array, scale: Any, in_kernel: bool = False) -> jax.Array:
    """Their product, rounded before anything reads it.

    A compiler would join it with the subtraction of its own maximum. That leaves its rounding error in
    place of zero, and at a tiny temperature the error is enough to overflow `exp`.
    """
    if isinstance(scale, float) and abs(math.frexp(scale)[0]) == 0.5:  # A power of two rounds nothing.
        return z if scale == 1 else z * scale
    z = z * scale
    # The first costs the kernel nothing, but XLA would remove it.
    return lax.reduce_precision(z, 8, 23) if in_kernel else jnp.where(jnp.isnan(z), -z, z)


def biased(products: jax.Array, bias: jax.Array | None, spec: LossSpec, in_kernel: bool = False) -> jax.Array:
    products = scaled(products, spec.product_scale, in_kernel)
    return products if bias is None else products + bias.astype(products.dtype)


def logits(z: jax.Array, spec: LossSpec, in_kernel: bool = False) -> jax.Array:
    """From the biased products, times any traced scale."""
    if spec.softcap is not None:
        return spec.softcap * jnp.tanh(z * (spec.logit_scale / spec.softcap))
    return scaled(z, spec.logit_scale, in_kernel)


def softcap_slope(z: jax.Array, spec: LossSpec) -> jax.Array:
    """The derivative of the softcap, from the logit `z` that it gave."""
    return jnp.ones_like(z) if spec.softcap is None else 1 - jnp.square(z * (1 / spec.softcap))


def first_largest(z: jax.Array, columns: jax.Array, maxima: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's first NaN, or else its first maximum, with the column. `max` may drop a NaN on a CPU."""
    is_nan, count = jnp.isnan(z), z.shape[-1]
    ranks = jnp.where(is_nan, columns - count, jnp.where(z == maxima[..., None], columns, count - 1))
    return maxima + jnp.where(is_nan, z, 0).sum(-1), ranks.min(-1) % count


def forward(inputs: LossInputs, spec: LossSpec) -> LossOutputs:
    x, weight, bias, labels, scale = inputs
    has_label = is_valid_label(labels, spec)
    labels = jnp.where(has_label, labels, NO_LABEL)
    # Even when it holds for no token, this mask makes XLA shard dx by tokens and not like an FSDP weight.
    is_skipped = labels < (0 if spec.skips_unlabelled else NO_LABEL)
    x = jnp.where(is_skipped[..., None], 0, x)
    if bias is not None:
        bias = jnp.expand_dims(bias, range(bias.ndim - 1, x.ndim - 1))
    z = product(x, weight.astype(x.dtype), spec.transpose_weight, accumulator_dtype(x.dtype))
    z = biased(z, bias, spec)
    if scale is not None:  # A masked entry would give the scale a gradient of 0 times infinity.
        scale, is_masked = scale[..., None], jnp.isinf(z)
        z = jnp.where(is_masked, z * lax.stop_gradient(scale), scaled(jnp.where(is_masked, 0, z), scale))
    z = logits(z, spec)

    sharding = explicit_sharding(partitions(z), z)
    columns = lax.broadcasted_iota(jnp.int32, z.shape, labels.ndim, out_sharding=sharding)
    is_real, is_label = columns < spec.vocabulary, columns == labels[..., None]
    top = lax.stop_gradient(jnp.where(is_real, z, -jnp.inf).max(-1))
    top_logit, predicted = first_largest(jnp.where(is_real, z, -jnp.inf), columns, top)
    shift = jnp.where(top == -jnp.inf, 0, top)  # a bias may mask all of one device's columns
    exponentials = jnp.exp(jnp.where(is_real & ~is_label, z - shift[..., None], -jnp.inf))
    label_logit = jnp.where(has_label, jnp.where(is_label, z, 0).sum(-1), -jnp.inf)
    others = exponentials.sum(-1)
    # lse - z is spelled so that the label's gradient is not the difference of p and 1.
    is_largest = label_logit == shift
    ratio = jnp.where(is_largest, others * jnp.exp(jnp.where(is_largest, shift - label_logit, 0)), 0)
    total = others + jnp.exp(label_logit - shift)
    log_total = jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)))
    losses = jnp.where(is_largest, jnp.log1p(ratio), shift - label_logit + log_total)
    gaps = jnp.where(is_real & (z != -jnp.inf), z - shift[..., None], 0)  # A gap of 0 adds nothing.
    entropy = jnp.where(
        total == 0, 0, log_total - (jnp.exp(gaps) * gaps).sum(-1) / jnp.where(total == 0, 1, total)
    )

    slopes = jnp.where(is_real, softcap_slope(z, spec), 0)
    matrices = ((exponentials * slopes).astype(stored_dtype(x.dtype)), slopes.astype(stored_dtype(x.dtype)))
    return LossOutputs(
        jnp.where(has_label, losses, 0),
        jnp.where(is_skipped, 0, shift + log_total),
        jnp.where(is_skipped, 0, jnp.where(is_real, z, 0).sum(-1) / spec.vocabulary),
        jnp.where(is_skipped, 0, entropy),
        predicted,
        *lax.stop_gradient((top_logit, shift, label_logit, others, *matrices)),
    )


def forward_in_chunks(inputs: LossInputs, spec: LossSpec) -> LossOutputs:
    """The results before `shift`, for every sixteenth token at a time. Their logits are not saved."""
    x, weight, bias, labels, scale = inputs
    if not labels.ndim or not labels.size:
        return forward(inputs, spec)
    tokens, shards, axis = labels.shape[-1], shard_counts(labels)[-1], labels.ndim - 1
    if not isinstance(tokens, int):
        count = _CHUNKS
    else:
        count = min(tokens, _CHUNKS) if shards == 1 else math.gcd(tokens // shards, _CHUNKS)
    extra = (tokens + count - 1) // count * count - tokens  # a symbolic sum is then known to divide

    def interleaved(array: jax.Array, fill: int) -> jax.Array:
        if extra != 0:
            array = jnp.pad(
                array, [(0, extra * (i == axis)) for i in range(array.ndim)], constant_values=fill
            )
        return jnp.moveaxis(
            array.reshape(*array.shape[:axis], -1, count, *array.shape[axis + 1 :]), axis + 1, 0
        )

    def gathered(array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, 0, -1).reshape(*labels.shape[:-1], -1)
        return array[..., :tokens] if extra != 0 else array

    # Widened here, the chunks' gradients are summed in float32.
    weight, bias = jax.tree.map(lambda array: array.astype(accumulator_dtype(x.dtype)), (weight, bias))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(chunk: tuple[Any, ...]) -> LossOutputs:
        outputs = forward(LossInputs(chunk[0], weight, bias, *chunk[1:]), spec)
        return LossOutputs(*outputs[: LossOutputs._fields.index("shift")])

    chunks = (
        interleaved(x, 0),
        interleaved(labels, NO_LABEL),
        None if scale is None else interleaved(scale, 1),
    )
    return jax.tree.map(gathered, lax.map(of_chunk, chunks))
