"""Splits an epilogue into what XLA computes before the kernel, the kernel's program, and what follows.

Whatever does not depend on the accumulator comes before, less its last broadcasts and pointwise steps,
which are cheaper inside. An operation that the kernel lacks may follow it if its inputs are compact. A
reduction that is too long for a tile is split: the kernel stores partial results, and XLA finishes them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxnorm.compiler import layout as layouts
from jaxnorm.compiler.builder import Builder, is_pointwise, widened
from jaxnorm.compiler.captures import Captures, Placed, keeps_order
from jaxnorm.compiler.graph import Graph, Operation, Value
from jaxnorm.compiler.layout import Frame, Layout, Mode
from jaxnorm.compiler.partials import Partials, remaining_axes
from jaxnorm.compiler.product import product_dtype
from jaxnorm.errors import Unsupported
from jaxnorm.jax_internals import bodies
from jaxnorm.spec.cast import TILE, CastSpec
from jaxnorm.spec.program import Bits, Matrix, Program

MAX_GROUP_ROWS, MAX_GROUP_COLS = 128, 256
_MAX_OPERATIONS = 250  # each is unrolled over a thread's 128 elements
_MAX_DEPTH = 128  # of a chain of steps, each of which must wait for the one before it

_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "or": "max", "and": "min"}
_GROUPS = (
    f"a group must be a power of two, up to {MAX_GROUP_COLS} columns as in reshape(M, -1, g) or up to "
    f"{MAX_GROUP_ROWS} rows as in reshape(-1, g, N)"
)
_SUPPORTED = (
    "the kernel has pointwise operations, and sum, prod, max, min, indexing and concatenation over the last "
    "axis of reshape(M, -1, g); see docs/flex_gemm.md"
)


class Translation(NamedTuple):
    """`operands` are the epilogue's values for those of the program, in order.

    `results` are the values that the kernel stores, each with its index in the program's results. Values
    that have the same bits share one. The first result of a cast stands for all of them.
    """

    program: Program
    frame: Frame
    operands: list[Placed]
    results: dict[Placed, int]


class _Held(NamedTuple):
    """A value that the kernel computes."""

    step: int
    layout: Layout


class _NeedsHalves(Exception):
    """The epilogue combines the two halves of a row, so each tile must take columns from both."""


def translate(
    epilogue: Graph, max_row_period: int | None = None, fast_math: bool = False, column_axes: int = 1
) -> Translation:
    """Raises `Unsupported` with the operation, its line and the reason.

    `max_row_period`, a power of two, bounds the program's `row_period`, so that the rows can be sharded at
    any multiple of it. XLA then repeats a captured array that has a longer period.
    `Builder` explains `fast_math`. The accumulator's last `column_axes` axes are its columns.
    """
    acc = epilogue.inputs[0]
    rows, cols = math.prod(acc.shape[:-column_axes]), math.prod(acc.shape[-column_axes:])
    try:
        return _Translator(epilogue, Frame(rows, 1, cols), max_row_period, fast_math, column_axes).run()
    except _NeedsHalves:
        return _Translator(epilogue, Frame(rows, 2, cols // 2), max_row_period, fast_math, column_axes).run()


def _reduction_kind(operation: Operation) -> str | None:
    kind = operation.name.removeprefix("reduce_")
    return kind if kind != operation.name and kind in _REDUCTIONS else None


class _Translator:
    def __init__(
        self, epilogue: Graph, frame: Frame, max_row_period: int | None, fast_math: bool, column_axes: int
    ) -> None:
        self.epilogue, self.frame, self.builder = epilogue, frame, Builder(fast_math)
        acc = self.builder.add("acc", "float32", varies=Bits(-1, frame.halves - 1, -1))
        self.held = {epilogue.inputs[0]: _Held(acc, layouts.concatenated([frame.axes]))}
        self.after: dict[Value, str] = {}  # with the reason why the kernel does not compute it
        self.casts: dict[Value, tuple[Value, CastSpec]] = {}  # from the first result to what is cast
        self.captures = Captures(self.builder, frame, max_row_period)
        self.max_group_rows = min(MAX_GROUP_ROWS, max_row_period or MAX_GROUP_ROWS)
        self.partials = Partials(epilogue, frame, column_axes)
        self.operations = epilogue.needed(epilogue.outputs)

    def run(self) -> Translation:
        if len(self.operations) > _MAX_OPERATIONS:
            raise Unsupported(f"the epilogue has {len(self.operations)} operations, over {_MAX_OPERATIONS}")
        stored = list(self.epilogue.outputs)
        for operation in self.operations:
            if operation.name == "cast_to_fp8" and operation.inputs[0] in self.held:
                self.cast(operation)
            elif reason := self.place(operation):
                inputs = [value for value in operation.inputs if value in self.held]
                if not all(map(self.partials.is_compact, inputs)):
                    inputs = [self.partial_result(operation, reason)]
                self.after.update(dict.fromkeys(operation.outputs, reason))
                stored += inputs
        held = {value: self.held[value] for value in stored if value in self.held}
        return self.finish(held | {value: self.held[source] for value, (source, _) in self.casts.items()})

    def cast(self, operation: Operation) -> None:
        """The kernel stores the results, and only XLA can read them."""
        (source,), spec, frame = operation.inputs, operation.params["op"].spec, self.frame
        (step, layout), whole = self.held[source], Bits(-1, 0, -1)
        is_in_order = layout == layouts.concatenated(frame.layouts(whole)) and source.shape[-1] == frame.cols
        reason = spec.why_no_rounding(source.dtype)
        if not is_in_order or self.builder.varies(step) != whole:
            reason = "it must have the rows and the columns of the product, or of one half of it"
        elif frame.rows % TILE or frame.cols % TILE:
            reason = f"M and N must be multiples of {TILE}, got {frame.rows} and {frame.cols}"
        if reason:
            raise Unsupported(f"the kernel cannot make the cast to FP8: {reason}")
        self.casts[operation.outputs[0]] = source, spec
        self.after.update(dict.fromkeys(operation.outputs, "the kernel cannot read a cast to FP8 back"))

    def place(self, operation: Operation) -> str | None:
        """Add the operation to the program if it belongs there. Returns why it must follow the kernel."""
        if bodies(operation.equation):
            raise Unsupported(
                f"{operation.describe()} holds a function of its own, as control flow does; use jnp.where"
            )
        if reasons := [self.after[value] for value in operation.inputs if value in self.after]:
            return reasons[0]
        if any(value in self.held for value in operation.inputs):
            try:
                self.held.update(zip(operation.outputs, self.apply(operation), strict=True))
            except Unsupported as error:
                return f"{operation.describe()} is not supported: {error}"
        return None

    def finish(self, stored: dict[Value, _Held]) -> Translation:
        """Drop the steps and operands that no result needs."""
        if not stored:
            raise Unsupported("no result of the epilogue depends on the product")
        steps, live = self.builder.steps, {held.step for held in stored.values()}
        for number in reversed(range(len(steps))):
            live.update(steps[number].args if number in live else ())
        numbers = {old: new for new, old in enumerate(sorted(live))}
        kept, operands, matrices = [], list[Placed](), []
        for step in (steps[number] for number in numbers):
            if step.op == "load":
                operands.append(self.captures.operands[step.detail])
                matrices.append(Matrix(str(operands[-1].value.dtype), step.varies))
                step = step._replace(detail=len(operands) - 1)
            kept.append(step._replace(args=tuple(numbers[arg] for arg in step.args)))
        depths: list[int] = []
        for step in kept:
            depths.append(1 + max((depths[arg] for arg in step.args), default=0))
        if max(depths) > _MAX_DEPTH:
            raise Unsupported(f"the epilogue has a chain of {max(depths)} steps, over {_MAX_DEPTH}")
        distinct: dict[tuple[int, Matrix], int] = {}
        placed = {}
        for value, (source, layout) in stored.items():
            cast = self.casts[value][1] if value in self.casts else None
            matrix = Matrix(cast.dtype if cast else str(value.dtype), steps[source].varies, cast=cast)
            placed[Placed(value, layout)] = distinct.setdefault((numbers[source], matrix), len(distinct))
        results = tuple(matrix for _, matrix in distinct)
        sources, dtype = tuple(source for source, _ in distinct), product_dtype(self.epilogue)
        must_round = any(operation.name == "reduce_precision" for operation in self.operations)
        program = Program(
            tuple(kept), tuple(matrices), results, sources, self.frame.halves, dtype, must_round
        )
        return Translation(program, self.frame, operands, placed)

    def apply(self, operation: Operation) -> list[_Held]:
        name, params, source = operation.name, operation.params, operation.inputs[0]
        if not all(value.size for value in operation.outputs):
            raise Unsupported("its result is empty")
        if is_pointwise(operation.equation):
            layout, args = self.arguments(operation.inputs, operation.outputs[0].shape)
            return [_Held(self.builder.operation(operation, args), layout)]
        if name in ("concatenate", "stack"):
            return [self.join(operation.inputs, params["dimension" if name == "concatenate" else "axis"])]
        if source not in self.held:
            raise Unsupported(_SUPPORTED)
        step, layout = held = self.held[source]
        match name:
            case _ if keeps_order(operation):
                return [held]
            case "broadcast_in_dim":
                axes = params["broadcast_dimensions"]
                return [_Held(step, layouts.broadcast(layout, source.shape, params["shape"], axes))]
            case "transpose":
                modes = layouts.by_axis(layout, source.shape)
                return [_Held(step, layouts.concatenated(modes[axis] for axis in params["permutation"]))]
            case "slice":
                strides = params["strides"] or [1] * len(source.shape)
                ranges = map(range, params["start_indices"], params["limit_indices"], strides)
                return [self.index(source, dict(enumerate(ranges)))]
            case "split" | "unstack":
                sizes = [int(size) for size in params.get("sizes", [1] * len(operation.outputs))]
                parts = (range(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes)))
                return [self.index(source, {params["axis"]: indices}) for indices in parts]
            case _ if kind := _reduction_kind(operation):
                return [self.reduce(operation, kind)]
        raise Unsupported(_SUPPORTED)

    def arguments(self, values: Sequence[Value], shape: Sequence[int]) -> tuple[Layout, list[int]]:
        """The common layout of values that broadcast to `shape`, and their steps."""
        held = [value for value in values if value in self.held]
        layout = layouts.unified(
            [layouts.broadcast(self.held[v].layout, v.shape, shape, range(len(v.shape))) for v in held]
        )
        if any(value.size > 1 for value in values if value not in held):
            layout = layouts.anchored(layout, self.frame.size)
        return layout, [
            self.held[v].step if v in held else self.captures.step(v, shape, layout) for v in values
        ]

    def bits(self, modes: Layout, along_rows: bool = False) -> list[Bits]:
        """The accumulator's bit for each bit of an index into a group, from the least significant."""
        frame, found = self.frame, list[Bits]()
        limits = {"rows": self.max_group_rows, "half": 2, "cols": MAX_GROUP_COLS // frame.halves}
        for axis, mode in reversed(frame.within_axes(modes)):
            if axis == "rows" and not along_rows:
                raise Unsupported("it moves values between rows, which only a reduction can")
            if mode.end.bit_count() > 1 or mode.end > limits[axis]:
                if axis == "cols" and frame.halves == 1 and mode == Mode(frame.cols // 2, 2):
                    raise _NeedsHalves
                raise Unsupported(f"it spans {mode.end} {'rows' if axis == 'rows' else 'columns'}; {_GROUPS}")
            found += Bits(**{axis: mode.end - mode.stride}).singles()
        return found

    def axis_modes(self, value: Value) -> list[Layout]:
        return layouts.by_axis(layouts.anchored(self.held[value].layout, self.frame.size), value.shape)

    def reduce(self, operation: Operation, kind: str) -> _Held:
        (source,), axes = operation.inputs, sorted(operation.params["axes"])
        modes = self.axis_modes(source)
        group = layouts.concatenated(modes[axis] for axis in axes)
        if reason := self.partials.why_split(group, operation.outputs[0]):
            raise Unsupported(reason)
        step = self.builder.rounded(self.combined(source, kind, group), source.dtype)
        return _Held(step, layouts.concatenated(d for axis, d in enumerate(modes) if axis not in axes))

    def partial_result(self, operation: Operation, reason: str) -> Value:
        """As much of a reduction as suits every tile. Any other operation is refused for `reason`."""
        source, kind = operation.inputs[0], _reduction_kind(operation)
        if kind is None:
            raise Unsupported(reason)
        try:
            modes, axes = self.axis_modes(source), sorted(operation.params["axes"])
            group = self.partials.within_kernel(layouts.concatenated(modes[axis] for axis in axes))
            step = self.combined(source, kind, group)
            rest = remaining_axes(modes, axes, group)
        except Unsupported:
            raise Unsupported(reason) from None
        if not group:
            raise Unsupported(reason)
        dtype = np.dtype(widened(source.dtype))
        part = Value(tuple(map(layouts.size, rest)), dtype, partial_of=operation)
        self.held[part] = _Held(step, layouts.concatenated(rest))
        return part

    def combined(self, source: Value, kind: str, group: Layout) -> int:
        """The step that reduces a value over a group, before any rounding to a narrow type."""
        step, bits = self.held[source].step, Bits()
        for bit in self.bits(group, along_rows=True):
            bits |= bit
        varies = self.builder.varies(step) & ~bits
        if bits.rows >= 16 and varies.rows & 15:
            raise Unsupported(f"its rows are not consecutive; {_GROUPS}")
        if kind in ("and", "or") and source.dtype != bool:
            raise Unsupported("the kernel has it for bool alone")
        dtype = "int32" if source.dtype == bool else source.dtype
        step = self.builder.convert(step, source.dtype, dtype)
        step = self.builder.add(
            "reduce", widened(dtype), step, detail=(_REDUCTIONS[kind], bits), varies=varies
        )
        return self.builder.convert(step, dtype, source.dtype)

    def index(self, source: Value, ranges: dict[int, range]) -> _Held:
        """A slice fixes the modes above and below those that it runs over."""
        step, modes = self.held[source].step, self.axis_modes(source)
        for axis, indices in ranges.items():
            stride = indices.step if len(indices) > 1 else 1
            span = len(indices) * stride
            if not span or source.shape[axis] % span or indices.start % span >= stride:
                raise Unsupported("a slice must take one of equal parts of a group, or every g-th column")
            sizes = (source.shape[axis] // span, len(indices), stride)
            above, modes[axis], below = layouts.by_axis(modes[axis], sizes)
            for fixed, index in zip((above, below), divmod(indices.start, span), strict=True):
                for i, bit in enumerate(self.bits(fixed)):
                    detail, varies = (bit, bool(index >> i & 1)), self.builder.varies(step) & ~bit
                    step = self.builder.add("pick", widened(source.dtype), step, detail=detail, varies=varies)
        return _Held(step, layouts.concatenated(modes))

    def join(self, pieces: Sequence[Value], axis: int) -> _Held:
        """Concatenation undoes a split: a new mode chooses the piece."""
        shape = pieces[0].shape
        if any(piece.shape != shape for piece in pieces):
            raise Unsupported("the pieces must be equal parts of a group")
        layout, steps = self.arguments(pieces, shape)
        modes = layouts.by_axis(layouts.anchored(layout, self.frame.size), shape)
        modes.insert(axis, (Mode(0, len(pieces)),))
        layout = layouts.anchored(layouts.concatenated(modes), self.frame.size)
        for bit in self.bits(layouts.by_axis(layout, [*shape[:axis], len(pieces), *shape[axis:]])[axis]):
            steps = [
                self.builder.add(
                    "join",
                    widened(pieces[0].dtype),
                    *pair,
                    detail=bit,
                    varies=self.builder.varies(*pair) | bit,
                )
                for pair in zip(steps[::2], steps[1::2], strict=True)
            ]
        return _Held(steps[0], layout)
