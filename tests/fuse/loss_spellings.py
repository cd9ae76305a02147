"""Ways to write a head, from `(x, table, bias)`, and a cross-entropy, from `(logits, labels)`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.special import entr, xlogy

from tests.fuse.norm_spellings import MUTATIONS, doubled_gradient

F32 = jnp.float32

HEADS = {
    "tied": lambda x, table, b: x @ table.astype(x.dtype).T,
    "cast after the transpose": lambda x, table, b: (x @ table.T.astype(x.dtype)).astype(F32),
    "bias": lambda x, table, b: jnp.einsum("btd,vd->btv", x, table.astype(x.dtype)) + b,
    "scale, then bias": lambda x, table, b: b + 0.25 * jnp.dot(x, table.T.astype(x.dtype)),
    "softcap": lambda x, table, b: jnp.tanh((x @ table.T.astype(x.dtype) + b) / 3.0) * 3.0,
    "mapped": lambda x, table, b: jax.vmap(jax.vmap(lambda row: table.astype(x.dtype) @ row + b))(x),
    "flattened": lambda x, table, b: (x.reshape(-1, x.shape[-1]) @ table.T.astype(x.dtype)).reshape(
        *x.shape[:2], -1
    ),
    "shifted": lambda x, table, b: (jnp.pad(x, ((0, 0), (0, 1), (0, 0))) @ table.T.astype(x.dtype))[:, :-1],
    "time first": lambda x, table, b: (x.swapaxes(0, 1) @ table.T.astype(x.dtype)).swapaxes(0, 1) / 2,
}


def take(array, labels, **options):
    return jnp.take_along_axis(array, labels[..., None], -1, **options)[..., 0]


def one_hot(z, labels):
    return jax.nn.one_hot(labels, z.shape[-1])


def shifted_by_hand(z, labels):
    z -= lax.stop_gradient(z.max(-1, keepdims=True))
    return jnp.log(jnp.exp(z).sum(-1)) - take(z, labels)


def flattened(z, labels, arange=jnp.arange):
    return -jax.nn.log_softmax(z.reshape(-1, z.shape[-1]))[arange(labels.size), labels.ravel()]


def indexed(z, labels):
    return -jax.nn.log_softmax(z)[jnp.arange(z.shape[0])[:, None], jnp.arange(z.shape[1]), labels]


def masked_total(z, labels):
    mask = (labels != 1).astype(F32)
    return -jnp.sum(jax.nn.log_softmax(z) * (one_hot(z, labels) * mask[..., None])) / mask.sum()


def z_loss_first(z, labels):
    lse = jax.nn.logsumexp(z, -1)
    penalty = 0.1 * lse**2
    return penalty + lse - take(z, labels)


def ignoring(z, labels):
    return jnp.where(labels >= 0, optax.softmax_cross_entropy_with_integer_labels(z, labels), 0)


def selected(z, labels):
    return -jnp.where(labels[..., None] == jnp.arange(z.shape[-1]), jax.nn.log_softmax(z), 0).sum(-1)


def smoothed(z, labels):
    return optax.softmax_cross_entropy(z, optax.smooth_labels(one_hot(z, labels), 0.1))


LOSSES = {
    "optax, integers": optax.softmax_cross_entropy_with_integer_labels,
    "optax, one-hot": lambda z, labels: optax.softmax_cross_entropy(z, one_hot(z, labels)),
    "take": lambda z, labels: -take(jax.nn.log_softmax(z), labels),
    "take, clipped": lambda z, labels: -take(jax.nn.log_softmax(z), labels, mode="clip"),
    "take, filled": lambda z, labels: jax.nn.logsumexp(z, -1) - take(z, labels, fill_value=0),
    "log of softmax": lambda z, labels: -jnp.log(take(jax.nn.softmax(z), labels)),
    "einsum": lambda z, labels: -jnp.einsum("btv,btv->b", one_hot(z, labels), jax.nn.log_softmax(z)),
    "mapped": jax.vmap(jax.vmap(lambda z, label: -jax.nn.log_softmax(z)[label])),
    "numpy's arange": lambda z, labels: flattened(z, labels, np.arange),
    **{
        function.__name__: function
        for function in (
            shifted_by_hand,
            flattened,
            indexed,
            masked_total,
            z_loss_first,
            ignoring,
            selected,
            smoothed,
        )
    },
}

_plain = LOSSES["take"]


def entropy(z):
    log_p = nn.log_softmax(z)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def unnormalised_entropy(z):
    gaps = z - lax.stop_gradient(z.max(-1, keepdims=True))
    total = jnp.exp(gaps).sum(-1)
    return jnp.log(total) - (jnp.exp(gaps) * gaps).sum(-1) / total


def guarded_entropy(z):
    p = jnp.exp(log_p := nn.log_softmax(z))
    return -(jnp.where(p == 0, 0.0, log_p) * p).sum(-1)


def beside(metric):
    return lambda z, labels: (_plain(z, labels), metric(z))


def traced(labels):
    """A scalar that is not known while tracing. For the tests' labels it is negative."""
    return labels.min() / 70


def padded(z):
    return jnp.pad(z, ((0, 0), (1, 0), (0, 0)))


def flat(z, labels):
    return _plain(z.reshape(-1, z.shape[-1]), labels.ravel())


def masked_mean(z, labels):
    mask = labels > 0
    return take(nn.log_softmax(z, where=mask[..., None]), labels).mean(where=mask)


def masked_beside_metrics(z, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(z, labels, where=labels > 0)
    return losses + 1 - 0.1 * entropy(z), z.argmax(-1)


METRICS = {
    "accuracy": lambda z, labels: (_plain(z, labels), (z.argmax(-1) == labels).mean()),
    "argmax of the softmax": beside(lambda z: nn.softmax(z).argmax(-1, keepdims=True)),
    "argmax of log-softmax": beside(lambda z: nn.log_softmax(z).argmax(-1)),
    "argmax first, before a temperature": lambda z, y: (z.argmax(-1), _plain(z / 0.7, y)),
    "argmax before a reshape": lambda z, y: (flat(z, y), z.argmax(-1)),
    "argmax before a slice": lambda z, y: (flat(z[:, :-1], y[:, 1:]), z.argmax(-1)),
    "argmax of a slice": beside(lambda z: z[:, -1].argmax(-1)),
    "sliced twice": lambda z, y: (
        nn.logsumexp(z[:, :-1], -1) - take(z[:, :-1], y[:, 1:]),
        entropy(z[:, :-1]),
    ),
    "entropy": beside(entropy),
    "softmax of log-softmax": beside(lambda z: -(nn.softmax(log_p := nn.log_softmax(z)) * log_p).sum(-1)),
    "logsumexp less the mean": beside(lambda z: nn.logsumexp(z, -1) - (nn.softmax(z) * z).sum(-1)),
    "p log p": beside(lambda z: -jnp.einsum("btv,btv->", p := nn.softmax(z), jnp.log(p))),
    "entr": beside(lambda z: entr(nn.softmax(z)).sum(-1)),
    "xlogy": beside(lambda z: -xlogy(p := nn.softmax(z), p).sum(-1)),
    "where p > 0": beside(lambda z: -jnp.where((p := nn.softmax(z)) > 0, p * jnp.log(p), 0).sum(-1)),
    "guarded entropy": beside(guarded_entropy),
    "unnormalised entropy": beside(unnormalised_entropy),
    "stopped entropy": beside(lambda z: entropy(lax.stop_gradient(z))),
    "entropy of padded logits": beside(lambda z: entropy(padded(z))),
    "loss of padded logits": lambda z, y: _plain(padded(z[:, 1:]), y),
    "divided twice": lambda z, y: (_plain(z / 2, y), (nn.softmax(z / 2) * nn.log_softmax(z / 2)).sum(-1)),
    "traced temperature": lambda z, y: beside(entropy)(z[:, -3:-1] / traced(y), y[:, -2:]),
    "traced scale in a softcap": lambda z, y: beside(entropy)(3 * jnp.tanh(traced(y) * z / 3), y),
    "traced scale and smoothing": lambda z, y: smoothed(z * traced(y), y),
    "named": lambda z, labels: _plain(checkpoint_name(z, "logits"), labels),
    "where, one-hot": lambda z, y: optax.softmax_cross_entropy(z, one_hot(z, y), where=y[..., None] > 0),
    "where, broadcast": lambda z, y: LOSSES["optax, integers"](
        z, y, where=jnp.broadcast_to(y[..., None] > 0, z.shape)
    ),
    "where, then a mean": masked_mean,
    "where, beside metrics": masked_beside_metrics,
}


def stopped_normaliser(z, labels):
    return lax.stop_gradient(jax.nn.logsumexp(z, -1)) - take(z, labels)


def shift_left_in(z, labels):
    """For a label that is out of range, this is `logsumexp(z) - max(z)`."""
    z -= lax.stop_gradient(z.max(-1, keepdims=True))
    return jnp.log(jnp.exp(z).sum(-1)) - (z * one_hot(z, labels)).sum(-1)


def weighted_by_itself(z, labels):
    lse = jax.nn.logsumexp(z, -1, keepdims=True)
    return (jnp.sin(lse) * one_hot(z, labels) * (lse - z)).sum(-1)


@jax.custom_jvp
def own_logsumexp(z):
    return jnp.log(jnp.exp(z).sum(-1))


own_logsumexp.defjvp(lambda primals, tangents: (own_logsumexp(*primals), tangents[0].mean(-1)))


@jax.custom_vjp
def own_gradient(z, targets):
    return -jnp.sum(targets * jax.nn.log_softmax(z), -1)


own_gradient.defvjp(
    lambda z, targets: (own_gradient(z, targets), jax.nn.softmax(z) - targets),
    lambda slope, g: (g[..., None] * slope, None),
)

# Each with a part of its reason. The logits are a cube, so that every wrong axis has the right size.
NEAR_MISSES = {
    "returned": (lambda z, labels: (_plain(z, labels), z), "also returned"),
    "returned before a scale": (lambda z, labels: (_plain(z / 2, labels), z), "also returned"),
    "custom_vjp": (lambda z, labels: _plain(doubled_gradient(z), labels), "`custom_vjp_call`"),
    "own gradient": (lambda z, labels: own_gradient(z, one_hot(z, labels)), "custom derivative"),
    "soft targets": (
        lambda z, labels: optax.softmax_cross_entropy(z, jnp.sin(one_hot(z, labels))),
        "integer",
    ),
    "two labels": (lambda z, labels: _plain(z, labels) + _plain(z, labels.T), "read by `gather`"),
    "another row": (lambda z, labels: -jax.nn.log_softmax(z)[labels, jnp.arange(6), labels], "integer"),
    "shift left in": (shift_left_in, "maximum"),
    "weighted by itself": (weighted_by_itself, "not ready"),
    "argmax over tokens": (beside(lambda z: z.argmax(1)), "read by `argmax`"),
    "argmax of the negative": (beside(lambda z: (-z).argmax(-1)), "read by `argmax`"),
    "argmax before a bias": (lambda z, y: (_plain(z + jnp.arange(6.0), y), z.argmax(-1)), "another scale"),
    "argmax before a traced scale": (lambda z, y: (_plain(z / traced(y), y), z.argmax(-1)), "another scale"),
    "its own labels": (lambda z, labels: _plain(z, z.argmax(-1)), "not ready"),
    "entropy at another temperature": (beside(lambda z: entropy(z / 2)), "another scale"),
    "entropy over tokens": (beside(lambda z: -(nn.softmax(z) * nn.log_softmax(z)).sum(1)), "`reduce_sum`"),
    "entropy with an epsilon": (
        beside(lambda z: ((p := nn.softmax(z)) * jnp.log(p + 1e-8)).sum(-1)),
        "`mul`",
    ),
    "half-stopped entropy": (
        beside(lambda z: (lax.stop_gradient(nn.softmax(z)) * nn.log_softmax(z)).sum(-1)),
        "read by",
    ),
    "a guard with no probability": (beside(lambda z: jnp.where(nn.softmax(z) > 0, z, 0).sum(-1)), "read by"),
    "second moment": (beside(lambda z: (nn.softmax(z) * z * z).sum(-1)), "`reduce_sum`"),
    "stopped before the bias": (
        lambda z, y: _plain(lax.stop_gradient(z) + jnp.arange(6.0), y),
        "`stop_gradient`",
    ),
    "bias after a traced scale": (lambda z, y: _plain(z / traced(y) + jnp.arange(6.0), y), "bias after"),
    "traced scale after a softcap": (lambda z, y: _plain(jnp.tanh(z) / traced(y), y), "after its softcap"),
    "a temperature for each token": (lambda z, y: _plain(z / (7.0 + y[..., None]), y), "`div`"),
    "two names": (
        lambda z, y: _plain(checkpoint_name(checkpoint_name(z, "a"), "b"), y),
        "several checkpoint",
    ),
    "labels for two slices": (lambda z, y: _plain(z[:3], y[:3]) + _plain(z[3:], y[3:]), "two different"),
    "masked classes": (lambda z, y: LOSSES["optax, integers"](z, y, where=(y > 0)[None]), "between classes"),
    "masked, not replaced": (lambda z, y: take(nn.log_softmax(z, where=y[..., None] > 0), y), "replaces"),
    "replaced by another mask": (
        lambda z, y: jnp.where(y > 1, take(nn.log_softmax(z, where=y[..., None] > 0), y), 0),
        "replaces",
    ),
}


def random_loss(seed, mutate=False):
    """A function of `(x, table, bias, labels)`. With `mutate`, one step is changed or also returned."""

    def function(x, table, bias, labels):
        rng, returned = random.Random(seed), []
        target = rng.choice(["logits", "shift", "exp", "sum", "lse", "targets", "picked"])
        mutation = rng.choice([*MUTATIONS, lambda a: returned.append(a) or a])

        def pick(*choices):
            return rng.choice(choices)()

        def step(name, value):
            return mutation(value) if mutate and name == target else value

        def at_label(a):
            hot = step("targets", one_hot(a, labels))
            return step(
                "picked",
                pick(
                    lambda: take(a, labels),
                    lambda: take(a, labels, mode="clip"),
                    lambda: a[jnp.arange(a.shape[0])[:, None], jnp.arange(a.shape[1]), labels],
                    lambda: (hot * a).sum(-1),
                    lambda: jnp.einsum("btv,btv->bt", a, hot),
                ),
            )

        z = step("logits", rng.choice(list(HEADS.values()))(x, table, bias))
        shift = pick(lambda: z.max(-1, keepdims=True), lambda: lax.stop_gradient(z.max(-1))[..., None])
        total = step("sum", step("exp", jnp.exp(z - step("shift", shift))).sum(-1, keepdims=True))
        lse = step("lse", pick(lambda: jnp.log(total) + shift, lambda: jax.nn.logsumexp(z, -1)[..., None]))
        losses = pick(lambda: lse[..., 0] - at_label(z), lambda: -at_label(z - lse))
        return pick(lambda: losses, lambda: losses + 0.1 * lse.squeeze(-1) ** 2), returned

    return function
