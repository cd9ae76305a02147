"""Functions of rows in other spellings than the forms', as `fuse` finds them in models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.rows import translate_rows
from jaxnorm.errors import Unsupported
from jaxnorm.ops.forms.row_op import map_rows
from tests.support.meshes import Run, assert_close, normal, with_gradients


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1)[..., None]
    rstd = lax.rsqrt((centred**2).mean(-1))
    return [centred * (rstd[..., None] * (1 + weight)) + bias, rstd]


def rotate_half(x, angles):
    cos, sin = (jnp.concatenate([f(angles)] * 2, -1)[:, None] for f in (jnp.cos, jnp.sin))
    return [x * cos + jnp.concatenate([-x[..., 8:], x[..., :8]], -1) * sin]


def strided_pairs(x, table):
    even, odd = x[..., ::2], x[..., 1::2]
    return [jnp.stack([even * table - odd, odd * table + even], -1).reshape(x.shape)]


def swiglu_then_norm(x, scale):
    gate, up = jnp.split(x, 2, -1)
    hidden = jnp.where(gate > 0, gate, 0.1 * gate) * up * scale[:, None]
    return [(hidden / jnp.sqrt((hidden * hidden).sum(-1, keepdims=True))).reshape(-1), hidden.sum()]


def widening(x, weight):
    return [jnp.concatenate([x * weight, jnp.tanh(x)], -1)]


CASES = [
    (layer_norm, [(16, 16), (16,), (16,)]),  # square, so that shapes alone cannot tell rows from columns
    (rotate_half, [(2, 5, 3, 16), (5, 8)]),
    (strided_pairs, [(5, 3, 16), (5, 1, 8)]),
    (swiglu_then_norm, [(7, 32), (7,)]),
    (widening, [(7, 16), (16,)]),
]


@pytest.mark.parametrize(("function", "shapes"), CASES, ids=[function.__name__ for function, _ in CASES])
@pytest.mark.parametrize("kernel", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_results_and_gradients(request, kernel, function, shapes):
    if kernel == "emulated":
        request.getfixturevalue("emulated")
    fused = with_gradients(lambda *arrays: map_rows(function, arrays, name="rows", backend="cuda"))
    arrays = normal(*shapes)
    assert_close(Run(fused, *arrays).results, Run(with_gradients(function), *arrays).results)


def test_a_weights_gradient_is_summed_and_cast_in_the_kernel():
    def gradients(x, weight, dy):
        forward = lambda x, weight: layer_norm(x, weight.astype(x.dtype), 0)[0]  # noqa: E731
        return list(jax.vjp(forward, x, weight)[1](dy))

    x = np.ones((2, 3, 8), np.float32)
    program = translate_rows(Graph(gradients, x, np.ones(8, jnp.bfloat16), x)).program
    assert [store.type.dtype for store in program.stores] == ["float32"]
    assert [store.type.dtype for store in program.column_sums] == ["bfloat16"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x + x.T], "transposes"),
        (lambda x: [x * x.reshape(-1, 4).sum(-1).repeat(4).reshape(x.shape)], "reshape may only"),
        (lambda x: [jnp.concatenate([x[4:], x[:4]]) * x], "a run of the last axis"),
        (lambda x: [x > 0], "reads or writes bool"),
        (lambda x: [(jnp.ones_like(x) * 2).sum(0)], "no result needs a pass"),
        (lambda x: [x], "no result needs a pass"),
    ],
)
def test_refusals(function, reason):
    with pytest.raises(Unsupported) as refusal:
        translate_rows(Graph(function, np.ones((8, 8), np.float32)))
    assert reason in str(refusal.value)
