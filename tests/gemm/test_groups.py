"""`flex_gemm` with `group_sizes`, against float64. test_groups_on_gpu.py runs these checks on the kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.ops.gemm.terms import factor
from jaxnorm.spec.gemm import Term
from tests.gemm.cases import BF16, F32
from tests.support.meshes import Run, make_mesh, placed

# In fortieths of the rows.
ROUTINGS = {
    "uneven": [7, 13, 3, 17],
    "empty groups": [0, 23, 0, 17],
    "one group has all": [0, 0, 40, 0],
    "too few": [5, 0, 9, 2],
    "none": [0, 0, 0, 0],
    "too many": [11, 22, 33, 44],
}


def routings(rows):
    scaled = {name: np.int32(sizes) * rows // 40 for name, sizes in ROUTINGS.items()}
    return scaled | {"single rows": np.int32([1, 1, rows - 3, 1]), "huge": np.int32([3, *[2**31 - 1] * 3])}


def draw(*shapes, dtype=BF16):
    """Small integers keep every sum exact."""
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def slices(sizes):
    ends = np.cumsum(sizes, dtype=np.int64)
    return list(map(slice, ends - sizes, ends))


def over_rows(a, b, sizes):
    product = np.zeros((len(a), b.shape[-1]))
    for rows, matrix in zip(slices(sizes), b, strict=True):
        product[rows] = np.float64(a[rows]) @ np.float64(matrix)
    return product


def over_k(a, b, sizes):
    return np.stack([np.float64(a[rows]).T @ np.float64(b[rows]) for rows in slices(sizes)])


def assert_equal(got, wanted):
    for own, exact in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(own, F32), exact.astype(own.dtype).astype(F32), strict=True)


def both_passes(a, b, sizes, extra, dy, transpose_b=False, backend="cuda"):
    def layer(a, b, extra):
        def epilogue(acc):
            return 2 * acc + extra

        options = {"group_sizes": sizes, "transpose_b": transpose_b, "backend": backend}
        return jaxnorm.flex_gemm(a, b.mT if transpose_b else b, epilogue, **options)

    y, pullback = jax.vjp(layer, a, b, extra)
    return y, *pullback(dy.astype(F32))


def exact_passes(a, b, sizes, extra, dy):
    y = 2 * over_rows(a, b, sizes) + np.float64(extra)
    return y, 2 * over_rows(dy, b.mT, sizes), 2 * over_k(a, dy, sizes), np.float64(dy)


def arguments(m=40, k=24, n=16, sizes=ROUTINGS["too few"], dtype=BF16):
    a, b, extra, dy = draw((m, k), (len(sizes), k, n), (m, n), (m, n), dtype=dtype)
    return a, b, np.int32(sizes), extra, dy


def check_routings(m, k, n, dtype=BF16, **options):
    """One program serves them all. Then NaNs in a group, and past the last, must stay where they are."""
    function = jax.jit(functools.partial(both_passes, **options))
    a, b, _, extra, dy = arguments(m, k, n, dtype=dtype)
    for sizes in routings(m).values():
        assert_equal(function(a, b, sizes, extra, dy), exact_passes(a, b, sizes, extra, dy))
    sizes = routings(m)["too few"]
    for rows in (slices(sizes)[2], slice(sizes.sum(), None)):
        a[rows] = dy[rows] = np.nan
    assert_equal(function(a, b, sizes, extra, dy), exact_passes(a, b, sizes, extra, dy))
    jax.block_until_ready(function(a, b, np.int32([-5, 2 * m, -(2**31), 7]), extra, dy))


@pytest.mark.parametrize("transpose_b", [False, True])
def test_every_routing_runs_on_three_kernels(emulated, transpose_b):
    check_routings(40, 24, 16, transpose_b=transpose_b)
    assert sorted(call.ragged for call in emulated) == ["k", "rows", "rows"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_routing_without_a_kernel(backend):
    with jax.default_device(jax.devices("cpu")[0]):
        check_routings(40, 24, 16, backend=backend, transpose_b=backend == "auto")


def check_terms(m, k, n):
    """Gate and up as a pair, the sum that is their input's gradient, and their weights' gradients."""
    sizes = routings(m)["too few"]
    x, gate, up, d_gate, d_up = draw((m, k), (4, k, n), (4, k, n), (m, n), (m, n))

    @jax.jit
    def gemms(x, gate, up, d_gate, d_up, sizes):
        gemm = functools.partial(fused_gemm, backend="cuda", groups=sizes)
        pair = Term(factor(x), factor(gate, up, k_major=False))
        terms = [Term(factor(d_gate), factor(gate)), Term(factor(d_up), factor(up))]
        weights = Term(factor(x, k_major=False), factor(d_gate, d_up, k_major=False))
        return [
            *gemm([pair], lambda acc: [(acc[:, 0] - 2 * acc[:, 1]).astype(BF16)]),
            *gemm(terms, lambda acc: [acc.astype(BF16), acc.max(-1)]),
            *gemm([weights], lambda acc: [acc[:, :, 0], acc[:, :, 1]]),
        ]

    dx = over_rows(d_gate, gate.mT, sizes) + over_rows(d_up, up.mT, sizes)
    hidden = over_rows(x, gate, sizes) - 2 * over_rows(x, up, sizes)
    wanted = hidden, dx, dx.max(-1), over_k(x, d_gate, sizes), over_k(x, d_up, sizes)
    assert_equal(gemms(x, gate, up, d_gate, d_up, sizes), wanted)


def test_pairs_and_sums(emulated):
    check_terms(40, 24, 384)
    assert len(emulated) == 3


def check_captured(m, k, n):
    """A bias for each expert, a scale for each row, and a table that repeats down the rows."""
    sizes = routings(m)["too few"]
    a, b, bias, scale, table = draw((m, k), (4, k, n), (4, n), (m, 1), (8, n))
    index = np.minimum(np.searchsorted(np.cumsum(sizes), np.arange(m), "right"), 3)

    def epilogue(acc, bias, index):
        biased = (acc + bias[index]) * scale
        return [biased, (biased.reshape(-1, 8, n) + table).reshape(m, n).astype(BF16)]

    @jax.jit
    def layer(a, b, *captured):
        return jaxnorm.flex_gemm(
            a, b, lambda acc: epilogue(acc, *captured), group_sizes=sizes, backend="cuda"
        )

    assert_equal(layer(a, b, bias, index), epilogue(over_rows(a, b, sizes), bias, index))


def test_captured_arrays(emulated):
    check_captured(40, 24, 16)
    (call,) = emulated
    assert (1, 4, 1, 16) in call.operand_shapes  # the bias, which XLA has not repeated


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_table_with_indices_outside_it(emulated, kind):
    a, b, sizes, *_ = arguments(n=768)
    table, index, mesh = draw((4, 768))[0], np.arange(40, dtype=np.int8) % 11 - 5, make_mesh(kind, (2, 1))

    def epilogue(acc, index):
        rows = jnp.asarray(table).at[index]
        sharding = jax.typeof(acc).sharding if jax.typeof(acc).sharding.mesh.explicit_axes else None
        clipped, filled = (rows.get(mode=m, fill_value=7, out_sharding=sharding) for m in ("clip", "fill"))
        return [jnp.subtract(*jnp.split(acc + clipped, 2, -1)), acc * filled]

    def layer(a, index):
        return product(a, b, sizes, lambda acc: epilogue(acc, index))

    run = Run(layer, *placed(mesh, (a, index), [P("a")] * 2))
    assert_equal(run.results, map(np.asarray, epilogue(F32(over_rows(a, b, sizes)), index)))
    assert emulated[-1].operand_shapes == ((1, 4, 2, 384), (1, 5, 2, 384), (1, 20, 1, 1), (1, 20, 1, 1))


def check_vmap(m, k, n, in_axes):
    examples = [arguments(m, k, n, routings(m)[name]) for name in ("too few", "uneven", "too many")]
    examples = [[np.roll(x, i, 0) for x in example] for i, example in enumerate(examples)]
    examples = [
        [own if axis == 0 else first for own, first, axis in zip(example, examples[0], in_axes, strict=True)]
        for example in examples
    ]
    stacks = [np.stack(own) if axis == 0 else own[0] for axis, *own in zip(in_axes, *examples, strict=True)]
    wanted = map(np.stack, zip(*(exact_passes(*example) for example in examples), strict=True))
    assert_equal(jax.jit(jax.vmap(both_passes, in_axes))(*stacks), wanted)


@pytest.mark.parametrize("in_axes", [(0, 0, 0, 0, 0), (0, None, 0, None, 0), (None, None, 0, None, None)])
def test_vmap(emulated, in_axes):
    check_vmap(40, 24, 16, in_axes)
    assert len(emulated) == 3


def product(a, b, sizes, epilogue=lambda acc: acc, **options):
    return jaxnorm.flex_gemm(a, b, epilogue, group_sizes=sizes, **{"backend": "cuda"} | options)


def test_checkpoint_in_a_scan(emulated):
    a, b, sizes, _, dy = arguments()

    def total(b):
        layer = jax.checkpoint(lambda so_far, own: (so_far + (product(a, *own) * dy).sum(), None))
        return jax.lax.scan(layer, 0.0, (b, np.stack([sizes, sizes[::-1]])))[0]

    assert_equal(jax.jit(jax.grad(total))(np.stack([b, b])), [over_k(a, dy, s) for s in (sizes, sizes[::-1])])


def test_forward_mode_and_second_derivatives(emulated):
    a, b, sizes, _, dy = arguments()
    tangent = jax.jit(lambda a, b: jax.jvp(lambda a, b: product(a, b, sizes), (a, b), (a, b))[1])(a, b)
    db = jax.grad(lambda b, a: (product(a, b, sizes) * dy).sum())
    mixed = jax.jit(jax.grad(lambda a: (db(b, a) * b).sum().astype(F32)))(a)
    assert_equal([tangent, mixed], [2 * over_rows(a, b, sizes), over_rows(dy, b.mT, sizes)])


def test_experts_over_devices(emulated):
    """Each device has two experts, whose rows come first."""
    mesh, (a, b, sizes, extra, dy) = make_mesh("auto", (2, 1)), arguments(m=48)
    mapped = jax.shard_map(both_passes, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    parts = zip(*(np.split(x, 2) for x in (a, b, sizes, extra, dy)), strict=True)
    wanted = map(np.concatenate, zip(*(exact_passes(*part) for part in parts), strict=True))
    assert_equal(jax.jit(mapped)(a, b, sizes, extra, dy), wanted)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("rows", "weights", "result"),
    [(P("a"), P("b"), P("a")), (P("a"), P(None, "a", "b"), P("a", "b"))],
    ids=["experts", "columns"],
)
def test_a_mesh_keeps_the_kernels(emulated, kind, rows, weights, result):
    mesh, given = make_mesh(kind, (2, 2)), arguments(sizes=ROUTINGS["uneven"])
    function = functools.partial(both_passes, backend="auto")
    run = Run(function, *placed(mesh, given, [rows, weights, P(), result, result]))
    assert_equal(run.results, exact_passes(*given))
    assert {call.ragged for call in emulated} == {"rows", "k"}
    assert 20 in {call.rows for call in emulated if call.ragged == "rows"}


def test_hidden_shardings_keep_the_kernels(emulated, hidden_shardings):
    mesh, given = make_mesh("auto", (2, 2)), arguments()
    run = Run(functools.partial(both_passes, backend="auto"), *placed(mesh, given, [P("a")] * 5))
    assert_equal(run.results, exact_passes(*given))
    assert len(emulated) == 3


@pytest.mark.parametrize(
    ("epilogue", "reason"),
    [(lambda acc: acc.sum(0), "cannot reduce over rows"), (lambda acc: acc.cumsum(1), "cumsum")],
)
def test_the_kernel_multiplies_whatever_the_epilogue(emulated, epilogue, reason):
    a, b, sizes, *_ = arguments()
    with pytest.raises(jaxnorm.BackendError, match=reason):
        jax.jit(product, static_argnums=3)(a, b, sizes, epilogue)
    function = functools.partial(product, epilogue=epilogue, backend="auto")
    assert_equal([jax.jit(function)(a, b, sizes)], [epilogue(over_rows(a, b, sizes))])
    assert len(emulated) == 1
    assert reason in str(jaxnorm.explain(function, a, b, sizes))


@pytest.mark.parametrize("sizes", [np.int8([100, 100]), np.uint32([100, 2**32 - 1]), [100, 100]])
def test_sizes_of_any_integer_type(emulated, sizes):
    a, b = draw((200, 8), (2, 8, 8))
    assert_equal([product(a, b, sizes)], [over_rows(a, b, [100, 100])])


def test_no_rows(emulated):
    given = arguments(m=0)
    assert_equal(both_passes(*given), exact_passes(*given))


@pytest.mark.parametrize(
    ("a", "b", "sizes", "error", "words"),
    [
        ((8, 16), (2, 16, 8), np.ones(2, F32), TypeError, "group_sizes must hold integers, got float32"),
        ((8, 16), (2, 16, 8), "two", TypeError, "group_sizes must be an array of integers, got str"),
        ((8, 16), (2, 16, 8), 4, ValueError, "group_sizes must have shape (E,) with E of at least 1, got ()"),
        ((2, 4, 16), (2, 16, 8), [4, 4], ValueError, "a must have shape (M, K)"),
        ((8, 16), (3, 16, 8), [4, 4], ValueError, "b must have shape (2, 16, N)"),
        ((8, 16), (2, 8, 16), [4, 4], ValueError, "got (2, 8, 16)"),
        ((8, 16), (16, 8), [4, 4], ValueError, "got (16, 8)"),
    ],
)
def test_bad_arguments_are_named(a, b, sizes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        product(jnp.ones(a, BF16), jnp.ones(b, BF16), sizes)
