"""The norms' arithmetic and its gradients in float64 NumPy. It shares no code with jaxnorm."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from tests.conformance.bounded import UNIT, Bounded


class Oracle:
    """One call. `arrays` and `options` are its arguments by name, and `center` makes it a LayerNorm.

    With `round_residual`, `returned_stream` is what gets normalised. It is checked on its own.
    """

    def __init__(self, arrays, options, center, returned_stream=None):
        self.arrays, self.options, self.center = arrays, options, center
        self.axes = tuple(np.atleast_1d(options.get("axis", -1)))
        dtype = arrays["x"].dtype

        v = Bounded.of(arrays["x"])
        if "x2" in arrays:
            v = (v + arrays["x2"]).rounded(dtype)
        if "x_scale" in options:
            v = (v * np.float32(options["x_scale"])).rounded(dtype)
        if "residual" in arrays:
            v = v + arrays["residual"]
        self.stream = v
        self.is_narrow = dtype.itemsize == 2 and "residual" not in arrays
        if options.get("round_residual"):
            v, self.is_narrow = Bounded.of(returned_stream), returned_stream.itemsize == 2

        self.normalised = v
        centred, self.mean, variance = self._centre(v) if center else (v, None, (v * v).mean(self.axes))
        self.rstd = (variance + options.get("eps", 1e-6)).rsqrt()
        self.h = centred * self.rstd

        self.out_scale = np.float32(options.get("out_scale", 1))
        self.gain = Bounded.of(self.out_scale)
        if "weight" in arrays:
            self.gain *= Bounded.of(arrays["weight"]) + np.float32(options.get("weight_offset", 0))
        self.y = self._weighted(self.h) * self.gain + arrays.get("bias", 0.0)

    def gradients(self, dy, dstream=None, saved_stream=None, repeats=1):
        """Of every array. A backward pass that reads a rounded `saved_stream` gets `h` from that."""
        v = self.normalised if saved_stream is None else Bounded.of(saved_stream)
        h = (v - self.mean if self.center else v) * self.rstd
        dy = Bounded.of(dy)
        dh = dy * self.gain
        dv = dh - h * (dh * h).mean(self.axes)
        if self.center:
            dv -= dh.mean(self.axes)
        dv *= self.rstd
        if dstream is not None:
            # Autodiff may add it between the terms of dv, so it is rounded more than once.
            dv += Bounded(dstream.astype(np.float64), 3 * UNIT * np.abs(dstream.astype(np.float64)))

        dx = dv * np.float32(self.options.get("x_scale", 1))
        # x2 is added in the dtype of x, and its gradient need be no finer.
        spacing = np.abs(np.subtract(*dx.interval(self.arrays["x"].dtype)))
        coarse = np.abs(dx.rounded(self.arrays["x"].dtype).value - dx.value) + spacing
        gradients = {"x": dx, "x2": Bounded(dx.value, dx.error + coarse), "residual": dv}
        if "weight" in self.arrays:
            gradients["weight"] = self._summed(dy * self._weighted(h) * self.out_scale, "weight", repeats)
        if "bias" in self.arrays:
            gradients["bias"] = self._summed(dy, "bias", repeats)
        return gradients

    def _centre(self, v):
        """The centred value, the mean and the variance. The first mean is taken to be as far off as it can.

        Its error cancels, so it only adds to the size of what is rounded afterwards.
        """
        first = v.mean(self.axes)
        rough_mean = first.value + first.error
        deviation = v - rough_mean
        correction = deviation.mean(self.axes)
        if self.is_narrow:  # 16-bit values need no correction, so a back end may keep the first mean
            correction = Bounded(correction.value, correction.error + first.error)
        variance = (deviation * deviation).mean(self.axes) - correction * correction
        return deviation - correction, correction + rough_mean, variance

    def _weighted(self, h):
        return h.rounded(self.arrays["x"].dtype) if self.options.get("round_before_weight") else h

    def _summed(self, terms, name, repeats):
        return terms.sum_to(self.arrays[name].shape, repeats)


def quantize(y, group_size, scale_format, scale_layout, min_amax=0.0):
    """FP8 values and scales of `y` in float32 NumPy. Exponents come as bytes, packed ones as words."""
    f32 = np.float32
    groups = np.asarray(y).astype(f32).reshape(*y.shape[:-1], -1, group_size)
    with np.errstate(all="ignore"):
        amax = np.maximum(np.abs(groups).max(-1), f32(max(min_amax, 448 * 2.0**-126)))
        if scale_format == "float32":
            scales, scaled = amax / f32(448), groups * (f32(448) / amax)[..., None]
        else:
            exponents = np.ceil(np.log2((amax * f32(1 / 448)).astype(np.float64)))
            scales = np.exp2(exponents).astype(f32)
            scaled = groups / scales[..., None]
            if scale_format == "ue8m0":
                scales = np.where(np.isfinite(exponents), exponents + 127, 255).astype(np.uint8)
        values = np.clip(scaled, -448, 448).astype(float8_e4m3fn).reshape(y.shape)
    return values, _laid_out(scales, scale_layout)


def _laid_out(scales, layout):
    if layout == "row":
        return scales
    *lead, rows, groups = scales.shape
    per_word, row_multiple, word = {
        "column": (1, 4, scales.dtype),
        "packed16": (2, 1, "<i2"),
        "packed32": (4, 4, "<i4"),
    }[layout]
    padded = np.zeros((*lead, rows + -rows % row_multiple, groups + -groups % per_word), scales.dtype)
    padded[..., :rows, :groups] = scales
    return padded.view(word).swapaxes(-1, -2)
