"""The forms under JAX's transforms and on meshes. The kernel is asked for by name, so none falls back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.support.meshes import Run, assert_close, make_mesh, normal, on_reference, placed, with_gradients

pytestmark = pytest.mark.usefixtures("kernel")

ROTARY = [(4, 8, 2, 16), (16,), (8, 1, 8), (8, 1, 8)]
SANDWICH = [(4, 8, 16), (4, 8, 16), (16,), (16,)]


@pytest.fixture
def kernel(emulated):
    with jaxnorm.use_backend("cuda"):
        yield


def agrees(function, *arguments):
    assert_close(Run(function, *arguments).results, on_reference(function, *arguments))


def total(form):
    return lambda *arrays: sum(jnp.sin(result).sum() for result in jax.tree.leaves(form(*arrays)))


@pytest.mark.parametrize("in_axes", [(1, None, 0, 0), (None, 0, None, None)], ids=str)
def test_vmap_inside_and_outside_a_gradient(in_axes):
    shapes = [s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip(ROTARY, in_axes, strict=True)]
    form = functools.partial(jaxnorm.rotary_rms_norm, interleaved=in_axes[0] is None)
    both = with_gradients(jax.vmap(form, in_axes)), jax.vmap(with_gradients(form), in_axes)
    agrees(lambda *arrays: [function(*arrays) for function in both], *normal(*shapes))


def test_second_derivatives_and_jacobians():
    loss = total(jaxnorm.gated_rms_norm)

    def derivatives(x, gate, weight):
        twice = jax.grad(lambda x: jax.grad(loss, 2)(x, gate, weight).sum())(x)
        return (
            twice,
            jax.hessian(loss, 2)(x, gate, weight),
            jax.jacrev(jaxnorm.gated_rms_norm, (1, 2))(x, gate, weight),
        )

    agrees(derivatives, *normal((3, 4), (3, 4), (4,)))


def test_scan_of_checkpoint():
    def layers(x, weights):
        layer = jax.checkpoint(lambda carry, w: (jaxnorm.sandwich_rms_norm(*carry, w, w), None))
        return jax.lax.scan(layer, (x, x), weights)[0]

    agrees(with_gradients(layers), *normal((5, 8), (3, 8)))


def test_an_activation_is_read_anew_and_its_arrays_get_gradients():
    x, gate = normal((3, 8), (3, 8))

    def activation(gate):
        return gate * slope

    for slope in (jnp.float32(1), jnp.float32(2)):
        y = jaxnorm.gated_rms_norm(x, gate, activation=activation)
        assert_close(y, on_reference(jaxnorm.rms_norm, x) * gate * slope)

    def swish(beta, slopes):
        return jaxnorm.gated_rms_norm(x, gate, activation=lambda g: slopes * g * jax.nn.sigmoid(beta * g))

    agrees(with_gradients(swish), *normal((), (8,)))


def test_an_activation_keeps_its_own_derivative():
    x, gate = normal((3, 8), (3, 8))
    straight_through = jax.custom_jvp(lambda g: jnp.floor(g))
    straight_through.defjvps(lambda tangent, *_: tangent)
    plain, custom = (
        jax.grad(lambda g, f=f: jaxnorm.gated_rms_norm(x, g, activation=f).sum())(gate)
        for f in (jnp.floor, straight_through)
    )
    np.testing.assert_array_equal(plain, 0)
    assert_close(custom, on_reference(jaxnorm.rms_norm, x))


def test_a_gradient_that_only_passes_through_needs_no_kernel():
    x, residual = normal((3, 8), (3, 8))
    gradient = jax.grad(lambda residual: jaxnorm.rms_norm_add(x, residual).sum())
    np.testing.assert_array_equal(gradient(residual), 1)
    assert not any("backward" in call.operation for call in jaxnorm.explain(gradient, residual))


def test_zero_rows():
    agrees(with_gradients(jaxnorm.sandwich_rms_norm), *normal((2, 0, 8), (2, 0, 8), (8,), (8,)))


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_sharded_rows_add_only_the_weights_all_reduce(kind):
    arrays, mesh = normal(*SANDWICH), make_mesh(kind)
    step = with_gradients(jaxnorm.sandwich_rms_norm)
    with jax.set_mesh(mesh):
        run = Run(step, *placed(mesh, arrays, [P("a", "b"), P("a", "b"), P(), P()]))
    assert_close(run.results, on_reference(step, *arrays))
    assert set(run.traffic) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_tables_follow_a_sharded_sequence_and_scales_are_laid_out(kind):
    def step(*arrays):
        quantized = jaxnorm.rotary_rms_norm(*arrays, quantize=jaxnorm.Fp8(32, "pow2", "column"))
        return quantized.scales, with_gradients(jaxnorm.rotary_rms_norm)(*arrays)

    arrays, mesh = normal((2, 8, 2, 32), (32,), (8, 1, 8), (8, 1, 8)), make_mesh(kind)
    with jax.set_mesh(mesh):
        run = Run(step, *placed(mesh, arrays, [P(None, "b", "a"), P("b"), P(), P()]))
    assert_close(run.results, on_reference(step, *arrays))


def test_a_sharded_last_axis_takes_the_reference():
    arrays, mesh = normal(*ROTARY), make_mesh("explicit")
    step = with_gradients(functools.partial(jaxnorm.rotary_rms_norm, backend="auto"))
    with jax.set_mesh(mesh):
        sharded = placed(mesh, arrays, [P("a", None, None, "b"), P(), P(), P()])
        assert all("last axis is sharded" in call.reason for call in jaxnorm.explain(step, *sharded))
        run = Run(step, *sharded)
    assert_close(run.results, on_reference(with_gradients(jaxnorm.rotary_rms_norm), *arrays))


def test_shard_map():
    rows = P("a", "b")
    mapped = jax.shard_map(
        jaxnorm.sandwich_rms_norm,
        mesh=make_mesh("auto"),
        in_specs=(rows, rows, P(), P()),
        out_specs=(rows, rows),
    )
    arrays = normal(*SANDWICH)
    expected = on_reference(with_gradients(jaxnorm.sandwich_rms_norm), *arrays)
    assert_close(Run(with_gradients(mapped), *arrays).results, expected)


def test_export_with_symbolic_rows():
    step, (batch, length) = with_gradients(jaxnorm.rotary_rms_norm), jax.export.symbolic_shape("b, s")
    shapes = [(batch, length, 2, 16), (16,), (length, 1, 8), (length, 1, 8)]
    exported = jax.export.export(jax.jit(step))(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
    arrays = normal(*ROTARY)
    assert_close(exported.call(*arrays), on_reference(step, *arrays))


def test_strict_promotion():
    x, weight, cos, sin = normal(*ROTARY)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jaxnorm.rotary_rms_norm(x.astype(jnp.bfloat16), weight, cos, sin).dtype == jnp.bfloat16
        assert jaxnorm.rms_norm_add(x.astype(jnp.bfloat16), x, weight).dtype == np.float32
