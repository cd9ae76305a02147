"""Under a checkpoint, a gate's gradient does not need the product that the gate scales."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.fuse.blocks import assert_same, fuse, gradient, normal
from tests.fuse.test_layouts import assert_as_accurate
from tests.support.meshes import make_mesh, placed


def arrays(batch=2):
    shapes = {"x": (batch, 24, 16), "attended": (batch, 24, 8), "gate": (batch, 1, 16)}
    shapes |= {"up": (16, 32), "down": (40, 16), "bias": (16,)}
    return {name: normal(seed, *shape, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}


def hidden(p):
    return jnp.concatenate([p["attended"], jnp.tanh(p["x"] @ p["up"])], -1)


def product(p):
    return hidden(p) @ p["down"]


def in_float32(p):
    wide = jnp.promote_types(p["x"].dtype, jnp.float32)
    return (p["x"] + p["gate"].astype(wide) * (product(p) + p["bias"])).astype(p["x"].dtype)


def over_heads(p):
    heads = hidden(p).reshape(*p["x"].shape[:2], 5, 8)
    return p["gate"] * jnp.einsum("bthq,hqd->btd", heads, p["down"].reshape(5, 8, 16))


def on_images(p):
    return (hidden(p).reshape(-1, 4, 6, 40) @ p["down"]) * p["gate"][:, None]


GATED = {
    "a gate for each example": lambda p: p["x"] + p["gate"] * (product(p) + p["bias"]),
    "one gate for all": lambda p: product(p) * p["bias"],
    "a constant bias": lambda p: p["gate"] * (product(p) + 1),
    "a float32 gate": in_float32,
    "a weight with its columns first": lambda p: p["gate"] * (hidden(p) @ p["down"].reshape(16, 40).T),
    "heads": over_heads,
    "two axes of tokens": on_images,
}
NEAR_MISSES = {
    "a gate for each token": lambda p: product(p) * p["x"][:1],
    "one number for each example": lambda p: product(p) * p["gate"][..., :1],
    "an activation before the gate": lambda p: p["gate"] * jnp.tanh(product(p)),
    "a product that is read again": lambda p: p["gate"] * (y := product(p)) + jnp.sin(y),
    "a product that is added to itself": lambda p: p["gate"] * ((y := product(p)) + y),
    "a second product": lambda p: p["gate"] * (p["attended"] @ p["down"][:8] * 2 + product(p)),
    "a second cotangent": lambda p: (p["gate"] * (y := product(p)), y),
    "a frozen weight": lambda p: p["gate"] * (hidden(p) @ jax.lax.stop_gradient(p["down"])),
}


def products(fn, args):
    """How many GEMMs of the gradient compute the gated product, whose K is 40 in all."""
    calls = jaxnorm.explain(gradient(fn), args)
    return sum(
        any(k in call.sizes for k in ("K = 40", "K = 8 + 32")) for call in calls if "N = 16" in call.sizes
    )


@pytest.mark.parametrize("name", GATED)
def test_the_product_runs_once(emulated, name):
    layer = jax.checkpoint(GATED[name])
    assert products(fuse(layer), arrays()) == 1
    assert_same(gradient, layer, arrays())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_product(emulated, name):
    assert products(fuse(jax.checkpoint(NEAR_MISSES[name])), arrays()) == 2


def under_shard_map(fn):
    mesh = make_mesh("auto", (2, 1))
    specs = {name: P("a") if array.ndim == 3 else P() for name, array in arrays().items()}
    return jax.shard_map(fn, mesh=mesh, in_specs=(specs,), out_specs=P("a"))


def in_a_scan(fn):
    def step(x, p):
        return fn(p | {"x": x}), None

    return lambda p: jax.lax.scan(step, p["x"], jax.tree.map(lambda a: jnp.stack([a, -a]), p))[0]


@pytest.mark.parametrize("transform", [under_shard_map, in_a_scan])
def test_under_transforms(emulated, transform):
    layer = transform(jax.checkpoint(GATED["a gate for each example"]))
    assert products(fuse(layer), arrays()) == 1
    assert_same(gradient, layer, arrays())


def test_gradients_are_as_accurate(emulated):
    assert_as_accurate(jax.checkpoint(GATED["a gate for each example"]), arrays(batch=16))


@pytest.mark.parametrize(
    ("batch", "tokens", "width", "is_avoided"),
    [(2, 4096, 2040, True), (16, 1024, 1024, False), (2, 2040, 4096, False), (2, 4096, 256, False)],
)
def test_auto_needs_many_tokens_for_each_gate(emulated, batch, tokens, width, is_avoided):
    layer = jaxnorm.fuse(jax.checkpoint(lambda x, w, gate: gate * (x @ w)))
    shapes = (batch, tokens, 1536), (1536, width), (batch, 1, width)
    calls = jaxnorm.explain(gradient(layer), *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes))
    assert sum("K = 1536" in call.sizes for call in calls) == (1 if is_avoided else 2)


def test_devices_that_share_a_gate_keep_the_product(emulated):
    """They would have to sum the weight's gradient in float32."""
    mesh = make_mesh("explicit", (2, 1))
    with jax.set_mesh(mesh):
        args = {name: jax.device_put(a, P("a") if a.ndim == 3 else P()) for name, a in arrays().items()}
        assert products(fuse(jax.checkpoint(GATED["one gate for all"])), args) == 2


@pytest.mark.parametrize(
    "specs",
    [[P("a"), P("a"), P("a")], [P("a", "b"), P(), P()], [P("a"), P(None, "b"), P("a", None, "b")]],
    ids=["FSDP", "tokens", "columns"],
)
def test_an_explicit_mesh_of_one_device(emulated, specs):
    layer, mesh = jax.checkpoint(lambda args: args[2] * (args[0] @ args[1])), make_mesh("explicit", (1, 1))
    args = placed(mesh, [normal(0, 2, 24, 40), normal(1, 40, 16, scale=0.1), normal(2, 2, 1, 16)], specs)
    with jax.set_mesh(mesh):
        assert products(fuse(layer), args) == 1
        assert_same(gradient, layer, args)
