"""A small pre-norm block in plain JAX, and the checks that the tests of `fuse` share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

import jaxnorm

TOKENS, WIDTH, HIDDEN = (2, 8), 32, 48


def normal(seed, *shape, scale=1.0, dtype=jnp.bfloat16):
    return jnp.asarray((np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype))


def arguments(*layers, dtype=jnp.bfloat16):
    """The block's parameters, stacked along `layers`, and its input."""
    shapes = {"weight": (WIDTH,), "gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    parameters = {
        name: normal(seed, *layers, *shape, scale=1 if name == "weight" else 0.2, dtype=dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return parameters, normal(9, *TOKENS, WIDTH, dtype=dtype)


def norm(x, weight):
    h = x.astype(jnp.float32)
    return (h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def block(p, x):
    y = norm(x, p["weight"])
    gate, up = checkpoint_name(y @ p["gate"], "gate"), checkpoint_name(y @ p["up"], "up")
    return x + (jax.nn.silu(gate) * up) @ p["down"]


def scanned(layer):
    return lambda stacked, x: jax.lax.scan(lambda x, p: (layer(p, x), None), x, stacked)[0]


def fuse(fn):
    """These shapes are too small for the cost model, so the kernels are asked for by name."""
    return jaxnorm.fuse(fn, backend="cuda")


def gradient(fn):
    """From `fn`'s arguments to its result and their gradients."""

    def both(*args):
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(jax.tree.map(jnp.cos, result))

    return both


def assert_close(actual, expected, tolerance=0.03):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert np.linalg.norm(a - e) <= tolerance * np.linalg.norm(e)


def assert_same(transform, fn, *args):
    """`transform(fn)` gives the same with and without `fuse` inside it."""
    assert_close(jax.jit(transform(fuse(fn)))(*args), jax.jit(transform(fn))(*args))


def kernels(fn, *args):
    """The operations that `explain` gives to a kernel."""
    return [call.operation for call in jaxnorm.explain(fn, *args) if call.backend == "cuda"]


def kept_shapes(fn, *args):
    """The shapes of the arrays that the backward pass of `fn` keeps, beside the arguments."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fn, *args)[1])(*args).jaxpr
    kept = {var for var in jaxpr.outvars if isinstance(var, jax.extend.core.Var)} - set(jaxpr.invars)
    return sorted(var.aval.shape for var in kept if var.aval.shape)
