"""Moving a transpose behind any chain of cheap steps changes no value."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.simplify import simplified
from jaxnorm.jax_internals import is_plain_call


def table(rng, shape):
    own = [rng.choice([1, extent]) for extent in shape[rng.randrange(len(shape)) :]]
    return jnp.arange(np.prod(own), dtype=jnp.float32).reshape(own) % 5


STEPS = [
    lambda rng, x, axis: x * table(rng, x.shape),
    lambda rng, x, axis: x + jnp.broadcast_to(table(rng, x.shape), x.shape),
    lambda rng, x, axis: jnp.where(table(rng, x.shape) > 1, x, -1),
    lambda rng, x, axis: x - x.max(axis, keepdims=True),
    lambda rng, x, axis: x.transpose(*rng.sample(range(x.ndim - 1), x.ndim - 1), -1),
    lambda rng, x, axis: x + x.swapaxes(0, axis) if x.shape[0] == x.shape[axis] else x,
    lambda rng, x, axis: jnp.concatenate(jnp.split(x, [1], axis)[::-1], axis),
    lambda rng, x, axis: lax.slice_in_dim(x, 0, None, 2, axis),
    lambda rng, x, axis: jnp.stack([x, -x], axis),
    lambda rng, x, axis: jnp.stack(jnp.unstack(x, axis=axis), -1),
    lambda rng, x, axis: jnp.expand_dims(x, axis).squeeze(axis),
    lambda rng, x, axis: x.reshape(*x.shape[:axis], -1, 1),
    lambda rng, x, axis: x[-1] if x.ndim > 3 else x,
]


def program(seed):
    def function(x, w):
        rng = random.Random(seed)
        y = jnp.einsum(f"btd,dhq->{''.join(rng.sample('bth', 3))}q", x, w)
        for _ in range(5):
            y = rng.choice(STEPS)(rng, y, rng.randrange(y.ndim))
        return [y]

    return function


def test_random_steps_after_a_transposed_product():
    """Small integers keep every step exact. With equal extents, only the values show a mix-up."""
    rng = np.random.default_rng(0)
    args = [rng.integers(-3, 4, shape).astype(np.float32) for shape in ((3, 3, 5), (5, 3, 4))]

    def all_programs(*args):
        return [program(seed)(*args)[0] for seed in range(24)]

    body = Body.of(jax.make_jaxpr(all_programs)(*args)).inlined(is_plain_call).pruned()
    ours = simplified(body)
    assert ours.structure() != body.structure()
    for got, wanted in zip(
        jax.jit(jaxpr_as_fun(ours.closed()))(*args), jax.jit(all_programs)(*args), strict=True
    ):
        np.testing.assert_array_equal(got, wanted, strict=True)


ALGORITHM = lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)
KEPT = {
    "a narrowing bitcast": lambda x, w: lax.bitcast_convert_type((x @ w).swapaxes(0, 1), jnp.uint8),
    "a widening bitcast": lambda x, w: lax.bitcast_convert_type(
        (x @ w[:, :2]).astype(jnp.bfloat16).swapaxes(0, 1), jnp.uint32
    ),
    "an algorithm": lambda x, w: jnp.tensordot(w, x, (0, 2), precision=ALGORITHM).transpose(1, 2, 0),
    "an adapter in float16": lambda x, w: x @ w + jnp.dot(x[..., :2], w[:2], precision="F16_F16_F32") * 1e3,
}


@pytest.mark.parametrize("name", KEPT)
def test_what_cannot_move_stays(name):
    closed = jax.make_jaxpr(KEPT[name])(np.ones((2, 3, 8), np.float32), np.ones((8, 8), np.float32))
    body = Body.of(closed).inlined(is_plain_call).pruned()
    assert simplified(body).structure() == body.structure()
