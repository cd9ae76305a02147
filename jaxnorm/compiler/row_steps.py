"""Spells the values of a traced function of rows as steps, working back from each result.

A value is asked for with a role for each of its axes. So broadcasts, reshapes and transposes make no
steps: they only change the roles in which their argument is asked for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxnorm.compiler.builder import Builder, is_pointwise, widened
from jaxnorm.compiler.graph import Operation, Value
from jaxnorm.errors import Unsupported
from jaxnorm.jax_internals import BROADCASTS, CASTS, RESHAPES, Kind
from jaxnorm.spec.program import Bits
from jaxnorm.spec.row_program import RowType

Shape = tuple[Any, ...]  # extents may be symbolic
# For each axis: the leading axis of the frame that it follows, one of the names below, or None at size 1.
Roles = tuple[int | str | None, ...]
COLUMN = "column"  # indexed by the position along the row
PAIR = "pair"  # by position // 2
PARITY = "parity"  # by position % 2

SHAPINGS = Kind(RESHAPES, BROADCASTS)
_DTYPES = ("bfloat16", "float16", "float32")
_ALONG_ROW = Bits(cols=-1)
# The kernel repeats these for every row, so that XLA need not write a weight or a table to memory again.
_CHEAP = Kind(
    SHAPINGS, CASTS, lax.add_p, lax.sub_p, lax.mul_p, lax.neg_p, lax.slice_p, lax.split_p, lax.concatenate_p
)
_SUPPORTED = "the kernel has pointwise operations, sums, and slices and concatenations of the last axis"


class Placed(NamedTuple):
    value: Value
    roles: Roles

    def shape(self, rank: int) -> Shape:
        """As an array of rows with `rank` leading axes."""
        extents = dict(zip(self.roles, self.value.shape, strict=True))
        columns = extents.get(COLUMN, 1) * extents.get(PAIR, 1) * extents.get(PARITY, 1)
        return (*(extents.get(axis, 1) for axis in range(rank)), columns)

    def row_type(self, dtype: Any) -> RowType:
        if str(dtype) not in _DTYPES:
            raise Unsupported(f"it reads or writes {dtype}, and the kernel has {', '.join(_DTYPES)}")
        if not isinstance(columns := self.shape(0)[-1], int):
            raise Unsupported("the width is symbolic")
        return RowType(str(dtype), columns, 2 if PAIR in self.roles and PARITY not in self.roles else 1)


def long_axes(shape: Sequence[Any]) -> Shape:
    """The extents other than 1."""
    return tuple(extent for extent in shape if extent != 1)


def dealt(roles: Sequence[int | str | None], shape: Shape) -> Roles:
    """Gives the roles other than None, in order, to the axes of `shape` that are longer than 1."""
    remaining = (role for role in roles if role is not None)
    return tuple(None if extent == 1 else next(remaining) for extent in shape)


class RowSteps:
    """The steps so far, and the values that they load."""

    def __init__(self, lead: Shape, fast_math: bool) -> None:
        self.builder, self.operands = Builder(fast_math), list[Placed]()
        self.row_axes = tuple(axis for axis, extent in enumerate(lead) if extent != 1)
        self._steps: dict[Placed, int] = {}

    def step(self, value: Value, roles: Sequence[int | str | None]) -> int:
        """Raises `Unsupported` with the operation, its line and the reason."""
        placed = Placed(value, tuple(None if n == 1 else r for n, r in zip(value.shape, roles, strict=True)))
        if placed in self._steps:
            return self._steps[placed]
        operation, is_shared = value.producer, not set(self.row_axes) <= set(placed.roles)
        if isinstance(value.literal, np.ndarray) and value.size == 1:
            number = self.builder.constant(value.literal.reshape(()), value.dtype)
        elif operation is None or (
            is_shared and operation.equation not in _CHEAP and str(value.dtype) in _DTYPES
        ):
            number = self._load(placed)
        else:
            try:
                number = self._compute(operation, value, placed.roles)
            except Unsupported as error:
                is_view = operation.name == "reshape" and operation.inputs[0].producer is None
                if not is_shared and not is_view:
                    raise _blamed(operation, error) from None
                number = self._load(placed)
        self._steps[placed] = number
        return number

    def row_sum(self, term: int, columns: int) -> int:
        return self.builder.add("sum", "float32", term, detail=columns, varies=Bits())

    def _load(self, placed: Placed) -> int:
        roles = [role for role in placed.roles if role is not None]
        rows = sorted(role for role in roles if isinstance(role, int))
        if roles[: len(rows)] != rows or roles[len(rows) :] not in ([], [COLUMN], [PAIR], [PAIR, PARITY]):
            raise Unsupported("it transposes an array")
        varies = _ALONG_ROW if placed.row_type(placed.value.dtype).span > 1 else Bits()
        self.operands.append(placed)
        return self.builder.add("load", "float32", detail=len(self.operands) - 1, varies=varies)

    def _compute(self, operation: Operation, value: Value, roles: Roles) -> int:
        name, params = operation.name, operation.params
        if is_pointwise(operation.equation):
            args = [self.step(arg, roles if arg.shape else ()) for arg in operation.inputs]
            return self.builder.operation(operation, args)
        if not operation.inputs:
            raise Unsupported(_SUPPORTED)
        source = operation.inputs[0]
        match name:
            case "broadcast_in_dim":
                return self.step(source, [roles[axis] for axis in params["broadcast_dimensions"]])
            case "transpose":
                return self.step(source, [roles[axis] for axis in np.argsort(params["permutation"])])
            case "reshape" | "squeeze" if params["dimensions"] is None or name == "squeeze":
                return self.step(source, _before_reshape(source.shape, value.shape, roles))
            case "reduce_sum":
                return self._sum(source, params["axes"], roles)
            case "slice":
                cut = [a for a, extent in enumerate(source.shape) if extent != value.shape[a]] or [
                    len(roles) - 1
                ]
                if len(cut) == 1:
                    stride = params["strides"][cut[0]] if params["strides"] else 1
                    return self._slice(source, roles, cut[0], params["start_indices"][cut[0]], stride)
            case "split":
                start = sum(params["sizes"][: operation.outputs.index(value)])
                return self._slice(source, roles, params["axis"], start)
            case "unstack":
                roles = (*roles[: params["axis"]], None, *roles[params["axis"] :])
                return self._slice(source, roles, params["axis"], operation.outputs.index(value))
            case "concatenate":
                axis = params["dimension"]
                pieces = [(self.step(piece, roles), piece.shape[axis]) for piece in operation.inputs]
                return self._concatenate(pieces, roles[axis])
            case "stack":
                rest = (*roles[: params["axis"]], *roles[params["axis"] + 1 :])
                return self._concatenate(
                    [(self.step(p, rest), 1) for p in operation.inputs], roles[params["axis"]]
                )
            case "pad":
                return self._pad(source, self.step(operation.inputs[1], ()), params["padding_config"], roles)
        raise Unsupported(_SUPPORTED)

    def _sum(self, source: Value, axes: Sequence[int], roles: Roles) -> int:
        summed = long_axes([source.shape[axis] for axis in axes])
        is_pair = summed == (2,) and PAIR in roles and PARITY not in roles
        keeps_columns = not is_pair and any(isinstance(role, str) for role in roles)
        if summed and (len(summed) > 1 or keeps_columns or widened(source.dtype) != "float32"):
            raise Unsupported("the kernel sums floats along the last axis, or down the rows for a result")
        kept, own = iter(roles), PARITY if is_pair else COLUMN
        term = self.step(source, [own if axis in axes else next(kept) for axis in range(len(source.shape))])
        if is_pair:
            total = self.builder.add("add", "float32", *(self._move("pick", term, i) for i in range(2)))
            return self.builder.rounded(total, source.dtype)
        return self.builder.rounded(self.row_sum(term, *summed), source.dtype) if summed else term

    def _slice(self, source: Value, roles: Roles, axis: int, start: Any, stride: int = 1) -> int:
        def source_as(role: int | str | None) -> int:
            return self.step(source, (*roles[:axis], role, *roles[axis + 1 :]))

        match roles[axis], stride:
            case _ if source.shape[axis] == 1:
                return source_as(None)
            case None, _ if source.shape[axis] == 2 and PAIR in roles and PARITY not in roles:
                return self._move("pick", source_as(PARITY), int(start))
            case "column" | "pair" as role, 1:
                return self._move("shift", source_as(role), int(start) * (2 if role == PAIR else 1))
            case "pair", 2 if PARITY not in roles and source.shape[axis] % 2 == 0:
                shifted = self._move("shift", source_as(COLUMN), int(start) // 2 * 2)
                return self._move("pick", shifted, int(start) % 2)
        raise Unsupported("a slice must take a run of the last axis, or its even or its odd columns")

    def _move(self, op: str, arg: int, detail: int) -> int:
        is_identity = not self.builder.varies(arg) or (op == "shift" and detail == 0)
        return arg if is_identity else self.builder.add(op, self.builder.steps[arg].dtype, arg, detail=detail)

    def _concatenate(self, pieces: Sequence[tuple[int, Any]], role: int | str | None) -> int:
        """Each piece is a step and its extent."""
        args, extents = zip(*(piece for piece in pieces if piece[1] != 0), strict=True)
        dtype = self.builder.steps[args[0]].dtype
        if len(args) == 1:
            return args[0]
        if role == PARITY:
            return self.builder.add("join", dtype, *args, varies=_ALONG_ROW)
        if role not in (COLUMN, PAIR):
            raise Unsupported("it joins rows, and the kernel only joins the parts of a row")
        spans = tuple(int(extent) * (2 if role == PAIR else 1) for extent in extents)
        return self.builder.add("concatenate", dtype, *args, detail=spans, varies=_ALONG_ROW)

    def _pad(self, source: Value, filling: int, config: Sequence[tuple[Any, ...]], roles: Roles) -> int:
        match [(axis, *padding) for axis, padding in enumerate(config) if any(n != 0 for n in padding)]:
            case []:
                return self.step(source, roles)
            case [(axis, low, high, 0)] if isinstance(roles[axis], str) and min(low, high) >= 0:
                middle = (self.step(source, roles), source.shape[axis])
                return self._concatenate([(filling, low), middle, (filling, high)], roles[axis])
            case [(axis, 0 | 1 as low, high, 1)] if roles[axis] == COLUMN and low + high == 1:
                middle = (self.step(source, (*roles[:axis], PAIR, *roles[axis + 1 :])), 1)
                return self._concatenate([(filling, low), middle, (filling, high)], PARITY)
        raise Unsupported("padding must extend the last axis, or fill its even or its odd columns")


def _before_reshape(source: Shape, target: Shape, roles: Roles) -> Roles:
    old, new, named = long_axes(source), long_axes(target), [role for role in roles if role is not None]
    if old == new:
        return dealt(named, source)
    if named[-2:] == [PAIR, PARITY] and old[:-1] == new[:-2]:
        return dealt([*named[:-2], COLUMN], source)
    if named[-1:] == [COLUMN] and old[:-2] == new[:-1] and old[-1] == 2:
        return dealt([*named[:-1], PAIR, PARITY], source)
    raise Unsupported("a reshape may only add or drop axes of size 1, or group the columns in pairs")


def _blamed(operation: Operation, error: Unsupported) -> Unsupported:
    """Names the innermost operation only."""
    is_named = str(error).startswith("`")
    return error if is_named else Unsupported(f"{operation.describe()} is not supported: {error}")
