"""How the scales of FP8 factors reach a kernel.

On one device the kernel reads them as they are. On a mesh XLA first gives each row of a factor its own
float32 scales, which then have the axes of that factor and are sharded like it.
"""

import dataclasses
import math
from typing import Any

import jax

from jaxnorm.backends.base import Type
from jaxnorm.backends.reference.fp8 import scale_of_each_row
from jaxnorm.core.kernel_call import Buffer
from jaxnorm.errors import Unsupported
from jaxnorm.spec.fp8 import MAX_SCALE_BYTES, Fp8
from jaxnorm.spec.gemm import SCALE_BLOCK, Factor, Term


def check(term: Term) -> None:
    """Raises `Unsupported` for FP8 factors that the tensor cores cannot multiply."""
    a, b = term.a.fp8, term.b.fp8
    if a is None or b is None:
        if a or b:
            raise Unsupported("the tensor cores cannot multiply an FP8 factor by a wider one")
        return
    if not term.a.k_major:
        raise Unsupported("the FP8 kernel needs a's groups along K")
    if not term.b.k_major:
        raise Unsupported("the FP8 kernel needs b's groups along K; quantise b.T and pass transpose_b=True")
    if not a.group_size == b.group_size == SCALE_BLOCK:
        raise Unsupported(f"the kernel needs group_size={SCALE_BLOCK}, got {a.group_size} and {b.group_size}")
    if b.block_rows != SCALE_BLOCK:
        raise Unsupported(f"the kernel needs b quantised with block_rows={SCALE_BLOCK}, got {b.block_rows}")
    sizes = (scales.size * scales.dtype.itemsize for scales in (*term.a.scales, *term.b.scales))
    if any(isinstance(size, int) and size > MAX_SCALE_BYTES for size in sizes):
        raise Unsupported("the scales take 2 GiB or more")


def with_buffers(buffers: Factor, factor: Factor, on_mesh: bool, block_rows: int) -> Factor:
    """Adds those of a factor's scales to its values' buffers. On a mesh, the kernel gets `block_rows`."""
    if factor.fp8 is None:
        return buffers
    fp8, own = dataclasses.replace(factor.fp8, keep_unquantized=False), factor.scales[0]
    buffer = Buffer(own.shape, own.dtype, (None,) * own.ndim)
    if on_mesh:
        fp8, (*lead, k), names = Fp8(block_rows=block_rows), buffers.shape, buffers.values[0].factors[:-1]
        buffer = Buffer((*lead, k // SCALE_BLOCK), fp8.scales_dtype, (*names, "k_groups"))
    return dataclasses.replace(buffers, fp8=fp8, scales=(buffer,) * len(factor.scales))


def for_buffers(factor: Factor, on_mesh: bool) -> tuple[jax.Array, ...]:
    if factor.fp8 is None or not on_mesh:
        return factor.scales
    return tuple(scale_of_each_row(scales, factor.fp8, factor.shape) for scales in factor.scales)


def with_types(types: Factor, shard: Factor, on_mesh: bool) -> Factor:
    """Adds those of a shard's scales to the types in which the kernel takes its values."""
    if (fp8 := shard.fp8) is None:
        return types
    (batch, *rows, k), own = types.shape, shard.scales[0]
    if on_mesh or (fp8.scale_layout, fp8.block_rows) == ("row", 1):
        shape: tuple[Any, ...] = fp8.scales_shape((batch, 1, math.prod(rows), k))
    else:
        shape = (batch, math.prod(own.shape[:-2]) // batch, *own.shape[-2:])
    return dataclasses.replace(types, fp8=fp8, scales=(Type(shape, own.dtype),) * len(shard.scales))


def one_for_each_block(b: Factor, examples: int) -> Factor:
    """Takes back, within a shard, the copies that a mesh gave to the rows of a block."""
    rows = (scales.reshape(examples, -1, scales.shape[-1]) for scales in b.scales)
    return dataclasses.replace(b, scales=tuple(scales[:, ::SCALE_BLOCK] for scales in rows))
