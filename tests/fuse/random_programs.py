"""Seeded random models in plain JAX. Each computes in its input's dtype, so float32 gives the true value."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.fuse import loss_spellings
from tests.fuse.norm_spellings import doubled_gradient, random_norm

POLICIES = (
    None,
    jax.checkpoint_policies.dots_saveable,
    jax.checkpoint_policies.save_only_these_names("kept"),
)
ACTIVATIONS = (
    jax.nn.silu,
    jax.nn.gelu,
    functools.partial(jax.nn.gelu, approximate=False),
    jax.nn.softplus,
    jnp.tanh,
    lambda h: jnp.square(jax.nn.relu(h)),
    lambda h: h * jax.nn.sigmoid(1.75 * h),
)
# The spellings that give a loss for each token.
LOSSES = ("optax, integers", "optax, one-hot", "take", "z_loss_first", "selected", "smoothed")


class Block:
    """One residual block. It draws its choices, and asks `parameter(shape)` for its weights, as it runs."""

    def __init__(self, seed, parameter):
        self.rng, self.parameter, self.returned = random.Random(seed), parameter, []

    def __call__(self, x):
        branch = self.pick(self.mlp, self.mlp, self.attention)
        residual = self.pick(lambda y: x + y, lambda y: y + x, lambda y: x + 0.5 * y, lambda y: x - y)
        return self.pick(
            lambda: residual(branch(self.norm(x))),
            lambda: residual(self.norm(branch(self.norm(x)))),
            lambda: self.norm(residual(branch(x))),
            lambda: (lambda y: residual(self.mlp(y) + self.attention(y)))(self.norm(x)),
        )()

    def pick(self, *choices):
        return self.rng.choice(choices)

    def norm(self, x):
        function, _ = random_norm(self.rng.randrange(10**6))
        weight, bias = self.parameter(x.shape[-1:]), self.parameter(x.shape[-1:])
        return self.obstacle(function(x, weight, bias)[0])

    def linear(self, x, *columns):
        size, letters = x.shape[-1], "nh"[: len(columns)]
        if self.rng.random() < 0.3:
            weight = self.parameter((*columns, size), size**-0.5).astype(x.dtype)
            y = jnp.einsum(f"{letters}d,btd->bt{letters}", weight, x)
        else:
            weight = self.parameter((size, *columns), size**-0.5).astype(x.dtype)
            wide = self.pick(None, None, jnp.float32)
            y = jnp.tensordot(x, weight, 1, preferred_element_type=wide).astype(x.dtype)
        return self.obstacle(y + self.parameter(columns).astype(x.dtype) if self.rng.random() < 0.3 else y)

    def mlp(self, x):
        hidden, activation = 2 * x.shape[-1], self.pick(*ACTIVATIONS)

        def packed(halves):
            gate, up = halves(self.linear(x, 2 * hidden))
            return activation(gate) * up

        h = self.pick(
            lambda: activation(self.linear(x, hidden)),
            lambda: activation(self.linear(x, hidden)) * self.linear(x, hidden),
            lambda: self.linear(x, hidden) * activation(self.linear(x, hidden)),
            lambda: packed(lambda z: jnp.split(z, 2, -1)),
            lambda: packed(lambda z: (z[..., ::2], z[..., 1::2])),
        )()
        return self.linear(self.obstacle(h), x.shape[-1])

    def attention(self, x):
        heads, size = 2, x.shape[-1] // 2
        prepare = self.pick(self.rotary, self.norm, lambda q: self.rotary(self.norm(q)))
        q, k = (prepare(self.linear(x, heads, size)) for _ in range(2))
        scores = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=jnp.float32) / size
        mixed = jnp.einsum(
            "bnts,bsnh->btnh", jax.nn.softmax(scores).astype(x.dtype), self.linear(x, heads, size)
        )
        weight = self.parameter((heads, size, x.shape[-1]), x.shape[-1] ** -0.5).astype(x.dtype)
        return jnp.einsum("btnh,nhd->btd", mixed, weight)

    def rotary(self, x):
        half = x.shape[-1] // 2
        angles = jnp.arange(x.shape[1])[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        if self.rng.random() < 0.5:
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
        cos, sin = (jnp.tile(table, 2).astype(x.dtype) for table in (cos, sin))
        return x * cos + jnp.concatenate([-b, a], -1) * sin

    def obstacle(self, x):
        """Now and then, something that `fuse` must keep or work around."""
        if self.rng.random() < 0.7:
            return x
        key = jax.random.key(self.rng.randrange(100))
        return self.pick(
            lambda: checkpoint_name(x, "kept"),
            lambda: doubled_gradient(x),
            lambda: 0.5 * x + 0.5 * lax.stop_gradient(x),
            lambda: jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x, 0),
            lambda: x * (jnp.arange(x.shape[1]) % 4 > 0).reshape(-1, *[1] * (x.ndim - 2)),
            lambda: x - x.mean(1, keepdims=True),
            lambda: jnp.roll(x, 1, self.pick(1, -1)),
            lambda: x.reshape(-1, x.shape[-1]).reshape(x.shape),
            lambda: lax.optimization_barrier(x),
            lambda: self.returned.append(x) or x,
        )()


def _layer(seed, x, values):
    """`(apply, weights)` for a randomly nested block. `apply` returns the stream and other results."""
    shapes, rng = [], random.Random(f"nesting {seed}")

    def record(shape, scale=0.5):
        shapes.append((shape, scale))
        return jnp.zeros(shape)

    def block(weights, x):
        remaining = iter(weights)
        layer = Block(seed, lambda *_: next(remaining))
        return layer(x), layer.returned

    def scanned(body):
        return lambda weights, x: lax.scan(lambda x, w: body(w, x), x, weights)

    def conditional(weights, x):
        return lax.cond(jnp.isfinite(x[0, 0, 0]), lambda: block(weights, x)[0], lambda: x), []

    jax.eval_shape(Block(seed, record), x)
    checkpointed = jax.checkpoint(block, policy=rng.choice(POLICIES))
    once = [(apply, ()) for apply in (block, block, jax.jit(block), checkpointed, conditional)]
    apply, stack = rng.choice([*once, (scanned(block), (2,)), (scanned(checkpointed), (2,))])
    dtype = rng.choice([x.dtype, jnp.float32])
    return apply, [values((*stack, *shape), scale).astype(dtype) for shape, scale in shapes]


def random_model(seed, shape=(2, 16, 32), layers=2):
    """`(function, arguments)`. The arguments are bfloat16 numbers, though some are stored in float32."""
    rng, numbers = random.Random(f"model {seed}"), np.random.default_rng(seed)

    def values(shape, scale):
        return (numbers.standard_normal(shape) * scale).astype(jnp.bfloat16)

    x, classes = values(shape, 1), 4 * shape[-1]
    applies, weights = zip(*(_layer(f"{seed}.{i}", x, values) for i in range(layers)), strict=True)
    head = rng.choice([None, *loss_spellings.HEADS.values()])
    loss = loss_spellings.LOSSES[rng.choice(LOSSES)]
    labels = numbers.integers(0, classes, shape[:-1], np.int32)

    def function(weights, x, table, bias):
        results = []
        for apply, layer_weights in zip(applies, weights, strict=True):
            x, returned = apply(layer_weights, x)
            results += returned
        return x if head is None else loss(head(x, table, bias), labels), results

    return function, (weights, x, values((classes, shape[-1]), shape[-1] ** -0.5), values((classes,), 1))
