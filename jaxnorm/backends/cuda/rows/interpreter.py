"""Evaluates a row program on one thread's part of one row.

Every cut of the row falls between two chunks, and every pair lies inside one vector. So a slice or a
concatenation only renumbers the thread's own registers, and nothing but sums passes between threads.
"""

import functools
from collections.abc import Callable

from cutlass import Float32

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.norm.tile import ThreadPartition
from jaxnorm.backends.cuda.ptx import pointwise, vectors
from jaxnorm.backends.cuda.ptx.assembly import Scalar
from jaxnorm.backends.cuda.ptx.vectors import Packed, Vector
from jaxnorm.spec.row_program import RowProgram, Store

_COSTLY = {"logistic", "exp", "tanh", "erf", "fast_tanh", "div"}


class Interpreter:
    """Emits each value when it is first asked for. A thread's elements are numbered along the row."""

    def __init__(
        self, program: RowProgram, partition: ThreadPartition, operand: Callable[[int, int], Packed]
    ) -> None:
        """`operand(index, chunk)` gives a vector of an operand, as memory holds it."""
        self._program, self._partition = program, partition
        self._vector = partition.tiling.vector
        self._threads = partition.tiling.threads * partition.tiling.cluster
        self._unpacked = functools.cache(
            lambda index, chunk: vectors.elements_of(operand(index, chunk).unpack())
        )
        self._values: dict[tuple[int, int], Scalar] = {}

    def chunk(self, store: Store, chunk: int) -> Vector:
        """One vector of a result, which has yet to be rounded to its dtype."""
        number, step = store.step, self._program.steps[store.step]
        if step.op == "narrow" and step.detail == store.type.dtype:
            (number,) = step.args
        if store.type.span == 1:
            return vectors.vector_of([self._value(number, 0)])
        elements = range(chunk * self._vector, (chunk + 1) * self._vector, store.type.repeat)
        return vectors.vector_of([self._value(number, element) for element in elements])

    def terms(self, total: int, chunk: int) -> Vector | None:
        """One vector of the terms of the sum `total`, with zeros past their end."""
        step = self._program.steps[total]
        partition = self._partition.narrowed(step.detail)
        if chunk not in partition.chunks:
            return None
        inside, elements = partition.inside(chunk), range(chunk * self._vector, (chunk + 1) * self._vector)
        return vectors.vector_of(
            [control.select(inside, self._value(step.args[0], e), Float32(0)) for e in elements]
        )

    def forget(self) -> None:
        """Frees the registers of whatever is cheap to compute again from the operands."""
        steps = self._program.steps
        self._unpacked.cache_clear()
        self._values = {
            key: value
            for key, value in self._values.items()
            if not steps[key[0]].varies or steps[key[0]].op in _COSTLY
        }

    def set_sum(self, total: int, value: Float32) -> None:
        self._values[total, 0] = value

    def _value(self, number: int, element: int) -> Scalar:
        key = (number, element if self._program.steps[number].varies else 0)
        if key not in self._values:
            self._values[key] = self._evaluate(*key)
        return self._values[key]

    def _evaluate(self, number: int, element: int) -> Scalar:
        step = self._program.steps[number]
        match step.op:
            case "constant":
                return pointwise.constant(step.dtype, step.detail)
            case "load":
                chunk, place = divmod(element, self._vector)
                return self._unpacked(step.detail, chunk)[place // self._program.operands[step.detail].repeat]
            case "shift":
                return self._value(step.args[0], element + step.detail // self._threads)
            case "concatenate":
                for arg, span in zip(step.args, step.detail, strict=True):
                    if element < span // self._threads:
                        return self._value(arg, element)
                    element -= span // self._threads
            case "pick":
                return self._value(step.args[0], element // 2 * 2 + step.detail)
            case "join":
                return self._value(step.args[element % 2], element // 2 * 2)
        args = [self._value(arg, element) for arg in step.args]
        return pointwise.apply(step, self._program.steps[step.args[0]].dtype, args)
