"""`jaxnorm.quantize` gives the documented bits, under every transform and on meshes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import Fp8, epilogues
from tests.fp8.factors import BLOCKS, assert_quantizes, name, rows_of_many_sizes
from tests.support.meshes import Run, make_mesh, placed

SPECS = [Fp8(), BLOCKS, Fp8(32, "pow2", "column"), Fp8(32, "ue8m0", "packed32", block_rows=128)]
on_kernel = partial(jaxnorm.quantize, backend="cuda")


@pytest.mark.parametrize("spec", SPECS, ids=name)
def test_the_bits_are_the_documented_ones_under_vmap_too(launches, spec):
    x = rows_of_many_sizes((2, 133, 384), jnp.bfloat16)
    quantized = jax.vmap(partial(on_kernel, spec=spec))(x)
    assert_quantizes(quantized, x)
    assert len(launches) == 1
    error = np.abs(jax.jit(jaxnorm.Quantized.dequantize)(quantized) - x.astype(np.float32))
    assert np.linalg.norm(error) < 2**-4 * np.linalg.norm(x.astype(np.float32))


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
def test_small_groups_keep_their_precision_unless_the_spec_has_a_floor(launches, scale_format):
    sizes = np.float32([[1], [1e-10], [1e-30], [2.0**-126]])
    x = (sizes * np.random.default_rng(0).uniform(1, 2, (4, 128))).astype(jnp.bfloat16)

    @partial(jax.jit, static_argnums=0)
    def both_ways(spec):
        return on_kernel(x, spec), epilogues.quantize(x.astype(np.float32), spec)

    for quantized in both_ways(Fp8(scale_format=scale_format)):
        np.testing.assert_allclose(quantized.dequantize(), np.float32(x), rtol=2**-4)
    for quantized in both_ways(Fp8(scale_format=scale_format, min_amax=1e-4)):
        assert_quantizes(quantized, x)
        assert not np.float32(quantized.values[1:]).any()


def test_a_vector_and_an_empty_array(launches):
    x = rows_of_many_sizes((2, 256))
    assert_quantizes(jax.tree.map(lambda array: array[None], on_kernel(x[1])), x[1:])
    assert on_kernel(x[:0], BLOCKS).scales.shape == (0, 2)


def test_an_epilogue_can_write_blocks(launches):
    x, identity = rows_of_many_sizes((256, 128), jnp.bfloat16), jnp.eye(128, dtype=jnp.bfloat16)
    assert_quantizes(
        jaxnorm.flex_gemm(x, identity, partial(epilogues.quantize, spec=BLOCKS), backend="cuda"), x
    )


def test_blocks_can_be_exported_with_symbolic_rows():
    def round_trip(x):
        return jaxnorm.quantize(x, BLOCKS).dequantize()

    x = rows_of_many_sizes((133, 128))
    export = jax.export.export(jax.jit(round_trip), platforms=["cpu"])
    with jax.default_device(jax.devices("cpu")[0]):
        exported = export(*jax.export.symbolic_args_specs([x], "rows, _"))
        np.testing.assert_array_equal(exported.call(x), jax.jit(round_trip)(x))


@pytest.mark.parametrize(
    ("kind", "spec", "sharding"),
    [
        ("explicit", BLOCKS, P("a", "b")),
        ("auto", BLOCKS, P("a", "b")),
        ("explicit", SPECS[2], P(("a", "b"))),
        ("auto", Fp8(), P("b", "a")),
    ],
)
def test_each_device_quantises_its_shard(launches, kind, spec, sharding):
    mesh, x = make_mesh(kind), rows_of_many_sizes((256, 512))
    run = Run(partial(on_kernel, spec=spec), *placed(mesh, [x], [sharding]))
    assert_quantizes(run.results, x)
    assert run.results.values.sharding.is_equivalent_to(NamedSharding(mesh, sharding), 2)
    assert launches[-1][-2:] == NamedSharding(mesh, sharding).shard_shape(x.shape)
    assert sum(run.traffic.values()) <= x.size // 32  # scales at most


@pytest.mark.parametrize("sharding", [P("b"), P(None, "b")])
def test_shards_that_cut_a_block_take_the_reference(launches, sharding):
    x, function = rows_of_many_sizes((256, 256)), partial(jaxnorm.quantize, spec=BLOCKS)
    (sharded,) = placed(make_mesh("explicit"), [x], [sharding])
    assert "lie on different devices" in str(jaxnorm.explain(function, sharded))
    assert_quantizes(jax.jit(function)(sharded), x)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_gradients_pass_straight_through_or_raise(launches, backend):
    def loss(x, keep):
        return jnp.vdot(
            jaxnorm.quantize(x, Fp8(128, "float32", "row", keep, 128), backend=backend).dequantize(), dy
        )

    x = dy = rows_of_many_sizes((3, 128))
    np.testing.assert_array_equal(jax.jit(jax.grad(partial(loss, keep=True)))(x), dy)
    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(jax.grad(partial(loss, keep=False)))(x)
    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(jax.grad(lambda x: jaxnorm.quantize(x, BLOCKS, backend=backend).scales.sum()))(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxnorm.quantize(np.ones((2, 100))), ValueError, "must divide the last axis"),
        (lambda: jaxnorm.quantize(np.ones(128), BLOCKS), ValueError, "block_rows=128 needs shape"),
        (lambda: jaxnorm.quantize(np.ones(128, int)), TypeError, "x must be"),
        (lambda: jaxnorm.quantize(np.ones(128), 128), TypeError, "spec must be a jaxnorm.Fp8"),
        (lambda: Fp8(min_amax=-1), ValueError, "min_amax must be"),
        (lambda: Fp8(min_amax=np.nan), ValueError, "min_amax must be"),
        (lambda: Fp8(min_amax="1e-4"), ValueError, "min_amax must be"),
        (lambda: Fp8(block_rows=64), ValueError, "block_rows must be one of"),
        (lambda: jaxnorm.rms_norm(np.ones((2, 128)), quantize=BLOCKS), ValueError, "jaxnorm.quantize"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_kernel_compiles(hopper):
    function = jax.jit(partial(on_kernel, spec=SPECS[-1]))
    text = function.trace(np.ones((5, 64), np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxnorm_cuda" in text
