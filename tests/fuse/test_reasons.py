"""`explain` has a line, with the true reason, for the work that `fuse` leaves alone."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxnorm
from tests.fuse.blocks import fuse, norm, normal

X, W, BIAS = normal(0, 16, 32), normal(1, 32, 64, scale=0.2), normal(2, 64)


def lines(fn, *args):
    calls = jaxnorm.explain(fuse(fn), *args)
    assert all("test_reasons.py" in call.source for call in calls)
    return {call.operation: call.reason for call in calls}


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("conv_general_dilated", lambda x: lax.conv(x[..., None], W.T[..., None], (1,), "SAME")),
    ],
)
def test_other_products(emulated, name, product):
    assert "dot_general" in lines(lambda x: jnp.tanh(product(x)), X)[name]


@pytest.mark.parametrize("has_effect", [False, True])
def test_a_body_that_is_not_entered(emulated, has_effect):
    @jax.custom_batching.custom_vmap
    def layer(x):
        if has_effect:
            jax.debug.callback(lambda: None)
        return jnp.tanh(x @ W)

    layer.def_vmap(lambda *_: None)
    assert "inside its body" in lines(lambda x: layer(x), X)["custom_vmap_call"]


def test_a_norm_inside_a_custom_rule(emulated):
    layer = jax.custom_vjp(lambda x: norm(x, BIAS[:32]))
    layer.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    assert "custom derivative" in lines(lambda x: layer(x), X)["rms_norm"]


def test_small_bodies_and_activations_get_no_line(emulated):
    assert lines(lambda x: jax.nn.relu(x.at[jnp.array([1, 2])].add(1)), X) == {}


@pytest.mark.parametrize("is_one_hot", [False, True])
@pytest.mark.parametrize("shape", [(16, 1), (16, 64)], ids=["tokens", "classes"])
def test_a_loss_with_where(emulated, shape, is_one_hot):
    losses = pytest.importorskip("optax").losses

    def loss(x, w, labels, mask):
        logits = (x @ w).astype(jnp.float32)
        if is_one_hot:
            return losses.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 64), where=mask)
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels, where=mask)

    reason = lines(loss, X, W, jnp.arange(16), jnp.ones(shape, bool))["linear_cross_entropy"]
    assert ("a kernel serves" if shape[1] == 1 else "may differ between classes") in reason


def test_work_that_xla_merges_into_what_follows(emulated):
    def layer(x):
        return jnp.concatenate([x, jax.nn.gelu(x @ W + BIAS)], -1) * 2

    assert "`concatenate`" in lines(layer, X)["dot_general"]
    assert "no cheap work" in lines(lambda x: jnp.concatenate([x, x @ W], -1), X)["dot_general"]
