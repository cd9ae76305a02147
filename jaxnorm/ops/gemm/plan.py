"""Plans a `flex_gemm` for a platform: which back end runs it, on operands of which shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnorm.backends import choice
from jaxnorm.backends.cuda.gemm import backend as cuda
from jaxnorm.backends.reference.gemm import product
from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.layout import Frame, Layout, Mode, Move, Unsupported
from jaxnorm.compiler.translate import translate
from jaxnorm.ops.lowering import Plan
from jaxnorm.sharding import shard_counts
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Bits, Matrix

Launch = Callable[[GemmCall, Sequence[jax.Array]], Sequence[jax.Array]]

# If anything but the outermost rows were sharded, XLA would gather the operands for the kernel.
_HIDDEN_SHARDING = (
    "an Auto mesh hides which axes are sharded; use Explicit axes or shard_map, "
    "or pass backend='cuda' if only the outermost rows are"
)


def meaning(
    a: Any, b: Any, *captured: Any, epilogue: Graph, transpose_b: bool, precision: str | None, **_: Any
) -> Any:
    return epilogue(product(a, b, transpose_b, precision=precision), *captured)


def plan_gemm(
    types: Sequence[Any],
    platform: str,
    devices: int,
    *,
    epilogue: Graph,
    transpose_b: bool,
    precision: str | None,
    backend: str,
) -> Plan:
    arranged = functools.cache(lambda: Arrangement(types[0], types[1], epilogue, transpose_b, devices))

    def why_not(name: str) -> str | None:
        if name != "cuda":
            return f"the {name} back end has no GEMM"
        if backend == "auto" and _automatic_devices(types[0].sharding.mesh, devices) > 1:
            return _HIDDEN_SHARDING
        try:
            call = arranged().call
        except Unsupported as error:
            return str(error)
        return cuda.why_not(call) or (cuda.why_slower(call) if backend == "auto" else None)

    chosen = choice.choose(backend, platform, why_not)
    if chosen.name == "reference":
        reference = functools.partial(
            meaning, epilogue=epilogue, transpose_b=transpose_b, precision=precision
        )
        return Plan("flex_gemm", chosen, reference, keeps_sharding=True)  # as the epilogue was traced
    return Plan("flex_gemm", chosen, functools.partial(arranged().run, cuda.launch))


def _automatic_devices(mesh: Any, devices: int) -> int:
    """Among how many devices XLA splits each Explicit shard as it sees fit."""
    unnamed = devices // math.prod(mesh.shape[name] for name in mesh.explicit_axes)
    return max(unnamed, math.prod(mesh.shape[name] for name in mesh.auto_axes))


class Arrangement:
    """A call's arrays in the shapes that a kernel reads. Raises `Unsupported` if there are none.

    The kernel's batch axis is made of *slots*: the examples of a `vmap` over `b`, and the blocks of rows
    that may lie on different devices. Every operand has that axis, so XLA splits the call along it.
    """

    def __init__(self, a: Any, b: Any, epilogue: Graph, transpose_b: bool, devices: int) -> None:
        acc = epilogue.jaxpr.in_avals[0]
        if not all(isinstance(extent, int) for extent in (*a.shape, *b.shape)):
            raise Unsupported("the shapes are symbolic")
        if not a.size or not b.size:
            raise Unsupported("the product is empty")
        if shard_counts(a)[-1] > 1 or shard_counts(acc)[-1] > 1:
            raise Unsupported("K or N is sharded")
        self._epilogue, self._translation = epilogue, translate(epilogue)
        program, frame, operands, results = self._translation
        self._frame, self._slots = frame, _slots(acc, b.ndim - 2, devices)
        if self._slots and self._slots[-1].stride // acc.shape[-1] % program.row_period:
            raise Unsupported(f"a group of {program.row_period} rows would cross devices or examples")

        self._a = self._factor_move(frame._replace(halves=1, cols=a.shape[-1]))
        self._operands = [
            Move.between(placed.layout, *self._matrix(matrix))
            for placed, matrix in zip(operands, program.operands, strict=True)
        ]
        self._results = [
            Move.between(self._matrix(matrix)[0], placed.layout, placed.value.shape)
            for placed, matrix in zip(results, program.results, strict=True)
        ]
        self.call = GemmCall(
            program=program,
            dtype=a.dtype.name,
            transpose_b=transpose_b,
            batch=layouts.size(self._slots),
            rows=frame.rows // layouts.size(self._slots),
            cols=frame.cols,
            k=a.shape[-1],
            devices=devices,
            operand_shapes=tuple(move.shape for move in self._operands),
            result_shapes=tuple(self._matrix(matrix)[1] for matrix in program.results),
        )

    def run(self, launch: Launch, a: jax.Array, b: jax.Array, *captured: jax.Array) -> list[jax.Array]:
        epilogue, translation = self._epilogue, self._translation
        known = dict(zip(epilogue.inputs[1:], captured, strict=True))
        operands = epilogue.evaluate([placed.value for placed in translation.operands], known)
        moved = [move(operand) for move, operand in zip(self._operands, operands, strict=True)]
        results = launch(self.call, [self._a(a), self._spread(b), *moved])
        for placed, move, result in zip(translation.results, self._results, results, strict=True):
            known[placed.value] = move(result)
        return epilogue.evaluate(epilogue.outputs, known)

    def _matrix(self, matrix: Matrix) -> tuple[Layout, tuple[int, ...]]:
        axes = _with_slots(self._slots, self._frame.layouts(matrix.varies))
        return sum(axes, ()), tuple(map(layouts.size, axes))

    def _factor_move(self, frame: Frame) -> Move:
        """`a` has the accumulator's rows, of another length."""
        width = self._frame.halves * self._frame.cols
        slots = tuple(Mode(slot.stride // width * frame.cols, slot.size) for slot in self._slots)
        batch, rows, _, cols = _with_slots(slots, frame.layouts(Bits(-1, 0, -1)))
        shape = tuple(map(layouts.size, (batch, rows, cols)))
        return Move.between(layouts.concatenated([frame.axes]), batch + rows + cols, shape)

    def _spread(self, b: jax.Array) -> jax.Array:
        call, examples = self.call, math.prod(b.shape[:-2])
        cols = (call.program.halves, call.cols)
        matrix = (*cols, call.k) if call.transpose_b else (call.k, *cols)
        b = b.reshape(examples, 1, *matrix)
        return jax.numpy.broadcast_to(b, (examples, call.batch // examples, *matrix)).reshape(-1, *matrix)


def _slots(acc: Any, example_rank: int, devices: int) -> Layout:
    """Explicit shards are known. An Auto mesh may cut the rows into any divisor of its size."""
    mesh, shards = acc.sharding.mesh, shard_counts(acc)
    slots = [
        Mode(math.prod(acc.shape[axis:]) // count, count)
        for axis, extent in enumerate(acc.shape[:-1])
        if (count := extent if axis < example_rank else shards[axis]) > 1
    ]
    automatic = _automatic_devices(mesh, devices)
    missing = automatic // math.gcd(automatic, math.prod(acc.shape[:example_rank]))
    if missing > 1:
        block = slots[-1].stride if slots else acc.size
        if block // acc.shape[-1] % missing:
            raise Unsupported(f"the rows do not divide evenly among {automatic} devices")
        slots.append(Mode(block // missing, missing))
    return tuple(slots)


def _with_slots(slots: Layout, axes: Sequence[Layout]) -> list[Layout]:
    """Puts the slots before the (rows, halves, columns) of a matrix, taking them out of its rows."""
    rows = layouts.cut(axes[0], layouts.edges(slots))
    own = tuple(mode for mode in rows if not any(slot.stride <= mode.stride < slot.end for slot in slots))
    return [slots, own, *axes[1:]]
