"""A sum of products runs as one GEMM, and GEMMs that XLA would merge at a loss stay apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.fuse.blocks import arguments, assert_close, assert_same, block, fuse, gradient, normal
from tests.support.meshes import MESH_KINDS, Run


def terms(*depths, rows=(4, 8), cols=32):
    return [
        (normal(seed, *rows, k), normal(seed + 9, k, cols, scale=k**-0.5)) for seed, k in enumerate(depths)
    ]


def total(terms):
    first, *others = (a @ b for a, b in terms)
    return sum(others, first)


SUMS = {
    "two": (total, terms(16, 40), [2]),
    "four": (total, terms(16, 8, 72, 24), [4]),
    "in float32": (lambda t: jnp.add(*((a @ b).astype(jnp.float32) for a, b in t)), terms(16, 40), [2]),
    "one input twice": (lambda t: total([t[0], (t[0][0], t[1][1])]), terms(16, 16), [2]),
    "one product twice": (lambda t: (y := total(t)) + y, terms(16), [1]),
    "five": (total, terms(16, 16, 16, 16, 16), [1] * 4),
    "three and their adapters": (total, terms(16, 8, 16, 8, 16, 8), [6]),
    "an odd depth": (total, terms(12, 4, 16), [1]),
    "a product is a result": (lambda t: (y := total(t[:1]), y + total(t[1:])), terms(16, 40), [1]),
    "work follows": (lambda t: jnp.tanh(total(t)), terms(16, 40), [2]),
    "one is transposed": (lambda t: total(t[:1]) + t[1][0] @ t[1][1].T, terms(16, 32), [2]),
}


@pytest.mark.parametrize("name", SUMS)
def test_which_sums_are_one_gemm(emulated, name):
    function, factors, expected = SUMS[name]
    assert_same(lambda fn: fn, function, factors)
    assert {len(call.terms) for call in emulated} == set(expected)
    assert len(emulated) <= len(expected)


def test_the_work_after_a_sum_is_its_epilogue(emulated):
    def layer(terms, residual):
        return residual + jnp.tanh(total(terms)), jnp.tanh(total(terms[::-1]).astype(jnp.float32)).max(-1)

    assert_same(lambda fn: fn, layer, terms(16, 40), normal(5, 4, 8, 32))
    steps = [{step.op for step in call.program.steps} for call in emulated if len(call.terms) == 2]
    assert len(steps) == len(emulated) == 2 and all(own & {"tanh", "fast_tanh"} for own in steps)


def test_the_cotangents_of_gate_and_up_are_summed_in_one_gemm(emulated):
    assert_same(gradient, block, *arguments())
    sizes = [call.sizes for call in jaxnorm.explain(gradient(fuse(block)), *arguments())]
    assert "N = 32, K = 48 + 48" in sizes


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(("spec", "rows"), [(P("data"), [8]), (P(None, "model"), [])], ids=["fsdp", "tensor"])
def test_a_sum_on_a_mesh_moves_no_more_than_without_fuse(emulated, any_size_pays, kind, spec, rows):
    def dx(x, weights, cotangents):
        return jax.vjp(lambda x: [x @ weight for weight in weights], x)[1](cotangents)[0]

    mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"), axis_types=MESH_KINDS[kind])
    arrays = normal(0, 4, 8, 32), [normal(1, 32, 16), normal(2, 32, 48)], [a for a, _ in terms(16, 48)]
    specs = P("data"), spec, P("data", *spec)[: 1 if rows else 3]
    args = jax.device_put(arrays, tuple(NamedSharding(mesh, P(*own)) for own in specs))
    with jax.set_mesh(mesh):
        ours, plain = (Run(function, *args) for function in (jaxnorm.fuse(dx), dx))
    assert_close(ours.results, plain.results)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())
    assert [call.rows for call in emulated if len(call.terms) == 2] == rows


def packed_mlp(x, weight):
    gate, up = jnp.unstack(jnp.einsum("td,cdf->tcf", x, weight), axis=1)
    return jax.nn.gelu(gate) * up


def two_biases(x, y, bias):
    return x + bias, y + bias


ON_MESHES = {
    "one K is sharded": (
        "explicit",
        lambda a, b, c, d: a @ b + c @ d,
        {(32, 16): P(), (16, 64): P(), (32, 48): P(), (48, 64): P("model")},
    ),
    "packed": ("auto", packed_mlp, {(32, 16): P("data"), (2, 16, 64): P(None, None, "model")}),
    "two broadcasts": ("auto", two_biases, {(32, 64): P("data"), (16, 64): P(None, "model"), (64,): P()}),
}


@pytest.mark.parametrize("name", ON_MESHES)
def test_fuse_neither_moves_more_nor_reshards(emulated, any_size_pays, name):
    kind, function, specs = ON_MESHES[name]
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"), axis_types=MESH_KINDS[kind])
    args = [jax.device_put(normal(0, *shape), NamedSharding(mesh, spec)) for shape, spec in specs.items()]
    with jax.set_mesh(mesh):
        ours, plain = (Run(fn, *args) for fn in (jaxnorm.fuse(function), function))
    assert_close(ours.results, plain.results)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())
    for got, wanted in zip(*map(jax.tree.leaves, (ours.results, plain.results)), strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


def test_a_gemm_is_not_paired_with_the_one_that_makes_its_weight(emulated):
    assert_same(lambda fn: fn, lambda x, w: (y := x @ w) * (x @ y), normal(0, 24, 24), normal(1, 24, 24))


@pytest.mark.parametrize(
    ("tokens", "width", "barriers"), [(16384, 1024, 2), (16384, 256, 0), (1024, 1024, 0)]
)
def test_only_gemms_whose_merging_copies_much_are_kept_apart(emulated, tokens, width, barriers):
    def projections(x, gain, first, second):
        y = jaxnorm.rms_norm(x, gain)
        return y @ first, y @ second

    shapes = (tokens, 1024), (1024,), (1024, width), (1024, width)
    text = (
        jax.jit(fuse(projections)).lower(*(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes)).as_text()
    )
    assert (
        sum(
            "optimization_barrier" in line and f"1024x{width}xbf16>" in line
            for line in text.splitlines()
            if line.count("tensor<") == 2
        )
        == barriers
    )
