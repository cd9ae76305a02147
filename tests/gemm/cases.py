"""Epilogues that between them use every feature, and their comparison with float64.

A case is a function of the accumulator and of `draw(shape, dtype)`, which gives it captured arrays.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnorm
from jaxnorm import epilogues

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu
_KEEP_NAN = {"xla_cpu_experimental_ynn_fusion_type": ""}  # YNNPACK's max and min skip it


def cols(x, size):
    return x.reshape(*x.shape[:-1], -1, size)


def rows(x, size):
    return x.reshape(-1, size, x.shape[-1])


def plain(acc, draw):
    return acc.astype(BF16)


def formats(acc, draw):
    wide = acc * 200  # beyond the range of e4m3 here and there
    floats = acc, acc.astype(F16), wide.astype(E4M3), (wide * 128).astype(E5M2)
    return (
        *floats,
        jnp.clip(wide, -448, 448).astype(E4M3),
        wide.astype(jnp.int8),
        wide.astype(jnp.int16),
        acc > 0,
    )


def vectors(acc, draw):
    *lead, n = acc.shape
    return (acc * draw((*lead, 1), F32) + draw((n,), BF16)) * draw((), F16) - draw((n,), F32)


def tiles(acc, draw):
    """More than the registers hold, so that some are loaded where they are used."""
    total = acc + draw(acc.shape, BF16) * draw(acc.shape, F32) + draw(acc.shape, E4M3).astype(F32)
    return jnp.where(draw(acc.shape, bool), total, draw(acc.shape, jnp.int8)).astype(F16)


def residual(acc, draw):
    stream = acc + draw(acc.shape, BF16)
    scaled = stream * draw(acc.shape[-1:], BF16)
    return {
        "stream": stream.astype(BF16),
        "scaled": scaled.astype(BF16),
        "sums": epilogues.sum_of_squares(stream),
    }


def float32_residual(acc, draw):
    return acc + draw(acc.shape, F32)


def activations(acc, draw):
    return jax.nn.gelu(acc, approximate=False) + jax.nn.softplus(acc) - jax.nn.elu(acc) * jnp.tanh(acc)


def every_operation(acc, draw):
    """On two columns in 256, which keeps the kernel small."""
    x, y = cols(acc, 256)[..., 0], cols(acc, 256)[..., 9]
    positive = jnp.abs(x) + 1
    floats = [
        f(x) for f in (jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.exp2, jnp.expm1, lax.erf)
    ]
    floats += [f(x) for f in (lax.erfc, jnp.sin, jnp.cos, jnp.atan, jnp.tanh, jax.nn.sigmoid, jnp.exp)]
    floats += [
        f(positive) for f in (jnp.sqrt, lax.rsqrt, jnp.log, jnp.log1p, lambda p: p**y, lambda p: p**-3)
    ]
    floats += [lax.clamp(-1.0, x, 0.5), lax.reduce_precision(x.astype(F32) / 4096, 5, 10), x.astype(BF16) * 3]
    floats += [
        f(x) for f in (jnp.cbrt, jnp.sinh, jnp.cosh, jnp.asinh, jax.vmap(jax.vmap(jax.grad(jnp.tanh))))
    ]
    floats += [f(x / 16) for f in (jnp.tan, jnp.asin, jnp.acos, jnp.atanh)]
    floats += [jnp.log2(positive), jnp.acosh(positive), jnp.atan2(x, y)]
    signed, unsigned = (y * 64).astype(jnp.int32), lax.bitcast_convert_type(x.astype(F32), jnp.uint32)
    integers = [
        jnp.maximum(abs(signed) >> 2, -signed * 3) ^ 5,
        jnp.minimum(signed << 3 | 1, ~signed & 77) - 2,
    ]
    integers += [jnp.minimum(unsigned >> 3, unsigned + 1), signed.astype(jnp.uint8), signed.astype(F16)]
    masks = [(x == y) | (x >= 1) & ~(y <= 0), (signed != 2) ^ (unsigned > 2**30), y.astype(bool)]
    return floats, integers, masks


def specials(acc, draw):
    holes = jnp.where(acc > 3, jnp.nan, jnp.where(acc < -3, -jnp.inf, acc))
    groups = cols(holes, 8)
    return (
        groups.max(-1),
        groups.min(-1),
        jnp.isfinite(groups).all(-1),
        rows(jnp.maximum(holes, 0), 32).max(1),
    )


def column_groups(acc, draw):
    return [cols(acc, 2**power).sum(-1) for power in range(1, 9)]


def row_groups(acc, draw):
    return [rows(acc, 2**power).sum(1) for power in range(1, 5)]


def tall_row_groups(acc, draw):
    return rows(acc, 32).min(1), rows(acc, 64).mean(1), rows(acc, 128).sum(1)


def row_softmax(acc, draw):
    return jax.nn.softmax(rows(acc, 64), axis=1).reshape(acc.shape)


def statistics(acc, draw):
    product = (1 + cols(acc, 16) / 8).prod(-1, keepdims=True)
    return jax.nn.logsumexp(cols(acc, 32), -1), cols(acc, 64).var(-1), product


def blocks(acc, draw):
    """Both axes at once, as for weights quantised in blocks."""
    tiled = acc.reshape(-1, 128, acc.shape[-1] // 128, 128)
    largest = jnp.abs(tiled).max((1, 3), keepdims=True)
    return (tiled / largest).reshape(acc.shape).astype(BF16), largest.squeeze((1, 3))


def picks(acc, draw):
    eights = cols(acc, 8)
    return eights[..., 5] - eights[..., -2], acc[..., 1::4].astype(BF16), cols(acc, 64)[..., 32:48]


def rotary(acc, draw):
    first, second = jnp.split(cols(acc, 64), 2, axis=-1)
    cos, sin = (draw((*acc.shape[:-1], 1, 32), F32) for _ in range(2))
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    swapped = jnp.concatenate(jnp.split(cols(acc, 4), 2, axis=-1)[::-1], -1)
    return turned.reshape(acc.shape).astype(BF16), swapped.astype(BF16)


def tables(acc, draw):
    """Captured arrays that repeat along both axes, and are too large for the registers."""
    heads = acc.reshape(-1, 128, acc.shape[-1] // 128, 128)
    first, second = jnp.split(heads * draw((128, 1, 128), BF16), 2, -1)
    cos, sin = (draw((128, 1, 64), F32) for _ in range(2))
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.reshape(acc.shape).astype(BF16), rows(acc, 32) + draw((32, acc.shape[-1]), F16)


def grouped_operands(acc, draw):
    m, n = acc.size // acc.shape[-1], acc.shape[-1]
    scaled = cols(acc, 32) * draw((*acc.shape[:-1], n // 32, 1), BF16)
    return rows(scaled.reshape(acc.shape), 16) + draw((m // 16, 1, n), F32) * draw((16, 1), F32)


def ptx(acc, draw):
    def fused(x, y):
        return x * y + 1

    scale = draw(acc.shape[-1:], F32)
    return jaxnorm.inline_ptx("fma.rn.f32 $0, $1, $2, 0f3F800000;", acc.astype(F32), scale, reference=fused)


def half_ptx(acc, draw):
    other = draw(acc.shape[-1:], BF16)
    return (
        jaxnorm.inline_ptx("max.bf16 $0, $1, $2;", acc.astype(BF16), other, reference=jnp.maximum),
        jaxnorm.inline_ptx("cvt.f32.f16 $0, $1;", acc.astype(F16), reference=lambda x: x.astype(F32)),
        jaxnorm.inline_ptx("cvt.rzi.s16.f32 $0, $1;", acc.astype(F32), reference=lambda x: x.astype("int16"))
        * 2,
    )


def labels(acc, draw):
    """One column of each row or group. Some indices count from the end, and some lie outside."""
    index = (draw((*acc.shape[:-1], 1), F32) * (acc.shape[-1] - 7)).astype(jnp.int32)
    within = (draw((*acc.shape[:-1], acc.shape[-1] // 8, 1), F32) * 4).astype(jnp.int8)
    return (
        jnp.take_along_axis(acc, index, -1),
        jnp.take_along_axis(acc.astype(BF16), index, -1, mode="clip"),
        cols(acc, 8) - jnp.take_along_axis(cols(acc, 8), within, -1),
    )


def e8m0_scales(acc, draw):
    """As in MXFP8, with a scale from a cast and one from its bits. Negative values and zero cast to NaN."""
    groups = cols(acc.astype(F32), 32)
    scale = (jnp.abs(groups).max(-1, keepdims=True) / 256).astype(E8M0)
    doubled = lax.bitcast_convert_type(lax.bitcast_convert_type(scale, jnp.uint8) + 1, E8M0)
    values = (groups / doubled.astype(F32)).astype(E4M3).reshape(acc.shape)
    return values, scale.squeeze(-1), acc.astype(E8M0), acc * draw(acc.shape[-1:], E8M0).astype(F32)


def whole_rows(acc, draw):
    """XLA finishes what the kernel has made compact."""
    return lax.rsqrt(epilogues.sum_of_squares(acc).sum(-1))


def long_sums(acc, draw):
    """The kernel stores partial results, which XLA finishes."""
    rows_together = tuple(range(acc.ndim - 1))
    heads = cols(acc * draw(acc.shape, BF16), 32).sum((*rows_together, -2))
    wide_groups = cols(acc, 192).max(-1), (acc * acc).mean(-1, keepdims=True)
    return acc.astype(BF16), acc.sum(rows_together), heads, *wide_groups, acc.min(), (acc > 2).any(-2)


def head_norm(acc, draw):
    return epilogues.head_rms_norm(acc, 128, draw((128,), BF16)).astype(BF16)


def swiglu(acc, draw):
    return epilogues.swiglu(acc).astype(BF16)


def interleaved_swiglu(acc, draw):
    return epilogues.swiglu(acc, interleaved=True).astype(BF16)


def saving_swiglu(acc, draw):
    scaled = acc * draw((*acc.shape[:-1], 1), F32) + draw(acc.shape[-1:], BF16)
    return scaled.astype(BF16), epilogues.swiglu(scaled).astype(BF16)


def sum_of_squares(acc, draw):
    return acc.astype(BF16), epilogues.sum_of_squares(acc)


def softmax(acc, draw):
    return epilogues.softmax(acc, 128).astype(BF16)


def fp8(acc, draw):
    return epilogues.quantize(acc)


def packed_fp8(acc, draw):
    spec = jaxnorm.Fp8(32, "ue8m0", "packed32", keep_unquantized=True)
    return epilogues.quantize(acc, spec, dtype=F16)


# Each with the multiples that it needs of M and N.
SHIPPED = {
    head_norm: (1, 128),
    swiglu: (1, 16),
    interleaved_swiglu: (1, 8),
    sum_of_squares: (1, 128),
    softmax: (1, 128),
    fp8: (1, 128),
    packed_fp8: (1, 32),
}
CASES = SHIPPED | {
    plain: (1, 8),
    formats: (1, 16),
    vectors: (1, 8),
    tiles: (1, 8),
    residual: (1, 128),
    float32_residual: (1, 8),
    activations: (1, 8),
    every_operation: (1, 256),
    specials: (32, 8),
    column_groups: (1, 256),
    row_groups: (16, 8),
    tall_row_groups: (128, 8),
    row_softmax: (64, 8),
    statistics: (1, 64),
    blocks: (128, 128),
    picks: (1, 64),
    rotary: (1, 64),
    grouped_operands: (16, 32),
    ptx: (1, 8),
    half_ptx: (1, 8),
    labels: (1, 8),
    e8m0_scales: (1, 32),
    whole_rows: (1, 128),
    long_sums: (4, 192),
    saving_swiglu: (1, 16),
}


def long_statistics(acc, draw):
    """With N of 65,536 or more, the kernel stores these transposed."""
    return cols(acc, 64).max(-1).astype(BF16), cols(acc, 128).min(-1), acc.sum(-1)


def ragged_shape(case, m=300, n=590):
    """The least (M, N) from these up that the case takes."""
    return tuple(-(-extent // step) * step for extent, step in zip((m, n), CASES[case], strict=True))


class Problem:
    """Random factors whose product is exact in float32, so that even comparisons agree with float64."""

    def __init__(self, case, shape, depth=72, dtype=BF16, seed=0):
        self.case, self._random = case, np.random.default_rng(seed)
        self.a = self._draw((*shape[:-1], depth), dtype)
        self.b = (self._draw((depth, shape[-1]), F32) / 2 ** round(np.log2(depth) / 2)).astype(dtype)
        self.captured = []

        def record(shape, dtype):
            self.captured.append(self._draw(shape, dtype))
            return jnp.asarray(self.captured[-1])

        jax.eval_shape(lambda acc: case(acc, record), jax.ShapeDtypeStruct(shape, F32))
        self.arguments = (self.a, self.b, *self.captured)

    def _draw(self, shape, dtype):
        values = np.round(self._random.standard_normal(shape) * 8) / 8
        return np.asarray(values > 0 if dtype is bool else values).astype(dtype)

    def epilogue(self, acc, *captured):
        remaining = iter(captured)
        return self.case(acc, lambda shape, dtype: next(remaining))

    def function(self, transpose_b=False, **options):
        def call(a, b, *captured):
            b = b.T if transpose_b else b
            return jaxnorm.flex_gemm(
                a, b, lambda acc: self.epilogue(acc, *captured), transpose_b=transpose_b, **options
            )

        return call

    def check(self, results):
        acc = self.a.astype(np.float64) @ self.b.astype(np.float64)
        with jax.default_device(jax.devices("cpu")[0]):
            types = jax.eval_shape(self.epilogue, acc.astype(np.float32), *self.captured)
            with jax.enable_x64():
                expected = jax.jit(self.epilogue, compiler_options=_KEEP_NAN)(acc, *self.captured)
        assert jax.tree.structure(results) == jax.tree.structure(types)
        for got, wanted, like in zip(*map(jax.tree.leaves, (results, expected, types)), strict=True):
            assert (got.shape, got.dtype) == (like.shape, like.dtype)
            assert_close(got, wanted)


def assert_close(got, wanted):
    """Integers and FP8 exactly; else within one rounding, plus float32's error on the terms of a sum."""
    dtype, got, wanted = got.dtype, np.asarray(got).astype(np.float64), np.asarray(wanted).astype(np.float64)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize == 1:
        np.testing.assert_array_equal(got, wanted)
        return
    finite = np.abs(wanted[np.isfinite(wanted)])
    float32_error = 16 * float(jnp.finfo(F32).eps)
    rtol, atol = (
        float(jnp.finfo(dtype).eps) + float32_error,
        float32_error * finite.mean() if finite.size else 0,
    )
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
