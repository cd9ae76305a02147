"""A tile's epilogue: fetch the operands, run the program, store the results.

Each warp stores its own 16 rows through its own buffers, so warps do not wait for one another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Int32, cute

from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import BOX_BYTES, SLAB_ROWS, STORE_BUFFER_BYTES, WARP_ROWS, Plan
from jaxnorm.backends.cuda.gemm.interpreter import Interpreter
from jaxnorm.backends.cuda.gemm.ring import Ring
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.backends.cuda.gemm.transfer import GlobalTile, SharedBox, Thread, Words, units
from jaxnorm.spec.epilogue.program import Bits


class Arrays(NamedTuple):
    """The epilogue's operands and results: a tensor map where the plan uses TMA, else the tensor."""

    operands: Sequence[cute.Tensor | tma.TensorMap]
    results: Sequence[cute.Tensor | tma.TensorMap]


def describe_arrays(plan: Plan, operands: Sequence[cute.Tensor], results: Sequence[cute.Tensor]) -> Arrays:
    """On the host: make the tensor maps."""

    def by_rows(array: cute.Tensor) -> cute.Tensor:
        return tma.as_bits(cute.make_tensor(array.iterator, cute.select(array.layout, [1, 3, 2, 0])))

    operands, results = list(operands), list(results)
    for i in plan.streamed_operands:
        layout = SharedBox.layout(plan, plan.program.operands[i], plan.tiling.tile_m)
        operands[i] = tma.load_map(by_rows(operands[i]), layout)
    for i in plan.staged_results:
        layout = SharedBox.layout(plan, plan.program.results[i], WARP_ROWS)
        results[i] = tma.store_map(by_rows(results[i]), layout)
    return Arrays(operands, results)


def delivered_boxes(
    plan: Plan, ring: Ring, delivery: int, stage: Int32
) -> list[tuple[int, list[Bits], SharedBox]]:
    """The (operand, positions, box) that lie in `stage` after a tile's main loop."""
    rows, start = plan.tiling.tile_m, ring.address(stage)
    return [
        (i, positions, SharedBox(plan, plan.program.operands[i], rows, start + slot * rows * BOX_BYTES))
        for slot, (i, positions) in enumerate(plan.deliveries[delivery])
    ]


class TileEpilogue:
    """Make it before the tile's main loop: that starts the loads of the vectors."""

    def __init__(self, plan: Plan, arrays: Arrays, thread: Thread, tile: Tile) -> None:
        self._plan, self._arrays, self._thread, self._tile = plan, arrays, thread, tile
        self._operands = {
            i: GlobalTile(plan, matrix, arrays.operands[i], tile, thread)
            for i, matrix in enumerate(plan.program.operands)
            if i not in plan.streamed_operands
        }
        self._fetched: dict[tuple[int, Bits], Words] = {}
        self._boxes_stored = 0
        for i in plan.early_operands:
            for unit in units(plan.registers(plan.program.operands[i].varies)):
                self._fetch(i, unit)

    def receive(self, ring: Ring, delivery: int, stage: Int32) -> None:
        """Take streamed operands out of a stage, which may then be released."""
        for i, positions, box in delivered_boxes(self._plan, ring, delivery, stage):
            for unit, words in box.read(self._thread, units(positions)).items():
                self._fetched[i, unit] = words
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

    def run(self, slabs: Sequence[cute.Tensor], buffers: Int32, exchange: Int32) -> None:
        """`buffers` is this warp's room in shared memory, and `exchange` its warpgroup's."""
        plan = self._plan
        interpreter = Interpreter(plan, self._thread, slabs, self._fetch, exchange)
        stores: list[tuple[Bits, Callable[[], None]]] = []
        for i, matrix in enumerate(plan.program.results):
            if i in plan.staged_results:
                for box in plan.boxes(matrix):
                    for slab in range(plan.tiling.slabs):
                        held = [unit for unit in units(box) if unit.rows // SLAB_ROWS == slab]
                        stores.append(
                            (held[-1], functools.partial(self._store_box, interpreter, i, held, buffers))
                        )
            else:
                target = GlobalTile(plan, matrix, self._arrays.results[i], self._tile, self._thread)
                for unit in units(plan.registers(matrix.varies)):
                    stores.append((unit, functools.partial(_store_unit, interpreter, i, unit, target)))
        # Finish with one part of the accumulator before the next, so that its registers come free.
        for _, store in sorted(stores, key=lambda entry: (entry[0].rows // SLAB_ROWS, entry[0].cols)):
            store()

    def _fetch(self, operand: int, unit: Bits) -> Words:
        if (operand, unit) not in self._fetched:
            self._fetched[operand, unit] = self._operands[operand].load(unit)
        return self._fetched[operand, unit]

    def _store_box(self, interpreter: Interpreter, result: int, held: list[Bits], buffers: Int32) -> None:
        plan, thread, count = self._plan, self._thread, self._plan.tiling.store_buffers
        words = {unit: interpreter.result(result, unit) for unit in held}
        address = buffers + self._boxes_stored % count * STORE_BUFFER_BYTES
        box = SharedBox(plan, plan.program.results[result], WARP_ROWS, address)
        # The first box waits for all of the last tile's, which are long gone.
        cute.arch.cp_async_bulk_wait_group(count - 1 if self._boxes_stored else 0, read=True)
        cute.arch.sync_warp()
        box.write(thread, words)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        index = box.index(self._tile, thread.warp_row + held[0].rows, held[0])
        tma.store(box.tensor, self._arrays.results[result], index)
        self._boxes_stored += 1


def _store_unit(interpreter: Interpreter, result: int, unit: Bits, target: GlobalTile) -> None:
    target.store(unit, interpreter.result(result, unit))
