"""Layers of experts, in the spellings of public models. Each takes `(parameters, x, chosen, scores)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from tests.fuse.blocks import normal

T, D, F, E, K = 40, 64, 256, 4, 2


def arguments(tokens=T, width=D, hidden=F, experts=E, k=K):
    """No token chooses the second expert."""
    shapes = {
        "gate": (experts, width, hidden),
        "up": (experts, width, hidden),
        "down": (experts, hidden, width),
        "packed": (experts, width, 2 * hidden),
        "stacked": (experts, 2, hidden, width),
        "bias": (experts, 2 * hidden),
        "out_bias": (experts, width),
    }
    p = {name: normal(seed, *shape, scale=0.1) for seed, (name, shape) in enumerate(shapes.items())}
    chosen = np.random.default_rng(0).choice([0, *range(2, experts)], (tokens, k)).astype(np.int32)
    return (
        p | {"scale": 1 + normal(7, experts, scale=0.2)},
        normal(8, tokens, width),
        chosen,
        normal(9, tokens, k),
    )


def swiglu(p, rows, sizes):
    hidden = jax.nn.silu(lax.ragged_dot(rows, p["gate"], sizes)) * lax.ragged_dot(rows, p["up"], sizes)
    return lax.ragged_dot(hidden, p["down"], sizes)


def sort(p, chosen):
    return jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(p["down"]))


def scattering(p, x, chosen, scores):
    (order, sizes), k = sort(p, chosen), chosen.shape[1]
    y = swiglu(p, x[order // k], sizes) * scores.ravel()[order][:, None]
    return jnp.zeros_like(x).at[order // k].add(y)


def gathering(p, x, chosen, scores):
    (order, sizes), k = sort(p, chosen), chosen.shape[1]
    y = swiglu(p, jnp.take_along_axis(x, order[:, None] // k, axis=0), sizes)
    return (y[jnp.argsort(order).reshape(-1, k)] * scores[..., None]).sum(1)


def setting(p, x, chosen, scores):
    (order, sizes), k = sort(p, chosen), chosen.shape[1]
    y = swiglu(p, jnp.take(jnp.repeat(x, k, 0), order, axis=0), sizes)
    return jnp.einsum("tk,tkd->td", scores, jnp.zeros_like(y).at[order].set(y).reshape(len(x), k, -1))


@jax.custom_vjp
def permute(rows, order):
    return rows[order]


permute.defvjp(
    lambda rows, order: (permute(rows, order), order),
    lambda order, cotangent: (permute(cotangent, jnp.argsort(order)), None),
)


def custom_rules(p, x, chosen, scores):
    (order, sizes), k = sort(p, chosen), chosen.shape[1]
    y = permute(swiglu(p, permute(jnp.repeat(x, k, 0), order), sizes), jnp.argsort(order))
    return jnp.einsum("tkd,tk->td", y.reshape(len(x), k, -1), scores)


def hinted(p, x, chosen, scores):
    """With checkpoint names, and with the hints that XLA reads on a TPU."""
    (order, sizes), k = sort(p, chosen), chosen.shape[1]

    def product(rows, name):
        with set_xla_metadata(ragged_dot_tiling="512,1024,1024", mosaic_fusion_group="0"):
            y = lax.ragged_dot(rows, p[name], sizes, preferred_element_type=x.dtype)
        return checkpoint_name(y, name)

    rows = permute(jnp.repeat(x, k, 0), order)
    y = permute(product(jax.nn.silu(product(rows, "gate")) * product(rows, "up"), "down"), jnp.argsort(order))
    copies = y.reshape(len(x), k, -1).astype(jnp.float32)
    return (
        jnp.einsum("tkd,tk->td", copies, scores.astype(jnp.float32)).reshape(1, *x.shape).astype(x.dtype)[0]
    )


def stacked_halves(p, x, chosen, scores):
    """One weight of shape (E, 2, F, D), and a scale for each expert."""
    (order, sizes), k, (experts, _, hidden, width) = sort(p, chosen), chosen.shape[1], p["stacked"].shape
    rows = x[jnp.repeat(jnp.arange(len(x)), k)[order], :]
    weight = p["stacked"].transpose(0, 3, 1, 2).reshape(experts, width, 2 * hidden)
    both = lax.ragged_dot(rows, weight, sizes).reshape(-1, 2, hidden)
    y = lax.ragged_dot(jax.nn.gelu(both[:, 0]) * both[:, 1], p["down"], sizes)
    y *= p["scale"][jnp.repeat(jnp.arange(experts), sizes, total_repeat_length=len(y)), None]
    return jnp.einsum("btkd,btk->btd", y[order.argsort()].reshape(1, len(x), k, -1), scores[None])[0]


def interleaved(p, x, chosen, scores):
    """With a bias for each expert, and clamps."""
    (order, sizes), k = sort(p, chosen), chosen.shape[1]
    expert = chosen.ravel()[order]
    both = lax.ragged_dot(x[order // k], p["packed"], sizes) + p["bias"][expert, :]
    gate, up = jnp.clip(both[:, ::2], max=7), jnp.clip(both[:, 1::2], -7, 7)
    y = lax.ragged_dot((up + 1) * gate * jax.nn.sigmoid(1.702 * gate), p["down"], sizes)
    y = (y + p["out_bias"][expert, :]) * scores.ravel()[order][:, None]
    return y[jnp.argsort(order)].reshape(len(x), k, -1).sum(1)


def local_experts(p, x, chosen, scores, first=2, count=2):
    """One device's share: its own experts' rows come first, and the others are masked."""
    local, k = chosen.ravel() - first, chosen.shape[1]
    local = jnp.where((local >= 0) & (local < count), local, 2**30)
    order = jnp.argsort(local)
    is_own, sizes = (local[order] < count)[:, None], jnp.bincount(local, length=count)
    gate, up, down = (p[name][-count:] for name in ("gate", "up", "down"))
    rows = jnp.take_along_axis(x, order[:, None] // k, axis=-2)
    active = jnp.where(is_own, jax.nn.silu(lax.ragged_dot(rows, gate, sizes)), 0)
    hidden = jnp.where(is_own, active * lax.ragged_dot(rows, up, sizes), 0)
    y = jnp.where(is_own, lax.ragged_dot(hidden, down, sizes), 0)
    y *= scores.astype(jnp.float32).ravel()[order][:, None]
    return (
        jnp.take_along_axis(y, jnp.argsort(order)[:, None], axis=-2)
        .reshape(len(x), k, -1)
        .sum(-2)
        .astype(x.dtype)
    )


ALL = [scattering, gathering, setting, custom_rules, local_experts, hinted, stacked_halves, interleaved]


def with_gradients(layer):
    """The layer's result, and the gradients of all but the choices."""

    def both(p, x, chosen, scores):
        y, pullback = jax.vjp(lambda p, x, scores: layer(p, x, chosen, scores), p, x, scores)
        return y, pullback(jnp.cos(x))

    return both
