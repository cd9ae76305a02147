"""Tensor maps, and the copies between global and shared memory that use them."""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

TensorMap = tuple[cute.CopyAtom, cute.Tensor]


def box_layout(dtype: Any, shape: tuple[int, int], contiguous: int = 1) -> cute.ComposedLayout:
    """The swizzled layout in shared memory of a box whose mode `contiguous` is so in global memory."""
    width = min(128, shape[contiguous] * dtype.width // 8)
    kind = getattr(warpgroup.SmemLayoutAtomKind, f"{'K' if contiguous else 'MN'}_SW{width}")
    order = (0, 1) if contiguous else (1, 0)
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape, order)


def swizzle(row: Any, width: int) -> Any:
    """What `box_layout` exclusive-ors into the byte offsets of a row that is `width` bytes long."""
    return (row * width >> 3) & (width - 16)


def as_bits(tensor: cute.Tensor) -> cute.Tensor:
    """The same memory as unsigned integers, which TMA moves whatever the element type."""
    dtype = getattr(cutlass, f"Uint{max(8, tensor.element_type.width)}")
    return cute.make_tensor(cute.recast_ptr(tensor.iterator, dtype=dtype), tensor.layout)


def load_map(tensor: cute.Tensor, layout: cute.ComposedLayout, sharers: int = 1) -> TensorMap:
    """Boxes of the first two modes. Each of `sharers` blocks loads a part of a box for all of them."""
    op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, layout, _shape(layout), sharers)
    return atom, coordinates


def store_map(tensor: cute.Tensor, layout: cute.ComposedLayout) -> TensorMap:
    op = cpasync.CopyBulkTensorTileS2GOp()
    atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, layout, _shape(layout))
    return atom, coordinates


def with_any_start(tensor: cute.Tensor, mode: int) -> cute.Tensor:
    """Adds a last mode, which says where `mode` starts. TMA then loads zeros from before that start."""
    shape, stride = (*tensor.shape, tensor.shape[mode] + 1), (*tensor.stride, tensor.stride[mode])
    return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride))


def with_any_end(tensor: cute.Tensor, rows: int) -> cute.Tensor:
    """Only the `rows` before an end, which a new last mode gives. TMA then stores nothing past that end.

    A store may not have a negative index, so the view starts `rows` before the array.
    """
    (count, *rest), stride, dtype = tensor.shape, tensor.stride, tensor.element_type
    address = tensor.iterator.toint() - Int64(stride[0]) * (rows * dtype.width // 8)
    pointer = cute.make_ptr(dtype, address, tensor.memspace, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout((rows, *rest, count + 1), stride=(*stride, stride[0])))


def shifted(tensor_map: TensorMap, *origin: Any) -> TensorMap:
    """The same map, with its boxes counted from this element of the first modes."""
    atom, coordinates = tensor_map
    return atom, cute.domain_offset((*origin, *[0] * (cute.rank(coordinates) - len(origin))), coordinates)


def shared_tensor(address: Int32, dtype: Any, layout: cute.ComposedLayout) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype), layout.outer)


def load(
    source: TensorMap,
    box: tuple[Any, ...],
    target: cute.Tensor,
    barrier: cute.Pointer,
    sharers: int = 1,
    rank: Any = 0,
) -> None:
    """Start loading the box with the indices `box`. Call from a whole warp."""
    shared, origin = _partition(source, box, target, sharers, rank)
    mask = cutlass.Int16((1 << sharers) - 1) if sharers > 1 else None
    cute.copy(source[0], origin, shared, tma_bar_ptr=barrier, mcast_mask=mask)


def store(source: cute.Tensor, target: TensorMap, box: tuple[Any, ...]) -> None:
    """Start storing a box, less what lies outside the array. Call from a whole warp."""
    cute.copy(target[0], *_partition(target, box, source))
    cute.arch.cp_async_bulk_commit_group()


def _shape(layout: Any) -> tuple[int, int]:
    return cute.size(layout, [0]), cute.size(layout, [1])


def _partition(
    tensor_map: TensorMap, box: tuple[Any, ...], shared: cute.Tensor, sharers: int = 1, rank: Any = 0
) -> tuple[cute.Tensor, cute.Tensor]:
    atom, coordinates = tensor_map
    tile = cute.local_tile(coordinates[(None, None, *box[2:])], _shape(shared), box[:2])
    grouped = (cute.group_modes(tensor, 0, 2) for tensor in (shared, tile))
    return cpasync.tma_partition(atom, rank, cute.make_layout(sharers), *grouped)
