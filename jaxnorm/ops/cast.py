"""The cast of FP8 training, which makes an array into a GEMM's factor in one orientation or in both.

The tensor cores read an FP8 factor only with K last. A layer's three GEMMs sum over different axes, so each
array is needed once as it is and once transposed.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.core.kernel_call import KernelCall
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import Unsupported
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import SCALE_BLOCK

# Scales are powers of two. They need no division, and a value times its scale is exact in bfloat16.
GROUPS = Fp8(scale_format="pow2")
BLOCKS = Fp8(scale_format="pow2", block_rows=SCALE_BLOCK)


class Casts(NamedTuple):
    """Each is a pair of values and scales, or None. Zeros pad the values' last axis to whole groups."""

    plain: Any  # (*rows, columns) with `GROUPS`. With `BLOCKS`, all the rows are one axis.
    transposed: Any  # (columns, all the rows)


@dataclass(frozen=True)
class Cast(Op):
    """From an array of shape (*rows, columns) to its `Casts`. Each of the two specs may be None."""

    plain: Fp8 | None
    transposed: Fp8 | None
    dtype: str  # a wider array is first rounded to this
    backend: str

    def reference(self, x: jax.Array) -> Casts:
        x = round_to(x.astype(jnp.float32), self.dtype)

        def matrix() -> jax.Array:
            return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

        return Casts(
            self.plain and _quantized(x if self.plain.block_rows == 1 else matrix(), self.plain),
            self.transposed and _quantized(matrix().T, self.transposed),
        )

    def describe(self, types: Any) -> tuple[str, str]:
        forms = (("as it is", self.plain), ("transposed", self.transposed))
        return "quantize", " and ".join(name for name, spec in forms if spec)

    def kernel_call(self, x: Any, on_mesh: bool) -> KernelCall:
        raise Unsupported("no kernel casts in both orientations")

    def batch(self, x: jax.Array, mapped: bool, broadcast: Broadcast) -> None:
        return None

    def pruned(self, used: Sequence[bool], types: Any) -> Op | None:
        if not (self.plain and self.transposed) or used[0] != used[1] or used[2] != used[3]:
            return None
        return dataclasses.replace(self, **{"transposed" if used[0] else "plain": None})


def _quantized(x: jax.Array, spec: Fp8) -> tuple[jax.Array, jax.Array]:
    if missing := -x.shape[-1] % spec.group_size:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return fp8.quantize(x, spec)
