"""The loss and its gradients in NumPy float64, each with a bound on the error of a sound implementation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    """`g`, `h` and `k` are the cotangents of the losses, the logsumexp and the entropy.

    The weight is always (D, V). `scale` is a `logit_scale` that is traced.
    """

    x: Any
    weight: Any
    bias: Any
    labels: Any
    g: Any
    h: Any
    k: Any = None
    scale: Any = None


def draw(tokens=(24,), width=64, vocabulary=384, dtype=jnp.bfloat16, spread=2.0, seed=0):
    """Logits with a deviation of `spread`. Every fifth label is ignored, and the next is always the last."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(vocabulary, size=tokens, dtype=np.int32)
    labels.reshape(-1)[3::5], labels.reshape(-1)[4::5] = -100, vocabulary - 1
    return Problem(
        rng.normal(size=(*tokens, width)).astype(dtype),
        rng.normal(scale=spread / width**0.5, size=(width, vocabulary)).astype(dtype),
        rng.normal(size=vocabulary).astype(np.float32),
        labels,
        *rng.normal(size=(2, *tokens)).astype(np.float32),
    )


def expected(problem, logit_scale=1.0, softcap=None, label_smoothing=0.0, return_lse=False, **_):
    """`(value, bound)` by name, for the results and the gradients. For `predicted` it is the logits."""
    logit_scale = logit_scale if problem.scale is None else float(problem.scale)
    dtype, shape = problem.x.dtype, problem.labels.shape
    x, weight = (
        np.float64(problem.x).reshape(-1, len(problem.weight)),
        np.float64(problem.weight.astype(dtype)),
    )
    bias = np.zeros(weight.shape[1]) if problem.bias is None else np.float64(problem.bias)
    labels = problem.labels.reshape(-1, 1)
    is_label, counts = np.arange(len(bias)) == labels, labels != -100
    g, h = np.float64(problem.g).reshape(-1, 1) * counts, np.float64(problem.h).reshape(-1, 1) * return_lse

    k = 0 if problem.k is None else np.float64(problem.k).reshape(-1, 1)

    products = x @ weight + bias
    z, slope = products * logit_scale, 1.0
    if softcap:
        z, slope = softcap * np.tanh(z / softcap), 1 / np.cosh(z / softcap) ** 2
    top = z.max(-1, keepdims=True)
    lse = top + np.log(np.exp(z - top).sum(-1, keepdims=True))
    p = np.exp(z - lse)
    miss = np.where(is_label, 0, p).sum(-1, keepdims=True)  # 1 - p of the label, with no cancellation
    losses = lse - np.where(is_label, z, 0).sum(-1, keepdims=True)
    losses = np.where(miss < 0.5, -np.log1p(-np.minimum(miss, 0.5)), losses)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * (lse - z.mean(-1, keepdims=True))
    losses = np.where(counts, losses, 0)
    surprise = np.where(p > 0, lse - z, 0)
    entropy = (p * surprise).sum(-1, keepdims=True)
    terms = (
        g * (1 - label_smoothing) * np.where(is_label, -miss, p),
        (h + g * label_smoothing) * p,
        -g * label_smoothing / len(bias) * np.ones_like(p),
        k * p * (surprise - entropy),
    )
    products = np.where(np.isfinite(products), products, 0)
    dscale, dz = (sum(terms) * slope * products).sum(), sum(terms) * slope * logit_scale

    # A logit is a float32 sum of D products. An error in it is a relative error in a probability.
    sizes = (np.abs(x) @ np.abs(weight) + np.where(np.isfinite(bias), np.abs(bias), 0)) * abs(logit_scale)
    logit_error = 2.0**-21 * (1 + sizes.max(-1, keepdims=True))
    logit_error += 2.0**-22 * 32 * ~counts  # the shift of a token with no label lies 32 higher
    # A term of a gradient is rounded four times at most: as stored, as the label's entry, in x, and summed.
    unit = float(jnp.finfo(dtype).eps) / 2
    # The entropy is a difference of two means of z - shift, and the shift may be 44 from the largest logit.
    entropy_error = 2 * logit_error * (1 + entropy) + 2.0**-21 * 44
    sizes, slope_error = sum(map(np.abs, terms)), 2.0**-21 * bool(softcap)
    unrounded_error = (
        sizes * (slope * 2 * logit_error + slope_error) + 2 * np.abs(k) * p * slope * entropy_error
    )
    dz_error = (unrounded_error + sizes * slope * 4 * unit) * abs(logit_scale)
    floor = float(jnp.finfo(dtype).smallest_normal) * (unit if dtype == np.float16 else 2.0**20)
    loss_error = 2 * logit_error * (1 if label_smoothing else np.minimum(losses, 1)) + 2.0**-22 * losses
    return {
        "losses": (losses.reshape(shape), loss_error.reshape(shape) + 1e-36),
        "lse": (lse.reshape(shape), logit_error.reshape(shape)),
        "entropy": (entropy.reshape(shape), entropy_error.reshape(shape)),
        "predicted": (z.reshape(*shape, len(bias)), logit_error.reshape(shape)),
        "scale": (np.array(dscale), np.array((unrounded_error * np.abs(products)).sum())),
        "x": (
            (dz @ weight.T).reshape(problem.x.shape),
            (dz_error @ np.abs(weight).T).reshape(problem.x.shape) + floor,
        ),
        "weight": (x.T @ dz, np.abs(x).T @ dz_error + floor),
        "bias": (dz.sum(0), dz_error.sum(0) + floor),
    }


def check(found, problem, **options):
    """`found` holds arrays by name, as `expected` does."""
    wanted = expected(problem, **options)
    for name, array in found.items():
        value, bound = wanted[name]
        if name == "predicted":  # Two logits within their error of each other may change places.
            assert (array.shape, array.dtype) == (bound.shape, np.int32)
            assert np.all(
                np.take_along_axis(value, array[..., None], -1)[..., 0] >= value.max(-1) - 2 * bound
            )
            continue
        assert array.shape == value.shape, name
        assert array.dtype == (
            np.float32 if name in ("losses", "lse", "entropy") else getattr(problem, name).dtype
        ), name
        array, is_finite = np.float64(array), np.isfinite(value)
        np.testing.assert_array_equal(array[~is_finite], value[~is_finite], name)
        excess = np.abs(array[is_finite] - value[is_finite]) / bound[is_finite]
        assert np.all(excess <= 1), f"{name} is off by {excess.max():.3g} times its bound"
