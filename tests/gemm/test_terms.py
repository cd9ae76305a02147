"""The parts of a GEMM's description combine freely. test_on_gpu.py runs these checks on the kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import Fp8
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops.gemm.op import Gemm, fused_gemm
from jaxnorm.ops.gemm.terms import accumulator_type, factor
from jaxnorm.spec.gemm import Factor, GemmInputs, Term
from tests.fp8 import factors as fp8
from tests.gemm.cases import BF16, F16, F32
from tests.support.meshes import Run, assert_close, make_mesh, placed

HALF = 384  # of N


class Side(NamedTuple):
    kind: Any = BF16  # a dtype, or an `Fp8`
    k_major: bool = True
    arrays: int = 1


ROWS, COLUMNS, PAIR = Side(), Side(k_major=False), Side(k_major=False, arrays=2)
GROUPS, BLOCKS, BLOCK_PAIR = Side(Fp8()), Side(fp8.BLOCKS), Side(fp8.BLOCKS, arrays=2)
# Each term's K, a and b. A 16-bit K ends inside a step.
COMBINATIONS = {
    "a sum": [(200, ROWS, COLUMNS), (8, ROWS, COLUMNS), (328, ROWS, COLUMNS)],
    "a sum of every orientation": [
        (72, COLUMNS, COLUMNS),
        (200, Side(F16), Side(F16)),
        (8, COLUMNS, ROWS),
        (136, ROWS, COLUMNS),
    ],
    "a pair": [(200, ROWS, PAIR)],
    "a sum with a transposed pair": [(200, ROWS, Side(arrays=2)), (16, ROWS, ROWS)],
    "an FP8 pair": [(384, GROUPS, BLOCK_PAIR)],
    "an FP8 sum": [(256, GROUPS, BLOCKS), (640, *map(Side, fp8.SPECS[3]))],
    "an FP8 pair with a 16-bit adapter": [(384, GROUPS, BLOCK_PAIR), (16, ROWS, PAIR)],
}


def draw_terms(combination, rows, lead=()):
    """The terms, and their sum in float64. Small integers keep the tensor cores exact."""

    def draw(side, extent, k, seed):
        """A factor, and its value with K last."""
        shape, seeds = (*lead, extent // side.arrays, k), range(seed, seed + side.arrays)
        if isinstance(side.kind, Fp8):
            arrays, values = zip(*(fp8.draw(shape, side.kind, own) for own in seeds), strict=True)
        else:
            values = [np.random.default_rng(own).integers(-4, 5, shape) / 8 for own in seeds]
            arrays = [(value if side.k_major else value.mT).astype(side.kind) for value in values]
        return factor(*arrays, k_major=side.k_major), np.concatenate(values, -2)

    drawn = [(draw(a, rows, k, k), draw(b, 2 * HALF, k, k + 1)) for k, a, b in combination]
    terms = [Term(a, b) for (a, _), (b, _) in drawn]
    if has_pair(terms):
        terms = [Term(a, b if len(b.values) > 1 else packed(b)) for a, b in terms]
    return terms, sum(a @ b.mT for (_, a), (_, b) in drawn)


def packed(b):
    """One array that holds both halves, with the axis that a pair's product has."""
    return Factor((b.values[0].reshape(2, HALF, -1),), roles="nnk")


def epilogue(acc, halves):
    biased = acc + np.arange(2 * HALF, dtype=F32) / 64
    return [biased[..., :HALF] - 2 * biased[..., HALF:] if halves else biased]


def has_pair(terms):
    return any(len(b.values) > 1 for _, b in terms)


def gemm(terms, backend="cuda"):
    def on_columns(acc):
        return epilogue(acc.reshape(*acc.shape[:-2], -1), True) if has_pair(terms) else epilogue(acc, False)

    return fused_gemm(terms, on_columns, backend)[0]


def check(name, rows, backend="cuda", transform=lambda function: function, lead=()):
    terms, total = draw_terms(COMBINATIONS[name], rows, lead)
    got = jax.jit(transform(lambda terms: gemm(terms, backend)))(terms)
    assert_close(got, epilogue(total, has_pair(terms))[0].astype(F32))


@pytest.mark.parametrize("name", COMBINATIONS)
def test_a_combination_is_one_launch_and_means_its_sum(emulated, monkeypatch, name):
    check(name, rows=8)
    assert [len(call.terms) for call in emulated] == [len(COMBINATIONS[name])]
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_80")  # It has no GEMM kernel, so the reference runs.
    check(name, rows=8, backend="auto")
    assert len(emulated) == 1


@pytest.mark.parametrize("name", ["a sum of every orientation", "an FP8 pair with a 16-bit adapter"])
def test_a_mapped_combination_is_one_launch(emulated, name):
    check(name, rows=8, transform=jax.vmap, lead=(3,))
    assert [call.batch for call in emulated] == [3]


def test_only_a_transposed_a_is_mapped(emulated):
    ((a, b),), total = draw_terms([(16, COLUMNS, COLUMNS)], rows=8)
    both = jax.tree.map(lambda x: np.stack([x, -x]), a)
    got = jax.vmap(lambda a: gemm([Term(a, b)]))(both)
    assert_close(got, epilogue(np.stack([total, -total]), False)[0].astype(F32))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_device_sums_its_own_rows(emulated, kind):
    mesh, (terms, total) = make_mesh(kind), draw_terms([(128, GROUPS, BLOCKS), (24, COLUMNS, ROWS)], rows=16)
    leaves, tree = jax.tree.flatten(terms)
    specs = [P("a"), P("a"), P(), P(), P(None, "a"), P()]
    run = Run(gemm, tree.unflatten(placed(mesh, leaves, specs)))
    assert_close(run.results, epilogue(total, False)[0].astype(F32))
    assert (emulated[-1].rows, dict(run.traffic)) == (8, {})


def test_gradients_reach_every_array(emulated):
    terms, _ = draw_terms([(16, COLUMNS, PAIR), (24, ROWS, ROWS)], rows=8)
    op = Gemm(Graph(lambda acc: [acc[:, 0] - acc[:, 1]], accumulator_type(terms)), "cuda")
    weights = np.random.default_rng(0).integers(-1, 2, (8, HALF)).astype(F32)

    def plain(a, left, right, c, d):
        return jnp.subtract(
            *jnp.split(a.T @ jnp.concatenate([left, right], 1) + c @ d.reshape(2 * HALF, -1).T, 2, -1)
        )

    got = jax.jit(jax.grad(lambda terms: (op(GemmInputs(terms, []))[0] * weights).sum()))(terms)
    wanted = jax.grad(lambda arrays: (plain(*arrays) * weights).sum())(
        [F32(x) for x in jax.tree.leaves(terms)]
    )
    for own, exact in zip(jax.tree.leaves(got), wanted, strict=True):
        np.testing.assert_array_equal(own, exact.astype(BF16))


@pytest.mark.parametrize(
    ("term", "rows", "reason"),
    [
        ((128, GROUPS, ROWS), 8, "an FP8 factor by a wider one"),
        ((16, ROWS, Side(F16)), 8, "cannot multiply bfloat16 by float16"),
        ((16, Side(F32), Side(F32)), 8, "not float32"),
        ((12, ROWS, ROWS), 8, "multiples of 8, got 12"),
        ((16, COLUMNS, ROWS), 12, "the rows of a transposed a"),
    ],
)
def test_a_term_that_the_hardware_cannot_multiply_is_refused(emulated, term, rows, reason):
    terms, total = draw_terms([(16, ROWS, ROWS), term], rows)
    with pytest.raises(jaxnorm.BackendError, match=reason):
        gemm(terms)
    assert_close(gemm(terms, "auto"), epilogue(total, False)[0].astype(F32))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_device_pairs_the_halves_of_one_array(emulated, kind):
    terms, total = draw_terms([(16, ROWS, COLUMNS)], rows=16)
    leaves, tree = jax.tree.flatten(terms)
    terms = tree.unflatten(placed(make_mesh(kind), leaves, [P("a"), P()]))
    run = Run(lambda terms: fused_gemm(terms, lambda acc: epilogue(acc, True), "cuda")[0], terms)
    assert_close(run.results, epilogue(total, True)[0].astype(F32))
    assert (emulated[-1].rows, emulated[-1].program.halves) == (8, 2)
