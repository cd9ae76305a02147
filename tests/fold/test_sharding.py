"""Data-parallel and FSDP sharding give what one device gives."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxnorm import fold
from tests.fold import model
from tests.support.meshes import traffic

ROWS = P(("data", "fsdp"), "sequence")
folded = partial(model.folded, fold=True)


@pytest.fixture(scope="module")
def problem():
    drawn = model.draw(rows=(4, 32))
    return drawn, model.exact(drawn)


def make_mesh(axis_type):
    return jax.make_mesh(
        (2, 2, 2), ("data", "fsdp", "sequence"), (axis_type,) * 3, devices=jax.devices("cpu")
    )


def place(drawn, mesh, rows, weights):
    parameters = jax.device_put(drawn[0], NamedSharding(mesh, weights))
    parameters["v_gain"] = jax.device_put(
        parameters["v_gain"], P()
    )  # an epilogue's own, so plain JAX's rules hold
    return parameters, *jax.device_put(drawn[1:], NamedSharding(mesh, rows))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("weights", [P(), P("fsdp")], ids=["replicated", "fsdp"])
def test_no_activation_is_gathered(emulated, any_size_pays, axis_type, weights):
    drawn, mesh = model.draw(rows=(4, 256), dtype=jnp.bfloat16), make_mesh(axis_type)
    with jax.set_mesh(mesh):
        arguments = place(drawn, mesh, ROWS, weights)
        compiled = model.with_gradients(partial(model.folded)).lower(*arguments).compile()
        results, gradients = compiled(*arguments)
    model.assert_close((results, gradients), model.exact(drawn), 2**-6)
    assert len(emulated) >= 8 and {call.rows for call in emulated} == {4 * 256 // mesh.size}
    assert results[-1].sharding.is_equivalent_to(arguments[1][1].sharding, 3)
    moved, parameters = traffic(compiled.as_text()), sum(p.size for p in jax.tree.leaves(drawn[0]))
    # Each pass gathers each FSDP parameter. That comes to less than one activation.
    assert moved.keys() <= {"all-gather", "all-reduce"}
    assert moved.get("all-gather", 0) <= (2 * parameters if weights else 0)
    if axis_type is AxisType.Explicit:
        assert gradients[0]["up"].kernel.sharding.is_equivalent_to(NamedSharding(mesh, weights), 2)


@pytest.mark.parametrize(
    ("columns", "rows", "residual"),
    [("q k v gate up", "out down", P()), ("out down", "q gate up", P("data", None, "fsdp"))],
    ids=["as in Megatron", "the stream's width"],
)
def test_tensor_parallel_weights_and_a_residual_of_another_sharding(problem, columns, rows, residual):
    (drawn, expected), mesh = problem, make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        parameters, (x, stream), cotangents = place(drawn, mesh, P("data"), P())
        for names, spec in ((columns, P(None, "fsdp")), (rows, P("fsdp"))):
            parameters |= {name: jax.device_put(parameters[name], spec) for name in names.split()}
        step = model.with_gradients(lambda *arguments: jax.reshard(folded(*arguments), P("data")))
        model.assert_close(step(parameters, (x, jax.device_put(stream, residual)), cotangents), expected)


def test_inside_shard_map(problem):
    (drawn, expected), mesh = problem, make_mesh(AxisType.Explicit)
    mapped = jax.shard_map(folded, mesh=mesh, in_specs=(P(), ROWS, ROWS), out_specs=ROWS)
    with jax.set_mesh(mesh):
        model.assert_close(model.with_gradients(mapped)(*place(drawn, mesh, ROWS, P())), expected)


@pytest.mark.parametrize(
    ("biases", "width", "choice"),
    [(False, None, True), (True, None, None), (False, "fsdp", None), (True, "fsdp", True)],
)
def test_arrays_that_split_a_shared_axis_differently(emulated, biases, width, choice):
    folded = partial(model.folded, fold=choice)
    drawn, mesh = model.draw(biases=biases), make_mesh(AxisType.Explicit)
    specs = {"out": P(None, "sequence"), "gate": P("sequence", "fsdp"), "up": P("fsdp", "sequence")}
    specs |= {"down": P("fsdp"), "q": P("fsdp", "sequence"), "k": P("sequence")}
    with jax.set_mesh(mesh):
        parameters, (x, stream), cotangents = place(drawn, mesh, P("data"), P("fsdp"))
        for name, spec in specs.items():
            layer = parameters[name]
            parameters[name] = fold.Linear(jax.device_put(layer.kernel, spec), layer.bias)
        activations = x, jax.device_put(stream, P("data", None, width))
        step = model.with_gradients(lambda *arguments: jax.reshard(folded(*arguments), P("data")))
        model.assert_close(step(parameters, activations, cotangents), model.exact(drawn))


def test_parameters_that_were_never_put_on_the_mesh(problem):
    (drawn, expected), mesh = problem, make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        model.assert_close(model.with_gradients(folded)(drawn[0], *jax.device_put(drawn[1:], ROWS)), expected)


def test_a_row_parallel_product_on_an_auto_mesh_is_summed_in_16_bits(emulated, any_size_pays):
    p, (x, stream), _ = model.draw(dtype=jnp.bfloat16)
    x = jax.device_put(x, NamedSharding(make_mesh(AxisType.Auto), P("data", None, "fsdp")))
    chain = jax.jit(lambda x: fold.linear_norm_linear(x, p["out"], stream, p["mlp"], p["q"]))
    first = next(line for line in chain.lower(x).as_text().splitlines() if "dot_general" in line)
    assert first.endswith("xbf16>")
