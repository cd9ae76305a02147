"""Two chains with every kind of projection, folded and as plain layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm import fold


def draw(rows=(2, 16), width=32, hidden=48, head=8, dtype=np.float32, biases=False, seed=0):
    """The parameters, and the activations with the results' cotangents. All are exact in `dtype`."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0, mean=0.0):
        return rng.normal(mean, scale, shape).astype(dtype)

    shapes = dict.fromkeys(("out", "q", "k", "v"), (width, width))
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    parameters = {
        name: fold.Linear(normal(*shape, scale=shape[0] ** -0.5), normal(shape[1]) if biases else None)
        for name, shape in shapes.items()
    }
    gains = {"mlp": (width,), "attention": (width,), "q_gain": (head,), "k_gain": (width // head, head)}
    parameters |= {name: normal(*shape, scale=0.3, mean=1.0) for name, shape in gains.items()}
    parameters["v_gain"] = normal(width, mean=1.0)
    return parameters, tuple(normal(*rows, width) for _ in range(2)), [normal(*rows, width) for _ in range(4)]


def folded(p, x, stream, **options):
    hidden, stream = fold.linear_norm_linear(
        x, p["out"], stream, p["mlp"], fold.SwiGLU(p["gate"], p["up"]), **options
    )
    projections = [
        fold.HeadNorm(p["q"], p["q_gain"]),
        fold.HeadNorm(p["k"], p["k_gain"], eps=0.1),
        fold.Fused(p["v"], lambda z: (z * p["v_gain"]).astype(x.dtype)),
    ]
    qkv, stream = fold.linear_norm_linear(hidden, p["down"], stream, p["attention"], projections, **options)
    return [*qkv, stream]


def rounded(x, dtype):
    """XLA may drop a cast there and back, on the CPU always. The cotangent is rounded too."""
    return jax.lax.optimization_barrier(x.astype(dtype))


def linear(x, layer):
    wide = jnp.promote_types(x.dtype, jnp.float32)
    y = jnp.dot(x, layer.kernel, preferred_element_type=wide)
    return rounded(y if layer.bias is None else y + layer.bias, x.dtype)


def norm(x, gain, dtype, eps=1e-6):
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return rounded(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * gain, dtype)


def unfused(p, x, stream):
    def head_norm(z, gain, eps):
        return norm(
            z.reshape(*z.shape[:-1], z.shape[-1] // gain.shape[-1], gain.shape[-1]), gain, z.dtype, eps
        ).reshape(z.shape)

    stream = rounded(stream + linear(x, p["out"]), stream.dtype)
    y = norm(stream, p["mlp"], x.dtype)
    gate, up = (linear(y, p[name]).astype(jnp.promote_types(x.dtype, jnp.float32)) for name in ("gate", "up"))
    stream = rounded(stream + linear(rounded(jax.nn.silu(gate) * up, x.dtype), p["down"]), stream.dtype)
    y = norm(stream, p["attention"], x.dtype)
    q, k, v = (linear(y, p[name]) for name in "qkv")
    v = (v.astype(gate.dtype) * p["v_gain"]).astype(x.dtype)
    return [head_norm(q, p["q_gain"], 1e-6), head_norm(k, p["k_gain"], 0.1), v, stream]


@functools.cache
def with_gradients(model):
    def run(parameters, activations, cotangents):
        results, pullback = jax.vjp(model, parameters, *activations)
        return results, pullback([c.astype(r.dtype) for c, r in zip(cotangents, results, strict=True)])

    return jax.jit(run)


def exact(problem, model=unfused):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(with_gradients(model)(*jax.tree.map(lambda a: np.float64(a), problem)))


def errors(actual, expected):
    """The root of each array's squared error, relative to its size."""
    named, _ = jax.tree.flatten_with_path(expected)
    return {
        jax.tree_util.keystr(path): np.linalg.norm(np.float64(ours) - theirs) / np.linalg.norm(theirs)
        for (path, theirs), ours in zip(named, jax.tree.leaves(actual), strict=True)
    }


def assert_close(actual, expected, tolerance=1e-5):
    assert {name: error for name, error in errors(actual, expected).items() if not error < tolerance} == {}
