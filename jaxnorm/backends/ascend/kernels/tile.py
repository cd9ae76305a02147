"""A tile of rows in the unified buffer, read and written as registers of 64 float32 lanes."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from jaxnorm.backends.ascend.description import FLOAT32, KernelSpec
from jaxnorm.backends.ascend.planner import LANES

Arrays: TypeAlias = dict[str, Any]  # in global memory or in the UB, by name
Index: TypeAlias = Any  # a device integer
Vector: TypeAlias = Any  # a register

_STORE_MODES = {4: "NORM_B32", 2: "PK_B32", 1: "PK4_B32"}  # by the bytes kept of each lane


@dataclass(frozen=True)
class UbTile:
    """Rows are padded to whole registers. The padding holds garbage, which reductions must mask."""

    kernel: KernelSpec
    ub: Arrays
    rows: Index  # the last tile may have fewer than planned

    def has(self, name: str) -> bool:
        return name in self.ub

    def dtype(self, name: str) -> np.dtype:
        return next(buffer.dtype for buffer in self.kernel.buffers if buffer.name == name)

    def chunks(self) -> Any:
        """A loop over the registers of a row."""
        return chunks_of(self.kernel.width)

    def mask(self, chunk: Index) -> Any:
        """The lanes of a chunk that lie inside the row."""
        return mask_of(self.kernel.width, chunk)

    def load(self, name: str, row: Index, chunk: Index) -> Vector:
        address = self.ub[name][row, chunk * LANES]
        if self.dtype(name).itemsize == 2:
            return simd.vcvt(simd.vld(address, "UNPK_B16"), "float32")
        return simd.vld(address)

    def store(self, name: str, row: Index, chunk: Index, value: Vector) -> Any:
        dtype = self.dtype(name)
        if dtype == np.uint8:
            value = T.reinterpret(value, "uint8x256")
        elif dtype != FLOAT32:
            value = _narrow(value, dtype)
        return simd.vsts(self.ub[name][row, chunk * LANES], value, dist=_STORE_MODES[dtype.itemsize])

    def broadcast(self, name: str, row: Index, column: Index = 0) -> Vector:
        return simd.vld(self.ub[name][row, column], "BRC_B32")

    def store_scalar(self, name: str, row: Index, value: Vector, column: Index = 0) -> Any:
        """Stores the first lane."""
        return simd.vsts(self.ub[name][row, column], value, dist="ONEPT_B32")


def chunks_of(columns: int) -> Any:
    return T.serial(T.ceildiv(columns, LANES))


def mask_of(columns: int, chunk: Index) -> Any:
    return simd.update_mask(columns - chunk * LANES) if columns % LANES else simd.pset(32)


def constant(value: float) -> Vector:
    return simd.vdup(T.float32(value), "float32")


def scaled(value: Vector, factor: float) -> Vector:
    return value if factor == 1 else simd.vmuls(value, T.float32(factor))


def rounded(value: Vector, dtype: np.dtype | None) -> Vector:
    """The nearest values of `dtype`, still as float32."""
    return value if dtype is None or dtype == FLOAT32 else simd.vcvt(_narrow(value, dtype), "float32")


def finish_stores() -> Any:
    """Loads and stores have separate queues, so a step must call this before the next reads its results."""
    return simd.mem_bar("VST_VLD")


def _narrow(value: Vector, dtype: np.dtype) -> Vector:
    return simd.vcvt(value, dtype.name, sat=False)  # saturation would turn NaN into zero
