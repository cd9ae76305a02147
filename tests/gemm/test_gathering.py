"""Ragged GEMMs with a factor that is a table and an index. test_groups_on_gpu.py runs the kernel."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.spec.gemm import Factor, Term
from tests.gemm.cases import BF16
from tests.gemm.test_groups import assert_equal, draw, over_k, over_rows, routings, slices
from tests.support.meshes import Run, make_mesh, placed

# Where the groups cut the rows, and then where they cut K, with `a` or `b` as the gathered factor.
FORMS = ("rows", "a", "b")


def products(table, index, weights, dense, sizes, forms=FORMS, backend="cuda"):
    rows, others = Factor((table,), index=index), Factor((dense,), False)
    along_k = dataclasses.replace(rows, k_major=False)
    terms = {"rows": (rows, Factor((weights,), False)), "a": (along_k, others), "b": (others, along_k)}
    gemm = functools.partial(fused_gemm, backend=backend, groups=sizes)
    return [gemm([Term(*terms[form])], lambda acc: [acc])[0] for form in forms]


def exact_products(table, index, weights, dense, sizes, forms=FORMS):
    rows = np.where(((index >= 0) & (index < len(table)))[:, None], table[index % len(table)], 0)
    exact = {"rows": (over_rows, rows, weights), "a": (over_k, rows, dense), "b": (over_k, dense, rows)}
    return [exact[form][0](*exact[form][1:], sizes) for form in forms]


def arguments(m=40, k=24, n=16, dtype=BF16, tokens=13):
    """Some indices lie outside the table, and none names its first row."""
    table, weights, dense = draw((tokens, k), (4, k, n), (m, n), dtype=dtype)
    index = np.random.default_rng(1).integers(1, tokens, m, np.int32)
    index[3::11] = np.resize([-1, tokens, 2**31 - 1, -(2**31)], len(index[3::11]))
    return table, index, weights, dense, routings(m)["too few"]


def check_routings(*shape, forms=FORMS, backend="cuda", **options):
    """The table's first row is NaN. It must reach nothing but the group that names it."""
    function = jax.jit(functools.partial(products, forms=forms, backend=backend))
    table, index, *_, last = given = arguments(*shape, **options)
    table[0] = np.nan
    for sizes in routings(len(index)).values():
        assert_equal(function(*given[:-1], sizes), exact_products(*given[:-1], sizes, forms))
    index[slices(last)[2]] = index[last.sum() :] = 0
    assert_equal(function(*given), exact_products(*given, forms))


def test_every_routing(emulated):
    check_routings()
    assert sorted((call.ragged, *call.gathered) for call in emulated) == [
        ("k", "a"),
        ("k", "b"),
        ("rows", "a"),
    ]


def test_every_routing_without_a_kernel():
    with jax.default_device(jax.devices("cpu")[0]):
        check_routings(backend="reference")


def check_batch(*shape, backend="cuda"):
    examples = [[np.roll(x, i, 0) for x in arguments(*shape)] for i in range(3)]
    found = jax.jit(functools.partial(products, backend=backend))(*map(np.stack, zip(*examples, strict=True)))
    assert_equal(found, map(np.stack, zip(*(exact_products(*own) for own in examples), strict=True)))


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_each_example_has_its_own_table(emulated, backend):
    check_batch(backend=backend)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_mesh_splits_the_index_and_keeps_the_table_whole(emulated, kind):
    given, specs = arguments(tokens=14), [P("a"), P("a"), P(None, None, "b"), P("a", "b"), P()]
    run = Run(functools.partial(products, backend="auto"), *placed(make_mesh(kind, (2, 2)), given, specs))
    assert_equal(run.results, exact_products(*given))
    a = next(call for call in reversed(emulated) if call.ragged == "rows").terms[0].a
    assert (a.values[0].shape, a.index.shape) == ((1, 14, 24), (1, 20))


def test_explain_names_the_gathered_factor(emulated):
    calls = jaxnorm.explain(products, *arguments())
    assert [call.sizes.split(", ")[-1] for call in calls] == ["gathering a", "gathering a", "gathering b"]


def test_two_gathered_factors_are_refused(emulated):
    table, index, _, _, sizes = arguments()
    rows = Factor((table,), False, index=index)
    with pytest.raises(jaxnorm.BackendError, match="gathers one factor"):
        fused_gemm([Term(rows, rows)], lambda acc: [acc], "cuda", groups=sizes)
