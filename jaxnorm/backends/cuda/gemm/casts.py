"""Results that leave a tile as FP8 factors, so that their 16-bit values never reach global memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from cutlass import Int32, cute

from jaxnorm.backends.cuda.gemm.config import CAST_BYTES, WARP_ROWS, Config
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.backends.cuda.gemm.transfer import Thread, Words
from jaxnorm.backends.cuda.ptx import memory
from jaxnorm.backends.cuda.quantize.tile import PATCH, SLOT_BYTES, THREADS, Patch, TileCaster
from jaxnorm.spec.cast import TILE
from jaxnorm.spec.program import Bits

_CAST_BARRIER = 5
_ROW_BYTES = CAST_BYTES // WARP_ROWS
_BLOCK = (Bits(), Bits(rows=8), Bits(cols=8), Bits(rows=8, cols=8))  # the units of one stmatrix


class CastStores:
    """Keeps those results in registers until the sweep has ended, and the warps' queues are idle.

    The queues' buffers then serve as shared memory for `TileCaster`. A warp's 16 rows of the accumulator
    are the patches of its own threads, so it first rearranges them without waiting for any other.
    """

    def __init__(self, config: Config, results: Sequence[Any], thread: Thread, tile: Tile) -> None:
        self._config, self._results, self._thread, self._tile = config, results, thread, tile
        self._words: dict[tuple[int, Bits], Int32] = {}

    def put(self, result: int, unit: Bits, words: Words) -> None:
        """A store that never runs reads each block as soon as it is complete.

        Without a reader here, ptxas puts off the rounding, keeps two floats for each word, and spills.
        """
        (self._words[result, unit],) = words
        if unit & _BLOCK[-1] == _BLOCK[-1]:
            never = jax.tree.leaves(self._results[result])[0].shape[0] > 1
            block = self._block(result, unit.cols - _BLOCK[-1].cols)
            memory.store_shared(self._thread.buffers, SLOT_BYTES, block, never)

    def finish(self) -> None:
        config, thread, tile = self._config, self._thread, self._tile
        if not config.program.casts:
            return
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        number, shared = thread.warp * 32 + thread.lane, thread.buffers - thread.warp * config.warp_bytes
        # The two stretches of a warp lie within its own buffers.
        pitch, squares = config.warp_bytes // 2 + SLOT_BYTES, config.tile_cols // TILE
        for i, spec in config.program.casts.items():
            caster = TileCaster(spec, number, shared, pitch, _meet)
            for square in range(squares):
                patch = self._patch(i, square * TILE)
                caster.run(patch, self._results[i], tile.m, tile.n * squares + square)

    def _patch(self, result: int, first_col: int) -> Patch:
        """The slots of each row are swizzled by its number, so that neither step has a bank conflict."""
        lane, buffers = self._thread.lane, self._thread.buffers
        written = (lane & 15) * _ROW_BYTES + ((lane >> 4) ^ (lane & 7)) * SLOT_BYTES
        read = (lane >> 4) * PATCH * _ROW_BYTES + (lane & 15) * SLOT_BYTES
        cute.arch.sync_warp()
        for col in range(0, TILE, 16):
            memory.store_block(buffers + (written ^ 2 * col), self._block(result, first_col + col))
        cute.arch.sync_warp()
        addresses = (buffers + (read ^ row * SLOT_BYTES) + row * _ROW_BYTES for row in range(PATCH))
        patch = [memory.load_shared(address, SLOT_BYTES) for address in addresses]
        cute.arch.sync_warp()
        return patch

    def _block(self, result: int, col: int) -> Words:
        return [self._words[result, Bits(cols=col) | corner] for corner in _BLOCK]


def _meet() -> None:
    cute.arch.barrier(barrier_id=_CAST_BARRIER, number_of_threads=THREADS)
