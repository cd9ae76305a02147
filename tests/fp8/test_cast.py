"""The cast of FP8 training gives the documented bits in each orientation, also on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.ops.cast import Cast
from jaxnorm.spec.cast import BLOCKS, GROUPS
from tests.fp8.factors import assert_casts, entries_of_many_sizes
from tests.support.meshes import Run, make_mesh, placed

FORMS = {
    "activation": (GROUPS, GROUPS),
    "cotangent": (GROUPS, BLOCKS),
    "weight": (BLOCKS, BLOCKS),
    "plain": (GROUPS, None),
    "transposed": (None, GROUPS),
}


def cast_op(form, backend="cuda", dtype="bfloat16"):
    return Cast(*FORMS[form], dtype, backend)


@pytest.mark.parametrize("form", ["activation", "weight"])
def test_short_tiles_are_padded_with_zeros(emulated, form):
    x, op = entries_of_many_sizes((3, 45, 136)), cast_op(form)
    assert_casts(jax.jit(op.bare)(x), x, op)


def test_each_example_of_a_vmap_is_cast_alone(emulated):
    x = entries_of_many_sizes((2, 5, 8))
    for op in map(cast_op, ("plain", "transposed")):
        assert_casts(jax.tree.map(lambda array: array[1], jax.jit(jax.vmap(op.bare))(x)), x[1], op)


@pytest.mark.parametrize(
    ("kind", "backend", "form"),
    [
        ("explicit", "cuda", "cotangent"),
        ("explicit", "auto", "cotangent"),
        ("explicit", "cuda", "plain"),
        ("auto", "cuda", "activation"),
        ("auto", "cuda", "weight"),
    ],
)
def test_each_device_casts_its_shard(request, kind, backend, form):
    if backend == "cuda":
        request.getfixturevalue("emulated")
    mesh, x, op = make_mesh(kind, (2, 2)), entries_of_many_sizes((4, 64, 256)), cast_op(form, backend)
    run = Run(op.bare, *placed(mesh, [x], [P("a", None, "b")]))
    assert_casts(run.results, x, op)
    assert not run.traffic
    for array in jax.tree.leaves(run.results.transposed):
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, P("b", "a")), 2)


def test_a_shard_map_casts_each_shard(emulated):
    mesh, x, op = make_mesh("explicit", (2, 2)), entries_of_many_sizes((256, 256)), cast_op("cotangent")
    specs = jaxnorm.ops.cast.Casts(P("a", "b"), P("b", "a"))
    run = Run(jax.shard_map(op.bare, mesh=mesh, out_specs=specs), *placed(mesh, [x], [P("a", "b")]))
    assert_casts(run.results, x, op)


@pytest.mark.parametrize("sharding", [P("a"), P(None, "a"), P(None, None, "b")])
def test_shards_that_cut_a_scale_take_the_reference(hopper, sharding):
    x, op = entries_of_many_sizes((2, 64, 128)), cast_op("cotangent", "auto")
    (sharded,) = placed(make_mesh("explicit", (2, 2)), [x], [sharding])
    assert "lie on different devices" in str(jaxnorm.explain(op.bare, sharded, platform="cuda"))
    assert_casts(Run(op.bare, sharded).results, x, op)


@pytest.mark.parametrize(
    ("width", "dtype", "reason"), [(12, "bfloat16", "multiple of 8"), (8, "float32", "16-bit")]
)
def test_what_the_kernel_lacks_is_explained(hopper, width, dtype, reason):
    op = cast_op("plain", "auto", dtype)
    assert reason in str(jaxnorm.explain(op.bare, np.ones((2, width), dtype), platform="cuda"))


def test_the_kernel_compiles(hopper):
    traced = jax.jit(cast_op("cotangent", dtype="float16").bare).trace(np.ones((5, 8), np.float32))
    assert "jaxnorm_cuda" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "dtype", "rounded_to"),
    [
        ("activation", jnp.bfloat16, "bfloat16"),
        ("cotangent", jnp.bfloat16, "bfloat16"),
        ("weight", jnp.float32, "bfloat16"),
        ("plain", jnp.float32, "float16"),
        ("transposed", jnp.float16, "float16"),
    ],
)
def test_the_kernel(form, dtype, rounded_to):
    op = cast_op(form, dtype=rounded_to)
    for shape in [(3, 215, 264), (256, 128), (1, 8)]:
        x = entries_of_many_sizes(shape, dtype)
        assert_casts(jax.jit(op.bare)(x), x, op)
    x = entries_of_many_sizes((256, 384), dtype)
    x[1, 2], x[130, -1], x[200, :128] = np.nan, -np.inf, 0
    x[:128, 128:256] *= dtype(2.0**-110 if rounded_to == "bfloat16" else 2.0**-14)
    assert_casts(jax.jit(op.bare)(x), x, op)
