"""Finds the integer labels behind a one-hot mask or a gather, and the mask of tokens behind a `where`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise.axes import Axes, Operand, before_moves, is_placed, named
from jaxnorm.fusion.trace.recognise.search import Atom, Equation


class Gathered(NamedTuple):
    labels: Operand
    axes: Axes  # of the gather's result


def one_hot_labels(body: Body, mask: Operand, classes: int, count: int) -> Operand | None:
    """The labels, if `mask` is `labels == arange(count)` along the axis `classes`."""
    while (eqn := body.maker_of(mask.atom)) and eqn.primitive.name in ("convert_element_type", "reshard"):
        mask = before_moves(body, eqn.invars[0], mask.axes)
    if eqn is None or eqn.primitive.name != "eq":
        return None
    left, right = (before_moves(body, atom, mask.axes[: atom.aval.ndim]) for atom in eqn.invars)
    for counter, labels in ((left, right), (right, left)):
        if _counts_along(body, counter, count) == classes and classes not in labels.axes:
            return labels if is_placed(labels) else None
    return None


def gathered_labels(body: Body, gather: Equation, axes: Axes, classes: int) -> Gathered | None:
    """The labels, if `gather` takes one class from each row of an array with these axes."""
    numbers = gather.params["dimension_numbers"]
    array, indices = gather.invars
    shape, rows = array.aval.shape, indices.aval.shape[:-1]
    if any(size != 1 for size in gather.params["slice_sizes"]) or classes not in axes:
        return None
    if len(columns := _index_columns(body, indices)) != len(numbers.start_index_map):
        return None

    # Each dimension of rows must run along one dimension of the indices. It is either a batching dimension,
    # or indexed by an `arange`, as in `logits[jnp.arange(n), labels]`.
    along = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    labels = None
    for dimension, column in zip(numbers.start_index_map, columns, strict=True):
        own = tuple(range(column.aval.ndim))
        if axes[dimension] == classes:
            labels = column
        elif shape[dimension] == 1 and _is_zero(body, column):
            continue
        elif (at := _counts_along(body, before_moves(body, column, own), shape[dimension])) in (None, *along):
            return None
        else:
            along[at] = dimension
    index_axes = tuple(axes[along[d]] if d in along else None for d in range(len(rows)))
    is_whole = all(n == (shape[along[d]] if d in along else 1) for d, n in enumerate(rows))
    if labels is None or not is_whole or {*named(index_axes), classes} != set(named(axes)):
        return None
    kept = iter(index_axes)
    result = tuple(
        None if d in numbers.offset_dims else next(kept) for d in range(gather.outvars[0].aval.ndim)
    )
    return Gathered(before_moves(body, labels, (*index_axes, None)), result)


def token_mask(body: Body, mask: Atom, axes: Axes, classes: int) -> Operand | None:
    """The array behind a mask with these axes, if it is the same for all the classes of a row."""
    found = before_moves(body, mask, axes)
    if (eqn := body.maker_of(found.atom)) and eqn.primitive.name == "reduce_or":  # Optax's `any(where, -1)`
        kept, whole = iter(found.axes), eqn.invars[0]
        whole_axes = tuple(None if d in eqn.params["axes"] else next(kept) for d in range(whole.aval.ndim))
        found = token_mask(body, whole, whole_axes, classes) or found
    return found if is_placed(found) and classes not in found.axes else None


def dropped_dimension(body: Body, gather: Equation) -> int | None:
    """The dimension that `gather` drops, if it is `array.take(0, dimension)` and there is only that entry."""
    numbers = gather.params["dimension_numbers"]
    array, indices = gather.invars
    is_whole = tuple(gather.params["slice_sizes"]) == array.aval.shape and indices.aval.shape == (1,)
    if is_whole and len(numbers.collapsed_slice_dims) == 1 and body.constants.number(indices) == 0:
        return numbers.collapsed_slice_dims[0]
    return None


def _index_columns(body: Body, indices: Atom) -> list[Atom]:
    """A gather's indices, as one array for each dimension that they index."""
    eqn = body.maker_of(indices)
    if eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == indices.aval.ndim - 1:
        return list(eqn.invars)
    return [indices]


def _is_zero(body: Body, column: Atom) -> bool:
    start = _before_wrapping(body, before_moves(body, column, (None,) * column.aval.ndim)).atom
    eqn = body.maker_of(start)
    return body.constants.number(start) == 0 or bool(
        eqn and eqn.primitive.name == "iota" and start.aval.size == 1
    )


def _counts_along(body: Body, operand: Operand, count: int) -> int | None:
    """The axis along which `operand` is `arange(count)`."""
    atom, axes = _before_wrapping(body, operand)
    if not (_holds(operand.atom, count) and _holds(atom, count)):
        return None
    if (eqn := body.maker_of(atom)) and eqn.primitive.name == "iota":
        return axes[eqn.params["dimension"]] if atom.aval.shape[eqn.params["dimension"]] == count else None
    if len(named(axes)) == 1 and (value := body.constants.array(atom)) is not None and isinstance(count, int):
        return named(axes)[0] if np.array_equal(np.ravel(value), np.arange(count)) else None
    return None


def _before_wrapping(body: Body, operand: Operand) -> Operand:
    """Undoes `where(i < 0, i + n, i)`, which indexing adds and which leaves an `arange` as it is."""
    select = body.maker_of(operand.atom)
    if select is None or select.primitive.name != "select_n":
        return operand
    is_negative, index = select.invars[:2]
    if (known := body.constants.array(is_negative)) is not None:  # NumPy indices are compared while tracing.
        is_wrap = not np.any(known)
    elif (test := body.maker_of(is_negative)) and test.primitive.name == "lt":
        is_wrap = test.invars[0] is index and body.constants.number(test.invars[1]) == 0
    else:
        is_wrap = False
    return before_moves(body, index, operand.axes) if is_wrap else operand


def _holds(atom: Atom, count: int) -> bool:
    """Whether the dtype of `atom` is an integer that counts this far without overflow."""
    dtype = atom.aval.dtype
    return jnp.issubdtype(dtype, jnp.integer) and (dtype.itemsize >= 4 or count <= jnp.iinfo(dtype).max)
