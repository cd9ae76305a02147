"""A small Llama-style language model over bytes, in Flax NNX."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx

import jaxnorm.flax.nnx

VOCABULARY = 256
HEAD_WIDTH = 32
NORMS = {"jaxnorm": jaxnorm.flax.nnx.RMSNorm, "flax": nnx.RMSNorm, "folded": jaxnorm.flax.nnx.RMSNorm}


class Junction(nnx.Module):
    """From one branch to the next: a linear layer, the residual add, the norm, and another linear layer."""

    def __init__(self, in_features, width, out_features, norm, **shared):
        self.close = nnx.Linear(in_features, width, use_bias=False, **shared)
        self.norm = NORMS[norm](width, **shared)
        self.open = nnx.Linear(width, out_features, use_bias=False, **shared)

    def __call__(self, hidden, stream):
        if isinstance(self.norm, jaxnorm.flax.nnx.RMSNorm):
            normalised, stream = self.norm(self.close(hidden), residual=stream)  # one kernel
        else:
            stream += self.close(hidden)
            normalised = self.norm(stream)
        return self.open(normalised), stream


def make_junction(in_features, width, out_features, norm, **shared):
    layers = Junction(in_features, width, out_features, norm, **shared)
    if norm == "folded":  # the same layers, with the add and the norm inside the two matrix products
        return jaxnorm.flax.nnx.LinearNormLinear(layers.close, layers.norm, layers.open, fold=True)
    return layers


class Llama(nnx.Module):
    """`constrain` is applied to the residual stream, to say how it is sharded."""

    def __init__(self, width, layers, norm, *, dtype, rngs, constrain=lambda stream: stream):
        shared = {"dtype": dtype, "rngs": rngs}
        self.constrain = constrain
        self.embed = nnx.Embed(VOCABULARY, width, **shared)
        self.norm = NORMS[norm](width, **shared)
        self.open = nnx.Linear(width, 3 * width, use_bias=False, **shared)
        # What each branch gives, and what the next one takes. The logits come last.
        features = [(width, 6 * width), (3 * width, 3 * width)] * layers
        features[-1] = (3 * width, VOCABULARY)
        self.junctions = nnx.List(
            make_junction(given, width, taken, norm, **shared) for given, taken in features
        )

    def __call__(self, tokens):
        stream = self.constrain(self.embed(tokens))
        projected = self.open(self.norm(stream))
        for branch, junction in zip(itertools.cycle((attention, swiglu)), self.junctions):
            projected, stream = junction(branch(projected), self.constrain(stream))
        return projected.astype(jnp.float32)


def attention(qkv):
    batch, length, _ = qkv.shape
    q, k, v = jnp.unstack(qkv.reshape(batch, length, 3, -1, HEAD_WIDTH), axis=2)
    return jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(batch, length, -1)


def swiglu(gate_and_up):
    gate, up = jnp.split(gate_and_up, 2, axis=-1)
    return jax.nn.silu(gate) * up


def rotate(heads, base=10_000.0):
    """The rotary position embedding of `(..., position, head, feature)`."""
    first, second = jnp.split(heads, 2, axis=-1)
    frequencies = base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(heads.shape[-3])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(heads.dtype)
