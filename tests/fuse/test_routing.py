"""The gathers and scatter-adds around experts: which are rewritten, and that no result changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxnorm.core.calls import equations, without_dead_code
from tests.fuse import mixtures
from tests.fuse.blocks import assert_close, fuse, kept_shapes, normal
from tests.fuse.mixtures import D, K, T, with_gradients

pytestmark = pytest.mark.usefixtures("emulated")

KEYS = np.random.default_rng(0).integers(0, 4, 12).astype(np.int32)
X = normal(0, 6, 5, dtype=jnp.float32)


def scattered_widths(fn, *args):
    jaxpr = without_dead_code(jax.make_jaxpr(fn)(*args).jaxpr)
    scatters = (eqn for eqn, _ in equations(jaxpr) if eqn.primitive in (lax.scatter_add_p, lax.scatter_p))
    return [eqn.invars[0].aval.shape[1:] for eqn in scatters if eqn.invars[0].aval.ndim > 1]


def there_and_back(index):
    def fn(x, keys):
        rows = index(jnp.argsort(keys), keys)
        return x.at[rows].add(jnp.sin(x[rows]) * jnp.arange(rows.size).reshape(*rows.shape, 1))

    return fn


def derivatives(fn):
    return jax.jit(jax.value_and_grad(lambda x, keys: jnp.cos(fn(x, keys)).sum()))


PROVEN = {
    "floor division": lambda order, keys: order // 2,
    "truncating division": lambda order, keys: lax.div(order, 2),
    "a table": lambda order, keys: jnp.repeat(jnp.arange(6), 2)[order],
    "the inverse": lambda order, keys: jnp.argsort(order) // 2,
    "the inverse's inverse": lambda order, keys: jnp.argsort(jnp.argsort(order)) // 2,
    "narrow and reshaped": lambda order, keys: order.astype(jnp.int16).reshape(3, 4) // 2,
    "counted from the end": lambda order, keys: order // 2 - 6,
    "a sort of pairs": lambda order, keys: lax.sort_key_val(keys, jnp.arange(12))[1] // 2,
}
UNPROVEN = {
    "the keys": lambda order, keys: keys,
    "the sorted keys": lambda order, keys: jnp.sort(keys),
    "another divisor": lambda order, keys: order // 3,
    "shifted": lambda order, keys: (order + 1) // 3,
    "clamped": lambda order, keys: jnp.minimum(order // 2, 4),
    "cut short": lambda order, keys: order[:6] // 2,
    "masked": lambda order, keys: jnp.where(keys < 2, order // 2, 0),
    "mixed with places": lambda order, keys: jnp.maximum(order, jnp.arange(12)) // 2,
    "mixed with the inverse": lambda order, keys: jnp.maximum(order, jnp.argsort(order)) // 2,
    "sorted by rows": lambda order, keys: jnp.argsort(keys.reshape(2, 6)).ravel() // 2,
    "other values sorted": lambda order, keys: lax.sort_key_val(keys, jnp.arange(12) // 3)[1] // 2,
    "a traced divisor": lambda order, keys: order // (keys.max() + 2),
}


@pytest.mark.parametrize("name", [*PROVEN, *UNPROVEN])
def test_only_a_proven_permutation_loses_its_scatters(name):
    fn = there_and_back((PROVEN | UNPROVEN)[name])
    assert_close(derivatives(fuse(fn))(X, KEYS), derivatives(fn)(X, KEYS), 1e-5)
    assert len(scattered_widths(derivatives(fuse(fn)), X, KEYS)) == (0 if name in PROVEN else 2)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, order: x.at[order].apply(jnp.sin),
        lambda x, order: x.at[order].multiply(x),
        lambda x, order: x.at[order, :2].add(x[:, 3:]),
        lambda x, order: x.T.at[:, order].add(x.T),
    ],
    ids=["apply", "multiply", "a part of each row", "columns"],
)
def test_other_scatters_stay(update):
    def fn(x, keys):
        return update(x, jnp.argsort(keys))

    assert_close(jax.jit(fuse(fn))(X, KEYS[:6]), jax.jit(fn)(X, KEYS[:6]), 1e-6)


@pytest.mark.parametrize(
    "backward",
    [lambda g, order: g[order], lambda g, order: 2 * g[jnp.argsort(order)], lambda g, order: g],
    ids=["the same order", "scaled", "straight through"],
)
def test_a_custom_rule_that_does_more_than_gather_back_is_kept(backward):
    permute = jax.custom_vjp(lambda rows, order: rows[order])
    permute.defvjp(lambda rows, order: (rows[order], order), lambda order, g: (backward(g, order), None))

    def fn(x, keys):
        return permute(jnp.repeat(x, 2, 0), jnp.argsort(keys)) * jnp.arange(12)[:, None]

    assert_close(derivatives(fuse(fn))(X, KEYS), derivatives(fn)(X, KEYS), 1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: lambda x, keys: jax.vmap(fn)(jnp.stack([x, -x]), jnp.stack([keys, -keys])),
        lambda fn: lambda x, keys: jax.jvp(lambda x: fn(x, keys), [x], [x * x])[1],
        lambda fn: lambda x, keys: jax.grad(lambda x: fn(x, keys).var())(x),
        jax.checkpoint,
    ],
    ids=["vmap", "jvp", "second derivative", "checkpoint"],
)
def test_transforms(transform):
    fn = there_and_back(PROVEN["floor division"])
    assert_close(derivatives(transform(fuse(fn)))(X, KEYS), derivatives(transform(fn))(X, KEYS), 1e-4)


@pytest.mark.parametrize("layer", mixtures.ALL)
def test_no_spelling_scatters_tokens(layer):
    args = mixtures.arguments()
    assert_close(jax.jit(with_gradients(fuse(layer)))(*args), jax.jit(with_gradients(layer))(*args))
    biases = 2 if layer is mixtures.interleaved else 0
    assert len(scattered_widths(with_gradients(fuse(layer)), *args)) == biases


@pytest.mark.parametrize("layer", [layer for layer in mixtures.ALL if layer is not mixtures.interleaved])
def test_neither_the_repeated_tokens_nor_the_experts_results_are_kept(layer):
    p, x, chosen, scores = mixtures.arguments()
    kept = kept_shapes(lambda p, x, scores: fuse(layer)(p, x, chosen, scores), p, x, scores)
    assert [shape for shape in kept if np.prod(shape) == T * K * D] == []


@pytest.mark.parametrize(
    "between",
    [jnp.tanh, lambda y: y + 1, lambda y: jnp.where(jnp.arange(T * K)[:, None] < 9, y, 1), lambda y: y * y],
    ids=["an activation", "a bias", "a mask that is not zero", "a square"],
)
def test_the_scores_stay_behind_a_step_that_is_not_linear(between):
    def layer(p, x, chosen, scores):
        order, sizes = mixtures.sort(p, chosen)
        return between(mixtures.swiglu(p, x[order // K], sizes)) * scores.reshape(-1, 1)

    args = mixtures.arguments()
    assert_close(jax.jit(fuse(layer))(*args), jax.jit(layer)(*args))


def test_both_factors_of_a_weights_gradient_may_be_dispatched():
    p, x, chosen, _ = mixtures.arguments()

    def loss(weight, x, chosen):
        order, sizes = mixtures.sort(p, chosen)
        y = lax.ragged_dot(x[order // K], weight, sizes)
        return jnp.sin(jnp.zeros((T, y.shape[1]), y.dtype).at[order // K].add(y)).sum()

    assert_close(*(jax.jit(jax.grad(fn))(p["up"], x, chosen) for fn in (fuse(loss), loss)))


def test_two_products_of_one_column_do_not_scale_each_other():
    def layer(p, x, chosen, scores):
        order, sizes = mixtures.sort(p, chosen)
        a, b = (lax.ragged_dot(f(x[order // K]), p["up"][..., :1], sizes) for f in (jnp.sin, jnp.cos))
        return a * b

    args = mixtures.arguments()
    assert_close(jax.jit(fuse(layer))(*args), jax.jit(layer)(*args))


def test_strict_promotion():
    def fn(x, keys):
        rows = jnp.argsort(keys) // 2
        return x.at[rows].add(jnp.sin(x[rows]))

    x = X.astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(derivatives(fuse(fn))(x, KEYS), derivatives(fn)(x, KEYS))
