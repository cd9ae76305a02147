"""Which work joins which kernel, in the spellings that models use."""

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from jaxnorm.core.calls import equations, without_dead_code
from jaxnorm.core.planning import likely_target
from tests.fuse.blocks import assert_close, assert_same, fuse, gradient, kernels, norm, normal

B, T, D, N, H = 2, 8, 32, 2, 16
X = normal(0, B, T, D)


def weight(*shape, seed=1):
    return normal(seed, *shape, scale=0.2)


def rope(x):
    angles = jnp.arange(T)[:, None, None] * 0.7 ** jnp.arange(H // 2)
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def rope_by_slices(x):
    angles = jnp.tile(jnp.arange(T)[:, None, None] * 0.7 ** jnp.arange(H // 2), 2)
    turned = jnp.concatenate([-x[..., H // 2 :], x[..., : H // 2]], -1)
    return x * jnp.cos(angles).astype(x.dtype) + turned * jnp.sin(angles).astype(x.dtype)


def passes_left_to_xla(fn, *args):
    """The arithmetic on whole activations that the lowered program has outside its kernels."""
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    arithmetic = {"add", "add_any", "mul", "logistic", "tanh", "concatenate", "pad", "reduce_sum"}
    return [
        eqn.primitive.name
        for eqn, _ in equations(without_dead_code(jaxpr), likely_target())
        if eqn.primitive.name in arithmetic and any(v.aval.shape[:2] == (B, T) for v in eqn.invars)
    ]


def pullback(fn):
    """Like `gradient`, but with no work of its own."""
    return lambda cotangent, *args: (lambda y, back: (y, back(cotangent)))(*jax.vjp(fn, *args))


PROJECTIONS = {
    "heads": (lambda x, w: jnp.einsum("btd,dnh->btnh", x, w), (D, N, H)),
    "heads first": (lambda x, w: jnp.einsum("btd,ndh->btnh", x, w), (N, D, H)),
    "transposed": (lambda x, w: jnp.einsum("btd,nhd->btnh", x, w), (N, H, D)),
    "weight on the left": (lambda x, w: jnp.einsum("dnh,btd->nhbt", w, x).transpose(2, 3, 0, 1), (D, N, H)),
    "two contracted axes": (
        lambda x, w: jnp.einsum("btij,jinh->btnh", x.reshape(B, T, 4, 8), w),
        (8, 4, N, H),
    ),
    "transposed first": (lambda x, w: (x @ w.T).reshape(B, T, N, H), (N * H, D)),
    "batched": (lambda x, w: jnp.einsum("btd,bdnh->btnh", x, w), (B, D, N, H)),
    "packed": (lambda x, w: jnp.einsum("btd,cndh->cbtnh", x, w)[1], (2, N, D, H)),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_a_head_norm_and_rope_join_any_projection(emulated, name):
    project, shape = PROJECTIONS[name]

    def queries(x, w, gain):
        return rope(norm(project(x, w), gain))

    args = X, weight(*shape), normal(2, H)
    assert passes_left_to_xla(fuse(queries), *args) == []
    assert_close(jax.jit(fuse(queries))(*args), jax.jit(queries)(*args))
    assert [any(step.op == "reduce" for step in call.program.steps) for call in emulated] == [True]


def test_each_table_of_rope_is_loaded_once(emulated):
    jax.jit(fuse(lambda x, w: rope((x @ w).reshape(B, T, N, H)))).lower(X, weight(D, N * H))
    assert [len(call.program.operands) for call in emulated] == [2]


def test_a_transposed_weight_is_not_copied(emulated):
    jax.jit(fuse(lambda x, w: jnp.tanh(x @ w.T))).lower(X, weight(64, D))
    assert [b.k_major for call in emulated for _, b in call.terms] == [True]


def gelu_mlp(x, up, down, bias):
    return x + jax.nn.gelu(x @ up + bias) @ down


def gated_mlp(x, up, down, gate):
    return x + ((x @ up) * jax.nn.gelu(x @ gate)) @ down


def sandwich(x, w, first, second):
    x = x + norm(x @ w, first)
    return norm(x, second), x


def gated_norm(x, gate, gain):
    return norm(x * jax.nn.silu(gate), gain)


LAYERS = {
    "bias and GELU": (gelu_mlp, X, weight(D, 64), weight(64, D, seed=2), normal(3, 64)),
    "GeGLU": (gated_mlp, X, weight(D, 64), weight(64, D, seed=2), weight(D, 64, seed=3)),
    "norm, add, norm": (sandwich, normal(0, B, T, 264), weight(264, 264), normal(2, 264), normal(3, 264)),
    "product, norm": (lambda x, y, gain: norm(x * y, gain), X, normal(1, B, T, D), normal(2, D)),
    "gate, norm": (gated_norm, X, normal(1, B, T, D), normal(2, D)),
    "norm, RoPE": (lambda x, gain: rope(norm(x, gain)), normal(0, B, T, N, H), normal(2, H)),
    "norm, RoPE by slices": (
        lambda x, gain: rope_by_slices(norm(x, gain)),
        normal(0, B, T, N, H),
        normal(2, H),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_both_passes_leave_xla_no_pass_of_its_own(emulated, name):
    layer, *args = LAYERS[name]
    assert passes_left_to_xla(pullback(fuse(layer)), jax.eval_shape(layer, *args), *args) == []
    assert_same(gradient, layer, *args)


def test_a_gated_mlp_stores_gate_up_and_their_product(emulated):
    layer, *args = LAYERS["GeGLU"]
    jax.jit(gradient(fuse(layer))).lower(*args)
    wide = [(len(call.program.operands), len(call.program.results)) for call in emulated if call.cols == 64]
    assert wide == [(1, 2), (2, 2)]


@pytest.mark.parametrize("transform", [lambda fn: fn, gradient], ids=["inference", "training"])
def test_gate_and_up_are_one_gemm(emulated, transform):
    assert_same(transform, gated_mlp, X, weight(D, 72), weight(72, D, seed=2), weight(D, 72, seed=3))
    (pair,) = (call for call in emulated if len(call.terms[0].b.values) == 2)
    assert (len(pair.program.operands), len(pair.program.results)) == (0, 3 if transform is gradient else 1)


def test_calls_of_our_own_norms_take_part(emulated):
    def layer(x, residual, gain):
        return jaxnorm.rms_norm(x + residual, gain)

    args = X, normal(1, B, T, D), normal(2, D)
    assert kernels(fuse(layer), *args) == ["fused_add_rms_norm"]
    assert_same(gradient, layer, *args)


def test_a_sum_that_an_earlier_gemm_reads_is_not_delayed(emulated):
    """If the norm's kernel wrote the sum, it and the GEMM would each wait for the other."""

    def layer(x, y, w, gain):
        total = x + y
        gate = total @ w
        return norm(total, gain) * gate

    assert_same(lambda fn: fn, layer, X, normal(1, B, T, D), weight(D, D), normal(2, D))


def test_work_that_no_tile_can_do_leaves_the_rest_fused(emulated):
    def layer(x, w):
        h = jnp.tanh(x @ w)
        return h, h[..., :24] * h[..., 40:]

    assert_same(lambda fn: fn, layer, X, weight(D, 64))
    assert emulated
