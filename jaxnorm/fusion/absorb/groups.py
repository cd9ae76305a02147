"""Finds the cheap equations around a GEMM or a norm that one kernel could compute with it.

The GEMM or the norm is the group's *anchor*. An equation can join the last anchor that it depends on, so
that in `silu(gate) * up` the product joins whichever GEMM comes second.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxnorm.compiler import decisions
from jaxnorm.compiler.builder import is_pointwise
from jaxnorm.compiler.translate import MAX_GROUP_COLS
from jaxnorm.core.body import Body, renamed, size, type_of, variables
from jaxnorm.fusion import storage
from jaxnorm.jax_internals import (
    BROADCASTS,
    CASTS,
    CONSTRAINTS,
    REDUCTIONS,
    Kind,
)

Test = Callable[[JaxprEqn], bool]

_PROMOTIONS = Kind(CASTS, BROADCASTS)


class Reach(NamedTuple):
    """How far a group may extend."""

    after: Test  # whether an equation that depends on the anchor may join
    before: Test | None = None  # the same for one that makes the anchor's operands


class Grouping:
    """The groups of one body. Ask for them in program order, and `take` those that get a kernel."""

    def __init__(self, body: Body, is_anchor: Test, is_recomputable: Test) -> None:
        self._body, self._is_anchor = body, is_anchor
        self._makers, self._positions = body.makers, body.positions
        self._in_memory = storage.read_from_memory(body)
        self._taken: set[JaxprEqn] = set()
        self._written: set[Var] = set()

        # The position of the last anchor that each value depends on. A group reads only values of earlier
        # anchors, wherever in the program they are defined, and so no two groups can wait for each other.
        self._levels: dict[Var, int] = {}
        for i, eqn in enumerate(body.eqns):
            level = i if is_anchor(eqn) else max(map(self._level, variables(eqn.invars)), default=-1)
            self._levels.update(dict.fromkeys(eqn.outvars, level))

        def price(var: Var) -> int:
            return storage.byte_size(var) * (1 if var in self._in_memory or var not in self._makers else 2)

        # What reads a value from memory may decide on it unseen, as an earlier kernel or the caller may.
        unseen = decisions.leading_to(decisions.steps_of(body.eqns), self._in_memory, decisions.is_exact)
        once = decisions.computed_once(body.eqns) | self._in_memory
        once |= {var for var in unseen & self._makers.keys() if not decisions.is_exact(self._makers[var])}
        self._recomputed = storage.recomputed_values(body, lambda eqn, _: is_recomputable(eqn), price, once)

    def anchors(self) -> Iterator[JaxprEqn]:
        return (eqn for eqn in self._body.eqns if self._is_anchor(eqn) and eqn not in self._taken)

    def group(self, anchor: JaxprEqn, reach: Reach, partner: JaxprEqn | None = None) -> Body:
        """The anchor and its neighbours, from the arrays that a kernel would read to those it would write.

        `partner` is an earlier anchor that the same kernel would compute. Check the result with `precedes`.
        """
        members = self._after(anchor, reach.after) | (self._after(partner, reach.after) if partner else set())
        if reach.before:
            members |= self._before(anchor, members, reach.before)
        results = self._stored(members)
        members |= self._recomputed_operands(members, max(map(size, anchor.outvars)))
        group = Body([], results, self._in_order(members)).pruned()
        group = group.replace(eqns=self._with_shared_operands(group))
        return group.replace(invars=_operands(group))

    def take(self, group: Body) -> None:
        self._taken.update(
            self._makers[var] for eqn in group.eqns for var in eqn.outvars if var in self._makers
        )
        self._written.update(variables(group.outvars))

    def end_of_work(self, anchor: JaxprEqn, joins: Test) -> JaxprEqn | None:
        """The first equation out of reach that reads the cheap work after the anchor, if there is any."""
        members = self._after(anchor, joins)
        made = (var for eqn in members - {anchor} for var in eqn.outvars)
        readers = {reader for var in made for reader in self._body.readers_of(var)} - members
        has_work = any(map(is_pointwise, members))
        return self._in_order(readers)[0] if has_work and readers else None

    def precedes(self, values: Iterable[Var], anchor: JaxprEqn) -> bool:
        """Whether these values wait neither for `anchor` nor for a later one."""
        return all(self._level(var) < self._positions[anchor] for var in values)

    def _level(self, var: Var) -> int:
        return self._levels.get(var, -1)

    def _after(self, anchor: JaxprEqn, joins: Test) -> set[JaxprEqn]:
        """The anchor, and the equations that follow from it and wait for no later anchor."""
        start, largest = self._positions[anchor], max(map(size, anchor.outvars))
        members, made, waiting = set[JaxprEqn](), set[Var](), [start]
        while waiting:
            eqn = self._body.eqns[heapq.heappop(waiting)]
            is_ready = all(var in made or self._level(var) < start for var in variables(eqn.invars))
            if eqn in members or not is_ready:
                continue
            if eqn is anchor or (joins(eqn) and max(map(size, eqn.outvars)) <= largest):
                members.add(eqn)
                if eqn is anchor or not is_long_reduction(eqn):  # No tile sees the whole of such a sum.
                    made.update(eqn.outvars)
                    for reader in (reader for var in eqn.outvars for reader in self._body.readers_of(var)):
                        heapq.heappush(waiting, self._positions[reader])
        return members

    def _before(self, anchor: JaxprEqn, later: set[JaxprEqn], joins: Test) -> set[JaxprEqn]:
        """The equations that XLA would run in a pass of their own, only to give the group its operands."""
        start, largest = self._positions[anchor], max(map(size, anchor.outvars))
        members, waiting = set(later), list[int]()

        def visit(eqn: JaxprEqn) -> None:
            for var in variables(eqn.invars):
                if var in self._makers and var not in self._written and size(var) * storage.COMPACT > largest:
                    heapq.heappush(waiting, -self._positions[var])

        def can_wait(reader: JaxprEqn) -> bool:
            return reader not in self._taken and self._level(reader.outvars[0]) >= start

        for eqn in later:
            visit(eqn)
        while waiting:
            eqn = self._body.eqns[-heapq.heappop(waiting)]
            if eqn in members or not joins(eqn):
                continue
            others = [r for var in eqn.outvars for r in self._body.readers_of(var) if r not in members]
            is_private = not others and self._body.results.isdisjoint(eqn.outvars)
            # A residual stream has other readers too. The kernel then writes it for them.
            if is_private or (eqn.outvars[0] in variables(anchor.invars) and all(map(can_wait, others))):
                members.add(eqn)
                visit(eqn)
        for eqn in self._in_order(members - later):
            if _is_free(eqn) and members.isdisjoint(map(self._makers.get, variables(eqn.invars))):
                members.remove(eqn)
        return members

    def _stored(self, members: set[JaxprEqn]) -> list[Var]:
        """What the rest of the body reads, or the values from which it computes that again."""
        stored, seen = set[Var](), set[Var]()
        stack = [
            var
            for eqn in members
            for var in eqn.outvars
            if var in self._body.results or not members.issuperset(self._body.readers_of(var))
        ]
        while stack:
            var = stack.pop()
            if var in seen or (eqn := self._makers.get(var)) not in members:
                continue
            seen.add(var)
            if var in self._recomputed or _is_free(eqn):
                stack += variables(eqn.invars)
            else:
                stored.add(var)
        return [var for eqn in self._in_order(members) for var in eqn.outvars if var in stored]

    def _with_shared_operands(self, group: Body) -> list[JaxprEqn]:
        """JAX casts and broadcasts a value anew for each use. A kernel should load a RoPE table only once."""

        def recipe(var: Var) -> Any:
            eqn = self._makers.get(var)
            if eqn is None or eqn not in _PROMOTIONS or not isinstance(eqn.invars[0], Var):
                return var
            return eqn.primitive, tuple(eqn.params.items()), recipe(eqn.invars[0])

        firsts: dict[Any, Var] = {}
        names = {var: firsts.setdefault(recipe(var), var) for var in _operands(group)}
        repeats = {var for var, first in names.items() if var is not first}
        return [
            eqn
            if self._is_anchor(eqn) or repeats.isdisjoint(variables(eqn.invars))
            else eqn.replace(renamed(eqn.invars, names))
            for eqn in group.eqns
        ]

    def _in_order(self, eqns: set[JaxprEqn]) -> list[JaxprEqn]:
        return sorted(eqns, key=self._positions.__getitem__)

    def _recomputed_operands(self, members: set[JaxprEqn], largest: int) -> set[JaxprEqn]:
        """Small values, such as a table of cosines, are better computed once by XLA."""
        found, stack = set[JaxprEqn](), list(members)
        while stack:
            for var in variables(stack.pop().invars):
                is_large = size(var) * storage.COMPACT > largest
                if is_large and var in self._recomputed and (eqn := self._makers[var]) not in found:
                    found.add(eqn)
                    stack.append(eqn)
        return found


def _operands(group: Body) -> list[Var]:
    return [var for var in group.readers if var not in group.makers]


def _is_free(eqn: JaxprEqn) -> bool:
    """Such an equation is no work, so at either end of a group it is left outside."""
    return storage.is_view(eqn) or eqn in CONSTRAINTS


def is_long_reduction(eqn: JaxprEqn) -> bool:
    """Whether an equation reduces more than one head of a row, as the gradient of a bias does."""
    if eqn not in REDUCTIONS:
        return False
    operand, axes = eqn.invars[0], eqn.params["axes"]
    shape = type_of(operand).shape
    is_trailing = all(i in axes or shape[i] == 1 for i in range(min(axes, default=len(shape)), len(shape)))
    return not is_trailing or size(operand) > MAX_GROUP_COLS * size(eqn.outvars[0])
