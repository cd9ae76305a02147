"""Describes a call, runs it on a back end, and holds every result against the oracle."""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from tests.conformance import oracle

BF16, F16, F32 = map(np.dtype, (jnp.bfloat16, np.float16, np.float32))
ACTIVATIONS = ("x", "x2", "residual")

# Larger inputs repeat a few distinct rows in random order, so that the oracle stays quick.
_MAX_DISTINCT_ELEMENTS = 100_000
_MIN_DISTINCT_ROWS = 3


class Case:
    """A call of `jaxnorm.<norm>` on random arrays.

    Args:
        weight, bias: True for the shape of the normalised axes, a shape, or None.
        x2: Whether there is a second input.
        dtypes: Of single arrays by name, where they differ from `dtype`.
        wrt: The names of the arrays to differentiate. None is all of them; () runs the forward pass alone.
        options: Passed on to the norm.
    """

    def __init__(
        self, norm, shape, dtype=BF16, *, weight=True, bias=None, x2=False, dtypes=(), wrt=None, **options
    ):
        self.norm, self.shape, self.options = norm, shape, options
        self.axes = [axis % len(shape) for axis in np.atleast_1d(options.get("axis", -1))]
        normalised = tuple(n if axis in self.axes else 1 for axis, n in enumerate(shape))[min(self.axes) :]
        shapes = {
            "x": shape,
            "x2": shape if x2 else None,
            "residual": shape if "fused_add" in norm else None,
            "weight": normalised if weight is True else weight,
            "bias": normalised if bias is True else bias,
        }
        self.types = {
            name: jax.ShapeDtypeStruct(own, dict(dtypes).get(name, dtype))
            for name, own in shapes.items()
            if own is not None
        }
        self.wrt = tuple(self.types) if wrt is None else wrt

    def __repr__(self):
        arrays = [f"{name}={t.dtype}[{'x'.join(map(str, t.shape))}]" for name, t in self.types.items()]
        wrt = [] if self.wrt == tuple(self.types) else [f"wrt={'+'.join(self.wrt) or 'none'}"]
        options = [f"{name}={value}" for name, value in self.options.items()]
        return "-".join([self.norm, *arrays, *options, *wrt]).replace(" ", "")

    def call(self, arrays, backend):
        """`(y, stream)`, the latter None without a residual."""
        result = getattr(jaxnorm, self.norm)(**arrays, **self.options, backend=backend)
        return result if "residual" in arrays else (result, None)

    def differentiate(self, arrays, cotangents, backend):
        """`(y, stream)` and the gradients by name. With FP8, the cotangent is that of the plain result."""

        def of_wrt(free):
            y, stream = self.call(arrays | free, backend)
            return (getattr(y, "unquantized", y), stream), (y, stream)

        _, pullback, results = jax.vjp(of_wrt, {name: arrays[name] for name in self.wrt}, has_aux=True)
        return results, pullback(cotangents)[0]

    @property
    def result_dtypes(self):
        stream = self.types.get("residual")
        return (
            self.options.get("out_dtype", self.types["x"].dtype),
            stream and self.options.get("residual_dtype", stream.dtype),
        )


class Sample:
    """Seeded arrays and cotangents for a case. `expand` turns their distinct rows into all rows."""

    def __init__(self, case, given=None):
        rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
        shape, self.repeats, self.expand = list(case.shape), 1, lambda array: array
        is_large = given is None and math.prod(shape) > _MAX_DISTINCT_ELEMENTS
        if is_large and (axis := _longest_shared_axis(case)) is not None:
            rows = shape[axis]
            distinct = _MAX_DISTINCT_ELEMENTS * rows // math.prod(shape)
            shape[axis] = min(rows, max(_MIN_DISTINCT_ROWS, distinct))
            order = rng.permutation(rows) % shape[axis]
            self.repeats = np.bincount(order).reshape(-1, *[1] * (len(shape) - axis - 1))
            self.expand = lambda array: array.take(order, axis)

        def activation(dtype):
            # Each row has its own scale and mean, so that another row's statistics cannot pass.
            per_row = [1 if axis in case.axes else n for axis, n in enumerate(shape)]
            rows = rng.normal(size=shape) + rng.uniform(-1, 1, per_row)
            return (rows * 2 ** rng.uniform(-2, 2, per_row)).astype(dtype)

        self.arrays = {
            name: activation(t.dtype) if name in ACTIVATIONS else rng.normal(size=t.shape).astype(t.dtype)
            for name, t in case.types.items()
        }
        self.arrays |= {name: array.astype(case.types[name].dtype) for name, array in (given or {}).items()}
        self.cotangents = tuple(None if d is None else activation(d) for d in case.result_dtypes)

    def arguments(self):
        arrays = {name: self.expand(a) if name in ACTIVATIONS else a for name, a in self.arrays.items()}
        return arrays, jax.tree.map(self.expand, self.cotangents)

    def distinct(self, array):
        """The inverse of `expand`."""
        result = np.empty(self.arrays["x"].shape, array.dtype)
        result.flat[self.expand(np.arange(result.size).reshape(result.shape))] = np.asarray(array)
        return result


def _longest_shared_axis(case):
    parameters = [t.shape for name, t in case.types.items() if name not in ACTIVATIONS]
    varying = np.broadcast_shapes((1,) * len(case.shape), *parameters)
    shared = [axis for axis, extent in enumerate(varying) if extent == 1 and axis not in case.axes]
    return max(shared, key=case.shape.__getitem__, default=None)


def check(case, backend, given=None):
    """Runs `case` under `jax.jit`, and asserts the dtype, shape and values of each result and gradient.

    `given` arrays, by name, take the place of random ones.
    """
    sample = Sample(case, given)
    arrays, cotangents = sample.arguments()
    if case.wrt:
        (y, stream), gradients = jax.jit(case.differentiate, static_argnums=2)(arrays, cotangents, backend)
    else:
        (y, stream), gradients = jax.jit(case.call, static_argnums=1)(arrays, backend), {}
    if "quantize" in case.options:
        assert_quantized(y, y.unquantized)
        y = y.unquantized

    options = {"weight_offset": 1.0} | case.options if "gemma" in case.norm else case.options
    returned = None if stream is None else sample.distinct(stream)
    expected = oracle.Oracle(sample.arrays, options, "layer" in case.norm, returned)
    assert y.dtype == case.result_dtypes[0]
    if stream is not None:
        assert stream.dtype == case.result_dtypes[1]
        expected.stream.admits("stream", stream, sample.expand)
    expected.y.admits("y", y, sample.expand)
    if not case.wrt:
        return

    saved = returned if _reads_rounded_stream(case, backend) else None
    bounds = expected.gradients(*sample.cotangents, saved, sample.repeats)
    for name in case.wrt:
        assert gradients[name].dtype == case.types[name].dtype, name
        bounds[name].admits(f"d{name}", gradients[name], *[sample.expand] * (name in ACTIVATIONS))


def _reads_rounded_stream(case, backend):
    """The backward pass of a fused add reads the returned sum only where all three are bfloat16."""
    if backend == "reference" or "residual" not in case.types:
        return False
    return case.types["x"].dtype == case.types["residual"].dtype == case.result_dtypes[1] == BF16


def assert_quantized(quantized, y):
    """The values and scales, with their padding, have the bits that NumPy gets from `y`."""
    spec = quantized.spec
    values, scales = oracle.quantize(y, spec.group_size, spec.scale_format, spec.scale_layout, spec.min_amax)
    actual = np.asarray(quantized.scales)
    if scales.dtype == np.uint8:
        assert actual.dtype == jnp.float8_e8m0fnu
        actual = actual.view(np.uint8)
    assert_same_bits(actual, scales)
    assert_same_bits(quantized.values, values)


def assert_same_bits(actual, expected):
    """But for the sign and payload of a NaN."""

    def bits(array):
        array = np.ascontiguousarray(array)
        return np.where(array != array, 0x7F, array.view(f"u{array.itemsize}"))

    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)
