"""Evaluating an epilogue program on one thread's share of the accumulator, while the kernel is traced.

Elements are computed on demand and remembered, so the code comes out in the order in which it is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cutlass import Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.gemm.config import (
    LANE_BITS,
    QUAD_BITS,
    REGISTER_BITS,
    SLAB_ROWS,
    WARP_BITS,
    Config,
)
from jaxnorm.backends.cuda.gemm.pairs import PAIR_BIT, with_pairs
from jaxnorm.backends.cuda.gemm.transfer import Thread, Words
from jaxnorm.backends.cuda.ptx import assembly, memory, pointwise
from jaxnorm.backends.cuda.ptx.assembly import Scalar
from jaxnorm.spec.program import Bits, Step

_EXCHANGE_BARRIER = 3  # and the next, one for each warpgroup


def _lane_distance(bit: Bits) -> int:
    return bit.rows << 2 | bit.cols >> 1


def _subsets(bits: Bits) -> list[Bits]:
    found = [Bits()]
    for bit in bits.singles():
        found += [subset | bit for subset in found]
    return found


class Interpreter:
    """`slabs` are wgmma's accumulators, and `fetch` gives the words of a unit of an operand."""

    def __init__(
        self,
        config: Config,
        thread: Thread,
        slabs: Sequence[cute.Tensor],
        fetch: Callable[[int, Bits], Words],
    ) -> None:
        self._config, self._thread, self._slabs, self._fetch = config, thread, slabs, fetch
        self._program = with_pairs(config.program)
        self._steps = self._program.steps
        self._known: dict[tuple[int, Bits], Scalar] = {}
        self._totals: dict[tuple[int, Bits], Scalar] = {}  # of reductions, so far
        self._added: set[tuple[int, Bits]] = set()

    def accumulate(self, unit: Bits) -> None:
        """Add a unit to every reduction now, lest what its terms are made of wait in registers."""
        for number, step in enumerate(self._steps):
            for term in (unit, unit | PAIR_BIT) if step.op == "reduce" else ():
                if not term & ~(step.varies | step.detail[1]) and (number, term) not in self._added:
                    self._add(number, term & step.varies, [term])

    def result(self, index: int, unit: Bits) -> Words:
        """A unit of a result, packed for memory."""
        matrix, number = self._program.results[index], self._program.stored[index]
        step = self._steps[number]
        if step.op == "unpair" and step.detail == matrix.dtype:
            return [self._value(step.args[0], unit)]
        packing_rounds = step.op in ("narrow", "saturate") and step.detail == matrix.dtype
        source = step.args[0] if packing_rounds else number
        values = [self._value(source, unit | col) for col in _subsets(matrix.varies & PAIR_BIT)]
        return pointwise.pack(matrix.dtype, values, saturate=packing_rounds and step.op == "saturate")

    def own_result(self, index: int, units: Sequence[Bits]) -> Words:
        """Of four single elements of a result, the one at this lane's place in its quad."""
        number = self._program.stored[index]
        step, is_read = self._steps[number], any(number in other.args for other in self._steps)
        if step.op != "reduce" or step.detail[1] & ~REGISTER_BITS != QUAD_BITS or is_read:
            return [self._thread.own_of([self.result(index, unit)[0] for unit in units])]
        # A lane passes on the totals that it will not store, so four reductions share three shuffles.
        totals = [self._reduce_in_thread(number, unit & step.varies) for unit in units]
        for bit in QUAD_BITS.singles():
            is_first, pairs = self._thread.is_first_of(bit), zip(totals[::2], totals[1::2], strict=True)
            totals = []
            for first, second in pairs:
                passed = assembly.shuffle(
                    "bfly", control.select(is_first, second, first), _lane_distance(bit)
                )
                totals.append(self._combine(step, [control.select(is_first, first, second), passed]))
        return pointwise.pack(self._program.results[index].dtype, totals)

    def _value(self, number: int, position: Bits) -> Scalar:
        wanted = number, position & self._steps[number].varies
        pending = [wanted]  # a stack, since recursion along a long chain would exhaust Python's
        while pending:
            if (key := pending[-1]) in self._known:
                pending.pop()
            elif missing := [needed for needed in self._inputs(*key) if needed not in self._known]:
                pending += reversed(missing)
            else:
                self._known[key] = self._compute(*key)
        return self._known[wanted]

    def _inputs(self, number: int, position: Bits) -> list[tuple[int, Bits]]:
        """The elements that `_compute` reads for this one."""
        step = self._steps[number]
        args, positions = step.args, [position]
        if step.op == "reduce":
            positions = self._terms(number, position)
        elif step.op == "pair":
            positions = [position, position | PAIR_BIT]
        elif step.op == "pick" and step.detail[1]:
            positions = [position | step.detail[0] & REGISTER_BITS]
        elif step.op == "join" and not step.detail & LANE_BITS:
            args = (args[bool(position & step.detail)],)
        return [(arg, where & self._steps[arg].varies) for arg in args for where in positions]

    def _compute(self, number: int, position: Bits) -> Scalar:
        step = self._steps[number]
        match step.op:
            case "acc":
                slab, row = divmod(position.rows, SLAB_ROWS)
                col = position.half * self._config.tile_cols + position.cols
                return self._slabs[slab][col // 8 * 4 + row // 8 * 2 + col % 2]
            case "constant":
                return pointwise.constant(step.dtype, step.detail)
            case "load" if step.dtype.endswith("x2"):
                return self._fetch(step.detail, position)[0]
            case "pair":
                columns = _subsets(self._steps[step.args[0]].varies & PAIR_BIT)
                return pointwise.pack(
                    step.detail, [self._value(step.args[0], position | c) for c in columns]
                )[0]
            case "unpair":
                return pointwise.unpack(step.detail, [self._value(step.args[0], position)], position.cols & 1)
            case "load":
                dtype = self._program.operands[step.detail].dtype
                return pointwise.unpack(
                    dtype, self._fetch(step.detail, position & ~PAIR_BIT), position.cols & 1
                )
            case "reduce" if step.detail[1] & WARP_BITS:
                self._reduce_across_warps(number)
                return self._known[number, position]
            case "reduce":
                return self._reduce_in_warp(number, position)
            case "pick":
                return self._pick(step, position)
            case "join" if step.detail & LANE_BITS:
                clear, set_ = (self._value(arg, position) for arg in step.args)
                return control.select(self._thread.is_first_of(step.detail), clear, set_)
            case "join":
                return self._value(step.args[bool(position & step.detail)], position)
        args = [self._value(arg, position) for arg in step.args]
        return pointwise.apply(step, self._steps[step.args[0]].dtype, args)

    def _pick(self, step: Step, position: Bits) -> Scalar:
        bit, is_set = step.detail
        if not bit & LANE_BITS:
            return self._value(step.args[0], position | bit if is_set else position)
        lane, distance = self._thread.lane, _lane_distance(bit)
        source = lane | distance if is_set else lane & ~distance
        return assembly.shuffle("idx", self._value(step.args[0], position), source)

    def _combine(self, step: Step, values: Sequence[Scalar]) -> Scalar:
        """Up to four chains: enough to keep the pipes full, and a sum of products stays one FMA a term."""
        combine = functools.partial(pointwise.operate, step.detail[0], step.dtype, type(values[0]))
        chains = [functools.reduce(combine, values[i::4]) for i in range(4)] if len(values) > 8 else values
        return functools.reduce(combine, chains)

    def _terms(self, number: int, position: Bits) -> list[Bits]:
        """What a thread has yet to add to one of its elements of a reduction."""
        terms = (position | rest for rest in _subsets(self._steps[number].detail[1] & REGISTER_BITS))
        return [term for term in terms if (number, term) not in self._added]

    def _add(self, number: int, position: Bits, terms: Sequence[Bits]) -> None:
        step, key = self._steps[number], (number, position)
        values = [self._totals[key]] if key in self._totals else []
        self._totals[key] = self._combine(step, values + [self._value(step.args[0], term) for term in terms])
        self._added.update((number, term) for term in terms)

    def _reduce_in_thread(self, number: int, position: Bits) -> Scalar:
        self._add(number, position, self._terms(number, position))
        return self._totals[number, position]

    def _reduce_in_warp(self, number: int, position: Bits) -> Scalar:
        step, total = self._steps[number], self._reduce_in_thread(number, position)
        for bit in (step.detail[1] & LANE_BITS).singles():
            total = self._combine(step, [total, assembly.shuffle("bfly", total, _lane_distance(bit))])
        return total

    def _reduce_across_warps(self, number: int) -> None:
        """Compute all of a thread's elements at once, so that the warpgroup meets only twice.

        Each warp writes a row of partial results for each group, and reads those of its partners.
        """
        step, thread, config = self._steps[number], self._thread, self._config
        kind, row_bytes = pointwise.REGISTER_TYPES[step.dtype], 4 * config.tiling.tile_n
        pair = _subsets(step.varies & PAIR_BIT)
        warp, partners = thread.warp & 3, (step.detail[1] & WARP_BITS).rows >> 4

        def address(of_warp: Int32, unit: Bits) -> Int32:
            row = unit.rows // SLAB_ROWS * 4 + of_warp
            col = unit.half * config.tile_cols + unit.cols + thread.col
            return thread.exchange + row * row_bytes + col * 4

        def meet() -> None:
            cute.arch.barrier(barrier_id=_EXCHANGE_BARRIER + thread.warpgroup, number_of_threads=128)

        held = config.units(step.varies)
        partial = {unit: [self._reduce_in_warp(number, unit | col) for col in pair] for unit in held}
        meet()  # the last exchange has been read
        for unit in held:
            memory.store_shared(address(warp, unit), 4 * len(pair), partial[unit], thread.lane < 4)
        meet()
        for unit in held:
            warps = [warp & ~partners | other for other in range(4) if not other & ~partners]
            rows = [memory.load_shared(address(other, unit), 4 * len(pair), kind) for other in warps]
            for col, values in zip(pair, zip(*rows, strict=True), strict=True):
                self._known[number, unit | col] = self._combine(step, values)
