"""`fuse(..., fp8=True)` on meshes: its results, its casts, and what crosses devices."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
import jaxnorm.flax.nnx
from tests.fuse.blocks import assert_close, block, gradient
from tests.fuse.fp8.layers import ROUNDING, block_arguments, drawn, gemms, in_fp8, linear_passes
from tests.support.meshes import Run, make_mesh, placed


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("tokens", "weights"), [(P("a", "b"), P()), (P(("a", "b")), P(("a", "b")))], ids=["sequence", "fsdp"]
)
def test_no_more_crosses_devices(narrow, any_size_pays, kind, tokens, weights):
    mesh, (own, x) = make_mesh(kind, (2, 2)), block_arguments(tokens=(4, 48))
    own = dict(zip(own, placed(mesh, own.values(), [weights] * 3 + [P()]), strict=True))
    (x,) = placed(mesh, [x], [tokens])
    shardings = jax.tree.map(lambda array: array.sharding, (x, (own, x)))
    with jax.set_mesh(mesh):
        plain = Run(gradient(jaxnorm.fuse(block)), own, x, out_shardings=shardings)
        narrow.clear()
        ours = Run(gradient(jaxnorm.fuse(block, fp8=True)), own, x, out_shardings=shardings)
        assert gemms(gradient(jaxnorm.fuse(block, fp8=True)), own, x) == [True] * 7
    assert narrow and all(call.is_scaled for call in narrow)
    assert_close(ours.results, plain.results, ROUNDING)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())


def test_an_explicit_mesh_that_splits_only_tokens_casts_as_one_device_does(narrow):
    """The model gathers gate and up itself, and leaves the gather of down to its product."""

    def model(own, x):
        return block(own | {name: jax.reshard(own[name], P()) for name in ("gate", "up")}, x)

    mesh, (own, x) = make_mesh("explicit", (2, 1)), block_arguments(tokens=(4, 192))
    expected = jax.jit(gradient(in_fp8(block)))(own, x)
    own = dict(zip(own, placed(mesh, own.values(), [P(("a", "b"))] * 3 + [P()]), strict=True))
    (x,) = placed(mesh, [x], [P(("a", "b"))])
    with jax.set_mesh(mesh):
        plain, ours = (Run(gradient(fn), own, x) for fn in (model, in_fp8(model)))
        calls = jaxnorm.explain(gradient(in_fp8(model)), own, x)
        kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(in_fp8(model), *args)[1], own, x))
    assert {call.backend for call in calls} == {"cuda"}
    assert [call.sizes for call in calls if call.shape == (768, 128)] == ["as it is and transposed"]  # dy
    assert sum("to FP8" in call.sizes or "to_fp8" in call.sizes for call in calls) == 3
    assert sum(array.dtype == jnp.float8_e4m3fn and 768 in array.shape for array in kept) == 2
    assert_close(ours.results, expected, 0.01)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())


@pytest.mark.parametrize(
    ("shape", "specs"),
    [((1, 1), [P("a"), P(None, "b"), P("a", "b")]), ((2, 2), [P("a"), P("b"), P("a")])],
    ids=["one device", "weights over another axis"],
)
def test_a_layer_on_other_explicit_meshes(narrow, shape, specs):
    mesh, args = make_mesh("explicit", shape), (drawn(256, 256), drawn(256, 128), drawn(256, 128))
    expected, sharded = jax.jit(linear_passes)(*args), placed(mesh, args, specs)
    with jax.set_mesh(mesh):
        ours = Run(linear_passes, *sharded)
    assert_close(ours.results[::2], expected[::2], 0.01)
    assert_close(ours.results[1], expected[1], ROUNDING)  # XLA may compute this one, in 16 bits.
    assert ours.traffic.get("all-reduce", 0) <= args[1].size // 2


def test_explain_shows_16_bits_where_xla_shards_k(narrow, any_size_pays):
    args = placed(make_mesh("auto", (2, 1)), [drawn(128, 256), drawn(256, 128)], [P(None, "a"), P("a")])
    assert gemms(jaxnorm.fuse(jnp.matmul, fp8=True), *args) == [False]


def test_inside_shard_map(narrow):
    mesh, args = make_mesh("auto", (2, 1)), block_arguments()
    mapped = jax.shard_map(block, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    assert gemms(gradient(in_fp8(mapped)), *args) == [True] * 7
    assert_close(jax.jit(gradient(in_fp8(mapped)))(*args), jax.jit(gradient(block))(*args), ROUNDING)


def test_shardings_that_only_jit_knows(narrow, any_size_pays, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda backend=None: 8)
    args, mesh = block_arguments(), make_mesh("auto", (2, 1))
    shardings = jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("a"))
    plain = Run(gradient(jaxnorm.fuse(block)), *args, in_shardings=shardings)
    narrow.clear()
    ours = Run(gradient(jaxnorm.fuse(block, fp8=True)), *args, in_shardings=shardings)
    assert len(narrow) >= 6 and all(call.is_scaled for call in narrow)
    assert_close(ours.results, plain.results, ROUNDING)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())
