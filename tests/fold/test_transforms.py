"""Every form of the chain has the gradients of the plain layers, under every transform."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import epilogues, fold
from tests.fold import model

pytestmark = pytest.mark.usefixtures("emulated")  # Without kernels `fuse` would only call the chain.
folded = partial(model.folded, fold=True)


@pytest.fixture(scope="module")
def problem():
    drawn = model.draw()
    return drawn, model.exact(drawn)


@pytest.mark.parametrize(
    "function",
    [folded, model.folded, partial(model.folded, backend="reference"), jax.checkpoint(folded)],
    ids=["folded", "separate", "reference", "checkpoint"],
)
def test_all_gradients(problem, function):
    model.assert_close(model.with_gradients(function)(*problem[0]), problem[1])


def test_vmap(problem):
    model.assert_close(model.with_gradients(jax.vmap(folded, (None, 0, 0)))(*problem[0]), problem[1])


def test_vmap_over_one_weight_counts_the_shared_results_once(problem):
    def ensemble(layer):
        def run(p, x, stream):
            gates = jnp.stack([p["gate"].kernel, p["gate"].kernel * 2, -p["gate"].kernel])
            members = jax.vmap(lambda gate: layer(p | {"gate": fold.Linear(gate)}, x, stream))(gates)
            return [result.sum(0) for result in members]

        return run

    actual = model.with_gradients(ensemble(folded))(*problem[0])
    model.assert_close(actual, model.exact(problem[0], ensemble(model.unfused)))


@pytest.mark.parametrize("drawn", [{"biases": True}, {"rows": (), "width": 24, "hidden": 7}], ids=str)
def test_biases_and_odd_shapes(drawn):
    problem = model.draw(**drawn)
    model.assert_close(model.with_gradients(folded)(*problem), model.exact(problem))


def test_no_rows():
    results, (gradients, *_) = model.with_gradients(folded)(*model.draw(rows=(2, 0)))
    assert all(result.shape == (2, 0, 32) for result in results)
    assert not any(gradient.any() for gradient in jax.tree.leaves(gradients))


def test_scan_over_checkpointed_layers(problem):
    def stacked(layer):
        def run(p, x, stream):
            def step(carry, p):
                q, k, v, stream = layer(p, *carry)
                return (q * k + v, stream), None

            layers = jax.tree.map(lambda a: jnp.stack([a, a * 0.5]), p)
            return [*jax.lax.scan(jax.checkpoint(step), (x, stream), layers)[0]] * 2

        return run

    actual = model.with_gradients(stacked(folded))(*problem[0])
    model.assert_close(actual, model.exact(problem[0], stacked(model.unfused)))


def test_a_checkpoint_policy_saves_the_gemms(problem):
    def gemms(policy):
        layer = model.with_gradients(jax.checkpoint(folded, policy=policy))
        return sum(", K = " in call.sizes for call in jaxnorm.explain(layer, *problem[0]))

    forward, backward = 7, 14
    assert gemms(None) == 2 * forward + backward
    assert gemms(jax.checkpoint_policies.save_only_these_names("flex_gemm")) == forward + backward


def gated_layers(use):
    """A first layer whose `Gated` goes to `use`, and the same in plain layers."""

    def ours(p, x, stream):
        hidden, stream = fold.norm_linear(stream, p["mlp"], fold.SwiGLU(p["gate"], p["up"]))
        return [stream + x, *use(hidden, lambda gated: gated.value, p["down"].kernel)]

    def theirs(p, x, stream):
        y = model.norm(stream, p["mlp"], x.dtype)
        hidden = jax.nn.silu(model.linear(y, p["gate"])) * model.linear(y, p["up"])
        return [stream + x, *use(hidden, lambda hidden: hidden, p["down"].kernel)]

    return ours, theirs


def carried(hidden, value, w):
    return [jax.lax.scan(lambda h, _: (h, h @ w), hidden, length=2)[1].sum(0)]


def averaged(hidden, value, w):
    return [jax.vmap(lambda hidden: jax.lax.pmean(hidden, "i") @ w, axis_name="i")(hidden)]


@pytest.mark.parametrize(
    "use",
    [
        lambda hidden, value, w: [hidden @ w, jnp.sin(hidden @ w)],
        lambda hidden, value, w: [jnp.sin(value(hidden)) @ w, hidden @ w],
        carried,
        averaged,
    ],
    ids=["twice", "also as a value", "as a carry", "after a collective"],
)
def test_every_use_of_a_gated_result(problem, use):
    (parameters, activations, cotangents), (ours, theirs) = problem[0], gated_layers(use)
    parameters = {name: parameters[name] for name in ("mlp", "gate", "up", "down")}
    drawn = parameters, activations, cotangents[: len(jax.eval_shape(theirs, parameters, *activations))]
    model.assert_close(model.with_gradients(ours)(*drawn), model.exact(drawn, theirs))


def test_the_gradient_of_a_gated_and_its_export(problem):
    p, (_, stream), _ = problem[0]
    first = jax.jit(lambda stream: fold.norm_linear(stream, p["mlp"], fold.SwiGLU(p["gate"], p["up"]))[0])
    exported = jax.export.deserialize(jax.export.export(first)(stream).serialize())
    hidden = exported.call(stream)
    model.assert_close(hidden.value, first(stream).value)
    gradient = jax.grad(lambda hidden: (hidden @ p["down"].kernel).sum())(hidden)
    model.assert_close(gradient.value, np.broadcast_to(p["down"].kernel.sum(1), hidden.value.shape))


def test_a_pullback_transposes_to_the_derivative(problem):
    p, (x, stream), _ = problem[0]

    @jax.jit
    def derivatives(x):
        results, pullback = jax.vjp(lambda p: folded(p, x, stream), p)
        (transposed,) = jax.linear_transpose(pullback, results)((p,))
        return transposed, jax.jvp(lambda p: model.unfused(p, x, stream), (p,), (p,))[1]

    model.assert_close(*derivatives(x), 1e-4)


def test_the_gradient_of_a_vmap_takes_no_more_memory_than_that_of_the_batch():
    def chain(w, x):
        hidden, stream = fold.linear_norm_linear(x, w, x, w[0], fold.SwiGLU(w, w), fold=True)
        return (hidden @ w + stream).sum()

    def scratch(loss):
        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((128, 128), (512, 128)))
        return jax.jit(jax.grad(loss)).lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert scratch(lambda w, x: jax.vmap(chain, (None, 0))(w, x).sum()) <= 1.1 * scratch(chain)


@pytest.mark.parametrize(
    "projection",
    [
        lambda w: fold.Fused(w, lambda z: (z * 1e-5) ** 2),
        lambda w: fold.HeadNorm(w, jnp.arange(4.0)),
        lambda w: fold.SwiGLU(-w, jnp.ones_like(w)),
    ],
    ids=["Fused", "HeadNorm", "SwiGLU"],
)
def test_a_product_beyond_float16_has_the_gradient_of_the_reference(projection):
    def loss(w, backend):
        result, _ = fold.norm_linear(jnp.ones((2, 8), w.dtype), jnp.ones(8), projection(w), backend=backend)
        return 1000 * getattr(result, "value", result).astype(jnp.float32).sum()

    w = jnp.full((8, 8), 16000, jnp.float16)  # each product is 128,000
    got, wanted = (jax.grad(loss)(w, backend) for backend in ("auto", "reference"))
    assert np.isfinite(wanted).all()
    np.testing.assert_allclose(got, wanted, rtol=2**-9)


def test_an_epilogue_is_traced_afresh_with_its_derivative():
    @partial(jax.custom_jvp, nondiff_argnums=(1,))
    def with_slope(z, slope):
        return z

    with_slope.defjvp(lambda slope, primals, tangents: (primals[0], slope * tangents[0]))

    def epilogue(z):
        return with_slope(z, slope) + bias

    def loss(w):
        return fold.norm_linear(jnp.ones((1, 8)), jnp.ones(8), fold.Fused(w, epilogue), eps=0)[0][0, 0]

    for slope in (1.0, 2.0, 3.0):
        bias = jnp.full(8, slope)
        value, gradient = jax.value_and_grad(loss)(jnp.ones((8, 8)))
        assert (value, gradient[0, 0]) == (8 + slope, slope)


@pytest.mark.parametrize("used", [0, 3], ids=["one projection", "the stream"])
def test_unused_results(problem, used):
    def gradients(layer):
        return jax.jit(jax.grad(lambda p: jnp.sin(layer(p, *problem[0][1])[used]).sum()))(problem[0][0])

    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-4), gradients(folded), gradients(model.unfused))


def test_second_derivatives(problem):
    parameters, (x, stream), _ = problem[0]

    def curvature(layer):
        slope = jax.grad(lambda p, stream: sum(jnp.sin(r).sum() for r in layer(p, x, stream)), 1)
        return jax.jit(jax.grad(lambda p: jnp.square(slope(p, stream)).sum()))(parameters)

    model.assert_close(curvature(folded), curvature(model.unfused), 1e-4)


def test_hessian(problem):
    p, (x, stream), _ = problem[0]

    def hessian(layer):
        def loss(gain):
            return sum(jnp.sin(result).sum() for result in layer(p | {"mlp": gain}, x, stream))

        return jax.jit(jax.hessian(loss))(p["mlp"])

    model.assert_close(hessian(folded), hessian(model.unfused), 1e-4)


def test_a_quantised_result_and_a_captured_index(problem):
    p, (x, stream), _ = problem[0]
    spec = jaxnorm.Fp8(32, keep_unquantized=True)

    def ours(w, order):
        def epilogue(z):
            return epilogues.quantize(z * order, spec, dtype=jnp.float32)

        return fold.norm_linear(stream, p["mlp"], {"q": fold.Fused(w, epilogue)})[0]["q"].dequantize().sum()

    def theirs(w, order):
        return (model.norm(stream, p["mlp"], x.dtype) @ w * order).sum()

    model.assert_close(*(jax.grad(jax.jit(f))(p["q"].kernel, np.arange(32)) for f in (ours, theirs)))


@pytest.mark.parametrize("function", [folded, model.folded], ids=["folded", "separate"])
def test_the_matmul_precision_of_the_call_reaches_the_gradient(problem, function):
    @jax.jit
    def precise(p, x, stream):
        with jax.default_matmul_precision("highest"):
            q, k, v, stream = function(p, x, stream)
            hidden, stream = fold.norm_linear(stream, p["mlp"], fold.SwiGLU(p["gate"], p["up"]))
            return [q, k, v, hidden @ p["down"].kernel]

    text = model.with_gradients(precise).lower(*problem[0]).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {True}


def test_a_first_layer_starts_a_scan_whose_body_folds(problem):
    p, (_, stream), _ = problem[0]

    def loss(stream, **options):
        def step(carry, _):
            return fold.linear_norm_linear(carry[0], p["down"], carry[1], p["mlp"], mlp, **options), None

        mlp = fold.SwiGLU(p["gate"], p["up"])
        return jnp.sin(jax.lax.scan(step, fold.norm_linear(stream, p["mlp"], mlp), length=2)[0][1]).sum()

    model.assert_close(*(jax.grad(loss)(stream, fold=choice) for choice in (True, False)))


def test_an_epilogue_may_have_collectives_and_side_effects(problem):
    (p, (x, _), _), seen = problem[0], []

    def layer(x):
        def epilogue(z):
            jax.debug.callback(seen.append, z[0, 0])
            return z - jax.lax.pmean(z, "i")

        return fold.norm_linear(x, p["mlp"], fold.Fused(p["q"], epilogue))[0]

    z = model.linear(model.norm(x, p["mlp"], x.dtype), p["q"])
    model.assert_close(jax.block_until_ready(jax.jit(jax.vmap(layer, axis_name="i"))(x)), z - z.mean(0))
    jax.effects_barrier()
    assert len(seen) == len(x)
