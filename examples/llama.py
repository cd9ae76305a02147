"""A small Llama-style language model over bytes, in ordinary Flax NNX. Nothing here knows of jaxnorm."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

VOCABULARY = 256


class Mixture(nnx.Module):
    """SwiGLU experts, of which each token takes the two that its router ranks highest."""

    def __init__(self, width, count, *, dtype, rngs):
        def weights(*shape):
            return nnx.Param(nnx.initializers.lecun_normal(batch_axis=0)(rngs.params(), (count, *shape)))

        self.count, self.k, hidden = count, min(2, count), 3 * width // 2
        self.router = nnx.Linear(width, count, use_bias=False, dtype=dtype, rngs=rngs)
        self.gate, self.up, self.down = weights(width, hidden), weights(width, hidden), weights(hidden, width)

    def __call__(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        scores, chosen = jax.lax.top_k(jax.nn.softmax(self.router(tokens).astype(jnp.float32)), self.k)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=self.count)

        def linear(rows, weights):
            return jax.lax.ragged_dot(rows, weights[...].astype(rows.dtype), sizes)

        rows = tokens[order // self.k]
        rows = linear(jax.nn.silu(linear(rows, self.gate)) * linear(rows, self.up), self.down)
        rows *= scores.ravel()[order, None].astype(rows.dtype)
        return jnp.zeros_like(tokens).at[order // self.k].add(rows).reshape(x.shape)


class Block(nnx.Module):
    def __init__(self, width, experts, **shared):
        linear = functools.partial(nnx.Linear, use_bias=False, **shared)
        self.head_width = 128 if width % 512 == 0 else 32
        self.attention_norm = nnx.RMSNorm(width, **shared)
        self.q, self.k, self.v, self.out = (linear(width, width) for _ in range(4))
        self.mlp_norm = nnx.RMSNorm(width, **shared)
        self.mixture = Mixture(width, experts, **shared) if experts else None
        if not experts:
            self.gate, self.up = linear(width, 3 * width), linear(width, 3 * width)
            self.down = linear(3 * width, width)

    def __call__(self, x):
        h = self.attention_norm(x)
        x = x + self.out(attention(self.q(h), self.k(h), self.v(h), self.head_width))
        h = self.mlp_norm(x)
        return x + (self.mixture(h) if self.mixture else self.down(jax.nn.silu(self.gate(h)) * self.up(h)))


class Llama(nnx.Module):
    """`constrain` is applied to the residual stream, to say how it is sharded."""

    def __init__(self, width, layers, *, dtype, rngs, constrain=lambda x: x, experts=None):
        shared = {"dtype": dtype, "rngs": rngs}
        self.constrain, self.dtype = constrain, dtype
        # The embedding's gradient is a sum over many tokens, so it stays in float32.
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.blocks = nnx.List(Block(width, experts, **shared) for _ in range(layers))
        self.norm = nnx.RMSNorm(width, **shared)
        self.head = nnx.Linear(width, VOCABULARY, use_bias=False, **shared)

    def __call__(self, tokens):
        x = self.embed(tokens).astype(self.dtype)
        for block in self.blocks:
            x = block(self.constrain(x))
        return self.head(self.norm(x)).astype(jnp.float32)


def attention(q, k, v, head_width):
    q, k, v = (x.reshape(*x.shape[:2], -1, head_width) for x in (q, k, v))
    return jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(*q.shape[:2], -1)


def rotate(heads, base=10_000.0):
    """The rotary position embedding of `(..., position, head, feature)`."""
    first, second = jnp.split(heads, 2, axis=-1)
    frequencies = base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(heads.shape[-3])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(heads.dtype)
