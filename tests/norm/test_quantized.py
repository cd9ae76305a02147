"""`Quantized` passes through transforms and shardings in every layout, with the bits of a plain call."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.conformance.harness import assert_quantized, assert_same_bits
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

N = 96  # three groups, which leaves packed words partly empty
FORMATS = {"row": "float32", "column": "pow2", "packed16": "ue8m0", "packed32": "ue8m0"}


@pytest.fixture(params=FORMATS)
def norm(request):
    return partial(jaxnorm.rms_norm, quantize=jaxnorm.Fp8(32, FORMATS[request.param], request.param, True))


def check(quantized, expected):
    assert_close(quantized.unquantized, expected)
    assert_quantized(quantized, quantized.unquantized)


def test_vmap_and_scan(norm):
    def transformed(x, weight):
        over_rows = jax.vmap(norm, (1, None))(x.swapaxes(0, 1), weight[0])
        over_both = jax.vmap(norm)(x, weight)
        return over_rows, over_both, lax.scan(lambda _, step: (None, norm(*step)), None, (x, weight))[1]

    x, weight = normal((3, 5, N), (3, N))
    run = Run(transformed, x, weight)
    for quantized, own in zip(run.results, (weight[0], weight[:, None], weight[:, None]), strict=True):
        check(quantized, on_reference(jaxnorm.rms_norm, x, own))
    assert run.work.launches == 1 + 1 + 3


def test_export_with_symbolic_rows(norm):
    def round_trip(x):
        quantized = norm(x)
        return quantized.values, quantized.scales, quantized.dequantize()

    (x,) = normal((2, 5, N))
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in opaque.TARGETS]
    export = jax.export.export(jax.jit(round_trip), platforms=["cpu"], disabled_checks=checks)
    exported = export(*jax.export.symbolic_args_specs([x], "batch, length, _"))
    jax.tree.map(assert_same_bits, exported.call(x), jax.jit(round_trip)(x))


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize(
    ("shape", "spec"),
    [((8, 5, N), P(("a", "b"))), ((2, 12, N), P("a", "b")), ((4, 6, N), P("b", "a"))],
    ids=["batch", "sequence", "padded sequence"],
)
def test_sharded_rows(norm, kind, shape, spec):
    mesh, arrays = make_mesh(kind), normal(shape, (N,))
    run = Run(norm, *placed(mesh, arrays, [spec, P()]))
    check(run.results, on_reference(jaxnorm.rms_norm, *arrays))
    assert run.work == (8, shape[0] * shape[1])
    assert run.results.values.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    if run.results.spec.scale_layout == "row" or len(spec) == 1:
        assert run.traffic == {}
    assert sum(run.traffic.values()) < arrays[0].size // 8  # scales at most


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_shards_that_end_inside_a_group(automatic_kernels, norm, kind):
    arrays = normal((6, N), (N,))
    with jaxnorm.use_backend("auto"):
        quantized = jax.jit(norm)(*placed(make_mesh(kind), arrays, [P("a", "b"), P("b")]))
    check(quantized, on_reference(jaxnorm.rms_norm, *arrays))


@pytest.mark.parametrize("manual", ["ab", "a"])
def test_shard_map(norm, manual):
    mesh, arrays, rows = make_mesh("mixed"), normal((8, 5, N), (N,)), P(tuple(manual))
    mapped = jax.shard_map(norm, mesh=mesh, in_specs=(rows, P()), out_specs=rows, axis_names=set(manual))
    run = Run(mapped, *placed(mesh, arrays, [P(("a", "b")), P()]))
    check(run.results, on_reference(jaxnorm.rms_norm, *arrays))
    assert (run.work, run.traffic) == ((8, 40), {})


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_gradients_pass_through_a_sharded_dequantize(norm, kind):
    def gradients(function, x, weight):
        y, pullback = jax.vjp(jax.checkpoint(function), x, weight)
        return y, pullback(x * x)

    arrays = normal((4, 6, N), (N,))
    through_fp8 = partial(gradients, lambda x, weight: norm(x, weight).dequantize())
    y, actual = jax.jit(through_fp8)(*placed(make_mesh(kind), arrays, [P("b", "a"), P()]))
    plain, expected = on_reference(partial(gradients, jaxnorm.rms_norm), *arrays)
    assert_close(actual, expected)
    np.testing.assert_allclose(y, plain, rtol=2**-4, atol=1e-4)  # e4m3 keeps three bits after the point


@pytest.mark.parametrize("backend", ["opaque", "reference"])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint, lambda f: partial(lax.map, f)])
def test_no_transform_turns_a_refused_gradient_into_zero(backend, transform):
    norm = transform(partial(jaxnorm.rms_norm, quantize=jaxnorm.Fp8(32), backend=backend))
    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(with_gradients(lambda x: norm(x).dequantize()))(*normal((2, 3, N)))


def test_an_export_that_returns_one_can_be_serialised(norm):
    pytest.importorskip("flatbuffers")
    (x,) = normal((5, N))
    function = jax.jit(partial(norm, backend="reference"))
    loaded = jax.export.deserialize(jax.export.export(function)(x).serialize()).call(x)
    assert loaded.spec == norm.keywords["quantize"]
    check(loaded, function(x).unquantized)
