"""A thread's part of a row, and how it gets from global memory and back."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import cutlass.cute as cute
import jax
from cutlass import Int32, Int64, Uint32

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.control import Predicate
from jaxnorm.backends.cuda.norm.config import LINE_BYTES, SMALLEST_COPY_BYTES, WARP, Tiling
from jaxnorm.backends.cuda.ptx import vectors
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.norm import Rows


class Extents(NamedTuple):
    """The run-time sizes of the axes that `Rows` describes."""

    outer: Uint32
    shared: Uint32
    inner: Uint32
    slots: Uint32

    @classmethod
    def of(cls, rows: Rows, activation: cute.Tensor, parameter: cute.Tensor | None) -> "Extents":
        start, stop = rows.outer_rank, rows.outer_rank + rows.shared_rank
        slots = () if parameter is None else parameter.shape[start:stop]
        parts = (activation.shape[:start], activation.shape[start:stop], activation.shape[stop:-1], slots)
        return cls(*(Uint32(math.prod(part)) for part in parts))

    def folded(self, rows: Rows) -> "Extents":
        """With constants for the axes that do not exist, which spares a kernel its divisions by them."""
        outer, inner = (self.outer if rows.outer_rank else 1), (self.inner if rows.inner_rank else 1)
        return self._replace(outer=Uint32(outer), inner=Uint32(inner))

    def parameter_row(self, outer: Any, inner: Any, slot: Any = 0) -> Uint32:
        return (self.slots * outer + slot) * self.inner + inner


class Row(NamedTuple):
    index: Uint32
    live: Predicate = True  # false past the last row: loads give zeros, and stores do nothing


class ThreadPartition:
    """This thread's place in the tiling. Its vectors of a row are called by their chunk."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.chunks = range(tiling.chunks)
        self.thread = Uint32(cute.arch.thread_idx()[0])
        block = Uint32(cute.arch.block_idx()[0])
        self.cluster, self.rank = block // tiling.cluster, block % tiling.cluster
        self.row_in_block = self.thread // tiling.threads if tiling.rows > 1 else Uint32(0)
        self.thread_in_row = self.thread % tiling.threads if tiling.rows > 1 else self.thread
        self.column = (self.rank * tiling.threads + self.thread_in_row) * tiling.vector

    def narrowed(self, columns: int, repeat: int = 1) -> "ThreadPartition":
        """The same thread's part of a narrower array, whose columns each cover `repeat` of the row's."""
        part = copy.copy(self)
        part.tiling = dataclasses.replace(self.tiling, width=columns, vector=self.tiling.vector // repeat)
        part.chunks, part.column = range(part.tiling.chunks), self.column // repeat
        return part

    def inside(self, chunk: int) -> Predicate:
        """Whether this thread's vector of `chunk` lies within the row."""
        remaining = self.tiling.width - chunk * self.tiling.chunk_width
        return remaining >= self.tiling.chunk_width or self.column < remaining

    def address(self, array: cute.Pointer, row: Row, chunk: int) -> Int64:
        first = element_address(array, Int64(row.index) * self.tiling.width + Int64(self.column))
        return first + chunk * self.tiling.chunk_width * array.dtype.width // 8

    def load(self, array: cute.Pointer, row: Row, chunk: int) -> Packed:
        live = control.both(row.live, self.inside(chunk))
        return Packed(array.dtype, self.tiling.vector).load("global", self.address(array, row, chunk), live)

    def store(self, array: cute.Pointer, row: Row, chunk: int, values: Vector) -> None:
        live = control.both(row.live, self.inside(chunk))
        Packed.of(values, array.dtype).store("global", self.address(array, row, chunk), live)

    def prefetch(self, array: cute.Pointer, row: Row) -> None:
        """Starts a row on its way to L2, with a line for each of its threads in turn."""
        tiling, line = self.tiling, LINE_BYTES * 8 // array.dtype.width
        own = self.column // tiling.vector * line
        address = element_address(array, Int64(row.index) * tiling.width + Int64(own))
        for first in range(0, tiling.width, tiling.threads * tiling.cluster * line):
            live = control.both(row.live, own < tiling.width - first)
            vectors.prefetch_line(address + first * array.dtype.width // 8, live)

    def store_statistic(self, array: cute.Pointer, row: Row, value: Any) -> None:
        live = control.both(row.live, self.column == 0)
        Packed.of(vectors.vector_of([value]), array.dtype).store(
            "global", element_address(array, row.index), live
        )


class Source(NamedTuple):
    """An array that a `RowReader` reads."""

    array: cute.Pointer
    partition: ThreadPartition | None  # None for a statistic, which has one number a row
    row_of: Callable[[Row], Row] = lambda row: row  # a table that several rows share has fewer rows

    @property
    def chunks(self) -> range:
        return self.partition.chunks if self.partition else range(1)

    def registers(self) -> Packed:
        return Packed(self.array.dtype, self.partition.tiling.vector if self.partition else 1)

    @property
    def bytes(self) -> int:
        return (self.partition.tiling.vector if self.partition else 1) * self.array.dtype.width // 8

    def locate(self, row: Row, chunk: int) -> tuple[Int64, Predicate]:
        """The address of this thread's vector, and whether it exists."""
        row = self.row_of(row)
        if self.partition is None:
            return element_address(self.array, row.index), row.live
        return self.partition.address(self.array, row, chunk), control.both(
            row.live, self.partition.inside(chunk)
        )

    def load(self, row: Row, chunk: int) -> Packed:
        return self.registers().load("global", *self.locate(row, chunk))


def sources(partition: ThreadPartition | None, **arrays: cute.Pointer | None) -> dict[Hashable, Source]:
    """Those of the arrays that are given, by name."""
    return {name: Source(array, partition) for name, array in arrays.items() if array is not None}


class RowReader:
    """Reads a thread's part of the rows `row_at(0)`, `row_at(1)`, ... of several arrays.

    With stages, asynchronous copies run that many steps ahead, through a ring in shared memory. A thread
    copies just what it will read itself, so the ring needs no barrier. The tiling may have one lane copy a
    statistic for its warp, since copies from one address are slow. Without stages, reads go to global
    memory, as do those that are too small for an asynchronous copy.
    """

    def __init__(
        self,
        partition: ThreadPartition,
        row_at: Callable[[Any], Row],
        steps: Any,
        arrays: Mapping[Hashable, Source],
    ) -> None:
        self._partition, self._row_at, self._stages = partition, row_at, partition.tiling.stages
        self._steps, self._arrays = steps, arrays
        self._lanes = min(partition.tiling.threads, WARP)  # of a warp, on one row
        self._by_one_lane = {
            n for n, s in arrays.items() if s.partition is None and partition.tiling.one_lane_copies
        }
        self._offsets: dict[Hashable, int] = {}  # within a stage
        self._stage_bytes = 0
        for name, source in arrays.items():
            if self._stages and source.bytes >= SMALLEST_COPY_BYTES:
                self._offsets[name] = self._stage_bytes
                self._stage_bytes += len(source.chunks) * source.bytes * partition.tiling.block_threads
                self._stage_bytes += -self._stage_bytes % 16
        self.ring_bytes = self._stages * self._stage_bytes

    def start(self, ring: Int32) -> None:
        self._ring = ring
        if self._stages > 1:  # not unrolled: on few rows, fetching instructions is much of the time
            control.repeat(self._stages, lambda step: self._request(Uint32(step)))
        elif self._stages:
            self._request(0)

    def wait(self) -> None:
        """Waits for the oldest step in flight."""
        if self._stages:
            cute.arch.cp_async_wait_group(self._stages - 1)
            self._share_statistics()

    def read(self, name: Hashable, step: Any, chunk: int = 0) -> Vector:
        return self.read_packed(name, step, chunk).unpack()

    def read_packed(self, name: Hashable, step: Any, chunk: int) -> Packed:
        if name in self._offsets:
            return self._arrays[name].registers().load("shared", self._shared_address(name, step, chunk))
        return self._arrays[name].load(self._row_at(step), chunk)

    def release(self, step: Any) -> None:
        """Refills the stage of `step`, which must not be read again."""
        if self._stages:
            self._share_statistics()
            self._request(step + self._stages)

    def _share_statistics(self) -> None:
        if self._by_one_lane:
            cute.arch.sync_warp()

    def _request(self, step: Any) -> None:
        control.when(step < self._steps, lambda: self._copy(step))
        cute.arch.cp_async_commit_group()  # even if empty, since `wait` counts groups

    def _copy(self, step: Any) -> None:
        row = self._row_at(step)
        for name in self._offsets:
            source = self._arrays[name]
            for chunk in source.chunks:
                address, live = source.locate(row, chunk)
                copies = name not in self._by_one_lane or self._partition.thread % self._lanes == 0
                vectors.copy_async(
                    self._shared_address(name, step, chunk), address, source.bytes, live, copies
                )

    def _shared_address(self, name: Hashable, step: Any, chunk: int) -> Int32:
        size, partition = self._arrays[name].bytes, self._partition
        place = partition.thread // self._lanes if name in self._by_one_lane else partition.thread
        own = self._ring + Int32(step % self._stages) * self._stage_bytes + Int32(place) * size
        return own + (self._offsets[name] + chunk * partition.tiling.block_threads * size)


def pointers(tensors: Any) -> Any:
    """A pytree of tensors as bare pointers, which is all that a kernel needs of them."""
    return jax.tree.map(lambda tensor: tensor.iterator, tensors)


def element_address(array: cute.Pointer, index: Any) -> Int64:
    return array.toint() + Int64(index) * (array.dtype.width // 8)
