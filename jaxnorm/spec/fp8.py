"""How a result is quantised to FP8."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

ScaleFormat = Literal["float32", "pow2", "ue8m0"]
ScaleLayout = Literal["row", "column", "packed16", "packed32"]

VALUES_DTYPE = np.dtype(jnp.float8_e4m3fn)
FP8_MAX = 448.0
# This gives the scale 2^-126, the least normal float32. Its inverse is finite, e8m0 holds it, and it takes
# every normal number to at least 1, where FP8 has all its digits.
_LEAST_AMAX = FP8_MAX * 2.0**-126
MAX_SCALE_BYTES = 2**31 - 1  # kernels address scales with 32-bit offsets
NAN_BITS = 0x7FC00000  # the float32 that the exponent 255 stands for


@dataclass(frozen=True)
class Fp8:
    """Quantise groups of consecutive elements of the last axis to `float8_e4m3fn`.

    Attributes:
        group_size: 32 or 128 elements share one scale.
        scale_format: `"float32"` is `amax / 448`. `"pow2"` and `"ue8m0"` round that up to a power of
            two, stored as float32 and as `float8_e8m0fnu`.
        scale_layout: For `(..., S, N)` values and `G` groups a row, with `S4` being `S` rounded up to 4:
            `"row"` is `(..., S, G)`, `"column"` is `(..., G, S4)`, `"packed16"` is int16
            `(..., ceil(G/2), S)` and `"packed32"` is int32 `(..., ceil(G/4), S4)`. Padding is zero.
        keep_unquantized: Also return the plain result, through which gradients flow.
        block_rows: 1 or 128 consecutive rows share their scales. With 128, as for a weight, read
            `ceil(S / 128)` for `S` in the layouts. The norms cannot write such blocks.
        min_amax: A group whose largest magnitude is below this is scaled as if it were this. By default
            small groups are as precise as large ones. `1e-4` gives DeepGEMM's bits.
    """

    group_size: int = 128
    scale_format: ScaleFormat = "float32"
    scale_layout: ScaleLayout = "row"
    keep_unquantized: bool = False
    block_rows: int = 1
    min_amax: float = 0.0

    def __post_init__(self) -> None:
        choices = {
            "group_size": (32, 128),
            "scale_format": get_args(ScaleFormat),
            "scale_layout": get_args(ScaleLayout),
            "keep_unquantized": (False, True),
            "block_rows": (1, 128),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            if value not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {value!r}.")
            object.__setattr__(self, name, allowed[allowed.index(value)])  # 128, not np.int64(128)
        is_number = isinstance(self.min_amax, numbers.Real) and not isinstance(self.min_amax, bool)
        if not is_number or not 0 <= float(self.min_amax) <= float(np.finfo(np.float32).max):
            raise ValueError(f"min_amax must be a finite number that is at least 0, got {self.min_amax!r}.")
        object.__setattr__(self, "min_amax", float(self.min_amax))
        if self.scales_per_word > 1 and self.scale_format != "ue8m0":
            raise ValueError(
                f"scale_layout={self.scale_layout!r} packs exponents, so it needs scale_format='ue8m0', "
                f"got {self.scale_format!r}."
            )

    @property
    def amax_floor(self) -> float:
        """What a smaller `amax` is raised to. It keeps the scale of an all-zero group positive."""
        return max(self.min_amax, _LEAST_AMAX)

    @property
    def scales_per_word(self) -> int:
        return {"packed16": 2, "packed32": 4}.get(self.scale_layout, 1)

    @property
    def row_alignment(self) -> int:
        """The multiple to which the layout pads `S`."""
        return 4 if self.scale_layout in ("column", "packed32") else 1

    @property
    def scales_dtype(self) -> np.dtype:
        if self.scales_per_word > 1:
            return np.dtype(f"int{8 * self.scales_per_word}")
        return np.dtype(jnp.float8_e8m0fnu if self.scale_format == "ue8m0" else jnp.float32)

    def scale_rows(self, rows: Any) -> Any:
        """How many rows of scales that many rows of values have, before any padding."""
        return _ceil_div(rows, self.block_rows)

    def scales_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """The shape of the scales for values of `shape`. Raises if those cannot be quantised this way."""
        if not shape:
            raise ValueError("quantize: a scalar has no groups. Pass an array of shape (..., N).")
        groups, rest = divmod(shape[-1], self.group_size)
        if rest != 0:
            raise ValueError(
                f"quantize: group_size={self.group_size} must divide the last axis, got shape {shape}."
            )
        if self.scale_layout == "row" and self.block_rows == 1:
            return (*shape[:-1], groups)
        if len(shape) < 2:
            option = "block_rows" if self.scale_layout == "row" else "scale_layout"
            raise ValueError(
                f"quantize: {option}={getattr(self, option)!r} needs shape (..., S, N), got {shape}."
            )
        rows = self.scale_rows(shape[-2])
        if self.scale_layout == "row":
            return (*shape[:-2], rows, groups)
        padded_rows = _ceil_div(rows, self.row_alignment) * self.row_alignment
        return (*shape[:-2], _ceil_div(groups, self.scales_per_word), padded_rows)


def _ceil_div(extent: Any, divisor: int) -> Any:
    return (extent + divisor - 1) // divisor
