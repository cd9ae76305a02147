"""Lets the GEMMs that read a concatenation read its pieces, so that it is never made.

Along K that gives a sum of products, which is one GEMM. The gradient of a weight is computed in pieces. The
cotangent of a product that was cut into parts is such a concatenation too.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Body, is_sum, replacement, size, traced, type_of, variables
from jaxnorm.core.op import op_p
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb import sums
from jaxnorm.fusion.absorb.columns import MOST_PARTS, Columns, is_replicated
from jaxnorm.fusion.absorb.factors import fits_kernel, is_gemm, is_plain_gemm
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import CASTS, RESHAPES, SLICES, TRANSPOSES, bind
from jaxnorm.spec.work import PartsWork


class Join(NamedTuple):
    columns: Columns
    pieces: list[Var]
    views: list[Var]  # the concatenation, and its reshapes and casts
    readers: list[JaxprEqn]


def absorb(body: Body, planner: GroupPlanner) -> Body:
    replacements: dict[JaxprEqn, JaxprEqn] = {}
    for join in find(body, planner):
        found = {reader: _reading_pieces(reader, join, planner) for reader in join.readers}
        if all(found.values()) and replacements.keys().isdisjoint(found):
            replacements |= found
    return body.pruned(list(replacements.values())) if replacements else body


def find(body: Body, planner: GroupPlanner) -> Iterator[Join]:
    """The concatenations that nothing needs whole, if it pays to avoid them."""
    seen = set[Var]()
    for dot in body.eqns:
        for side in (0, 1) if is_plain_gemm(dot) and fits_kernel(dot) else ():
            whole: Any = dot.invars[side]
            columns = Columns(type_of(whole).shape[: _row_axes(dot, side)])
            while (maker := body.maker_of(whole)) and _is_view(maker, columns):
                whole = maker.invars[0]
            pieces = pieces_of(whole, columns, body) if columns.rows else []
            if 1 < len(pieces) <= MOST_PARTS and whole not in seen:
                seen.add(whole)
                join = _with_readers(Join(columns, pieces, [whole], []), body)
                if _is_avoidable(join, body, planner):
                    yield join


def _row_axes(dot: JaxprEqn, side: int) -> int:
    """How many axes of an operand come before its columns, if just the rows or the columns are contracted."""
    contracted, rank = sorted(dot.params["dimension_numbers"][0][side]), type_of(dot.invars[side]).ndim
    if contracted == list(range(len(contracted))):
        return len(contracted) % rank
    return contracted[0] if contracted == list(range(contracted[0], rank)) and side == 0 else 0


def _is_view(eqn: JaxprEqn, columns: Columns) -> bool:
    """A factor may be cast from float32 on its way."""
    is_narrowing = eqn in CASTS and [type_of(v).dtype.itemsize for v in (*eqn.invars, *eqn.outvars)] == [4, 2]
    return columns.is_regrouping(eqn) or (is_narrowing and columns.has_rows(eqn))


def pieces_of(var: Any, columns: Columns, body: Body) -> list[Var]:
    """The values whose columns, side by side, are those of `var`."""
    eqn, operands = body.maker_of(var), list[Any]()
    if eqn is None or not eqn.invars or not columns.has_rows(eqn):
        return [var]
    if eqn.primitive in (lax.concatenate_p, lax.stack_p):
        operands = eqn.invars if eqn.params.get("dimension", eqn.params.get("axis")) == columns.axis else []
    elif columns.is_regrouping(eqn):
        operands = eqn.invars
    elif is_sum(eqn):
        operands = _side_by_side(eqn, columns, body)
    if not operands or operands != variables(operands):
        return [var]
    inner = (
        pieces_of(piece, columns, body) if body.private_maker_of(piece) else [piece] for piece in operands
    )
    return [piece for own in inner for piece in own]


def _side_by_side(total: JaxprEqn, columns: Columns, body: Body) -> list[Any]:
    """The cotangent of slices is a sum of arrays that are padded with zeros. Gives those that fill it."""
    placed, stack = [], list(total.invars)
    while stack:
        eqn = body.private_maker_of(stack.pop())
        if eqn and is_sum(eqn):
            stack += eqn.invars
            continue
        if not eqn or eqn.primitive is not lax.pad_p or body.constants.number(eqn.invars[1]) != 0:
            return []
        config = list(eqn.params["padding_config"])
        low, high, interior = config.pop(columns.axis)
        if any(n != 0 for n in (interior, *itertools.chain(*config))) or jax.export.is_symbolic_dim(
            low + high
        ):
            return []
        placed.append((low, eqn.invars[0]))
    placed.sort(key=lambda pair: pair[0])
    ends = itertools.accumulate((type_of(piece).shape[columns.axis] for _, piece in placed), initial=0)
    is_full = [*(low for low, _ in placed), type_of(total.outvars[0]).shape[columns.axis]] == list(ends)
    return [piece for _, piece in placed] if is_full else []


def _with_readers(join: Join, body: Body) -> Join:
    for var in join.views:  # The list grows on the way.
        for eqn in body.readers_of(var):
            if _is_view(eqn, join.columns):
                join.views.extend(eqn.outvars)
            else:
                join.readers.append(eqn)
    return join


def _is_avoidable(join: Join, body: Body, planner: GroupPlanner) -> bool:
    columns, pieces, views, readers = join

    def can_read_pieces(eqn: JaxprEqn) -> bool:
        side, *others = (i for i, atom in enumerate(eqn.invars) if atom in views)
        own = range(columns.axis, type_of(eqn.invars[side]).ndim)
        if others or not columns.can_slice(eqn.invars[side], own, pieces):
            return False
        if eqn.primitive is lax.reduce_sum_p:  # a bias's gradient
            is_one_row = size(eqn.outvars[0]) == columns.width(views[0])
            return is_one_row and all(axis < columns.axis for axis in eqn.params["axes"])
        if not is_plain_gemm(eqn) or _row_axes(eqn, side) != columns.axis:
            return False
        weight, axes = _weight_axes(eqn, side, columns)
        return columns.can_slice(weight, axes, pieces) and is_replicated(weight, planner)

    if not body.results.isdisjoint(views) or not all(map(can_read_pieces, readers)):
        return False
    dots = [(eqn, int(eqn.invars[0] not in views)) for eqn in readers if is_gemm(eqn)]
    copied = max(size(_weight_axes(dot, side, columns)[0]) for dot, side in dots)
    saved = sum(size(piece) for piece in pieces if _is_written_anyway(piece, body))
    is_local = all(columns.are_local(var, planner) for var in (*pieces, *views))
    return is_local and saved > 0 and not planner.why_slower(PartsWork(saved, copied, min(map(size, pieces))))


def _weight_axes(dot: JaxprEqn, side: int, columns: Columns) -> tuple[Any, Sequence[int]]:
    """The array that has the columns but not the rows, which is a weight or its gradient, and those axes."""
    own, other = (dot.params["dimension_numbers"][0][i] for i in (side, 1 - side))
    if 0 not in own:
        return dot.invars[1], [axis for _, axis in sorted(zip(own, other, strict=True))]
    count, rank = type_of(dot.invars[side]).ndim - columns.axis, type_of(dot.outvars[0]).ndim
    return dot.outvars[0], range(rank - count, rank) if side else range(count)


def _is_written_anyway(piece: Var, body: Body) -> bool:
    """Whether a kernel makes a piece, or could. Otherwise XLA computes it right into the concatenation."""
    while (eqn := body.maker_of(piece)) and storage.is_view(eqn) and eqn not in TRANSPOSES:
        piece = eqn.invars[0]
    stack, seen = [piece], {piece}
    while stack:
        eqn = body.maker_of(var := stack.pop())
        if eqn is None or not storage.is_fused_by_xla(eqn):
            if var is piece or (eqn and (is_plain_gemm(eqn) or eqn.primitive is op_p)):
                return True
        elif is_pointwise(eqn) or eqn in RESHAPES or eqn in SLICES:
            operands = {v for v in variables(eqn.invars) if size(v) >= size(piece)} - seen
            stack += operands
            seen |= operands
    return False


def _reading_pieces(reader: JaxprEqn, join: Join, planner: GroupPlanner) -> Any:
    """The equation that replaces a reader, or None if no kernel would take its sum of products."""
    side, columns = int(reader.invars[0] not in join.views), join.columns
    whole, others = type_of(reader.invars[side]), [atom for atom in reader.invars if atom not in join.views]
    summed_rows = len(reader.params.get("axes", ()))
    weight, axes = _weight_axes(reader, side, columns) if others else (None, [columns.axis - summed_rows])
    is_summed = weight in others

    def of_pieces(*arrays: jax.Array) -> list[jax.Array]:
        results, start, rest = list[jax.Array](), 0, arrays[len(join.pieces) :]
        for piece, var in zip(arrays, join.pieces, strict=False):
            own = piece.astype(whole.dtype).reshape(*columns.rows, -1, *whole.shape[columns.axis + 1 :])
            other = [Columns.sliced(rest[0], axes, start, columns.width(var))] if is_summed else rest
            results += bind(reader, [*other, own] if side else [own, *other])
            start += columns.width(var)
        return [functools.reduce(jnp.add, results) if is_summed else lax.concatenate(results, axes[0])]

    closed = traced(of_pieces, [*join.pieces, *others], reader)
    if is_summed:
        terms = sums.absorb(Body.of(closed), planner).inlined(lambda _: False)
        if any(map(is_gemm, terms.eqns)):
            return None
        closed = terms.closed()
    return replacement(closed, [*join.pieces, *others], reader.outvars, reader)
