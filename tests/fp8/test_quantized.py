"""A `Quantized` is read only if its arrays are those that its spec describes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm import Fp8

SPECS = [
    Fp8(32),
    Fp8(32, "pow2", "column"),
    Fp8(32, "ue8m0", "column"),
    Fp8(32, "ue8m0", "packed16"),
    Fp8(32, "ue8m0", "packed32"),
]
every_layout = pytest.mark.parametrize("spec", SPECS, ids=lambda s: f"{s.scale_format}-{s.scale_layout}")


def zeros(spec, shape=(3, 96)):
    scales = np.zeros(spec.scales_shape(shape), spec.scales_dtype)
    return jaxnorm.Quantized(np.zeros(shape, jnp.float8_e4m3fn), scales, None, spec)


@every_layout
@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("scales", lambda q: q.scales[..., :1], "need scales of shape"),
        ("scales", lambda q: q.scales[None], "need scales of shape"),
        ("scales", lambda q: np.concatenate([q.scales] * 2, -1), "need scales of shape"),
        ("scales", lambda q: np.zeros(q.scales.shape, np.uint8), "scales of a Quantized"),
        ("values", lambda q: q.values[:, :32].repeat(2, 0), "need scales of shape"),
        ("values", lambda q: q.values[:, :40], "must divide"),
        ("values", lambda q: q.values[0, 0], "scalar"),
        ("values", lambda q: q.values.view(np.uint8), "values.view"),
        ("values", lambda q: q.values.view(jnp.float8_e5m2), "got float8_e5m2. Multiply"),
        ("unquantized", lambda q: np.zeros(96, np.float32), "shape of the values"),
    ],
)
def test_arrays_that_do_not_match_are_refused(spec, field, spoil, message):
    spoiled = replace(zeros(spec), **{field: spoil(zeros(spec))})
    with pytest.raises(ValueError, match=message):
        spoiled.dequantize()


@pytest.mark.parametrize("spec", SPECS[1:])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("rows", [2, 3, 4])
def test_concatenating_transposed_scales_like_their_values_is_refused(spec, axis, rows):
    one = zeros(spec, (rows, 96))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis), one, one)
    with pytest.raises(ValueError, match="scale_layout='row'"):
        jax.jit(jaxnorm.Quantized.dequantize)(joined)


@pytest.mark.parametrize("spec", SPECS[2::2])
def test_exponents_raise_no_false_alarm_under_debug_nans(spec):
    with jax.debug_nans(True), jax.disable_jit():
        quantized = jaxnorm.rms_norm(jnp.ones((3, 96)), eps=0.0, quantize=spec, backend="reference")
        np.testing.assert_array_equal(quantized.dequantize(), 1)


def test_the_exponent_255_is_nan():
    scales = np.array([[128, 255]], np.uint8).view(jnp.float8_e8m0fnu)
    quantized = jaxnorm.Quantized(np.ones((1, 64), jnp.float8_e4m3fn), scales, None, Fp8(32, "ue8m0"))
    np.testing.assert_array_equal(quantized.dequantize(), np.repeat([[2, np.nan]], 32, 1))


def test_from_arrays_takes_a_checkpoints_weight():
    values, scales = np.ones((130, 256), jnp.float8_e4m3fn), np.array([[1, 2], [3, 4]], np.float32)
    weight = jaxnorm.Quantized.from_arrays(values, scales, Fp8(block_rows=128)).dequantize()
    np.testing.assert_array_equal(weight, scales.repeat(128, 0).repeat(128, 1)[:130])
    for arguments, error, message in [
        ((values, scales), ValueError, r"need scales of shape \(130, 2\)"),
        ((values, scales.astype(jnp.bfloat16), Fp8(block_rows=128)), ValueError, "must be float32"),
        ((values, scales.tolist(), Fp8(block_rows=128)), TypeError, "scales must be a JAX or NumPy array"),
        ((values, scales, Fp8(block_rows=128, keep_unquantized=True)), ValueError, "no unquantised array"),
    ]:
        with pytest.raises(error, match=message):
            jaxnorm.Quantized.from_arrays(*arguments)


def test_the_gradient_of_loaded_scales_is_refused_and_not_zero():
    loaded = zeros(Fp8(32))
    with pytest.raises(ValueError, match="stop_gradient"):
        jax.grad(lambda scales: replace(loaded, scales=scales).dequantize().sum())(loaded.scales)


def test_from_arrays_takes_a_checkpoints_exponents():
    values, exponents = np.ones((130, 256), jnp.float8_e4m3fn), np.uint8([[115, 120], [127, 130]])
    scales, spec = exponents.view(jnp.float8_e8m0fnu), Fp8(scale_format="ue8m0", block_rows=128)
    weight, ones = (
        jaxnorm.Quantized.from_arrays(values, scales, spec),
        jaxnorm.quantize(np.full((1, 256), 448.0)),
    )
    expected = 448 * 128 * (2.0 ** (np.int32(exponents) - 127)).sum(1).repeat(128)[None, :130]
    np.testing.assert_allclose(jaxnorm.flex_gemm(ones, weight, lambda z: z, transpose_b=True), expected, 1e-3)
    for arguments, remedy in [
        ((scales, Fp8(block_rows=128)), "Pass scale_format"),
        ((exponents, spec), "view"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            jaxnorm.Quantized.from_arrays(values, *arguments)


KEPT = Fp8(32, keep_unquantized=True)
X = np.linspace(-1, 1, 4 * 32, dtype=np.float32).reshape(4, 32)
every_reader = pytest.mark.parametrize(
    "total",
    [lambda q: q.dequantize().sum(), lambda q: jaxnorm.flex_gemm(q, q, jnp.sum, transpose_b=True)],
    ids=["dequantize", "flex_gemm"],
)


@every_reader
@pytest.mark.parametrize("argnums", [1, (0, 1)])
@pytest.mark.parametrize(
    "swap", [replace, lambda q, scales: jaxnorm.Quantized(q.values, scales, q.unquantized, q.spec)]
)
def test_the_gradient_of_replaced_scales_is_refused_and_not_zero(total, argnums, swap):
    def loss(x, factor):
        q = jaxnorm.quantize(x, KEPT)
        return total(swap(q, scales=q.scales * factor))

    with pytest.raises(ValueError, match="by hand"):
        jax.grad(jax.jit(loss), argnums)(X, 2.0)


@every_reader
def test_the_gradient_of_scales_beside_a_fixed_unquantized_is_refused(total):
    q = jaxnorm.quantize(X, KEPT)
    with pytest.raises(ValueError, match="by hand"):
        jax.grad(lambda scales: total(jaxnorm.Quantized(q.values, scales, X, KEPT)))(q.scales)


@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda q: jax.tree.map(jnp.flipud, q),
        lambda q: jaxnorm.Quantized(q.values, q.scales, q.unquantized, q.spec),
        lambda q: jaxnorm.Quantized(q.values[::-1], q.scales[::-1], q.unquantized[::-1], q.spec),
        lambda q: replace(q, values=q.values[::-1], scales=q.scales[::-1], unquantized=q.unquantized[::-1]),
        lambda q: replace(q, scales=jax.lax.stop_gradient(q.scales)),
    ],
)
def test_a_quantized_that_is_rebuilt_as_a_whole_keeps_its_gradient(rebuilt):
    gradient = jax.jit(jax.grad(lambda x: rebuilt(jaxnorm.quantize(x, KEPT)).dequantize().sum()))(X)
    np.testing.assert_array_equal(gradient, 1)
