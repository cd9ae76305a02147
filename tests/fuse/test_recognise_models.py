"""Layers as public models spell them. Every norm, every MLP and the loss must reach a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.ad_checkpoint import checkpoint_name

import jaxnorm
from tests.fuse import norm_spellings
from tests.fuse.blocks import fuse, normal

WIDTH, HIDDEN, CLASSES = 32, 48, 64
SHAPES = {
    "gain": (WIDTH,),
    "shift": (WIDTH,),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "bias": (HIDDEN,),
    "down": (HIDDEN, WIDTH),
    "table": (CLASSES, WIDTH),
}
LABELS = np.arange(16, dtype=np.int32).reshape(2, 8)


def cast(p, x):
    return jax.tree.map(lambda array: array.astype(x.dtype), p)


def gemma(p, x):
    """Norms before and after the MLP with `1 + weight`, GeGLU, a softcap, and masked one-hot targets."""
    p = cast(p, x)
    h = norm_spellings.zero_centred_weight(x, p["gain"], None)
    h = (jax.nn.gelu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    x += norm_spellings.zero_centred_weight(h, p["shift"], None)
    logits = jnp.tanh(jnp.dot(x, p["table"].T) / 30.0) * 30.0
    return -(jnp.sum(jax.nn.one_hot(LABELS, CLASSES) * jax.nn.log_softmax(logits), -1) * (LABELS > 0)).mean()


def maxtext(p, x):
    """A weight applied by einsum, and named projections under a checkpoint."""

    @jax.checkpoint
    def layer(p, x):
        h = norm_spellings.weight_by_einsum(x, p["gain"], None)
        gate, up = (checkpoint_name(h @ p[name].astype(x.dtype), name) for name in ("gate", "up"))
        return x + (jax.nn.silu(gate.astype(jnp.float32)).astype(x.dtype) * up) @ p["down"].astype(x.dtype)

    logits = (layer(p, x) @ p["table"].astype(x.dtype).T).astype(jnp.float32) / np.sqrt(WIDTH)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(LABELS, CLASSES)).mean()


def vit(p, x):
    """Flax's LayerNorm, an MLP with a bias, and a head on the first token."""
    p = cast(p, x)
    h = linen.LayerNorm(1e-12).apply({"params": {"scale": p["gain"], "bias": p["shift"]}}, x)
    x += jax.nn.gelu(h @ p["up"] + p["bias"]) @ p["down"]
    logits = (x[:, 0] @ p["table"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[:, 0]).mean()


def mamba(p, x):
    """A norm of a gated product, and logits that are shifted and flattened after the head."""
    p = cast(p, x)
    h = x.astype(jnp.float32) * jax.nn.silu(jnp.roll(x, 1, 1).astype(jnp.float32))
    x = (h * norm_spellings.rstd(h) * p["gain"]).astype(x.dtype)
    logits = (x @ p["table"].T)[:, :-1].reshape(-1, CLASSES)
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS[:, 1:].ravel()).mean()


@pytest.mark.parametrize(("model", "has_mlp"), [(gemma, True), (maxtext, True), (vit, True), (mamba, False)])
def test_a_model_reaches_the_kernels(emulated, model, has_mlp):
    p = {
        name: normal(i, *shape, scale=0.2, dtype=jnp.float32)
        for i, (name, shape) in enumerate(SHAPES.items())
    }
    x = normal(9, 2, 8, WIDTH)
    calls = jaxnorm.explain(jax.value_and_grad(fuse(model)), p, x)
    assert all(call.backend == "cuda" for call in calls if call.operation != "dot_general"), calls
    operations = [call.operation for call in calls]
    assert {"linear_cross_entropy", "linear_cross_entropy_backward"} <= set(operations)
    assert sum("norm" in operation for operation in operations) >= 2  # forward and backward
    widths = f"N = {HIDDEN},", f"N = {2 * HIDDEN},"  # Gate and up may be one GEMM.
    assert sum(call.sizes.startswith(widths) for call in calls if call.backend == "cuda") >= 2 * has_mlp
