"""The kernel against float64. `backend="cuda"` raises rather than fall back, so it is the kernel that runs.

To look for races and stray accesses:
    compute-sanitizer --tool memcheck pytest tests/gemm/test_on_gpu.py -k ragged
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import epilogues
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning, tuning
from jaxnorm.backends.cuda.gemm.config import Tiling
from tests.gemm import cases, test_axes, test_pairs, test_terms, test_transforms
from tests.gemm.cases import BF16, F16, F32
from tests.gemm.test_translate import RandomEpilogue

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_hopper():
    if device.target().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


def run(problem, **options):
    problem.check(jax.device_get(jax.jit(problem.function(backend="cuda", **options))(*problem.arguments)))


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_ragged(few_multiprocessors, case):
    run(cases.Problem(case, cases.ragged_shape(case, 370, 744), depth=456))


@pytest.mark.parametrize("halves", [1, 2])
def test_long_rows_of_statistics(halves):
    def of_halves(acc, draw):
        return cases.long_statistics(jnp.maximum(*jnp.split(acc, 2, axis=-1)), draw)

    run(cases.Problem(of_halves if halves == 2 else cases.long_statistics, (203, halves * 65664), depth=64))


def test_long_rows_of_statistics_in_a_batch():
    a, b = (jax.random.normal(jax.random.key(0), shape, BF16) for shape in ((3, 70, 64), (3, 64, 32832)))

    def maxima(backend):
        gemm = jax.vmap(
            lambda a, b: jaxnorm.flex_gemm(a, b, lambda z: cases.cols(z, 64).max(-1), backend=backend)
        )
        return jax.jit(gemm)(a, b)

    np.testing.assert_allclose(maxima("cuda"), maxima("reference"), rtol=1e-5)


def mixed(acc, draw):
    """A streamed operand, vectors, two halves, and groups on both axes."""
    stream = acc * draw((*acc.shape[:-1], 1), F32) + draw(acc.shape, BF16) + draw(acc.shape[-1:], BF16)
    narrowed = jnp.maximum(*jnp.split(stream, 2, axis=-1))
    return stream.astype(F16), cases.cols(narrowed, 8).min(-1), cases.rows(narrowed, 32).max(1)


@pytest.mark.parametrize("tiling", tuning.STEP_TIMES, ids=lambda t: f"{t.tile_m}x{t.tile_n}-{t.pingpong}")
@pytest.mark.parametrize(("dtype", "transpose_b"), [(BF16, False), (F16, True)])
def test_several_tiles_a_block(monkeypatch, tiling, dtype, transpose_b):
    monkeypatch.setattr(tuning, "STEP_TIMES", {tiling: (1.0, 1.0)})
    case = mixed if tiling.tile_n % 128 == 0 else cases.tiles  # two halves need 64 columns each
    run(cases.Problem(case, (3, 1056, 3088), depth=328, dtype=dtype), transpose_b=transpose_b)


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        (name, tiling)
        for name in test_terms.COMBINATIONS
        for tiling in (scaled_tuning if "FP8" in name else tuning).STEP_TIMES
        if tiling.tile_n % 128 == 0 or "pair" not in name  # Two halves need 64 columns each.
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, dataclasses.astuple(value))),
)
def test_a_ragged_combination_of_terms(few_multiprocessors, monkeypatch, name, tiling):
    monkeypatch.setattr(scaled_tuning if "FP8" in name else tuning, "STEP_TIMES", {tiling: (1.0, 1.0)})
    test_terms.check(name, rows=376)


@pytest.mark.parametrize("tile_n", [128, 256])
def test_streamed_tables(few_multiprocessors, monkeypatch, tile_n):
    """These tiles leave too few registers for the tables, which then come by TMA."""
    tiling = Tiling(128, tile_n, pingpong=tile_n == 128, cluster_m=2)
    monkeypatch.setattr(tuning, "STEP_TIMES", {tiling: (1.0, 1.0)})
    run(cases.Problem(cases.tables, (384, 640)))


@pytest.mark.parametrize("seed", range(4))
def test_random_epilogue(seed):
    run(cases.Problem(RandomEpilogue(seed), (2, 144, 768), depth=8, seed=seed))


@pytest.mark.parametrize(("dtype", "reach"), [(BF16, 70), (F16, 12)])
def test_pairs_round_as_single_steps_do(dtype, reach):
    test_pairs.check_bits(dtype, reach)


def test_fast_math_keeps_its_error_bounds():
    x = np.linspace(-12, 12, 2**16, dtype=F32).reshape(-1, 128)
    zeros = np.zeros((len(x), 8), BF16), np.zeros((8, 128), BF16)

    def epilogue(acc):
        return jnp.tanh(acc + x), jax.nn.gelu(acc + x), (acc + x).astype(BF16).astype(F32)

    tanh, gelu, unrounded = jaxnorm.flex_gemm(*zeros, epilogue, fast_math=True, backend="cuda")
    wide = x.astype(np.float64)
    exact_gelu = wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
    np.testing.assert_allclose(tanh, np.tanh(wide), rtol=2**-11)
    assert (np.abs(np.asarray(gelu) - exact_gelu) <= np.abs(wide) / 4096).all()
    np.testing.assert_array_equal(unrounded, x)


def test_a_batch_of_weights_with_heads():
    spelling = "btk,bhsk->bths"
    args, options = test_axes.factors(spelling), test_axes.SPELLINGS[spelling]
    got = jaxnorm.flex_gemm(*args, test_axes.centred, backend="cuda", **options)
    test_transforms.assert_same(got, test_axes.plain(spelling, *args))


def test_smallest_shapes():
    for shape in ((8,), (1, 8), (129, 264)):
        run(cases.Problem(cases.plain, shape, depth=8))


def test_vmap_over_b_and_gradients():
    layer, plain, gradient = test_transforms.layer, test_transforms.plain_layer, test_transforms.gradient
    args = [np.stack([array, array[::-1]]) for array in test_transforms.arguments(70)]
    test_transforms.assert_same(*(jax.jit(jax.vmap(f))(*args) for f in (layer, plain)))
    test_transforms.assert_gradients(*(jax.jit(jax.vmap(gradient(f)))(*args) for f in (layer, plain)))


def test_fp8_scales_are_exact_for_every_bf16_maximum():
    """Each row's only value is one of the bf16 numbers from 2^-15 up, infinity and NaN included."""
    a = np.zeros((0x7F82 - 0x3800, 8), np.uint16)
    a[:, 0] = np.arange(0x3800, 0x7F82)
    b = np.zeros((8, 128), BF16)
    b[0] = np.linspace(1, -1, 128)
    got, wanted = (
        jaxnorm.flex_gemm(a.view(BF16), b, epilogues.quantize, backend=name) for name in ("cuda", "reference")
    )
    cases.assert_close(got.values, wanted.values)
    np.testing.assert_array_equal(got.scales, wanted.scales)


def test_offsets_beyond_32_bits():
    rows, width = 2**20 + 1, 4096

    @jax.jit
    def corners(last):
        a = jnp.zeros((rows, 8), BF16).at[-1].set(last)
        out = jaxnorm.flex_gemm(
            a, jnp.ones((8, width), BF16), lambda acc: acc.astype(jnp.int8), backend="cuda"
        )
        return out[-1].min(), out[:-1].max()

    assert corners(1) == (8, 0)


def test_misaligned_views():
    """XLA hands a custom call a slice of a larger buffer without copying it."""
    problem = cases.Problem(cases.residual, (40, 128))
    function = problem.function(backend="cuda")

    @jax.jit
    def of_views(*padded):
        return function(
            *(x[1:].reshape(like.shape) for x, like in zip(padded, problem.arguments, strict=True))
        )

    problem.check(jax.device_get(of_views(*(np.pad(x.ravel(), (1, 0)) for x in problem.arguments))))
