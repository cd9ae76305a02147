"""A tile's epilogue: fetch the operands, run the program, store the results."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutlass import Int32, cute

from jaxnorm.backends.cuda.gemm import tma
from jaxnorm.backends.cuda.gemm.casts import CastStores
from jaxnorm.backends.cuda.gemm.config import REGISTER_BITS, WARP_BITS, WARP_ROWS, Config
from jaxnorm.backends.cuda.gemm.interpreter import Interpreter
from jaxnorm.backends.cuda.gemm.queues import LoadQueue, StoreQueue
from jaxnorm.backends.cuda.gemm.schedule import Tile
from jaxnorm.backends.cuda.gemm.transfer import GlobalTile, SharedBox, Thread, Words
from jaxnorm.spec.cast import Casts
from jaxnorm.spec.program import Bits, Matrix


class Arrays(NamedTuple):
    """The epilogue's operands and results: a tensor map where the config uses TMA, else the tensor."""

    operands: Sequence[cute.Tensor | tma.TensorMap]
    results: Sequence[cute.Tensor | tma.TensorMap | Casts]


def describe_arrays(
    config: Config, operands: Sequence[cute.Tensor], results: Sequence[cute.Tensor]
) -> Arrays:
    """On the host: make the tensor maps."""

    def by_rows(array: cute.Tensor) -> cute.Tensor:
        return tma.as_bits(cute.make_tensor(array.iterator, cute.select(array.layout, [1, 3, 2, 0])))

    operands, results = list(operands), list(results)
    for i in config.queued_operands:
        operands[i] = tma.load_map(by_rows(operands[i]), SharedBox.layout(config, config.program.operands[i]))
    for i in config.queued_results:
        view = by_rows(results[i])
        view = tma.with_any_end(view, WARP_ROWS) if config.ragged == "rows" else view
        results[i] = tma.store_map(view, SharedBox.layout(config, config.program.results[i]))
    return Arrays(operands, results)


def _fours(units: Sequence[Bits]) -> list[list[Bits]]:
    """The last unit is repeated to fill its four, and several lanes then store the same element."""
    return [[units[min(i + j, len(units) - 1)] for j in range(4)] for i in range(0, len(units), 4)]


class TileEpilogue:
    """Make it before the tile's main loop: that starts the first loads."""

    def __init__(self, config: Config, arrays: Arrays, thread: Thread, tile: Tile, earlier: Int32) -> None:
        self._config, self._arrays, self._thread, self._tile = config, arrays, thread, tile
        self._loads = LoadQueue(config, arrays.operands, thread, tile, earlier)
        self._last_unit = config.units(~Bits())[-1]
        self._operands = {
            i: GlobalTile(config, matrix, arrays.operands[i], tile, thread)
            for i, matrix in enumerate(config.program.operands)
            if i not in config.queued_operands
        }
        for i in config.early_operands:
            for unit in config.units(config.program.operands[i].varies):
                self._fetch(i, unit)

    def run(self, slabs: Sequence[cute.Tensor]) -> None:
        """Sweep the accumulator once, doing all that each unit allows, so that its registers come free."""
        config, thread, tile = self._config, self._thread, self._tile
        interpreter = Interpreter(config, thread, slabs, self._fetch)
        queue = StoreQueue(config, self._arrays.results, thread, tile)
        casts = CastStores(config, self._arrays.results, thread, tile)
        due = collections.defaultdict(list)
        for i, matrix in enumerate(config.program.results):
            units: Sequence[Any] = config.units(matrix.varies)
            compute: Callable[[int, Any], Words] = interpreter.result
            store: Callable[[Any, Words], None]
            ends = [self._last_needed(matrix, unit) for unit in units]
            if i in config.queued_results:
                store = functools.partial(queue.put, i)
            elif matrix.cast:
                store = functools.partial(casts.put, i)
            elif i in config.transposed_results:
                store = GlobalTile(config, matrix, self._arrays.results[i], tile, thread).store_transposed
                compute, units, ends = interpreter.own_result, _fours(units), [e[-1] for e in _fours(ends)]
            else:
                store = GlobalTile(config, matrix, self._arrays.results[i], tile, thread).store
            for unit, end in zip(units, ends, strict=True):
                due[end].append((i, unit, compute, store))
        for position in config.units(~Bits()):
            interpreter.accumulate(position)
            for i, unit, compute, store in due.pop(position, ()):
                store(unit, compute(i, unit))
        assert not due
        self._loads.finish()
        casts.finish()

    def _last_needed(self, matrix: Matrix, unit: Bits) -> Bits:
        """Where the sweep has passed all of the group behind a unit of a result."""
        grouped = self._config.program.crossed & ~matrix.varies
        if grouped & WARP_BITS:  # the warps meet for all columns at once
            return self._last_unit
        return (unit | grouped & REGISTER_BITS) & ~Bits(cols=1)

    def _fetch(self, operand: int, unit: Bits) -> Words:
        known = self._loads.words
        while (operand, unit) not in known:
            if operand in self._operands:
                index = self._config.program.operands[operand].index_operand
                row = () if index is None else self._fetch(index, Bits(rows=unit.rows))
                known[operand, unit] = self._operands[operand].load(unit, *row)
            else:
                self._loads.take()
        return known[operand, unit]
