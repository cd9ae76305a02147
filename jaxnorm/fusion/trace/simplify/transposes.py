"""Does the cheap work on a product in the order in which the product lies in memory.

Attention code often puts the heads before the tokens, then normalises and rotates them, and often
transposes them back. A kernel can only follow with a copy at each end. So the transpose moves behind that
work, where it cancels or is left as one copy.

An *order* is a transpose's permutation: for each axis as the user sees it, its place in memory.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding

from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.core.body import Atom, Body, replacement, rewritten, size, traced, type_of, variables
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.factors import Factors, is_plain_gemm, is_thin
from jaxnorm.fusion.absorb.norms import is_forward_norm, is_plain
from jaxnorm.jax_internals import BROADCASTS, COPIES, REDUCTIONS, TRANSPOSES, bind
from jaxnorm.sharding import squeezed

Order = tuple[int, ...]


class _Transposed(NamedTuple):
    source: Var
    order: Order


class _Step(NamedTuple):
    """How an equation runs on arrays that are not transposed."""

    changes: dict[str, Any]  # to its parameters
    order: Order  # of its results


def with_weights_on_the_right(body: Body) -> Iterator[JaxprEqn]:
    """`jnp.einsum` may multiply the weight by the input, and transpose the product."""
    for dot in filter(_can_swap, body.eqns):
        factors = Factors.of(dot, readers := body.readers_of(dot.outvars[0]))
        if factors.is_swapped and dot.outvars[0] not in body.results:
            function = functools.partial(_swapped, dot, len(factors.cols), readers[0].params["permutation"])
            yield rewritten(function, dot.invars, readers[0].outvars, dot)


def with_ranks_last(body: Body) -> Iterator[JaxprEqn]:
    """In an `einsum` of three arrays, as an adapter's is, the thin product may have its rank first."""
    for second in filter(is_plain_gemm, body.eqns):
        first = body.private_maker_of(second.invars[0])
        if first and _can_swap(first) and is_thin(second):
            ranks, contracted = len(Factors.of(first, ()).rows), Factors.of(second, ()).a_contracted
            if contracted == tuple(range(ranks)):
                function = functools.partial(_through_rank, first, second, ranks)
                yield rewritten(function, [*first.invars, second.invars[1]], second.outvars, second)


def _can_swap(dot: JaxprEqn) -> bool:
    """A `DotAlgorithm` may treat the two factors differently."""
    return is_plain_gemm(dot) and not isinstance(dot.params["precision"], lax.DotAlgorithm)


def _through_rank(first: JaxprEqn, second: JaxprEqn, ranks: int, a: Any, x: Any, b: Any) -> Any:
    (own, other), batch = second.params["dimension_numbers"]
    rows = type_of(first.outvars[0]).ndim - ranks
    (thin,) = _swapped(first, ranks, (*range(ranks, ranks + rows), *range(ranks)), a, x)
    return bind(second, [thin, b], dimension_numbers=((tuple(rows + axis for axis in own), other), batch))


def _swapped(dot: JaxprEqn, columns: int, permutation: Order, weight: Any, x: Any) -> list[jax.Array]:
    rank, (contracted, batch) = len(permutation), dot.params["dimension_numbers"]
    order = tuple((axis - columns) % rank for axis in range(rank))
    changes = _shardings(dot, order) | {"dimension_numbers": (contracted[::-1], batch)}
    if isinstance(precision := dot.params["precision"], tuple):
        changes["precision"] = precision[::-1]
    (product,) = bind(dot, [x, weight], **changes)
    return [lax.transpose(product, [order[axis] for axis in permutation])]


def postponed(body: Body) -> Iterator[JaxprEqn]:
    of_products, pending = set[Var](), dict[Any, _Transposed]()
    for eqn in body.eqns:
        operands = variables(eqn.invars)
        is_cheap = storage.is_fused_by_xla(eqn) or is_forward_norm(eqn)
        if is_plain_gemm(eqn) or (is_cheap and not of_products.isdisjoint(operands)):
            of_products.update(eqn.outvars)
        if eqn in TRANSPOSES and eqn.outvars[0] in of_products:
            source, order = pending.get(operands[0]) or (operands[0], range(type_of(operands[0]).ndim))
            order = tuple(order[axis] for axis in eqn.params["permutation"])
            if source is not operands[0]:
                yield rewritten(lambda x, order=order: [lax.transpose(x, order)], [source], eqn.outvars, eqn)
            if 0 < _moved_axes(order) < len(order):
                pending[eqn.outvars[0]] = _Transposed(source, order)
        elif first := next(filter(None, map(pending.get, operands)), None):
            sources = [_source(atom, first.order, eqn, body, pending) for atom in eqn.invars]
            if all(sources) and (step := _step(eqn, first.order)):
                atoms = [source[0] for source in filter(None, sources)]
                closed = traced(functools.partial(_in_memory_order, eqn, step, sources), atoms, eqn)
                results = [Var(aval) for aval in closed.out_avals[: len(eqn.outvars)]]
                yield replacement(closed, atoms, [*results, *eqn.outvars], eqn)
                if _moved_axes(step.order):
                    pending.update(
                        zip(eqn.outvars, (_Transposed(r, step.order) for r in results), strict=True)
                    )


def _source(atom: Atom, order: Order, reader: JaxprEqn, body: Body, pending: dict[Any, _Transposed]) -> Any:
    """An atom, and the function that makes of it this operand in memory's order. None if that is a copy."""
    shape = type_of(atom).shape
    if not shape:
        return atom, lambda x: x
    if not isinstance(atom, Var):
        return None
    if atom in pending and pending[atom].order == order:
        return pending[atom].source, lambda x: x
    source: Any = atom
    axes = list(range(len(shape)))
    while (maker := body.maker_of(source)) and maker in BROADCASTS:
        source, axes = maker.invars[0], [axes[axis] for axis in maker.params["broadcast_dimensions"]]
    if 2 * size(source) > max(map(size, (*reader.invars, *reader.outvars))):
        return None
    sharding = _permuted(type_of(atom).sharding, order) if type_of(atom).sharding.mesh.explicit_axes else None

    def table(x: jax.Array) -> jax.Array:
        """Most tables move only axes of size 1, which takes no transpose."""
        long = [axis for axis, extent in zip(axes, x.shape, strict=True) if extent != 1]
        places = [order[axis] for axis in long]
        x = squeezed(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])
        x = lax.transpose(x, np.argsort(places).tolist())
        return lax.broadcast_in_dim(x, _as_stored(shape, order), sorted(places), out_sharding=sharding)

    return source, table


def _in_memory_order(eqn: JaxprEqn, step: _Step, sources: Sequence[Any], *arrays: Any) -> list[jax.Array]:
    """The results in memory's order, and then as the user sees them."""
    operands = [arrange(array) for (_, arrange), array in zip(sources, arrays, strict=True)]
    results = bind(eqn, operands, **step.changes | _shardings(eqn, step.order))
    return [*results, *(lax.transpose(result, step.order) for result in results)]


def _step(eqn: JaxprEqn, order: Order) -> _Step | None:
    params, moved, result = eqn.params, _moved_axes(order), type_of(eqn.outvars[0]).shape

    def without(name: str, axes: Any) -> _Step:
        places = [order[axis] for axis in np.atleast_1d(axes)]
        rest = [place for place in order if place not in places]
        changed = tuple(sorted(places)) if np.ndim(axes) else places[0]
        return _Step({name: changed}, tuple(map(sorted(rest).index, rest)))

    if is_pointwise(eqn) or eqn in COPIES:  # A bitcast to another width adds an axis, or takes one.
        return _Step({}, order) if len(result) == len(order) else None
    if is_forward_norm(eqn):
        return _Step({}, order) if is_plain(eqn) and moved < len(order) else None
    if eqn in REDUCTIONS:
        return without("axes", params["axes"]) if min(params["axes"], default=0) >= moved else None
    widened = (*order[:moved], *range(moved, len(result)))  # for steps that regroup only the other axes
    keeps_moved_axes = result[:moved] == type_of(eqn.invars[0]).shape[:moved]
    match eqn.primitive:
        case lax.slice_p:
            return _Step({name: bound and _as_stored(bound, order) for name, bound in params.items()}, order)
        case lax.split_p | lax.concatenate_p:
            name = "axis" if "axis" in params else "dimension"
            return _Step({name: order[params[name]]}, order)
        case lax.squeeze_p:
            return without("dimensions", params["dimensions"])
        case lax.unstack_p:
            return without("axis", params["axis"])
        case lax.stack_p if params["axis"] >= moved:
            return _Step({}, widened)
        case lax.reshape_p if keeps_moved_axes and params["dimensions"] is None:
            return _Step({"new_sizes": _as_stored(result, widened)}, widened)
        case lax.broadcast_in_dim_p if params["broadcast_dimensions"][:moved] == tuple(range(moved)):
            return _Step({"shape": _as_stored(result, widened)}, widened)
    return None


def _moved_axes(order: Order) -> int:
    """How many leading axes it takes to hold all that change places."""
    return max((axis + 1 for axis, place in enumerate(order) if axis != place), default=0)


def _as_stored(entries: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(entries[order.index(place)] for place in range(len(order)))


def _shardings(eqn: JaxprEqn, order: Order) -> dict[str, Any]:
    """The parameters that name the result's sharding, for a result in memory's order."""
    return {name: _permuted(p, order) for name, p in eqn.params.items() if isinstance(p, NamedSharding)}


def _permuted(sharding: NamedSharding, order: Order) -> NamedSharding:
    entries = _as_stored((*sharding.spec.partitions, *[None] * len(order)), order)
    return sharding.update(spec=sharding.spec.update(partitions=entries))
