"""Layers as public models lay them out. Each takes a dict of arrays, and returns what attention would get."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.fuse.blocks import norm, normal

BATCH, TOKENS, WIDTH, HEADS, HEAD, RANK = 2, 64, 32, 4, 16, 8
ALL = HEADS * HEAD


def arrays(dtype=jnp.bfloat16, batch=BATCH, tokens=TOKENS):
    matrices = {
        "w": (WIDTH, ALL),
        "qkv": (WIDTH, 3 * ALL),
        "grouped": (WIDTH, ALL + 2 * HEAD),
        "wide": (WIDTH, 3 * ALL + 2 * WIDTH),
        "down": (ALL + 2 * WIDTH, WIDTH),
        "a": (WIDTH, RANK),
        "b": (RANK, ALL),
        "packed_b": (RANK, 3 * ALL),
    }
    found = {
        name: normal(seed, *shape, scale=shape[0] ** -0.5, dtype=dtype)
        for seed, (name, shape) in enumerate(matrices.items())
    }
    others = {"x": (batch, tokens, WIDTH), "bias": (3 * ALL + 2 * WIDTH,), "gain": (HEAD,)}
    return found | {name: normal(len(name), *shape, dtype=dtype) for name, shape in others.items()}


def heads(x):
    return x.reshape(*x.shape[:2], -1, HEAD)


def angles(x, heads_first=False):
    """One for each token and each pair of columns, to be broadcast over the heads."""
    table = jnp.arange(x.shape[1 + heads_first])[:, None] * 0.5 ** jnp.arange(HEAD // 2)
    return table if heads_first else table[:, None]


def by_halves(x, heads_first=False):
    cos, sin = jnp.cos(angles(x, heads_first)), jnp.sin(angles(x, heads_first))
    low, high = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def by_stack(x, heads_first=False):
    cos, sin = jnp.cos(angles(x, heads_first)), jnp.sin(angles(x, heads_first))
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape).astype(x.dtype)


def by_matrices(x):
    """Heads first, with a 2 x 2 rotation for each pair."""
    cos, sin = jnp.cos(angles(x, True)), jnp.sin(angles(x, True))
    turns = jnp.stack([cos, -sin, sin, cos], -1).reshape(1, 1, *cos.shape, 2, 2)
    pairs = x.astype(turns.dtype).reshape(*x.shape[:-1], -1, 1, 2)
    return (turns[..., 0] * pairs[..., 0] + turns[..., 1] * pairs[..., 1]).reshape(x.shape).astype(x.dtype)


def by_rolls(x, choose=lambda odd, *cases: jnp.where(odd, *cases)):
    theta, odd = jnp.repeat(angles(x), 2, -1), jnp.arange(HEAD) % 2
    partner = choose(odd, jnp.roll(x, 1, -1), jnp.roll(x, -1, -1))
    return (x * jnp.cos(theta) + partner * jnp.sin(theta) * (2 * odd - 1)).astype(x.dtype)


def tiled_select(odd, *cases):
    return lax.select(jnp.tile(odd, (*cases[0].shape[:-1], 1)), *cases)


def by_half_a_roll(x):
    theta, signs = jnp.tile(angles(x), 2), jnp.repeat(jnp.array([-1, 1]), HEAD // 2)
    return (x * jnp.cos(theta) + jnp.roll(x, HEAD // 2, -1) * jnp.sin(theta) * signs).astype(x.dtype)


def packed(p):
    product = (p["x"] @ p["qkv"] + p["bias"][: 3 * ALL]).reshape(*p["x"].shape[:2], 3, HEADS, HEAD)
    q, k, v = (part.squeeze(2) for part in jnp.split(product, 3, 2))
    return by_halves(norm(q, p["gain"])), by_halves(norm(k, p["gain"])), v


def grouped(p):
    product = p["x"] @ p["grouped"]
    q, k, v = map(heads, (product[..., :ALL], product[..., ALL:-HEAD], product[..., -HEAD:]))
    return by_halves(norm(q, p["gain"])), by_halves(k), jnp.tanh(v)


def packed_axis(p):
    q, k, v = jnp.einsum("btd,dchq->cbthq", p["x"], p["qkv"].reshape(WIDTH, 3, HEADS, HEAD))
    return by_halves(q), by_halves(k), v


def heads_first(p):
    q = jnp.einsum("btd,dhq->bhtq", p["x"], p["w"].reshape(WIDTH, HEADS, HEAD))
    return by_halves(norm(q, p["gain"]), heads_first=True)


def there_and_back(p):
    return by_stack(norm(heads(p["x"] @ p["w"]).swapaxes(1, 2), p["gain"]), heads_first=True).swapaxes(1, 2)


def parallel_block(p):
    """Attention and the MLP share both GEMMs."""
    qkv, hidden = jnp.split(p["x"] @ p["wide"] + p["bias"], [3 * ALL], -1)
    q, k, v = qkv.reshape(*qkv.shape[:2], 3, HEADS, HEAD).transpose(2, 0, 3, 1, 4)
    q, k = (by_matrices(norm(part, p["gain"])) for part in (q, k))
    attended = attend(*(part.swapaxes(1, 2) for part in (q, k, v))).reshape(*qkv.shape[:2], ALL)
    return p["x"] + jnp.concatenate([attended, jax.nn.gelu(hidden)], -1) @ p["down"]


def attend(q, k, v):
    """It stands for an attention kernel, which takes its operands from memory."""
    return lax.cond(jnp.array(True), lambda q, k, v: jnp.sin(q + k) * v, lambda q, k, v: v, q, k, v)


def adapter(p):
    return jax.nn.gelu(p["x"] @ p["w"] + (p["x"] @ p["a"]) @ p["b"] * 0.3)


def adapter_after_bias(p):
    return jax.nn.gelu((p["x"] @ p["w"] + p["bias"][:ALL]) + p["x"] @ p["a"] @ p["b"] / p["gain"][0])


def adapter_by_einsum(p):
    w, b = (p[name].reshape(-1, HEADS, HEAD) for name in "wb")
    update = jnp.einsum("btd,dr,rhq->bthq", p["x"], p["a"], b)
    return by_halves(jnp.einsum("btd,dhq->bthq", p["x"], w) + 2.0 * update)


def packed_adapter(p):
    q, k, v = jnp.split(p["x"] @ p["qkv"] + p["x"] @ p["a"] @ p["packed_b"] * 0.3, 3, -1)
    return by_halves(heads(q)), by_halves(heads(k)), v


def three_adapters(p):
    weights, updates = (jnp.split(p[name], 3, 1) for name in ("qkv", "packed_b"))
    return [
        p["x"] @ w + p["x"] @ (i * p["a"]) @ b * 0.3
        for i, w, b in zip((1, 2, 3), weights, updates, strict=True)
    ]


def rotated(rope):
    return lambda p: rope(norm(heads(p["x"] @ p["w"]), p["gain"]))
