"""Random FP8 factors, built with NumPy from the layouts in docs/fp8.md, beside their float64 values."""

import jax.numpy as jnp
import numpy as np

from jaxnorm import Fp8, Quantized

BLOCKS = Fp8(block_rows=128)
# Pairs of specs for `a` and `b` that between them have every format and layout on each side.
SPECS = [
    (Fp8(), BLOCKS),
    (Fp8(128, "float32", "column"), Fp8(128, "ue8m0", block_rows=128)),
    (Fp8(128, "pow2", block_rows=128), Fp8(128, "ue8m0", "packed32", block_rows=128)),
    (Fp8(128, "ue8m0", "column"), Fp8(128, "ue8m0", "packed16", block_rows=128)),
    (Fp8(128, "ue8m0", "packed16"), Fp8(128, "pow2", "column", block_rows=128)),
    (Fp8(128, "ue8m0", "packed32"), BLOCKS),
]


def name(spec):
    return f"{spec.block_rows}x{spec.group_size}-{spec.scale_format}-{spec.scale_layout}"


def draw(shape, spec=Fp8(), seed=0):  # noqa: B008
    """A `Quantized` and its values. Even the tensor cores sum these exactly, and every scale matters."""
    random = np.random.default_rng([seed, *shape])
    values = random.integers(-4, 5, shape).astype(jnp.float8_e4m3fn)
    rows = -(-shape[-2] // spec.block_rows)
    exponents = random.uniform(-5, -2, (*shape[:-2], rows, shape[-1] // spec.group_size))
    scales = np.exp2(exponents if spec.scale_format == "float32" else exponents.round()).astype(np.float32)
    spread = scales.repeat(spec.block_rows, -2)[..., : shape[-2], :].repeat(spec.group_size, -1)
    return Quantized.from_arrays(values, laid_out(scales, spec), spec), values.astype(np.float64) * spread


def laid_out(scales, spec):
    """Float32 scales in the row layout, as `spec` stores them."""
    if spec.scale_format == "ue8m0":
        scales = (scales.view(np.uint32) >> 23).astype(np.uint8)
    if spec.scale_layout == "row":
        return scales.view(spec.scales_dtype)
    *lead, rows, groups = scales.shape
    padding = [(0, 0)] * len(lead) + [(0, -rows % spec.row_alignment), (0, -groups % spec.scales_per_word)]
    return np.pad(scales, padding).view(spec.scales_dtype).swapaxes(-1, -2)


def quantized_by_numpy(x, spec):
    """The values and scales of a finite matrix, by the table of docs/fp8.md."""
    *lead, rows, width = x.shape
    padded = np.pad(np.asarray(x, np.float32), [(0, 0)] * len(lead) + [(0, -rows % spec.block_rows), (0, 0)])
    blocks = padded.reshape(*lead, -1, spec.block_rows, width // spec.group_size, spec.group_size)
    floor = np.float32(max(spec.min_amax, 448 * 2.0**-126))
    amax = np.maximum(np.abs(blocks).max((-3, -1), keepdims=True), floor)
    if spec.scale_format == "float32":
        scales, inverse = amax / np.float32(448), np.float32(448) / amax
    else:
        scales = np.exp2(np.ceil(np.log2((amax * np.float32(1 / 448)).astype(np.float64)))).astype(np.float32)
        inverse = 1 / scales
    values = np.clip(blocks * inverse, -448, 448).reshape(padded.shape)[..., :rows, :]
    return values.astype(jnp.float8_e4m3fn), laid_out(scales[..., 0, :, 0], spec)


def assert_quantizes(quantized, x):
    expected = quantized_by_numpy(x, quantized.spec)
    for got, wanted in zip((quantized.values, quantized.scales), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(*(np.asarray(a).view(f"u{a.dtype.itemsize}") for a in (got, wanted)))


def rows_of_many_sizes(shape, dtype=np.float32):
    """The first row is zero."""
    random = np.random.default_rng(0)
    x = random.standard_normal(shape) * np.exp2(random.uniform(-8, 8, (*shape[:-1], 1)))
    x[..., 0, :] = 0
    return x.astype(dtype)


def entries_of_many_sizes(shape, dtype=jnp.bfloat16):
    """Each row and each column has a size of its own."""
    random = np.random.default_rng(0)
    exponents = random.uniform(-6, 6, (*shape[:-1], 1)) + random.uniform(-6, 6, shape[-1])
    return (random.standard_normal(shape) * np.exp2(exponents)).astype(dtype)


def assert_casts(casts, x, op):
    """The results of a `Cast` have the bits that NumPy gets from `x`. Any NaN counts as the same."""
    matrix = np.asarray(x).astype(op.dtype).reshape(-1, x.shape[-1])
    for pair, spec, lines in zip(casts, (op.plain, op.transposed), (matrix, matrix.T), strict=True):
        assert (pair is None) == (spec is None)
        if spec:
            with np.errstate(invalid="ignore"):
                expected = quantized_by_numpy(np.pad(lines, [(0, 0), (0, -lines.shape[1] % 128)]), spec)
            for got, wanted in zip(pair, expected, strict=True):
                rows = x.shape[:-1] if lines is matrix and spec.block_rows == 1 else wanted.shape[:1]
                assert (got.shape, got.dtype) == ((*rows, wanted.shape[1]), wanted.dtype)
                np.testing.assert_array_equal(np.float32(got).reshape(wanted.shape), np.float32(wanted))
