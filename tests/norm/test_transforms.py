"""Every JAX transform reaches the kernel, once, and gives what it gives on the reference."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxnorm
from tests.support import opaque
from tests.support.meshes import (
    MESH_KINDS,
    Run,
    assert_close,
    make_mesh,
    normal,
    on_reference,
    placed,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("kernels")

N = 12


def checked_run(function, *shapes):
    arrays = normal(*shapes)
    run = Run(function, *arrays)
    assert_close(run.results, on_reference(function, *arrays))
    return run


def loss(x, weight):
    return jnp.sin(jaxnorm.layer_norm(x, weight)).sum()


@pytest.mark.parametrize("in_axes", [a for a in itertools.product([1, None], repeat=4) if any(a)], ids=str)
def test_vmap_over_any_arguments_is_one_launch_a_pass(in_axes):
    shapes = [(3, N), (3, N), (N,), (N,)]
    shapes = [s if axis is None else (s[0], 5, *s[1:]) for s, axis in zip(shapes, in_axes, strict=True)]
    norm = jaxnorm.fused_add_layer_norm

    def both_orders(*arrays):
        outside = with_gradients(jax.vmap(norm, in_axes))
        return outside(*arrays), jax.vmap(with_gradients(norm), in_axes)(*arrays)

    assert checked_run(both_orders, *shapes).work.launches <= 4


@pytest.mark.parametrize("inner", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("outer", [(0, None), (None, 0)], ids=str)
def test_nested_vmap_with_per_head_weights(outer, inner):
    shapes = [
        (*[2] * (o is not None), *[5] * (i is not None), *shape)
        for shape, o, i in zip([(3, 4, N), (4, N)], outer, inner, strict=True)
    ]
    mapped = jax.vmap(jax.vmap(with_gradients(jaxnorm.rms_norm), inner), outer)
    assert checked_run(mapped, *shapes).work == (2, 2 * 2 * 5 * 12)


def test_vmap_over_an_axis_of_one_and_of_none():
    for size in (0, 1):
        checked_run(jax.vmap(with_gradients(jaxnorm.layer_norm), (0, None, None)), (size, 3, N), (N,), (N,))


def test_the_gradient_of_a_vmap_sums_a_shared_weight_in_the_kernel():
    """As in Equinox, which maps a layer over single tokens. A dw for each would be an activation's size."""
    per_token = jax.vmap(jax.vmap(jax.jit(jaxnorm.layer_norm), (0, None, None)), (0, None, None))
    run = checked_run(with_gradients(per_token), (5, 7, N), (N,), (N,))
    (results,) = re.findall(r"= (\(.*\)) custom-call.*opaque_backward", run.text)
    assert re.findall(r"f32\[(.*?)\]", results)[:3] == [f"35,{N}", f"1,{N}", f"1,{N}"]


def test_each_example_gets_its_own_weight_gradient():
    gradient = jax.grad(lambda weight, x: jaxnorm.rms_norm(x, weight).sum())
    run = Run(jax.vmap(gradient, (None, 0)), np.ones(2, np.float32), np.float32([[3, 4], [4, 3]]))
    np.testing.assert_allclose(run.results, [[0.8485, 1.1314], [1.1314, 0.8485]], atol=1e-4)
    assert run.work == (2, 4)


def test_each_example_gets_its_own_bias_gradient_beside_a_frozen_weight():
    gradient = jax.grad(lambda bias, x, weight: jnp.sin(jaxnorm.layer_norm(x, weight, bias)).sum())
    assert checked_run(jax.vmap(gradient, (None, 0, None)), (N,), (5, 3, N), (N,)).work == (2, 30)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("weight", [(N,), (4, N)], ids=["shared", "mapped"])
def test_vmap_of_grad_over_a_sharded_axis(kind, weight):
    mesh, arrays, is_mapped = make_mesh(kind), normal((4, 8, N), weight), len(weight) == 2
    mapped = jax.vmap(with_gradients(jaxnorm.rms_norm), (0, 0 if is_mapped else None))
    expected = on_reference(mapped, *arrays)
    with jax.set_mesh(mesh):
        run = Run(mapped, *placed(mesh, arrays, [P("a", "b"), P("a") if is_mapped else P()]))
    assert_close(run.results, expected)
    assert (run.work, run.traffic) == ((16, 2 * 32), {"all-reduce": 2 * N})


def test_vmap_with_an_spmd_axis_name():
    mesh, arrays = make_mesh("auto"), normal((4, 8, N), (N,))
    mapped = with_gradients(jax.vmap(jaxnorm.rms_norm, (0, None), spmd_axis_name="a"))
    run = Run(mapped, *placed(mesh, arrays, [P("a", "b"), P()]))
    assert_close(run.results, on_reference(mapped, *arrays))
    assert run.work == (16, 2 * 32)


def test_scan():
    def layers(x, weights):
        return lax.scan(lambda c, weight: (jaxnorm.fused_add_rms_norm(*c, weight), c[0]), (x, x), weights)

    assert checked_run(with_gradients(layers), (3, N), (4, N)).work == (2 * 4, 2 * 4 * 3)


def test_scan_with_a_constant_input_or_weight():
    def layers(x, weight):
        def layer(carry, _):
            return jaxnorm.rms_norm(carry, weight) + jaxnorm.layer_norm(x, carry), None

        return lax.scan(layer, x, length=3)[0]

    checked_run(with_gradients(layers), (3, N), (N,))


@pytest.mark.parametrize("mapped", [False, True])
def test_cond(mapped):
    def either(x, weight):
        return lax.cond(x[0, 0] > 0, jaxnorm.rms_norm, jaxnorm.layer_norm, x, weight)

    function, shape = (jax.vmap(either, (0, None)), (6, 3, N)) if mapped else (either, (3, N))
    assert checked_run(with_gradients(function), shape, (N,)).work.launches == (4 if mapped else 2)


def test_while_loop():
    def repeated(x, weight):
        return lax.fori_loop(0, (x[0, 0] > -9) * 3, lambda _, x: jaxnorm.rms_norm(x, weight), x)

    assert checked_run(repeated, (3, N), (N,)).work.launches == 3


@pytest.mark.parametrize(
    ("policy", "forward_passes"),
    [
        (None, 2),
        (jax.checkpoint_policies.dots_saveable, 2),
        (jax.checkpoint_policies.save_only_these_names("normalised"), 2),
        (jax.checkpoint_policies.everything_saveable, 1),
    ],
)
def test_checkpoint_policies(policy, forward_passes):
    def block(x, weight, matrix):
        y, stream = jaxnorm.fused_add_rms_norm(jnp.tanh(x), x, weight)
        return checkpoint_name(y, "normalised") @ matrix + stream

    step, shapes = with_gradients(jax.checkpoint(block, policy=policy)), [(3, N), (N,), (N, N)]
    operations = [call.operation for call in jaxnorm.explain(step, *normal(*shapes))]
    assert operations == ["fused_add_rms_norm"] * forward_passes + ["fused_add_rms_norm_backward"]
    assert (
        2 <= checked_run(step, *shapes).work.launches <= len(operations)
    )  # XLA's CPU compiler may merge two


@pytest.mark.parametrize("norm", [jaxnorm.fused_add_rms_norm, jaxnorm.fused_add_layer_norm])
def test_grad_of_grad(norm):
    def energy(*arrays):
        y, stream = norm(*arrays, x_scale=0.5)
        return (jnp.sin(y) * stream).sum()

    def penalty(*arrays):
        return sum(jnp.sin(g).sum() for g in jax.grad(energy, (0, 1, 2, 3))(*arrays))

    assert checked_run(jax.grad(penalty, (0, 1, 2, 3)), (3, N), (3, N), (N,), (N,)).work.launches >= 2


@pytest.mark.parametrize(
    "derivative",
    [
        pytest.param(jax.hessian(loss, (0, 1)), id="hessian"),
        pytest.param(jax.jacrev(jax.jacrev(loss, 1)), id="reverse over reverse"),
        pytest.param(jax.jacrev(jaxnorm.rms_norm, (0, 1)), id="jacobian"),
        pytest.param(lambda *a: jax.jvp(jax.grad(loss, (0, 1)), a, a), id="hessian-vector product"),
        pytest.param(jax.jacfwd(jax.jacfwd(loss, 1)), id="forward over forward"),
        pytest.param(jax.jacrev(jax.jacfwd(loss, 1)), id="reverse over forward"),
        pytest.param(jax.hessian(jax.checkpoint(loss)), id="hessian of a checkpoint"),
    ],
)
def test_higher_derivatives(derivative):
    assert checked_run(derivative, (2, N), (N,)).work.launches > 0


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_grad_of_grad_on_a_mesh(kind):
    mesh, arrays = make_mesh(kind), normal((4, 8, N), (N,))
    second = with_gradients(jax.grad(loss, (0, 1)))
    expected = on_reference(second, *arrays)
    with jax.set_mesh(mesh):
        run = Run(second, *placed(mesh, arrays, [P("a", "b"), P()]))
    assert_close(run.results, expected)
    assert set(run.traffic) == {"all-reduce"}


def test_a_pullback_can_be_transposed():
    def push_forward(x, weight):
        y, pullback = jax.vjp(jaxnorm.layer_norm, x, weight)
        return jax.linear_transpose(pullback, y)((jnp.cos(x), jnp.cos(weight)))

    checked_run(push_forward, (3, N), (N,))


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager_calls(disable_jit):
    arrays, function = normal((5, 3, N), (N,)), jax.vmap(with_gradients(jaxnorm.rms_norm), (0, None))
    with jax.disable_jit(disable_jit):
        results = function(*arrays)
    assert_close(results, on_reference(function, *arrays))
    assert opaque.take_work() == (2, 30)


def test_strict_promotion_and_leak_checks():
    x, weight = normal((3, N), (N,))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.checking_leaks():
        y, (dx, dw) = jax.jit(with_gradients(jaxnorm.layer_norm))(x.astype(jnp.bfloat16), weight)
    assert (y.dtype, dx.dtype, dw.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)


def test_forward_mode_works_eagerly():
    check_grads(jaxnorm.layer_norm, normal((3, N), (N,)), order=1, modes=["fwd"])


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_forward_mode_on_a_mesh(kind):
    def tangent(*arrays):
        return jax.jvp(jaxnorm.rms_norm, arrays, jax.tree.map(jnp.cos, arrays))

    mesh, arrays = make_mesh(kind), normal((4, 8, N), (N,))
    assert_close(
        Run(tangent, *placed(mesh, arrays, [P("a", "b"), P()])).results, on_reference(tangent, *arrays)
    )


@pytest.mark.parametrize("norm", [jaxnorm.fused_add_rms_norm, jaxnorm.fused_add_layer_norm])
def test_a_sum_beyond_float16_has_the_gradient_of_the_reference(norm):
    def loss(x, backend):
        return (norm(x, x, backend=backend)[0] * jnp.arange(8) * 100).sum(dtype=jnp.float32)

    x = jnp.ones((1, 8), jnp.float16).at[0, 0].set(40000)
    got, wanted = (jax.grad(loss)(x, backend) for backend in ("opaque", "reference"))
    assert np.isfinite(wanted).all() and wanted.any()
    np.testing.assert_allclose(got, wanted, rtol=2**-9, atol=1e-6)


def test_forward_over_reverse_of_a_norm_that_only_the_outer_derivative_reaches():
    def loss(kernel, x):
        return jnp.sin(jaxnorm.rms_norm(x) @ kernel).sum()

    assert checked_run(jax.jacfwd(jax.grad(loss), 1), (N, 2), (3, N)).work.launches > 0


@pytest.mark.parametrize("eps", [1e-6, np.float32(1e-5)])
def test_an_eps_in_the_place_of_a_parameter_is_refused(eps):
    x = np.ones((2, 8), np.float32)
    for call in (
        lambda: jaxnorm.rms_norm(x, eps),
        lambda: jaxnorm.layer_norm(x, x[0], eps),
        lambda: jaxnorm.fused_add_rms_norm(x, x, eps),
        lambda: jaxnorm.rms_norm_add(x, x, eps),
        lambda: jaxnorm.epilogues.head_rms_norm(jnp.asarray(x), 8, eps),
    ):
        with pytest.raises(TypeError, match=r"got the number.*Pass eps="):
            call()
    np.testing.assert_allclose(jaxnorm.rms_norm(x, jnp.asarray(eps)), x * eps, rtol=1e-5)
