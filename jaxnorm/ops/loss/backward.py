"""The backward pass on one device. Its gradients are partial sums, over that device's tokens and columns.

With `g`, `h`, `m` and `k` the cotangents of a token's loss, logsumexp, mean logit and entropy, the gradient
of its logits is `dz = (g + h) softmax - g onehot + m / V - k softmax (z - the softmax's mean of z)`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.loss import softcap_slope
from jaxnorm.ops.loss import rare
from jaxnorm.ops.loss.head import HeadShard, extended, weighted
from jaxnorm.spec.loss import LossInputs, LossOutputs, accumulator_dtype


class _Coefficients(NamedTuple):
    """One number a token. `dz` is `factor * exp(z - shift)`, or `at_label` at the label, plus `uniform`."""

    factor: jax.Array
    at_label: jax.Array
    uniform: jax.Array | None
    # The entropy adds `tilt * exp(z - shift) * (z - shift - mean_gap)`.
    tilt: jax.Array | None = None
    mean_gap: jax.Array | None = None


def backward(head: HeadShard, saved: LossOutputs, cotangents: LossOutputs, dtypes: LossInputs) -> LossInputs:
    """The gradients for which `dtypes` has one. Those of `x` and of the bias may not be rounded to it yet."""
    if (first := head.spec.product_scale) == 1:
        return _backward(head, saved, cotangents, dtypes)
    # The factor goes into dz for the two GEMMs, and is taken out again for what comes after the products.
    cotangents = jax.tree.map(lambda cotangent: cotangent * first, cotangents)
    wide = None if dtypes.bias is None else accumulator_dtype(head.x.dtype)
    gradients = _backward(head, saved, cotangents, dtypes._replace(bias=wide))
    dbias, dscale = jax.tree.map(lambda gradient: gradient / first, (gradients.bias, gradients.scale))
    return gradients._replace(bias=dbias, scale=dscale)


def _backward(head: HeadShard, saved: LossOutputs, cotangents: LossOutputs, dtypes: LossInputs) -> LossInputs:
    # The scale's own gradient needs dz without it, so then the epilogue applies it.
    scale = head.spec.logit_scale if head.scale is None or dtypes.scale is not None else head.scale
    coefficients = _coefficients(head, saved, cotangents, scale)
    is_silent = coefficients.factor[..., None] == 0
    masked = dataclasses.replace(head, x=jnp.where(is_silent, 0, head.x))
    if saved.exponentials is None:
        gradients = _recomputed(masked, saved.shift, coefficients, dtypes)
    elif head.is_small or head.x.dtype == jnp.float16:
        gradients = _after_a_pass(head, saved, coefficients, dtypes)
    else:
        gradients = _from_stored(masked, saved, coefficients, dtypes)
    if gradients.x is None or (head.is_small and not head.may_be_sharded):
        return gradients
    # x is zero there. Naming it makes XLA shard dx like x, and not along D like an FSDP weight.
    return gradients._replace(x=jnp.where(is_silent, masked.x if head.may_be_sharded else 0, gradients.x))


def _coefficients(head: HeadShard, saved: LossOutputs, cotangents: LossOutputs, scale: Any) -> _Coefficients:
    def scaled(cotangent: jax.Array | None, counts: jax.Array) -> jax.Array:
        if cotangent is None:
            return jnp.zeros_like(saved.shift)
        return jnp.where(counts, cotangent * scale, 0)

    is_kept = ~head.is_skipped
    g, h = scaled(cotangents.losses, head.has_label), scaled(cotangents.lse, is_kept)
    uniform = scaled(cotangents.mean_logit, is_kept) / head.spec.vocabulary
    k = scaled(cotangents.entropy, is_kept)
    own = jnp.exp(saved.label_logit - saved.shift)
    total = own + saved.others
    # The others are stored as multiples of the factor. So where g and h cancel, it keeps a rounding error.
    negligible = (jnp.abs(g) + jnp.abs(uniform) + jnp.abs(k)) * jnp.finfo(g.dtype).epsneg
    numerator = jnp.where(g + h == 0, negligible, g + h)
    is_silent = numerator == 0  # such a token adds to no gradient, even if its logits are NaN
    coefficients = _Coefficients(
        jnp.where(is_silent, 0, numerator / total),
        jnp.where(is_silent, 0, h * (own / total) - g * (saved.others / total)),
        None if cotangents.mean_logit is None else uniform,
    )
    if cotangents.entropy is None:
        return coefficients
    tilt, mean_gap = (jnp.where(is_silent, 0, c) for c in (-k / total, jnp.log(total) - saved.entropy))
    return coefficients._replace(tilt=tilt, mean_gap=mean_gap)


def _after_a_pass(
    head: HeadShard, saved: LossOutputs, coefficients: _Coefficients, dtypes: LossInputs
) -> LossInputs:
    """One pass turns the stored matrix into `dz`, and the two GEMMs then need nothing before or after."""
    factor, at_label, uniform, *_ = jax.tree.map(lambda column: column[..., None], coefficients)
    slope = softcap_slope(saved.label_logit, head.spec)[..., None]
    is_label = head.label_columns[..., None] == head.columns
    dz = jnp.where(is_label, at_label * slope, factor * saved.exponentials.astype(factor.dtype))
    if uniform is not None:
        dz += uniform if saved.slopes is None else uniform * saved.slopes.astype(factor.dtype)
    dz = jnp.where(factor == 0, 0, dz)

    def gradients_from(dz: jax.Array, dtypes: LossInputs, dx_dtype: Any = None) -> LossInputs:
        others = _gradients(head, dz, dtypes._replace(weight=None), dx_dtype)
        if dtypes.weight is None:
            return others
        return others._replace(weight=_masked_weight_gradient(head, saved, dz, factor == 0, dtypes.weight))

    if head.x.dtype != jnp.float16:
        return gradients_from(dz.astype(head.x.dtype), dtypes, dtypes.x)
    # GEMMs in float32 would take twice as long, so dz is moved to the top of float16's range and back.
    bounds = (
        jnp.abs(factor) * saved.others[..., None]
        + jnp.abs(at_label)
        + (0 if uniform is None else abs(uniform))
    )
    _, exponent = jnp.frexp(jnp.where(jnp.isfinite(bounds), bounds, 0).max(initial=2.0**-100))
    unit = jnp.ldexp(jnp.float32(1), exponent - 15)
    unrounded = jax.tree.map(lambda _: dz.dtype, dtypes)
    gradients = gradients_from((dz * (1 / unit)).astype(jnp.float16), unrounded)
    return jax.tree.map(lambda gradient, dtype: (gradient * unit).astype(dtype), gradients, dtypes)


def _masked_weight_gradient(
    head: HeadShard, saved: LossOutputs, dz: jax.Array, is_silent: jax.Array, dtype: Any
) -> jax.Array:
    """A silent token's row of `dz` is zero, which would not stop a NaN or an infinity in its `x`."""

    def masked() -> jax.Array:
        return head.weight_gradient(dz, jnp.where(is_silent, 0, head.x), dtype)

    if not head.branches or head.spec.softcap is not None:
        return masked()
    # Such an `x` leaves no logit finite, which shows in their sum unless a softcap hides it.
    total = saved.others + jnp.exp(saved.label_logit - saved.shift)
    is_clean = jnp.isfinite(total) & (total > 0)
    is_needed = (is_silent & ~is_clean[..., None]).any()
    return lax.cond(is_needed, masked, lambda: head.weight_gradient(dz, head.x, dtype))


def _gradients(head: HeadShard, dz: jax.Array, dtypes: LossInputs, dx_dtype: Any = None) -> LossInputs:
    return LossInputs(
        None if dtypes.x is None else head.x_gradient(dz, dx_dtype),
        None if dtypes.weight is None else head.weight_gradient(dz, head.x, dtypes.weight),
        None if dtypes.bias is None else dz.sum(head.token_axes, accumulator_dtype(dz.dtype)),
    )


def _from_stored(
    head: HeadShard, saved: LossOutputs, coefficients: _Coefficients, dtypes: LossInputs
) -> LossInputs:
    """Two plain GEMMs on the stored matrix. Each row lacks its factor, which commutes with both."""
    matrix, (factor, at_label, uniform, *_) = saved.exponentials, coefficients
    if head.backend == "reference" and jax.default_backend() == "cpu":
        matrix = matrix.astype(factor.dtype)  # XLA would widen it there anyway, once for every step
    if saved.slopes is not None and uniform is not None:  # the slopes vary, so this term takes a pass
        term = _ratio(uniform, factor)[..., None] * saved.slopes.astype(factor.dtype)
        matrix = (matrix.astype(factor.dtype) + term).astype(matrix.dtype)
        at_label, uniform = at_label + uniform, None
    at_label *= jnp.where(head.has_label & (factor != 0), softcap_slope(saved.label_logit, head.spec), 0)

    # The label's term is the largest of its row, so it is kept exact and the factor takes up the rounding.
    entries = _rounded(_ratio(at_label, factor), matrix.dtype)
    factor = jnp.where(entries == 0, factor, _ratio(at_label, entries))[..., None]
    entries = entries.astype(matrix.dtype)
    x = head.x.astype(factor.dtype)

    dx = dweight = dbias = None
    scaled_x = (factor * x).astype(matrix.dtype)
    # Finding the rare labels sorts the tokens, for which XLA would gather them if it had sharded them.
    if dtypes.weight is not None and matrix.dtype == jnp.bfloat16 and not head.may_be_sharded:
        is_rare = rare.has_rare_label(head)
        matrix = _with_entries(matrix, head.label_columns, jnp.where(is_rare, 0, entries))
        dweight = head.weight_gradient(matrix, scaled_x, dtypes.weight)
        matrix, dweight = lax.optimization_barrier((matrix, dweight))  # the GEMM precedes the next write
        dweight = rare.with_label_terms(dweight, head, is_rare, at_label)
    matrix = _with_entries(matrix, head.label_columns, entries)
    if dtypes.weight is not None and dweight is None:
        dweight = head.weight_gradient(matrix, scaled_x, dtypes.weight)
    if dtypes.x is not None:
        dx = factor * head.x_gradient(matrix)
    if dtypes.bias is not None:
        dbias = (factor * matrix.astype(factor.dtype)).sum(head.token_axes)
    gradients = LossInputs(dx, dweight, dbias)
    return gradients if uniform is None else _plus_uniform(gradients, head, x, uniform[..., None])


def _plus_uniform(gradients: LossInputs, head: HeadShard, x: jax.Array, uniform: jax.Array) -> LossInputs:
    """A term of `dz` that is the same in every column has rank one, and needs no GEMM."""
    dx, dweight, dbias, *_ = gradients
    if dx is not None:
        dx += uniform * jnp.expand_dims(head.weight.sum(head.vocabulary_axis, dx.dtype), head.token_axes)
    if dweight is not None:
        column = jnp.expand_dims((uniform * x).sum(head.token_axes), head.vocabulary_axis)
        dweight = (dweight.astype(column.dtype) + column).astype(dweight.dtype)
    if dbias is not None:
        dbias += uniform.sum()
    return LossInputs(dx, dweight, dbias)


def _recomputed(
    head: HeadShard, shift: jax.Array, coefficients: _Coefficients, dtypes: LossInputs
) -> LossInputs:
    """Three GEMMs for each chunk of columns. The gradients of x and of the scale are sums over the chunks."""
    factor, at_label, uniform, tilt, mean_gap = jax.tree.map(lambda column: column[..., None], coefficients)
    shift = jnp.where(factor == 0, jnp.inf, shift[..., None])

    def epilogue(chunk: HeadShard, products: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        z, dscale = chunk.logits(products), None
        is_label, gaps = chunk.is_label(), z - shift
        dz = jnp.where(is_label, at_label, factor * (exponentials := jnp.exp(gaps)))
        if uniform is not None:
            dz += uniform
        if tilt is not None:
            dz += tilt * weighted(exponentials, gaps - mean_gap)
        if head.spec.softcap is not None:
            dz *= softcap_slope(z, head.spec)
        if head.end is not None:
            dz = chunk.without_padding(dz)
        if dtypes.scale is not None and chunk.scale is not None:
            dscale = chunk.without_padding(jnp.where(products == -jnp.inf, 0, dz * products)).sum(-1)
            dz *= chunk.scale[..., None]
        return dz.astype(head.stored_dtype), dscale

    def gradients_of(chunk: HeadShard) -> LossInputs:
        dz, dscale = chunk.map_products(epilogue)
        return _gradients(chunk, dz, dtypes)._replace(scale=dscale)

    def first(chunk: HeadShard) -> LossInputs:
        own, rest = gradients_of(chunk), head.width - chunk.width
        return own._replace(
            weight=None if own.weight is None else extended(own.weight, rest, head.vocabulary_axis),
            bias=None if own.bias is None else extended(own.bias, rest, 0),
        )

    def step(earlier: LossInputs, chunk: HeadShard, start: jax.Array) -> LossInputs:
        dx, dweight, dbias, _, dscale = gradients_of(chunk)
        update = lax.dynamic_update_slice_in_dim
        return LossInputs(
            None if dx is None else earlier.x + dx,
            None if dweight is None else update(earlier.weight, dweight, start, head.vocabulary_axis),
            None if dbias is None else update(earlier.bias, dbias, start, 0),
            scale=None if dscale is None else earlier.scale + dscale,
        )

    return head.fold_chunks(first, step)


def _with_entries(matrix: jax.Array, columns: jax.Array, entries: jax.Array) -> jax.Array:
    """Writes one entry into each row, in place. A column beyond the last writes nothing."""
    if matrix.ndim > 1:
        return jax.vmap(_with_entries)(matrix, columns, entries)
    return matrix.at[columns].set(entries, mode="drop", unique_indices=True)


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return numerator / jnp.where(denominator == 0, 1, denominator)


def _rounded(array: jax.Array, dtype: Any) -> jax.Array:
    """A rounding that XLA keeps. It may skip a cast there and back."""
    return lax.reduce_precision(array, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
