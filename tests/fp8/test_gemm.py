"""`flex_gemm` on FP8 factors, with a stand-in for the kernel: operands, transforms, meshes and refusals."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import Fp8, epilogues
from tests.fp8.factors import BLOCKS, SPECS, draw, name
from tests.support.meshes import Run, assert_close, make_mesh, normal, placed

COLUMN = Fp8(scale_layout="column")


def multiply(a, b, epilogue=lambda acc: acc * 2, backend="cuda"):
    return jaxnorm.flex_gemm(a, b, epilogue, transpose_b=True, backend=backend)


def doubled(a, b):
    return (2 * a @ b.mT).astype(np.float32)


@pytest.mark.parametrize(("a_spec", "b_spec"), SPECS, ids=name)
def test_the_kernel_reads_every_layout_where_it_lies(launches, a_spec, b_spec):
    (a, a64), (b, b64) = draw((2, 7, 384), a_spec), draw((136, 384), b_spec)
    assert_close(multiply(a, b), doubled(a64, b64))
    assert [(a.fp8, b.fp8) for call in launches for a, b in call.terms] == [(a_spec, b_spec)]


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_is_one_launch(launches, in_axes):
    a_lead, b_lead = (() if axis is None else (3,) for axis in in_axes)
    (a, a64), (b, b64) = draw((*a_lead, 5, 256), COLUMN), draw((*b_lead, 136, 256), BLOCKS)
    assert_close(jax.jit(jax.vmap(multiply, in_axes))(a, b), doubled(a64, b64))
    assert len(launches) == 1


def test_a_batch_of_weights_is_one_launch(launches):
    (a, a64), (b, b64) = draw((3, 5, 256), COLUMN), draw((3, 136, 256), BLOCKS)
    got = jaxnorm.flex_gemm(a, b, lambda acc: acc * 2, transpose_b=True, batch_dims=1, backend="cuda")
    assert_close(got, doubled(a64, b64))
    assert len(launches) == 1


def test_vmap_over_single_rows_and_over_scales_alone(launches):
    (a, a64), (b, b64) = draw((5, 128)), draw((8, 128), BLOCKS)
    assert_close(jax.vmap(multiply, (0, None))(a, b), doubled(a64, b64))
    rescaled = jax.vmap(lambda factor: multiply(a, replace(b, scales=b.scales * factor)))(
        jnp.array([1.0, 4.0])
    )
    assert_close(rescaled, np.stack([doubled(a64, b64), doubled(a64, 4 * b64)]))


def sharded(factor, mesh, spec):
    """The scales stay whole, as when a checkpoint is loaded."""
    values, scales = placed(mesh, [factor.values, factor.scales], [spec, P()])
    return replace(factor, values=values, scales=scales)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("a_spec", "b_sharding", "cols"),
    [(COLUMN, P("b"), 128), (Fp8(), P(None, "a"), 512)],
    ids=["tensor parallel", "fsdp"],
)
def test_each_device_multiplies_its_shard(launches, kind, a_spec, b_sharding, cols):
    mesh, (a, a64), (b, b64) = make_mesh(kind), draw((2, 6, 256), a_spec), draw((512, 256), BLOCKS)
    run = Run(multiply, sharded(a, mesh, P("a")), sharded(b, mesh, b_sharding))
    assert_close(run.results, doubled(a64, b64))
    assert (launches[-1].rows, launches[-1].cols) == (6, cols)
    assert sum(run.traffic.values()) <= (0 if cols == 128 else b.values.size * 33 // 32)


@pytest.mark.parametrize(
    ("a_sharding", "b_sharding", "reason"),
    [(P(None, "a"), P(None, "a"), "K is sharded"), (P(), P("b"), "would cross devices")],
)
def test_shardings_that_take_the_reference(launches, a_sharding, b_sharding, reason):
    mesh, (a, a64), (b, b64) = make_mesh("explicit"), draw((6, 256)), draw((256, 256), BLOCKS)
    factors = sharded(a, mesh, a_sharding), sharded(b, mesh, b_sharding)
    function = partial(multiply, backend="auto")
    assert reason in str(jaxnorm.explain(function, *factors))
    run = Run(function, *factors)
    assert_close(run.results, doubled(a64, b64))
    assert "all-gather" not in run.traffic


def trained(x, weight, bias, backend="cuda", keep=(True, True)):
    a = jaxnorm.quantize(x, Fp8(keep_unquantized=keep[0]), backend=backend)
    b = jaxnorm.quantize(weight, replace(BLOCKS, keep_unquantized=keep[1]), backend=backend)
    return multiply(a, b, lambda acc: jnp.sin(acc / 16 + bias), backend).sum()


def round_trip(x, spec):
    return jaxnorm.quantize(x, spec, backend="reference").dequantize()


def assert_gradients(actual, x, weight, bias):
    """Those of the dequantised product, to within the roundings to bfloat16."""
    a, b = (
        np.asarray(jax.jit(round_trip, static_argnums=1)(*pair), np.float64)
        for pair in ((x, Fp8()), (weight, BLOCKS))
    )
    inner = np.cos(a @ b.T / 16 + bias)
    for got, wanted in zip(actual, (inner @ b / 16, inner.T @ a / 16, inner.sum(0)), strict=True):
        assert np.linalg.norm(np.asarray(got) - wanted) < 2**-7 * np.linalg.norm(wanted)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_gradients_pass_straight_through(launches, backend):
    arrays = normal((8, 128), (256, 128), (256,))
    gradient = jax.jit(jax.grad(jax.checkpoint(partial(trained, backend=backend)), (0, 1, 2)))
    assert_gradients(gradient(*arrays), *arrays)


def test_the_gradients_gemms_are_bfloat16(launches):
    jaxpr = jax.make_jaxpr(jax.grad(trained, (0, 1)))(*normal((8, 128), (256, 128), (256,)))
    dots = [equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general"]
    assert [operand.aval.dtype for dot in dots for operand in dot.invars] == [jnp.bfloat16] * 4


def test_gradients_on_a_mesh(launches):
    mesh, arrays = make_mesh("explicit"), normal((8, 128), (512, 128), (512,))
    shardings = [P("a"), P("b"), P("b")]
    with jax.set_mesh(mesh):
        gradients = Run(jax.grad(trained, (0, 1, 2)), *placed(mesh, arrays, shardings)).results
    assert_gradients(gradients, *arrays)
    assert gradients[1].sharding.is_equivalent_to(NamedSharding(mesh, P("b")), 2)


def test_gradients_under_shard_map(launches):
    def local(*arrays):
        return jax.lax.psum(trained(*arrays), "a")

    mesh, arrays = make_mesh("auto"), normal((8, 128), (256, 128), (256,))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P("a"), P(), P()), out_specs=P())
    assert_gradients(Run(jax.grad(mapped, (0, 1, 2)), *arrays).results, *arrays)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_gradient_with_nowhere_to_go_raises_and_a_frozen_factor_needs_none(launches, backend, side):
    arrays = normal((8, 128), (8, 128), (8,))
    function = partial(trained, backend=backend, keep=(side != 0, side != 1))
    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(jax.grad(function, side)).lower(*arrays)
    jax.jit(jax.grad(function, (1 - side, 2))).lower(*arrays)


@pytest.mark.parametrize(
    ("a_spec", "b_spec", "n", "transpose_b", "reason"),
    [
        (Fp8(32), BLOCKS, 128, True, "group_size=128"),
        (Fp8(), Fp8(), 128, True, "block_rows=128"),
        (Fp8(), BLOCKS, 128, False, "transpose_b=True"),
        (Fp8(), BLOCKS, 80, True, "N / 2 to be a multiple of 64"),
    ],
)
def test_other_factors_take_the_reference_with_the_reason(launches, a_spec, b_spec, n, transpose_b, reason):
    def difference(acc):
        return jnp.subtract(*jnp.split(acc, 2, axis=-1))

    (a, a64), (b, b64) = draw((4, 128), a_spec), draw((n, 128), b_spec)
    function = partial(jaxnorm.flex_gemm, epilogue=difference, transpose_b=transpose_b)
    assert reason in str(jaxnorm.explain(function, a, b))
    assert_close(function(a, b), difference(a64 @ (b64.T if transpose_b else b64)))
    assert not launches


def test_other_gpus_take_the_reference(launches, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_89")
    with pytest.raises(jaxnorm.BackendError, match="Hopper"):
        multiply(draw((4, 128))[0], draw((24, 128), BLOCKS)[0])


def test_bad_factors_are_refused():
    a, b = draw((4, 256))[0], draw((8, 256), BLOCKS)[0]
    for factors, error, message in [
        ((replace(a, scales=a.scales[:, :1]), b), ValueError, "need scales of shape"),
        ((a, replace(b, scales=b.scales.astype(jnp.bfloat16))), ValueError, "must be float32"),
        ((a, draw((8, 128), BLOCKS)[0]), ValueError, r"b must have shape \(N, 256\)"),
        ((a, draw((2, 8, 256), BLOCKS)[0]), ValueError, "Merge the axes of N"),
        ((jnp.ones((4, 256), jnp.bfloat16), b), TypeError, "jaxnorm.quantize"),
    ]:
        with pytest.raises(error, match=message):
            multiply(*factors, backend="auto")


def test_an_mlp_lowers_to_three_kernels_and_nothing_else(hopper, few_multiprocessors):
    def mlp(x, gate_up, down):
        a = jaxnorm.rms_norm(x, quantize=COLUMN, backend="cuda")
        hidden = multiply(a, gate_up, lambda acc: epilogues.quantize(epilogues.swiglu(acc)))
        return multiply(hidden, down, lambda acc: (acc + x).astype(x.dtype))

    arguments = jnp.ones((2, 7, 128), jnp.bfloat16), draw((256, 128), BLOCKS)[0], draw((128, 128), BLOCKS)[0]
    text = jax.jit(mlp).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxnorm_cuda") == 3
    assert not any(
        f"stablehlo.{op} " in text for op in ("dot_general", "convert", "multiply", "pad", "slice")
    )
