"""The FP8 kernels themselves. They are asked for by name, so none of this can pass on the reference."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import Fp8, epilogues
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning
from tests.fp8.factors import BLOCKS, SPECS, assert_quantizes, draw, name, rows_of_many_sizes
from tests.support.meshes import assert_close
from tests.support.sanitizer import each_tool, sanitized_output

pytestmark = pytest.mark.gpu

QUANTIZE_CASES = [
    (Fp8(), jnp.bfloat16),
    (BLOCKS, jnp.bfloat16),
    (Fp8(32, "ue8m0", "packed32"), jnp.float16),
    (Fp8(128, "ue8m0", "column"), jnp.float32),
    (Fp8(128, "pow2", "column", block_rows=128), jnp.float32),
    (Fp8(32, "ue8m0", "packed16", block_rows=128), jnp.bfloat16),
]
multiply = partial(jaxnorm.flex_gemm, transpose_b=True, backend="cuda")


@pytest.fixture
def needs_hopper():
    if device.target().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


def check_product(a_shape, n, a_spec, b_spec, halves=False):
    def epilogue(acc, split):
        return (acc if not halves else split(acc, 2, -1)[0] - 2 * split(acc, 2, -1)[1]) + residual

    (a, a64), (b, b64) = draw(a_shape, a_spec), draw((n, a_shape[-1]), b_spec)
    residual = (
        np.random.default_rng(0).standard_normal((*a_shape[:-1], n // (1 + halves))).astype(jnp.bfloat16)
    )
    actual = multiply(a, b, partial(epilogue, split=jnp.split))
    assert_close(actual, epilogue(a64 @ b64.T, np.split).astype(np.float32))


def check_quantize(spec, dtype):
    x = rows_of_many_sizes((3, 133, 5 * spec.group_size), dtype)
    assert_quantizes(jaxnorm.quantize(x, spec, backend="cuda"), x)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("tiling", scaled_tuning.STEP_TIMES, ids=str)
def test_every_tiling_with_ragged_edges(needs_hopper, few_multiprocessors, monkeypatch, tiling, halves):
    monkeypatch.setattr(scaled_tuning, "STEP_TIMES", {tiling: (1, 1)})
    jax.clear_caches()
    check_product((601, 9 * 128), 768 if halves else 584, *SPECS[0], halves)


@pytest.mark.parametrize(("a_spec", "b_spec"), SPECS, ids=name)
@pytest.mark.parametrize("k", [128, 640])
def test_every_format_and_layout(needs_hopper, a_spec, b_spec, k):
    check_product((3, 133, k), 392, a_spec, b_spec)


def test_a_second_half_that_starts_inside_a_block(needs_hopper):
    check_product((70, 256), 2 * 192, *SPECS[0], halves=True)


def test_each_example_of_a_vmap_has_its_own_scales(needs_hopper):
    (a, a64), (b, b64) = draw((3, 70, 256), SPECS[1][0]), draw((3, 136, 256), SPECS[1][1])
    assert_close(jax.vmap(partial(multiply, epilogue=jnp.negative))(a, b), (-a64 @ b64.mT).astype(np.float32))


def test_a_nan_spoils_only_its_own_row(needs_hopper):
    x, spec = np.ones((5, 256), np.float32), Fp8(128, "ue8m0")
    x[-1, 200] = np.nan
    y = multiply(jaxnorm.quantize(x, spec, backend="cuda"), draw((8, 256), BLOCKS)[0], jnp.negative)
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(5)[:, None] == 4, y.shape))


def test_a_long_sum_is_no_less_accurate_than_a_short_one(needs_hopper):
    """All terms are positive, so what the tensor cores truncate would add up if they kept the whole sum."""

    def error(k):
        x, w = np.random.default_rng(0).uniform(size=(2, 128, k)).astype(np.float32)
        a, b = jaxnorm.quantize(x), jaxnorm.quantize(w, BLOCKS)
        exact = np.asarray(a.dequantize(), np.float64) @ np.asarray(b.dequantize(), np.float64).T
        return np.linalg.norm(np.asarray(multiply(a, b, jnp.negative)) + exact) / np.linalg.norm(exact)

    assert error(16384) < 1.5 * error(128) < 2**-9


def test_swiglu_to_fp8_quantises_what_swiglu_gives(needs_hopper):
    def epilogue(acc):
        return epilogues.quantize(epilogues.swiglu(acc), Fp8(keep_unquantized=True))

    (a, a64), (b, b64) = draw((300, 256)), draw((768, 256), BLOCKS)
    hidden, (gate, up) = multiply(a, b, epilogue), np.split(a64 @ b64.T, 2, -1)
    assert_quantizes(hidden, hidden.unquantized)
    expected = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(np.asarray(hidden.unquantized, np.float64), expected, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(("spec", "dtype"), QUANTIZE_CASES)
def test_quantize(spec, dtype):
    if not device.target().has_fp8:
        pytest.skip("needs FP8 conversions")
    check_quantize(spec, dtype)
    x = rows_of_many_sizes((3, 133, 5 * spec.group_size), dtype)
    x[0, 1, 2], x[1, 130, -1] = np.nan, np.inf
    kernel, reference = (
        jax.jit(partial(jaxnorm.quantize, spec=spec, backend=b))(x) for b in ("cuda", "reference")
    )
    for pair in ((kernel.values, reference.values), (kernel.scales, reference.scales)):
        np.testing.assert_array_equal(*(np.asarray(array).astype(np.float64) for array in pair))


@each_tool
def test_the_sanitizer_is_content(needs_hopper, tool):
    assert "checked every case" in sanitized_output(tool, "tests.fp8.test_on_gpu")


if __name__ == "__main__":
    widest = next(iter(scaled_tuning.STEP_TIMES))
    check_product((3, 33, 9 * 128), 136, *SPECS[3])
    scaled_tuning.STEP_TIMES = {widest: (1, 1)}
    small_gpu = dataclasses.replace(device.target(), multiprocessors=4)  # so that clusters take several tiles
    device.target = lambda: small_gpu
    check_product((150, 9 * 128), 5 * 256 + 8, *SPECS[0])
    for case in QUANTIZE_CASES[2::3]:
        check_quantize(*case)
    print("checked every case")
