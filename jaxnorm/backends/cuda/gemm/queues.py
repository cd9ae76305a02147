"""Each warp's own queues of TMA boxes, of its 16 rows of a slab: one for operands and one for results.

Warps do not wait for one another here, and a tile of any size passes through a few small buffers.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Int32, cute

from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.config import BUFFER_BYTES, WARP_ROWS, Box, Config
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.backends.cuda.gemm.transfer import SharedBox, Thread, Words
from jaxnorm.spec.program import Bits


class LoadQueue:
    """Streams one tile's full-size operands, in the order in which the epilogue is likely to read them.

    `earlier` counts the tiles that this warp has finished, which gives the barriers' phases.
    """

    def __init__(
        self,
        config: Config,
        maps: Sequence[tma.TensorMap],
        thread: Thread,
        tile: Tile,
        earlier: Int32,
    ) -> None:
        self._config, self._maps, self._thread, self._tile, self._earlier = (
            config,
            maps,
            thread,
            tile,
            earlier,
        )
        self._boxes, self._depth = config.operand_boxes, config.load_buffers
        self._taken = 0
        self.words: dict[tuple[int, Bits], Words] = {}
        for number in range(self._depth):
            self._start(number)

    def take(self) -> None:
        """Move the next box into `words`, and reuse its buffer."""
        number, box = self._taken, self._boxes[self._taken]
        lap, buffer = divmod(number, self._depth)
        laps_a_tile = len(self._boxes[buffer :: self._depth])
        cute.arch.mbarrier_wait(self._thread.barriers + buffer, (self._earlier * laps_a_tile + lap) & 1)
        self.words.update(
            ((box.array, unit), words) for unit, words in self._shared(number).read(box).items()
        )
        self._taken += 1
        if number + self._depth < len(self._boxes):
            self._start(number + self._depth)

    def finish(self) -> None:
        while self._taken < len(self._boxes):
            self.take()

    def _shared(self, number: int) -> SharedBox:
        matrix = self._config.program.operands[self._boxes[number].array]
        address = self._thread.buffers + number % self._depth * BUFFER_BYTES
        return SharedBox(self._config, matrix, self._thread, address)

    def _start(self, number: int) -> None:
        box, shared = self._boxes[number], self._shared(number)
        barrier = self._thread.barriers + number % self._depth
        cute.arch.fence_view_async_shared()  # all lanes have read what the buffer held
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, WARP_ROWS * shared.width)
        tma.load(*shared.locate(self._maps[box.array], self._tile, box), shared.tensor, barrier)


class StoreQueue:
    """Stores one tile's boxes. The last are still on their way when the next main loop starts."""

    def __init__(self, config: Config, maps: Sequence[tma.TensorMap], thread: Thread, tile: Tile) -> None:
        self._config, self._maps, self._thread, self._tile = config, maps, thread, tile
        self._boxes = {(box.array, box.units[-1]): box for box in config.result_boxes}
        self._words: dict[int, dict[Bits, Words]] = {i: {} for i in config.queued_results}
        self._stored = 0

    def put(self, result: int, unit: Bits, words: Words) -> None:
        """Units come in the order of their box, which leaves with the last."""
        self._words[result][unit] = words
        if box := self._boxes.get((result, unit)):
            self._store(box, self._words[result])

    def _store(self, box: Box, words: dict[Bits, Words]) -> None:
        config, depth = self._config, self._config.store_buffers
        address = self._thread.buffers + (config.load_buffers + self._stored % depth) * BUFFER_BYTES
        shared = SharedBox(config, config.program.results[box.array], self._thread, address)
        # The first box waits for all of the last tile's, which are long gone.
        cute.arch.cp_async_bulk_wait_group(depth - 1 if self._stored else 0, read=True)
        cute.arch.sync_warp()
        shared.write(box, words)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        tma.store(shared.tensor, *shared.locate(self._maps[box.array], self._tile, box, is_store=True))
        self._stored += 1
