"""With "auto", a sharded model runs the kernels on each shard, and moves no more than in plain jax.numpy."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import epilogues
from tests.support import layers
from tests.support.meshes import MESH_KINDS, Run, make_mesh, normal, placed, with_gradients

pytestmark = pytest.mark.usefixtures("any_size_pays")

BATCH, LENGTH, WIDTH, HIDDEN = 8, 8, 32, 64
UP, DOWN = (HIDDEN, WIDTH), (WIDTH, HIDDEN)
# The (rows, N, K) of each GEMM kernel on one of 4 x 2 devices, and whether the norm keeps its kernel.
EXPECTED = {
    "data": ({(8, *UP), (8, *DOWN)}, True),
    "sequence": ({(8, *UP), (8, *DOWN)}, True),
    "fsdp": ({(8, *UP), (8, *DOWN)}, True),
    "tensor": ({(16, HIDDEN // 2, WIDTH)}, True),
    "fsdp and tensor": ({(16, HIDDEN // 2, WIDTH)}, True),
    "hidden axis": ({(16, HIDDEN // 2, WIDTH)}, False),
}


def compare(kind, name, length=None, scan=False, by_in_shardings=False):
    """Checks the values and the traffic. Returns what `explain` says."""
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"), axis_types=MESH_KINDS[kind])
    arrays = [array.astype(jnp.bfloat16) for array in normal(*layers.shapes(BATCH, LENGTH, WIDTH, HIDDEN))]
    shardings = layers.shardings(mesh, layers.SCHEMES[name])
    arguments = arrays if by_in_shardings else jax.device_put(arrays, shardings)
    options = {"in_shardings": shardings, "out_shardings": (None, tuple(shardings))}
    ours, plain = (layers.gradient(flag, mesh, layers.SCHEMES[name], length, scan) for flag in (True, False))
    with jax.set_mesh(None if by_in_shardings else mesh):
        run, wanted = (Run(function, *arguments, **options) for function in (ours, plain))
        calls = jaxnorm.explain(jax.jit(ours, **options), *arguments)
    for got, expected in zip(*map(jax.tree.leaves, (run.results, wanted.results)), strict=True):
        got, expected = np.float64(got), np.float64(expected)
        assert np.linalg.norm(got - expected) <= 2**-6 * np.linalg.norm(expected)
    assert sum(run.traffic.values()) <= sum(wanted.traffic.values()), (run.traffic, wanted.traffic)
    return calls


def assert_runs(name, launches, calls):
    gemms, norm_is_served = EXPECTED[name]
    assert {(launch.rows, launch.cols, launch.k) for launch in launches} == gemms
    served = {call.sizes for call in calls if (call.operation, call.backend) == ("flex_gemm", "cuda")}
    assert len(served) == len(gemms)
    assert all(
        "K is sharded" in c.reason for c in calls if (c.operation, c.backend) == ("flex_gemm", "reference")
    )
    norms = [call for call in calls if "norm" in call.operation]
    assert {call.backend for call in norms} == {"cuda" if norm_is_served else "reference"}
    assert norm_is_served or all("only the row statistics" in call.reason for call in norms)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("name", layers.SCHEMES)
def test_a_block(emulated, kind, name):
    assert_runs(name, emulated, compare(kind, name))


@pytest.mark.parametrize("name", ["sequence", "fsdp and tensor", "hidden axis"])
def test_a_scan_of_checkpoints_on_a_mesh_that_only_in_shardings_names(emulated, name):
    assert_runs(name, emulated, compare("auto", name, scan=True, by_in_shardings=True))


COLUMNS, ROWS = P("data", None, "model"), P(("data", "model"))


@pytest.mark.parametrize(
    ("epilogue", "a_spec", "b_spec", "result_spec", "gathered"),
    [
        (jax.nn.silu, P("data"), P("data", "model"), COLUMNS, WIDTH * HIDDEN // 2),
        (jax.nn.silu, P("data", "model"), P(None, "model"), COLUMNS, BATCH // 4 * LENGTH * WIDTH),
        (lambda z: epilogues.softmax(z, 16), P("data"), P("data", "model"), COLUMNS, WIDTH * HIDDEN // 2),
        (epilogues.swiglu, ROWS, ROWS, ROWS, WIDTH * HIDDEN),
    ],
    ids=["fsdp", "sequence", "groups", "halves"],
)
def test_both_passes_share_one_gather(emulated, epilogue, a_spec, b_spec, result_spec, gathered):
    """So does `a @ b` on a GPU. On the CPU it gathers twice, so a comparison with it would not show this."""
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"), axis_types=MESH_KINDS["auto"])
    shardings = [NamedSharding(mesh, spec) for spec in (a_spec, b_spec)]
    arrays = jax.device_put(normal((BATCH, LENGTH, WIDTH), (WIDTH, HIDDEN)), shardings)

    def loss(a, b):
        y = jaxnorm.flex_gemm(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), epilogue)
        return jnp.sin(jax.lax.with_sharding_constraint(y, NamedSharding(mesh, result_spec))).sum()

    run = Run(jax.grad(loss, (0, 1)), *arrays, out_shardings=tuple(shardings))
    assert len(emulated) == 1 and run.traffic["all-gather"] == gathered


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_a_mesh_axis_of_size_one_shards_nothing(emulated, kind):
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(8, 1), ("data", "model"), axis_types=MESH_KINDS[kind])
    a, b = (array.astype(jnp.bfloat16) for array in normal((BATCH, WIDTH), (WIDTH, HIDDEN)))
    sharded = jax.device_put([a, b], [NamedSharding(mesh, s) for s in (P("data", "model"), P("model"))])
    y = jax.jit(lambda a, b: jaxnorm.flex_gemm(a, b, jnp.tanh))(*sharded)
    np.testing.assert_allclose(y, np.tanh(np.float32(a) @ np.float32(b)), atol=1e-5)
    assert [(launch.rows, launch.k) for launch in emulated] == [(1, WIDTH)]


def test_uneven_shards(emulated):
    calls = compare("auto", "sequence", length=LENGTH - 1)
    assert {launch.rows for launch in emulated} == {8}  # with the padding
    declined = [(call.operation, call.reason) for call in calls if call.backend == "reference"]
    assert declined == [("rms_norm_backward", "it is sharded unevenly")]  # since it sums over the rows


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_captured_arrays_follow_the_columns_and_groups_stay_whole(emulated, kind):
    def layer(x, kernel, bias, group):
        def epilogue(acc):
            return (acc + bias).reshape(8, 4, -1, group).max(-1)

        return jaxnorm.flex_gemm(x, kernel, epilogue)

    arrays = [np.round(array).astype(jnp.bfloat16) for array in normal((8, 4, 16), (16, 64), (64,))]
    mesh, product = make_mesh(kind), np.float32(arrays[0]) @ np.float32(arrays[1]) + arrays[2]
    with jax.set_mesh(mesh):
        arguments = placed(mesh, arrays, [P("a"), P(None, "b"), P("b")])
        run = Run(lambda *arrays: layer(*arrays, 8), *arguments)
        np.testing.assert_array_equal(run.results, product.reshape(8, 4, -1, 8).max(-1))
        assert (run.traffic, [(call.rows, call.cols) for call in emulated]) == ({}, [(16, 16)])
        if kind == "auto":  # on Explicit axes JAX itself refuses this reshape
            (call,) = jaxnorm.explain(layer, *arguments, 32)
            assert (call.backend, call.reason) == ("reference", "a group of 32 columns would cross devices")


def test_equal_calls_are_explained_each_by_its_own_sharding(automatic_kernels, caplog):
    def model(rows, hidden):
        return jaxnorm.rms_norm(rows), jaxnorm.rms_norm(hidden)

    arguments = placed(make_mesh("auto"), normal((8, 8), (8, 8)), [P("a"), P(None, "b")])
    assert [call.backend for call in jaxnorm.explain(model, *arguments)] == ["opaque", "reference"]
    caplog.clear()
    with caplog.at_level(logging.INFO, "jaxnorm"):
        run = Run(model, *arguments)
    assert (run.work, run.traffic) == ((8, 8 * 4), {"all-reduce": 8})
    assert "takes opaque" in caplog.text and "takes reference: a normalised axis is sharded" in caplog.text


def test_a_jitted_function_that_is_called_with_two_shardings_is_explained_once_a_call(automatic_kernels):
    norm = jax.jit(lambda x: jaxnorm.rms_norm(x))
    arguments = placed(make_mesh("auto"), normal((8, 8), (8, 8)), [P("a"), P(None, "b")])
    calls = jaxnorm.explain(lambda rows, hidden: (norm(rows), norm(hidden)), *arguments)
    assert [call.backend for call in calls] == ["opaque or reference"] * 2


def test_on_an_abstract_mesh_explain_says_that_the_choice_is_open(automatic_kernels):
    rows = NamedSharding(AbstractMesh((64,), ("a",), (AxisType.Auto,)), P("a"))
    (call,) = jaxnorm.explain(jaxnorm.rms_norm, jax.ShapeDtypeStruct((64, 8), np.float32, sharding=rows))
    assert call.backend == "opaque" and "when XLA partitions" in call.reason


def test_a_compiled_program_can_be_serialised(automatic_kernels):
    arguments = placed(make_mesh("auto"), normal((8, 8)), [P("a")])
    compiled = jax.jit(lambda x: jaxnorm.rms_norm(x)).lower(*arguments).compile()
    stored = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(
        *stored, backend="cpu", execution_devices=jax.devices("cpu")
    )
    np.testing.assert_array_equal(loaded(*arguments), compiled(*arguments))


def test_where_the_shardings_are_hidden_explain_says_why(emulated, hidden_shardings):
    def model(x, kernel):
        return jaxnorm.flex_gemm(jaxnorm.rms_norm(x), kernel, jnp.tanh)

    arrays = [array.astype(jnp.bfloat16) for array in normal((8, 16), (16, 16))]
    norm, gemm = jaxnorm.explain(model, *placed(make_mesh("auto"), arrays, [P("a"), P()]))
    assert (norm.backend, gemm.backend) == ("cuda", "reference")
    assert all("the test hides the shardings" in call.reason for call in (norm, gemm))


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_where_they_are_hidden_a_norm_still_runs_on_each_shard(automatic_kernels, hidden_shardings, kind):
    arguments = placed(make_mesh(kind), normal((4, 8, 24), (24,)), [P("a", "b"), P()])
    run = Run(with_gradients(jaxnorm.rms_norm), *arguments)
    assert (run.work, set(run.traffic)) == ((16, 2 * 32), {"all-reduce"})
