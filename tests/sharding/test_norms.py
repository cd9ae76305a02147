"""Under `jax.jit`, each device runs the kernel on its own rows, and only parameter gradients travel."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.errors import Unsupported
from jaxnorm.ops.norm.rows import arrange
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
every_mesh = pytest.mark.parametrize("kind", MESH_KINDS)

N = 24


def sharded_run(function, mesh, shapes, specs):
    """Runs with gradients, and checks every value."""
    arrays, both = normal(*shapes), with_gradients(function)
    run = Run(both, *placed(mesh, arrays, specs))
    assert_close(run.results, on_reference(both, *arrays))
    return run


@every_mesh
@pytest.mark.parametrize(
    ("shape", "spec", "mesh_axes"),
    [
        ((16, N), P(("a", "b")), 2),
        ((8, 6, N), P(("a", "b")), 2),
        ((2, 12, N), P("a", "b"), 2),
        ((3, 16, N), P(None, ("a", "b")), 2),
        ((4, 6, 5, N), P("b", "a"), 2),
        ((4, 5, N), P("b"), 1),
        ((4, 8, N), P(), 0),
    ],
    ids=str,
)
def test_rows_stay_on_their_device(kind, shape, spec, mesh_axes):
    mesh = make_mesh(kind)
    run = sharded_run(jaxnorm.rms_norm, mesh, [shape, (N,)], [spec, P()])
    sharding = NamedSharding(mesh, spec)
    assert run.work == (2 * 8, 2 * 8 * math.prod(sharding.shard_shape(shape)[:-1]))
    assert set(run.traffic) <= {"all-reduce"}
    assert N * min(mesh_axes, 1) <= run.traffic.get("all-reduce", 0) <= N * mesh_axes
    y, (dx, dw) = run.results
    assert all(a.sharding.is_equivalent_to(sharding, len(shape)) for a in (y, dx))
    assert dw.sharding.is_fully_replicated


@every_mesh
def test_a_fused_layer_norm_reduces_both_parameters(kind):
    def norm(x, x2, residual, weight, bias):
        return jaxnorm.fused_add_layer_norm(x, residual, weight, bias, x2=x2, x_scale=0.5, out_scale=3.0)

    run = sharded_run(norm, make_mesh(kind), [(4, 8, N)] * 3 + [(N,)] * 2, [P("a", "b")] * 3 + [P()] * 2)
    assert run.work == (16, 2 * 32)
    assert set(run.traffic) == {"all-reduce"} and run.traffic["all-reduce"] <= 2 * 2 * N


@every_mesh
@pytest.mark.parametrize(
    ("shape", "spec", "weight", "weight_spec", "bias", "bias_spec", "reduced"),
    [
        pytest.param((4, 6, 4, N), P("a", None, "b"), (4, N), P("b"), (4, N), P("b"), 2 * N, id="heads"),
        pytest.param((4, 8, 3, N), P("a", "b"), (3, N), P(), (N,), P(), 2 * 4 * N, id="heads, shared bias"),
        pytest.param((4, 8, N), P("a", "b"), (4, 1, N), P("a"), (4, 1, N), P("a"), 4 * N, id="samples"),
        pytest.param((8, 5, N), P(("a", "b")), (N,), P(), (8, 1, N), P(("a", "b")), 2 * N, id="sample bias"),
        pytest.param((4, 8, N), P("a", "b"), (4, 8, N), P("a", "b"), (8, 1), P("b"), 2, id="every row"),
    ],
)
def test_parameters_may_vary_over_rows(kind, shape, spec, weight, weight_spec, bias, bias_spec, reduced):
    specs = [spec, weight_spec, bias_spec]
    run = sharded_run(jaxnorm.layer_norm, make_mesh(kind), [shape, weight, bias], specs)
    assert run.work == (16, 2 * math.prod(shape[:-1]))
    assert set(run.traffic) == {"all-reduce"} and run.traffic["all-reduce"] <= reduced


@every_mesh
def test_several_normalised_axes(kind):
    def norm(x, weight):
        return jaxnorm.layer_norm(x, weight, axis=(-2, -1))

    run = sharded_run(norm, make_mesh(kind), [(2, 8, 3, N), (3, N)], [P("a", "b"), P()])
    assert run.work == (16, 2 * 16)
    assert set(run.traffic) == {"all-reduce"}


@every_mesh
def test_an_fsdp_weight_is_gathered_and_nothing_else(kind):
    mesh, specs = make_mesh(kind), [P(("a", "b")), P(("a", "b"))]
    arrays, both = normal((8, 8, N), (N,)), with_gradients(jaxnorm.rms_norm)
    x, weight = placed(mesh, arrays, specs)
    run = Run(both, x, weight, out_shardings=(x.sharding, (x.sharding, weight.sharding)))
    assert_close(run.results, on_reference(both, *arrays))
    assert run.work == (16, 2 * 64)
    assert run.traffic["all-gather"] <= 2 * N
    assert sum(run.traffic.values()) <= 4 * N  # a device's share of x is 8 * N


@pytest.mark.parametrize(
    "specs",
    [
        pytest.param([P("a", "b"), P("a"), P("a"), P(None, "a")], id="fsdp and sequence"),
        pytest.param([P("a"), P(), P(None, "b"), P("b")], id="tensor"),
    ],
)
def test_a_model_moves_no_more_activations_than_with_plain_jnp(specs):
    """Here the shardings reach the norms only by propagation."""

    def loss(x, weight, up, down):
        x += jnp.tanh(jaxnorm.rms_norm(x, weight) @ up / N) @ down
        return jnp.sin(jaxnorm.rms_norm(x, weight)).mean()

    arrays, gradient = normal((8, 16, N), (N,), (N, 2 * N), (2 * N, N)), jax.grad(loss, (1, 2, 3))
    sharded = placed(make_mesh("auto"), arrays, specs)
    run = Run(gradient, *sharded)
    with jaxnorm.use_backend("reference"):
        plain = Run(gradient, *sharded)
    assert_close(run.results, plain.results)
    assert run.work.launches == 4 * 8
    assert sum(run.traffic.values()) <= sum(plain.traffic.values()) + 2 * N


def test_in_shardings_place_host_arrays():
    mesh, arrays = make_mesh("auto"), normal((4, 8, N), (N,))
    shardings = (NamedSharding(mesh, P("a", "b")), NamedSharding(mesh, P()))
    run = Run(jaxnorm.rms_norm, *arrays, in_shardings=shardings)
    assert_close(run.results, on_reference(jaxnorm.rms_norm, *arrays))
    assert (run.work, run.traffic) == ((8, 32), {})


@every_mesh
@pytest.mark.parametrize("ambient_mesh", [False, True])
def test_eager_calls_are_partitioned(kind, ambient_mesh):
    mesh, arrays = make_mesh(kind), normal((4, 8, N), (4, 8, N), (N,))
    both = with_gradients(jaxnorm.fused_add_rms_norm)
    expected = on_reference(both, *arrays)
    x, residual = placed(mesh, arrays[:2], [P("a", "b")] * 2)
    with jax.set_mesh(mesh if ambient_mesh else None):
        results = both(x, residual, arrays[2])
    assert_close(results, expected)
    assert results[0][0].sharding.is_equivalent_to(x.sharding, 3)


def test_an_unsharded_input_follows_the_sharded_one():
    run = sharded_run(jaxnorm.fused_add_rms_norm, make_mesh("explicit"), [(4, 8, N)] * 2, [P(), P("a", "b")])
    assert run.work == (16, 2 * 32)


def test_a_host_array_meets_a_sharded_weight():
    (x, weight), both = normal((4, N), (N,)), with_gradients(jaxnorm.rms_norm)
    (sharded,) = placed(make_mesh("explicit"), [weight], [P("b")])
    expected = on_reference(both, x, weight)
    assert_close(jaxnorm.rms_norm(x, sharded), expected[0])
    assert_close(jax.jit(both)(x, sharded), expected)


def test_a_reduced_weight_gets_an_unreduced_gradient():
    mesh, arrays = make_mesh("explicit"), normal((8, 4, N), (N,))
    both = with_gradients(jaxnorm.rms_norm)
    with jax.set_mesh(mesh):
        y, (dx, dw) = jax.jit(both)(*placed(mesh, arrays, [P("a"), P(reduced={"a"})]))
        assert jax.typeof(dw).sharding.spec.unreduced == {"a"}
        dw = jax.reshard(dw, P())
    assert_close((y, (dx, dw)), on_reference(both, *arrays))


@pytest.mark.parametrize("kind", ["auto", "mixed"])
@pytest.mark.parametrize(
    ("shape", "spec", "kept"),
    [
        ((2, 16, N), P("a", "b"), np.s_[:, :-1]),
        ((2, 16, N), P("a", "b"), np.s_[:, :-2]),
        ((8, 4, N), P("b", "a"), np.s_[:-1]),
        ((8, 4, N), P("b", "a"), np.s_[:-2]),
        ((2, 8, 4, N), P("a", "b"), np.s_[:, :-3]),
    ],
    ids=str,
)
def test_the_padding_of_uneven_shards_stays_out_of_the_gradients(kind, shape, spec, kept):
    """The rows that the slice drops stay in each device's buffer."""
    mesh = make_mesh(kind)

    def norm(x, weight, bias):
        x = x[kept]
        if jax.typeof(x).sharding.mesh.are_all_axes_auto:
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return jaxnorm.layer_norm(x, weight, bias)

    assert sharded_run(norm, mesh, [shape, (N,), (N,)], [spec, P(), P()]).work.launches == 16


def test_a_sharded_hidden_axis_on_an_auto_mesh_is_normalised_whole():
    (x,) = placed(make_mesh("auto"), [np.float32([[1, 1, 3, 3]] * 4)], [P("b", "a")])
    np.testing.assert_allclose(jaxnorm.rms_norm(x), [[0.4472, 0.4472, 1.3416, 1.3416]] * 4, atol=1e-4)
    sharded_run(jaxnorm.layer_norm, make_mesh("auto"), [(8, N), (N,)], [P("a", "b"), P("b")])


@pytest.mark.parametrize(("kind", "backend"), [("explicit", "auto"), ("auto", "reference")])
def test_the_reference_moves_only_the_statistics_of_a_sharded_hidden_axis(automatic_kernels, kind, backend):
    (x,) = placed(make_mesh(kind), [np.float32([1, 1, 3, 3])], [P("a")])
    with jaxnorm.use_backend(backend):
        np.testing.assert_allclose(jaxnorm.rms_norm(x), [0.4472, 0.4472, 1.3416, 1.3416], atol=1e-4)
        run = sharded_run(jaxnorm.rms_norm, make_mesh(kind), [(8, N), (N,)], [P(None, "b"), P("b")])
    assert (run.work.launches, run.traffic) == (0, {"all-reduce": 2 * 8})


def test_a_kernel_asked_for_by_name_refuses_a_sharded_hidden_axis():
    (x,) = placed(make_mesh("explicit"), normal((8, N)), [P("a", "b")])
    with pytest.raises(jaxnorm.BackendError, match="normalised axis is sharded"):
        jaxnorm.rms_norm(x)


@every_mesh
def test_zero_rows_and_a_single_row(kind):
    assert sharded_run(jaxnorm.rms_norm, make_mesh(kind), [(4, 0, N), (N,)], [P("a"), P()]).work == (0, 0)
    assert sharded_run(jaxnorm.rms_norm, make_mesh(kind), [(N,), (N,)], [P(), P()]).work == (16, 16)


def test_a_mesh_need_not_include_the_first_device():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4:-1]), "a")
    assert sharded_run(jaxnorm.rms_norm, mesh, [(6, N), (N,)], [P("a"), P()]).work == (6, 12)


def test_slots_stay_a_small_share_of_the_rows_on_large_meshes():
    layout = arrange((512, 8192, N), 1, [(1, 1, N)], devices=512)
    assert math.prod(layout.parameter_axes) == 512 * 8192 // 16
    with pytest.raises(Unsupported, match="too many copies"):
        arrange((512, 1024, N), 1, [(1, 1, N)], devices=512)


@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.parametrize(
    "norm",
    [
        jaxnorm.fused_add_rms_norm,
        jaxnorm.fused_add_layer_norm,
        lambda x, gate, **options: jaxnorm.gated_rms_norm(x, gate, activation=jnp.sin, **options),
    ],
)
def test_a_numpy_array_joins_an_explicit_mesh_with_no_set_mesh_and_no_jit(norm, host):
    arrays = np.random.default_rng(0).normal(size=(2, 8, 16)).astype(np.float32)
    sharding = NamedSharding(make_mesh("explicit"), P("a"))
    mixed = [array if i == host else jax.device_put(array, sharding) for i, array in enumerate(arrays)]
    assert_close(jax.device_get(norm(*mixed, backend="reference")), norm(*arrays, backend="reference"))
