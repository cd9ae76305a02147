"""Small inputs of the kinds that have broken other fused norms, with their right answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.conformance.harness import BF16, F16, F32, Case, Sample, assert_same_bits, check
from tests.conformance.oracle import Oracle


def gradients(x, weight, backend):
    """Of RMSNorm, for a cotangent of ones."""

    def total(x, weight):
        return jaxnorm.rms_norm(x, weight, backend=backend).astype(F32).sum()

    return jax.jit(jax.grad(total, (0, 1)))(x, weight)


@pytest.mark.gpu
def test_offsets_do_not_overflow_32_bits():
    rows, width = 4194305, 512

    def extremes(array):
        return jnp.stack(
            [f(part.astype(F32)) for part in (array[:-1], array[-1]) for f in (jnp.min, jnp.max)]
        )

    @jax.jit
    def run(weight):
        x = (jax.lax.broadcasted_iota(np.int32, (rows, width), 0) == rows - 1).astype(F16)
        y, pullback = jax.vjp(lambda x, w: jaxnorm.rms_norm(x, w, backend="cuda"), x, weight)
        dx, dweight = pullback(jnp.ones_like(y))
        quantized = jaxnorm.rms_norm(x, weight, quantize=jaxnorm.Fp8(), backend="cuda")
        return *map(extremes, (y, dx, quantized.values, quantized.scales)), dweight

    y, dx, values, scales, dweight = run(np.ones(width, F32))
    np.testing.assert_array_equal(y, [0, 0, 1, 1])
    np.testing.assert_allclose(dx, [1000, 1000, 1e-6, 1e-6], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(values, [0, 0, 448, 448])
    np.testing.assert_array_equal(scales, np.float32([2.0**-126, 2.0**-126, 1 / 448, 1 / 448]))
    np.testing.assert_allclose(dweight, 1, rtol=2e-6)


def test_an_odd_width_stays_out_of_the_next_row(backend):
    check(Case("rms_norm", (7, 769), F16), backend)


def test_padding_lanes_stay_out_of_the_variance(backend):
    y = jaxnorm.layer_norm(np.float32([1, 2, 3]), backend=backend)
    np.testing.assert_allclose(y, [-1.2247, 0, 1.2247], atol=5e-5)


def test_zero_rows(backend):
    x, weight = np.ones((3, 0, 2520), BF16), np.ones(2520, BF16)
    dx, dweight = gradients(x, weight, backend)
    quantized = jaxnorm.rms_norm(x[..., :256], quantize=jaxnorm.Fp8(), backend=backend)
    assert jaxnorm.rms_norm(x, weight, backend=backend).shape == dx.shape == x.shape
    assert (quantized.values.shape, quantized.scales.shape) == ((3, 0, 256), (3, 0, 2))
    assert_same_bits(dweight, np.zeros_like(weight))


def test_a_slice_may_be_misaligned(backend):
    buffer = np.random.default_rng(0).normal(size=513).astype(BF16)
    y = jax.jit(lambda b: jaxnorm.rms_norm(b[1:].reshape(4, 128), backend=backend))(buffer)
    Oracle({"x": buffer[1:].reshape(4, 128)}, {}, center=False).y.admits("y", y)


def test_a_result_may_land_misaligned_on_its_own_input(backend):
    buffer = np.random.default_rng(0).normal(size=4096 * 128 + 1).astype(BF16)

    def shift(b):
        return b.at[1:].set(jaxnorm.rms_norm(b[:-1].reshape(4096, 128), backend=backend).ravel())

    y = jax.jit(shift, donate_argnums=0)(jax.device_put(buffer.copy()))[1:].reshape(4096, 128)
    Oracle({"x": buffer[:-1].reshape(4096, 128)}, {}, center=False).y.admits("y", y)


def test_the_steps_of_a_scan_may_be_misaligned(backend):
    x = np.random.default_rng(0).normal(size=(3, 1, 7)).astype(BF16)
    y = jax.jit(lambda x: jax.lax.map(lambda row: jaxnorm.rms_norm(row, backend=backend), x))(x)
    Oracle({"x": x}, {}, center=False).y.admits("y", y)


def test_squares_do_not_overflow_float16(backend):
    np.testing.assert_array_equal(jaxnorm.rms_norm(np.full((1, 512), 300, F16), backend=backend), 1)


@pytest.mark.parametrize("repeats", [1, 32768])
def test_the_variance_survives_a_large_mean(backend, repeats):
    x = np.tile(np.float32([1, 2, 3, 4]) + 1e4, repeats)
    expected = np.tile([-1.3416, -0.4472, 0.4472, 1.3416], repeats)
    np.testing.assert_allclose(jaxnorm.layer_norm(x, backend=backend), expected, atol=5e-5)


@pytest.mark.parametrize("width", [768, 1001])
def test_a_constant_row_is_centred_to_zero(backend, width):
    x = np.repeat(np.float32([[1000.1], [-0.7], [33333.3], [1.2345e10]]), width, axis=1)
    dy = np.resize(np.float32([1, -1, 0, 0, 0, 0, 0]), x.shape)
    y, pullback = jax.vjp(lambda x, w: jaxnorm.layer_norm(x, w, backend=backend), x, np.ones(width, F32))
    dx, dweight = pullback(dy)
    np.testing.assert_array_equal(y, 0)
    np.testing.assert_array_equal(dweight, 0)
    np.testing.assert_allclose(dx, 1000 * (dy - dy.mean(-1, keepdims=True)), atol=1e-3)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 4100), (BF16, 200008), (F16, 20008)], ids=str)
def test_a_constant_16_bit_row_is_centred_to_zero(backend, dtype, width):
    x = np.repeat(np.array([[1004], [-0.7], [33333.3]], dtype), width, axis=1)
    np.testing.assert_array_equal(jaxnorm.layer_norm(x, backend=backend).astype(F32), 0)


def test_the_mean_may_lie_between_two_floats(backend):
    x = np.tile([np.float32(1000.1), np.nextafter(np.float32(1000.1), np.float32(2000))], 384)
    expected = np.tile([-1, 1], 384) * 2.0**-15 / np.sqrt(2.0**-30 + 1e-6)
    np.testing.assert_allclose(jaxnorm.layer_norm(x, backend=backend), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(32769, 8), (1025, 32)], ids=str)
def test_every_row_enters_dw_in_float32(backend, shape):
    _, dweight = gradients(np.ones(shape, BF16), np.ones(shape[1], F32), backend)
    np.testing.assert_allclose(dweight, shape[0], rtol=1e-4)


def test_idle_blocks_leave_no_garbage_in_dw(backend):
    jax.block_until_ready(
        [jax.device_put(np.full(2**n, np.nan, F32)) for n in range(5, 22) for _ in range(3)]
    )
    _, dweight = gradients(np.ones((1, 32), BF16), np.ones(32, F32), backend)
    np.testing.assert_allclose(dweight, 1, rtol=2e-6)


def test_gemma_adds_its_offset_in_float32(backend):
    y = jaxnorm.gemma_rms_norm(np.array([1, 2], BF16), np.full(2, 2**-8, BF16), backend=backend)
    assert float(y[0]) == 0.63671875


@pytest.mark.parametrize(("round_residual", "expected"), [(False, 1.3828125), (True, 1.390625)])
def test_the_residual_is_rounded_only_on_request(backend, round_residual, expected):
    x, residual = np.array([[1, 5], [2**-8, 0]], BF16)
    y, _ = jaxnorm.fused_add_rms_norm(x, residual, round_residual=round_residual, backend=backend)
    assert float(y[1]) == expected


def test_the_cotangent_of_the_stream_bypasses_the_norm(backend):
    x, zeros, ones = np.float32([[3, 4], [0, 0], [1, 1]])
    norm = jax.tree_util.Partial(jaxnorm.fused_add_rms_norm, residual=zeros, backend=backend)
    np.testing.assert_array_equal(jax.vjp(norm, x)[1]((zeros, ones))[0], ones)
    np.testing.assert_array_equal(jax.grad(lambda x: norm(x)[1].sum())(x), ones)


def test_the_bits_of_a_row_do_not_depend_on_the_batch(backend):
    case = Case("rms_norm", (256, 4096), dtypes={"weight": F32})
    arrays, (dy, _) = Sample(case).arguments()

    def run(rows):
        part = arrays | {"x": arrays["x"][rows]}
        (y, _), gradients = jax.jit(case.differentiate, static_argnums=2)(part, (dy[rows], None), backend)
        return np.stack([y, gradients["x"]])

    together = run(slice(None))
    for rows in (slice(0, 1), slice(77, 78), slice(192, 256)):
        assert_same_bits(run(rows), together[:, rows])


@pytest.mark.gpu
def test_arrays_on_the_cpu_take_the_reference_beside_a_gpu():
    cpu = jax.devices("cpu")[0]
    y = jaxnorm.rms_norm(jax.device_put(np.float32([3, 4]), cpu))
    assert y.devices() == {cpu}
    np.testing.assert_allclose(y, [0.8485, 1.1314], atol=5e-5)
