"""A flat list of equations, indexed by what makes and what reads each variable, with a few edits.

The edits move equations without tracing them again, which keeps `fuse` quick on long programs.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxnorm.core.constants import Constants
from jaxnorm.core.contexts import explaining
from jaxnorm.jax_internals import SUMS, bind, body_of
from jaxnorm.sharding import partitions

Atom = Var | Literal

_DEBUG_INFO = core.DebugInfo("fuse", "fuse", None, None)
_SYMBOLIC_EXTENT = 1024  # Sizes only steer choices, so a guess will do for a symbolic dimension.
replacement_p = core.Primitive("jaxnorm_replacement")  # `Body.inlined` removes it; it is never bound.


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    invars: list[Var]
    outvars: list[Any]  # variables, or literals
    eqns: list[JaxprEqn]
    consts: dict[Var, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, closed: Any) -> Body:
        jaxpr = closed.jaxpr
        consts = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        return cls(list(jaxpr.invars), list(jaxpr.outvars), list(jaxpr.eqns), consts)

    def closed(self) -> Any:
        effects = {effect for eqn in self.eqns for effect in eqn.effects}
        jaxpr = core.Jaxpr(list(self.consts), self.invars, self.outvars, self.eqns, effects, _DEBUG_INFO)
        return core.ClosedJaxpr(jaxpr, list(self.consts.values()))

    def replace(self, **changes: Any) -> Body:
        return dataclasses.replace(self, **changes)

    @cached_property
    def makers(self) -> dict[Var, JaxprEqn]:
        """The equation that defines each variable. If there are several, the last one counts."""
        return {var: eqn for eqn in self.eqns for var in eqn.outvars}

    @cached_property
    def readers(self) -> dict[Var, list[JaxprEqn]]:
        """For each variable that an equation reads, those equations in order."""
        readers = defaultdict(list)
        for eqn in self.eqns:
            for var in variables(eqn.invars):
                readers[var].append(eqn)
        return dict(readers)

    @cached_property
    def results(self) -> set[Var]:
        return set(variables(self.outvars))

    @cached_property
    def positions(self) -> dict[Any, int]:
        """The index of each equation, and of the equation that defines each variable."""
        return {key: i for i, eqn in enumerate(self.eqns) for key in (eqn, *eqn.outvars)}

    @cached_property
    def constants(self) -> Constants:
        return Constants(self.eqns, self.consts)

    def maker_of(self, atom: Atom) -> Any:
        """The equation, or None for an input or a literal."""
        return self.makers.get(atom) if isinstance(atom, Var) else None

    def private_maker_of(self, atom: Atom) -> Any:
        """The equation that makes a value which is read once, and is no result. Otherwise None."""
        return self.maker_of(atom) if len(self.readers_of(atom)) == 1 and atom not in self.results else None

    def readers_of(self, atom: Atom) -> list[JaxprEqn]:
        return self.readers.get(atom, []) if isinstance(atom, Var) else []

    def inlined(self, is_inlined: Callable[[JaxprEqn], bool]) -> Body:
        """The body with replacements, and the calls that `is_inlined` accepts, written out in place."""
        eqns, consts = list[JaxprEqn](), dict(self.consts)

        def copy(body: Body, names: dict[Var, Atom], caller: JaxprEqn | None, is_ours: bool) -> list[Atom]:
            for eqn in body.eqns:
                # One jaxpr may be called many times, so each copy gets variables of its own.
                outvars: Any = eqn.outvars if caller is None else [Var(var.aval) for var in eqn.outvars]
                invars = renamed(eqn.invars, names)
                moved = eqn.replace(invars, outvars, source_info=_source(eqn, caller, is_ours))
                if eqn.primitive is replacement_p or is_inlined(eqn):
                    inner = Body.of(body_of(eqn))
                    inner_names = dict(zip(inner.invars, moved.invars, strict=True))
                    for var, value in inner.consts.items():
                        inner_names[var] = own = Var(var.aval)
                        consts[own] = value
                    outvars = copy(inner, inner_names, moved, is_ours or eqn.primitive is replacement_p)
                else:
                    eqns.append(moved)
                names.update(zip(eqn.outvars, outvars, strict=True))
            return renamed(body.outvars, names)

        return Body(self.invars, copy(self, {}, None, False), eqns, consts)

    def pruned(self, replacements: Sequence[JaxprEqn] = ()) -> Body:
        """The equations that the results need, each after those that it needs.

        A variable that is an input, or a result of one of `replacements`, is no longer computed as before.
        """
        makers = self.makers | {var: eqn for eqn in replacements for var in eqn.outvars}
        for var in self.invars:
            makers.pop(var, None)
        # The second pass restores the program's own order, as far as the replacements allow.
        needed = set(_in_order_of_need(self.outvars, makers))
        first_results = (var for eqn in self.eqns for var in eqn.outvars if makers.get(var) in needed)
        eqns = []
        for eqn in _in_order_of_need(first_results, makers):
            outvars = [var if makers.get(var) is eqn else Var(var.aval) for var in eqn.outvars]
            eqns.append(eqn if outvars == eqn.outvars else eqn.replace(outvars=outvars))
        read = {*variables(self.outvars), *(var for eqn in eqns for var in variables(eqn.invars))}
        consts = {var: value for var, value in self.consts.items() if var in read}
        return Body(self.invars, self.outvars, eqns, consts)

    def evaluate(
        self,
        known: Mapping[Var, Any],
        apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind,
        change: Callable[[Var, Any], Any] = lambda _, value: value,
    ) -> list[Any]:
        """The results, from the `known` arrays. Each value passes through `change` before it is read."""
        values = {var: change(var, value) for var, value in (*self.consts.items(), *known.items())}

        def read(atoms: Iterable[Atom]) -> list[Any]:
            return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

        for eqn in self.eqns:
            for var, value in zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True):
                values[var] = change(var, value)
        return read(self.outvars)

    def structure(self) -> tuple[Any, ...]:
        """A key that is equal for bodies that compute the same, such as those of two layers."""
        numbers = {var: i for i, var in enumerate(self.invars)}

        def name(atom: Atom) -> Any:
            return numbers[atom] if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes())

        key: list[Any] = [var.aval for var in self.invars]
        for eqn in self.eqns:
            key.append((eqn.primitive, tuple(eqn.params.items()), tuple(map(name, eqn.invars))))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        return (*key, *map(name, self.outvars))


def traced(function: Callable[..., Any], atoms: Sequence[Atom], like: JaxprEqn) -> Any:
    """The jaxpr of a function of these atoms, on the mesh and with the settings of the equation `like`."""
    with like.ctx.manager:
        return jax.make_jaxpr(function)(*(atom.aval for atom in atoms))


def of_some(closed: Any, operands: Sequence[Any]) -> Callable[[Mapping[int, Any]], Any]:
    """A jaxpr as a function of some of its operands, which are given by position. The others stay fixed."""
    return lambda given: core.jaxpr_as_fun(closed)(*(given.get(i, x) for i, x in enumerate(operands)))


def replacement(closed: Any, invars: Sequence[Atom], outvars: Sequence[Var], like: JaxprEqn) -> JaxprEqn:
    """An equation that computes `outvars` with the jaxpr `closed`, and shows the source line of `like`."""
    return like.replace(list(invars), list(outvars), replacement_p, {"jaxpr": closed}, closed.effects)


def rewritten(
    function: Callable[..., Any], invars: Sequence[Atom], outvars: Sequence[Var], like: JaxprEqn
) -> JaxprEqn:
    """The `replacement` that computes `outvars` by a function of `invars`."""
    return replacement(traced(function, invars, like), invars, outvars, like)


def has_types(types: Iterable[Any], outvars: Iterable[Var]) -> bool:
    """Whether values of these types could stand in for these variables, shardings included."""

    def described(aval: Any) -> tuple[Any, ...]:
        return aval.shape, aval.dtype, partitions(aval), aval.sharding.spec.unreduced

    return list(map(described, types)) == [described(var.aval) for var in outvars]


def is_sum(eqn: JaxprEqn) -> bool:
    """Whether an equation adds two arrays of one shape."""
    types = {(type_of(operand).shape, type_of(operand).dtype) for operand in (*eqn.invars, *eqn.outvars)}
    return eqn in SUMS and len(types) == 1


def is_by_rows(eqn: JaxprEqn) -> bool:
    """Whether a gather or a scatter moves a whole row `array[i]` for each of its indices, in their order."""
    array, indices, *updates = map(type_of, eqn.invars)
    windows, dropped, indexed, batch, _ = eqn.params["dimension_numbers"]
    rows = updates[0] if updates else type_of(eqn.outvars[0])
    return (
        (tuple(dropped), tuple(indexed), tuple(batch)) == ((0,), (0,), ())
        and tuple(windows) == tuple(range(indices.ndim - 1, rows.ndim))
        and rows.shape == indices.shape[:-1] + array.shape[1:]
    )


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def type_of(atom: Atom) -> Any:
    """An atom's `ShapedArray`. JAX's own annotation allows types that have no shape."""
    return atom.aval


def size(atom: Atom, axes: Sequence[int] | None = None) -> int:
    """The number of elements, along all axes or along some."""
    shape = getattr(atom.aval, "shape", ())
    shape = shape if axes is None else [shape[axis] for axis in axes]
    return math.prod(extent if isinstance(extent, int) else _SYMBOLIC_EXTENT for extent in shape)


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _source(eqn: JaxprEqn, caller: JaxprEqn | None, is_ours: bool) -> Any:
    """The equations of a replacement show the user's line that they replace, at any depth."""
    if caller is None:
        return eqn.source_info
    # The equations of JAX's own jitted helpers name no line of the user's either.
    if is_ours or (explaining.value and not source_info_util.summarize(eqn.source_info)):
        return caller.source_info
    return eqn.source_info.replace(name_stack=caller.source_info.name_stack + eqn.source_info.name_stack)


def _in_order_of_need(wanted: Iterable[Atom], makers: Mapping[Var, JaxprEqn]) -> list[JaxprEqn]:
    """A depth-first search with a stack of its own, since a model is deeper than Python lets calls nest."""
    order, seen = list[JaxprEqn](), set[JaxprEqn]()
    stack: list[tuple[JaxprEqn | None, Any]] = [(None, iter(wanted))]
    while stack:
        eqn, operands = stack[-1]
        for atom in operands:
            if isinstance(atom, Var) and (maker := makers.get(atom)) is not None and maker not in seen:
                seen.add(maker)
                stack.append((maker, iter(maker.invars)))
                break
        else:
            stack.pop()
            if eqn is not None:
                order.append(eqn)
    return order
