"""MLP blocks in plain jax.numpy and on jaxnorm, and the ways in which people shard them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm


class Scheme(NamedTuple):
    """Specs on the axes "data" and "model". Each layer's parameters have one more axis in front."""

    x: P
    weight: P
    up: P
    down: P


SCHEMES = {
    "data": Scheme(P(("data", "model")), P(), P(), P()),
    "sequence": Scheme(P("data", "model"), P(), P(), P()),
    "fsdp": Scheme(
        P(("data", "model")), P(("data", "model")), P(("data", "model")), P(None, ("data", "model"))
    ),
    "tensor": Scheme(P("data"), P(), P(None, "model"), P("model")),
    "fsdp and tensor": Scheme(P("data"), P("data"), P("data", "model"), P("model", "data")),
    "hidden axis": Scheme(P("data", None, "model"), P("model"), P("data", "model"), P("model", "data")),
}


def shapes(batch, length, width, hidden, layers=2):
    return (batch, length, width), (layers, width), (layers, width, hidden), (layers, hidden, width)


def shardings(mesh, scheme):
    x, *parameters = scheme
    return [NamedSharding(mesh, spec) for spec in (x, *(P(None, *spec) for spec in parameters))]


def plain_norm(x, weight):
    v = x.astype(jnp.float32)
    return (v * lax.rsqrt((v * v).mean(-1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def plain_gemm(a, b, epilogue):
    """On Explicit axes JAX wants to be told the product's sharding. This is the one that flex_gemm gives."""
    rows, cols = jax.typeof(a).sharding.spec[:-1], jax.typeof(b).sharding.spec[-1]
    mesh, is_taken = jax.typeof(a).sharding.mesh, set(jax.tree.leaves(rows)) & set(jax.tree.leaves(cols))
    sharding = NamedSharding(mesh, P(*rows, None if is_taken else cols)) if mesh.explicit_axes else None
    return epilogue(jnp.dot(a, b, preferred_element_type=jnp.float32, out_sharding=sharding))


def gradient(ours, mesh, scheme, length=None, scan=False):
    """The loss and its gradients. With a `length`, the sequence is cut to it, and so sharded unevenly."""
    norm, gemm = (jaxnorm.rms_norm, jaxnorm.flex_gemm) if ours else (plain_norm, plain_gemm)
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))

    def only(kind, spec):
        axes = (tuple(name for name in jax.tree.leaves(entry) if kinds[name] == kind) for entry in spec)
        return NamedSharding(mesh, P(*(names or None for names in axes)))

    def like_x(array):
        if set(kinds.values()) == {AxisType.Auto}:
            return lax.with_sharding_constraint(array, only(AxisType.Auto, scheme.x))
        return jax.reshard(array, only(AxisType.Explicit, scheme.x))

    def block(x, parameters):
        weight, up, down = parameters
        if mesh.explicit_axes:  # plain JAX does not gather a weight by itself
            weight = jax.reshard(weight, only(AxisType.Explicit, scheme.x[2:]))
        hidden = gemm(norm(x, weight), up, lambda acc: jnp.tanh(acc / x.shape[-1]).astype(x.dtype))
        return like_x(x + like_x(gemm(hidden, down, lambda acc: (acc / up.shape[-1]).astype(x.dtype)))), None

    def loss(x, *parameters):
        x = like_x(x[:, :length])
        if scan:
            x, _ = lax.scan(jax.checkpoint(block), x, parameters)
        else:
            x, _ = block(x, [stacked[0] for stacked in parameters])
        return jnp.sin(x.astype(jnp.float32)).sum()

    return jax.value_and_grad(loss, range(4))
