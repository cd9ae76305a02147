"""A variable has one value wherever a program decides something on it.

Each identity here holds exactly in plain JAX. Norms of errors on smooth functions cannot see them break.
"""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnorm
from tests.fuse.blocks import fuse, kept_shapes, kernels, norm, normal

STEPS = (
    lambda t, p: t * p["scale"] + p["bias"],
    lambda t, p: t * 0.7 + p["bias"],
    lambda t, p: (t.astype(jnp.float32) * p["scale"] + p["bias"]).astype(t.dtype),
    lambda t, p: jnp.tanh(t) + p["bias"],
    lambda t, p: jax.nn.silu(t) * p["scale"] - p["bias"],
    lambda t, p: t * (p["x"] @ p["other"]) + p["bias"],
    lambda t, p: norm(t, p["scale"]) + p["bias"],
)


def guarded(t, p):
    return jnp.where(t > 0, jnp.sqrt(jnp.where(t > 0, t, 1)), 0), ()


def check_guarded(seen, gradients):
    assert all(np.isfinite(np.float32(gradient)).all() for gradient in gradients.values())


def shifted(t, p):
    top = t.max(-1, keepdims=True)
    return jnp.exp(t - top), (t - top, top)


def check_shifted(seen, gradients):
    np.testing.assert_array_equal(np.float32(seen[0]).max(-1), 0)


def fraction(t, p):
    """The product is spelled twice, and the gather keeps the two passes from sharing one kernel."""
    whole = jnp.floor(jnp.abs(t) * 7)
    entry = jnp.arange(64, dtype=t.dtype).at[whole.astype(jnp.int32)].get(mode="clip")
    part = jnp.abs(t) * 7 - jnp.where(whole < 64, entry, whole)
    return part, (part,)


def check_fraction(seen, gradients):
    assert np.float32(seen[0]).min() >= 0 and np.float32(seen[0]).max() < 1


def masked(t, p):
    y = jnp.where(t > 0.25, p["probe"], 0)
    return y + jnp.tanh(t), (y,)


def check_masked(seen, gradients):
    np.testing.assert_array_equal(np.float32(seen[0]) != 0, np.float32(gradients["probe"]) != 0)


IDENTITIES = {
    "guard": (guarded, check_guarded),
    "maximum": (shifted, check_shifted),
    "floor": (fraction, check_fraction),
    "mask": (masked, check_masked),
}


def over_layers(layer):
    return lambda stacked: lax.scan(lambda _, p: (None, layer(p)), None, stacked)[1]


DOTS = jax.checkpoint_policies.dots_saveable
# Each gives the fused function, and the leading axes of its arrays.
TRANSFORMS = {
    "unrolled": lambda layer: (fuse(layer), ()),
    "scan": lambda layer: (fuse(over_layers(layer)), (2,)),
    "checkpoint": lambda layer: (fuse(jax.checkpoint(layer)), ()),
    "checkpoint of dots outside": lambda layer: (jax.checkpoint(fuse(layer), policy=DOTS), ()),
    "vmap": lambda layer: (jax.vmap(fuse(layer)), (2,)),
}
CASES = list(itertools.product(IDENTITIES, TRANSFORMS))


def parameters(seed, lead, rows, columns, dtype):
    shapes = {"x": (rows, 32), "w": (32, columns), "other": (32, columns), "scale": (columns,)}
    shapes |= {"bias": (columns,)}
    scales = {"w": 32**-0.5, "other": 32**-0.5}
    arrays = {
        name: normal(seed + i, *lead, *shape, scale=scales.get(name, 1), dtype=dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }
    ones = {"probe": (rows, columns), "down": (columns, 32)}
    return arrays | {name: jnp.ones((*lead, *shape), dtype) for name, shape in ones.items()}


def both_passes(function):
    def step(p):
        y, pullback, seen = jax.vjp(function, p, has_aux=True)
        return seen, pullback(jnp.full_like(y, 2**-12))[0]

    return jax.jit(step)


def assert_identity(identity, transform, seed, rows):
    rng = random.Random(f"{identity} {transform} {seed}")
    (decide, check), steps = IDENTITIES[identity], rng.sample(STEPS, rng.randint(1, 2))

    def layer(p):
        t = p["x"] @ p["w"]
        for step in steps:
            t = step(t, p)
        y, seen = decide(t, p)
        return p["x"] + y @ p["down"], seen

    function, lead = TRANSFORMS[transform](layer)
    p = parameters(seed, lead, rows, rng.choice([64, 320]), [jnp.bfloat16, jnp.float16][seed % 2])
    assert "flex_gemm" in kernels(function, p)
    check(*both_passes(function)(p))


@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES)), ids=str)
def test_identities_on_the_emulated_kernels(emulated, seed, case):
    assert_identity(*case, seed, rows=128)


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES * 2, 21)), ids=str)
def test_identities_on_the_gpu(seed, case):
    assert_identity(*case, seed + seed // 41, rows=2048)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")


P = parameters(0, (), 256, 64, jnp.bfloat16)
X, W, SCALE, BIAS = (P[name] for name in ("x", "w", "scale", "bias"))


def run(function, *args):
    assert kernels(function, *args)
    return jax.tree.map(np.float32, jax.jit(function)(*args))


def own_rule(t):
    """A guard that only the backward rule has."""

    @jax.custom_vjp
    def root(t):
        return jnp.sqrt(jnp.abs(t))

    def backward(saved, cotangent):
        t, y = saved
        return (jnp.where(t != 0, cotangent * jnp.sign(t) / (2 * y), 0),)

    root.defvjp(lambda t: (root(t), (t, root(t))), backward)
    return root(t)


GUARDS = {
    "square root": lambda t: guarded(t, None)[0],
    "reciprocal": lambda t: jnp.where(t != 0, 1 / jnp.where(t != 0, t, 1), 0),
    "scaled test": lambda t: jnp.where(2 * t > 0, jnp.sqrt(jnp.where(2 * t > 0, t, 1)), 0),
    "test in float32": lambda t: jnp.log(jnp.where(t.astype(jnp.float32) > 0, t, 1)),
    "test in a branch": lambda t: jnp.log(
        jnp.where(lax.cond(t[0, 0] < 9, lambda: t > 0, lambda: t > 1), t, 1)
    ),
    "custom rule": own_rule,
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_keeps_the_gradient_finite(anywhere, name):
    def loss(x, w):
        return GUARDS[name](x @ w * SCALE + BIAS).mean()

    assert np.isfinite(run(jax.grad(fuse(loss)), X, W)).all()


def test_every_token_gets_an_expert(anywhere):
    def route(x, w):
        z = x @ w
        top, low = z.max(-1, keepdims=True), z.min(-1, keepdims=True)
        return z - top >= 0, top, jnp.sqrt(z - low), low

    chosen, _, roots, _ = run(fuse(route), X, W)
    assert chosen.any(-1).all() and np.isfinite(roots).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_attention_by_blocks_whose_first_is_all_padding(anywhere, dtype):
    def attend(q, keys, values, is_real):
        def block(carry, inputs):
            (top, total, mixed), (k, v, ok) = carry, inputs
            z = jnp.where(ok, jnp.dot(q, k, preferred_element_type=dtype), -1e30) * 0.177
            higher = jnp.maximum(top, z.max(-1, keepdims=True))
            weights, decay = jnp.exp(z - higher), jnp.exp(top - higher)
            total = total * decay + weights.sum(-1, keepdims=True)
            return (higher, total, mixed * decay + weights.astype(q.dtype) @ v), None

        start = jnp.full((256, 1), -jnp.inf, dtype), jnp.zeros((256, 1), dtype), jnp.zeros((256, 32), dtype)
        (_, total, mixed), _ = lax.scan(block, start, (keys, values, is_real))
        return mixed / total

    args = X, normal(1, 2, 32, 64), normal(2, 2, 64, 32), jnp.arange(128).reshape(2, 64) >= 64
    np.testing.assert_allclose(run(fuse(attend), *args), np.float32(jax.jit(attend)(*args)), atol=0.08)


def test_a_table_is_interpolated_in_the_step_that_was_looked_up(anywhere):
    def interpolate(x, w):
        t, table = (jnp.tanh(x @ w) + 1) * 8, jnp.arange(18, dtype=x.dtype)
        i = jnp.floor(t)
        return table[i.astype(int)] * (1 - (t - i)) + table[i.astype(int) + 1] * (t - i), t

    def without_t(x, w):
        return interpolate(x, w)[0]

    np.testing.assert_allclose(run(fuse(without_t), X, W), run(fuse(interpolate), X, W)[1], atol=0.0625)


def test_relu_keeps_no_more_than_its_result_and_a_mask(emulated):
    def layer(x, w, bias, down):
        return jax.nn.relu(x @ w + bias) @ down

    args = X, W, BIAS, P["down"]
    assert kept_shapes(fuse(layer), *args) == [(256, 64)] * 2
    for function in (fuse(layer), fuse(jax.checkpoint(layer))):
        emulated.clear()
        both_passes(lambda args, function=function: (function(*args), ())).lower(args)
        assert {"max", "select_n"} <= {step.op for call in emulated for step in call.program.steps}


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_an_epilogue_decides_on_the_value_that_it_returns(anywhere, dtype, fast_math):
    def epilogue(acc):
        z = acc.astype(dtype) * SCALE.astype(dtype)
        return z, z.max(-1, keepdims=True), z - z.max(-1, keepdims=True), jnp.floor(z)

    def gemm(x, w):
        return jaxnorm.flex_gemm(x, w, epilogue, fast_math=fast_math, backend="cuda")

    z, top, below, whole = run(gemm, X, W)
    np.testing.assert_array_equal(below == 0, z == top)
    np.testing.assert_array_equal(whole, np.floor(z))


@pytest.mark.parametrize("fast_math", [False, True])
def test_an_epilogue_s_backward_mask_is_its_forward_one(anywhere, fast_math):
    def layer(p):
        def epilogue(acc):
            return masked(jnp.tanh(acc.astype(jnp.bfloat16) * SCALE) + BIAS, p)

        return jaxnorm.flex_gemm(p["x"], p["w"], epilogue, fast_math=fast_math, backend="cuda")

    check_masked(*run(both_passes(layer), P))


def test_a_norm_form_s_backward_mask_is_its_forward_one(anywhere):
    def layer(p):
        def activation(gate):
            return jnp.where(jnp.tanh(gate * 0.3) / 0.3 - gate > 0, p["probe"], 0)

        gate = lax.stop_gradient(p["gate"])
        y = jaxnorm.gated_rms_norm(jnp.ones_like(gate), gate, activation=activation, backend="cuda")
        return y, (y,)

    # Near zero the two terms differ only by their roundings.
    p = {"gate": normal(0, 256, 64, scale=1e-3, dtype=jnp.float32), "probe": jnp.ones((256, 64))}
    check_masked(*run(both_passes(layer), p))


def test_a_relu_that_only_cublas_reads_is_left_to_it(hopper):
    """A checkpoint needs the same roundings in both runs, which cuBLAS's own bias and ReLU would skip."""

    def layer(x, w, bias):
        return jax.nn.relu(x @ w + bias)

    def choices(function):
        types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, 1024), (1024, 4096), (4096,)))
        return [call.backend for call in jaxnorm.explain(function, *types, platform="cuda")]

    assert choices(jaxnorm.fuse(layer)) == ["reference"]
    assert choices(lambda *args: jax.vjp(jax.checkpoint(jaxnorm.fuse(layer)), *args)[0]) == ["cuda"]
