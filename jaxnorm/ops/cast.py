"""The cast of FP8 training, which makes an array into a GEMM's factor in one orientation or in both.

The tensor cores read an FP8 factor only with K last. A layer's three GEMMs sum over different axes, so each
array is needed once as it is and once transposed.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.reference.cast import cast
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import Unsupported
from jaxnorm.sharding import mesh_axes, shard_counts
from jaxnorm.spec.cast import GROUPS, TILE, Casts, CastSpec
from jaxnorm.spec.fp8 import VALUES_DTYPE, Fp8

_CUT = "elements that share a scale lie on different devices"

Axes = Sequence[tuple[int, str | None]]  # extents with their factors, as in a `Buffer`


@dataclass(frozen=True)
class Cast(CastSpec, Op):
    """From an array of shape (*rows, columns) to its `Casts`.

    In the epilogue of a GEMM, that GEMM's kernel makes the casts.
    """

    backend: str

    def reference(self, x: jax.Array) -> Casts:
        return cast(x, self)

    def describe(self, types: Any) -> tuple[str, str]:
        forms = (("as it is", self.plain), ("transposed", self.transposed))
        return "quantize", " and ".join(name for name, spec in forms if spec)

    def kernel_call(self, x: Any, on_mesh: bool) -> KernelCall:
        if not all(isinstance(extent, int) for extent in x.shape):
            raise Unsupported("the shapes are symbolic")
        return CastCall(x, self.spec)

    def batch(self, x: jax.Array, mapped: bool, broadcast: Broadcast) -> tuple[Op, jax.Array] | None:
        return None if self.spans_rows else (self, x)

    def pruned(self, used: Sequence[bool], types: Any) -> Op | None:
        match list(used):
            case [True, True, False, False]:
                return dataclasses.replace(self, transposed=None)
            case [False, False, True, True]:
                return dataclasses.replace(self, plain=None)
        return None


class CastCall(KernelCall):
    """Rows and columns are counted in tiles, which a mesh may shard. A side with a short tile stays whole."""

    def __init__(self, x: Any, spec: CastSpec) -> None:
        self._spec, self.key, self.whole = spec, repr(spec), dict.fromkeys(("tile_rows", "tile_cols"), _CUT)
        (*lead, width), (*row_axes, col_axes), counts = x.shape, mesh_axes(x), shard_counts(x)
        cols = _in_tiles(width, "cols", counts[-1])
        if not spec.spans_rows:
            rows: Axes = [*((extent, f"rows{axis}") for axis, extent in enumerate(lead)), (1, None)]
        elif any(row_axes[1:]):
            raise Unsupported(_CUT)
        else:
            rows = _in_tiles(math.prod(lead), "rows", math.prod(counts[:-1]))
        self.explicit = {f"rows{axis}": own for axis, own in enumerate(row_axes) if own} | {"cols0": col_axes}
        self.operands = [_buffer([*rows, *cols], x.dtype)]
        self.results = cast_buffers(spec, rows, cols)

    def before(self, x: jax.Array) -> list[jax.Array]:
        return [x.reshape(self.operands[0].shape)]

    def after(self, x: jax.Array, results: Sequence[jax.Array]) -> Casts:
        types = jax.eval_shape(lambda: cast(x, self._spec))
        arrays = jax.tree.unflatten(jax.tree.structure(types), results)
        return jax.tree.map(lambda array, like: array.reshape(like.shape), arrays, types)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        if shard.automatic and shard.devices > 1:
            raise Unsupported("XLA would gather the array for the kernel")
        (x,) = shard.operands
        matrix = Type((math.prod(x.shape[:-2]), math.prod(x.shape[-2:])), x.dtype)
        kernel = backend.cast(matrix, self._spec)

        def launch(array: jax.Array) -> list[jax.Array]:
            results = jax.tree.leaves(kernel(array.reshape(matrix.shape)))
            return [result.reshape(like.shape) for result, like in zip(results, shard.results, strict=True)]

        return launch


def cast_buffers(spec: CastSpec, rows: Axes, cols: Axes) -> list[Buffer]:
    """The leaves of a matrix's `Casts`. On each side, no scale spans more than the last axis."""

    def pair(fp8: Fp8 | None, lines: Axes, along: Axes) -> list[Buffer]:
        if fp8 is None:
            return []
        (*outer, (length, name)), groups = along, math.ceil(along[-1][0] / TILE)
        scale_lines = lines if fp8 == GROUPS else [*lines[:-1], (fp8.scale_rows(lines[-1][0]), None)]
        return [
            _buffer([*lines, *outer, (groups * TILE, None if length % TILE else name)], VALUES_DTYPE),
            _buffer([*scale_lines, *outer, (groups, None)], fp8.scales_dtype),
        ]

    return pair(spec.plain, rows, cols) + pair(spec.transposed, cols, rows)


def _in_tiles(extent: int, side: str, shards: int) -> Axes:
    if extent % (TILE * shards) == 0:
        return [(extent // TILE, f"{side}0"), (TILE, f"tile_{side}")]
    if shards > 1:
        raise Unsupported(_CUT)
    return [(1, None), (extent, f"tile_{side}")]


def _buffer(axes: Axes, dtype: Any) -> Buffer:
    shape, factors = zip(*((extent, name if extent > 1 else None) for extent, name in axes), strict=True)
    return Buffer(shape, dtype, factors, complete=True)
