"""`shard_map`, whole and partial, and `pmap`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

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

N = 24


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", ["ab", "a"])
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_shard_map(kind, manual, check_vma):
    mesh, arrays, rows = make_mesh(kind), normal((4, 8, N), (4, 8, N), (N,), (N,)), P(*manual)
    mapped = jax.shard_map(
        jaxnorm.fused_add_layer_norm,
        mesh=mesh,
        in_specs=(rows, rows, P(), P()),
        out_specs=rows,
        axis_names=set(manual),
        check_vma=check_vma,
    )
    run = Run(with_gradients(mapped), *placed(mesh, arrays, [P("a", "b")] * 2 + [P()] * 2))
    assert_close(run.results, on_reference(with_gradients(jaxnorm.fused_add_layer_norm), *arrays))
    assert run.work == (16, 2 * 32)
    assert run.traffic["all-reduce"] <= 2 * 2 * N
    # JAX 0.10 gathers the Explicit axes of a partial shard_map, whatever is inside it.
    if jax.__version_info__ >= (0, 11) or (kind, manual) != ("explicit", "a"):
        assert set(run.traffic) == {"all-reduce"}


def test_a_gradient_taken_inside_shard_map_is_summed_once():
    mesh, arrays = make_mesh("explicit"), normal((16, N), (N,))
    gradient = jax.grad(lambda x, weight: jnp.sin(jaxnorm.rms_norm(x, weight)).sum(), argnums=1)
    specs = (P(("a", "b")), P())
    run = Run(jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=P()), *placed(mesh, arrays, specs))
    assert_close(run.results, on_reference(gradient, *arrays))
    assert run.traffic == {"all-reduce": N}


@pytest.mark.parametrize("check_vma", [True, False])
def test_only_the_weight_varies(check_vma):
    def norm(x, weight):
        return jax.vmap(jaxnorm.rms_norm, (None, 0))(x, weight)

    mesh, arrays, specs = make_mesh("explicit"), normal((3, N), (8, N)), (P(), P("b"))
    mapped = jax.shard_map(norm, mesh=mesh, in_specs=specs, out_specs=P("b"), check_vma=check_vma)
    run = Run(with_gradients(mapped), *placed(mesh, arrays, specs))
    assert_close(run.results, on_reference(with_gradients(norm), *arrays))


@pytest.mark.parametrize("manual", ["ab", "a"])
def test_a_scan_carry_keeps_its_varying_axes(manual):
    def layers(x, weights):
        def layer(carry, weight):
            return jaxnorm.fused_add_rms_norm(*carry, weight), None

        return lax.scan(jax.checkpoint(layer), (x, x), weights)[0]

    mesh, arrays, rows = make_mesh("auto"), normal((4, 8, N), (3, N)), P(*manual)
    mapped = jax.shard_map(layers, mesh=mesh, in_specs=(rows, P()), out_specs=rows, axis_names=set(manual))
    run = Run(with_gradients(mapped), *placed(mesh, arrays, [P("a", "b"), P()]))
    assert_close(run.results, on_reference(with_gradients(layers), *arrays))
    assert run.work.rows == 3 * 3 * 32
    assert set(run.traffic) == {"all-reduce"}


@pytest.mark.parametrize("check_vma", [True, False])
def test_one_shape_inside_and_outside_shard_map(check_vma):
    """JAX reuses the lowering of equal calls, and these two differ only in how far XLA may split them."""
    mesh, arrays, specs = make_mesh("auto"), normal((64, N), (8, N), (N,)), (P(("a", "b")), P())
    inner = jax.shard_map(
        jaxnorm.rms_norm, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma
    )

    def both(large, small, weight):
        return inner(large, weight), jaxnorm.rms_norm(small, weight)

    run = Run(both, *placed(mesh, arrays, [specs[0], *specs]))
    assert_close(run.results, tuple(on_reference(jaxnorm.rms_norm, x, arrays[2]) for x in arrays[:2]))
    assert (run.work, run.traffic) == ((16, 72), {})


def test_eager_shard_map():
    mesh, arrays, specs = make_mesh("explicit"), normal((16, N), (N,)), (P(("a", "b")), P())
    mapped = jax.shard_map(jaxnorm.rms_norm, mesh=mesh, in_specs=specs, out_specs=specs[0])
    results = with_gradients(mapped)(*placed(mesh, arrays, specs))
    assert_close(results, on_reference(with_gradients(jaxnorm.rms_norm), *arrays))


def test_pmap():
    def step(x, weight):
        gradient = jax.grad(lambda weight: jnp.sin(jaxnorm.layer_norm(x, weight)).sum())(weight)
        return lax.psum(gradient, "devices")

    arrays = normal((8, 3, N), (N,))
    results = jax.pmap(step, "devices", in_axes=(0, None), devices=jax.devices("cpu"))(*arrays)
    assert_close(results, on_reference(jax.vmap(step, (0, None), axis_name="devices"), *arrays))
    assert opaque.take_work() == (16, 2 * 24)
