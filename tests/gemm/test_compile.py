"""The kernel compiles for Hopper, with no GPU."""

import functools

import jax
import pytest

import jaxnorm
from tests.gemm import cases, test_gathering, test_groups, test_terms
from tests.gemm.test_translate import called_from_deep


def lower(problem, **options):
    function = jax.jit(problem.function(backend="cuda", **options))
    return function.trace(*problem.arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "case", [*cases.SHIPPED, cases.residual, cases.blocks, cases.rotary], ids=lambda case: case.__name__
)
def test_case_compiles(hopper, few_multiprocessors, case):
    text = lower(
        cases.Problem(case, cases.ragged_shape(case, 384, 768), depth=1024),
        transpose_b=case is cases.residual,
    )
    assert "jaxnorm_cuda" in text and "dot_general" not in text


@pytest.mark.parametrize("name", ["a sum of every orientation", "an FP8 pair with a 16-bit adapter"])
def test_a_combination_of_terms_compiles(hopper, name):
    terms, _ = test_terms.draw_terms(test_terms.COMBINATIONS[name], rows=8)
    text = jax.jit(test_terms.gemm).trace(terms).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxnorm_cuda" in text and "dot_general" not in text


def test_the_ragged_forms_compile(hopper):
    traced = jax.jit(test_groups.both_passes).trace(*test_groups.arguments())
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxnorm_cuda") == 3 and "ragged_dot" not in text


def test_the_gathering_forms_compile(hopper):
    traced = jax.jit(test_gathering.products, static_argnums=5).trace(
        *test_gathering.arguments(), ("rows", "b")
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxnorm_cuda") == 2 and "stablehlo.gather" not in text


def test_long_rows_of_statistics_are_stored_transposed(hopper):
    assert "tensor<1x1026x1x24xbf16>" in lower(cases.Problem(cases.long_statistics, (24, 65664), depth=8))


def test_narrow_formats_compile(hopper):
    def case(acc, draw):
        few = cases.cols(acc, 8)[..., :2].reshape(8, -1)
        return cases.half_ptx(few, draw), cases.e8m0_scales(few, draw)

    assert "jaxnorm_cuda" in lower(cases.Problem(case, (8, 2048)))


def test_every_pointwise_operation_compiles(hopper):
    assert "jaxnorm_cuda" in lower(cases.Problem(cases.every_operation, (8, 256)))


def test_a_long_chain_compiles_deep_in_the_stack(hopper):
    def case(acc, draw):
        return functools.reduce(lambda x, _: -x, range(120), cases.cols(acc, 64)[..., 0])

    assert "jaxnorm_cuda" in called_from_deep(700, lambda: lower(cases.Problem(case, (8, 64))))


def test_inline_ptx_may_end_in_a_comment(hopper):
    def case(acc, draw):
        return jaxnorm.inline_ptx("abs.f32 $0, $1; // there is no $2", acc, reference=abs)

    assert "jaxnorm_cuda" in lower(cases.Problem(case, (8, 8)))


def test_new_shapes_and_values_compile_nothing(hopper):
    lower(cases.Problem(cases.vectors, (40, 128)))
    compiles = jaxnorm.cache_info().compiles
    lower(cases.Problem(cases.vectors, (3, 11, 120), depth=128, seed=1))
    assert jaxnorm.cache_info().compiles == compiles
