"""A flat list of equations, indexed by who defines and who reads each variable."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Any  # a Var or a Literal

# The dtypes that a kernel's float32 arithmetic is at least as exact as.
FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))

_SEARCH_LIMIT = 32  # equations; a fixed limit keeps recognition linear in the size of the program

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "gt": np.greater,
    "lt": np.less,
    "select_n": lambda which, *cases: cases[int(which)],
    **dict.fromkeys(
        ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze"), lambda v: v
    ),
}


class Body:
    def __init__(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], known: Mapping[Var, Any]) -> None:
        self.eqns = eqns
        self.known = {var: value for var, value in known.items() if not isinstance(value, jax.core.Tracer)}
        self.positions: dict[Var, int] = {}
        self.readers: dict[Var, list[int]] = defaultdict(list)  # len(eqns) stands for what follows the body
        self._constants: dict[Var, float] = {}
        for index, eqn in enumerate(eqns):
            self.positions.update(dict.fromkeys(eqn.outvars, index))
            for var in variables(eqn.invars):
                self.readers[var].append(index)
            self._fold(eqn)
        for var in variables(outvars):
            self.readers[var].append(len(eqns))

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return self.eqns[self.positions[atom]] if isinstance(atom, Var) and atom in self.positions else None

    def constant(self, atom: Atom) -> float | None:
        """The number that every element of `atom` equals, if it is known while tracing."""
        if isinstance(atom, Literal):
            return _as_number(atom.val, atom.aval)
        return _as_number(self.known[atom], atom.aval) if atom in self.known else self._constants.get(atom)

    def before_casts(self, atom: Atom, *, exact: bool = False) -> Atom:
        """What `atom` was cast from. With `exact`, only casts that do not round are undone."""
        while (eqn := self.producer(atom)) and is_cast(eqn) and not (exact and rounds(eqn)):
            atom = eqn.invars[0]
        return atom

    def ancestors(self, atom: Atom, stop: Callable[[JaxprEqn], bool]) -> Iterator[JaxprEqn]:
        """The nearest equations that `atom` depends on. The search yields a `stop` but does not pass it."""
        queue, seen = deque([atom]), set[int]()
        while queue and len(seen) < _SEARCH_LIMIT:
            eqn = self.producer(atom := queue.popleft())
            if eqn is None or atom in self._constants or self.positions[atom] in seen:
                continue
            seen.add(self.positions[atom])
            yield eqn
            if not stop(eqn):
                queue.extend(eqn.invars)

    def unused_without(self, outvars: Collection[Var], invars: Collection[Var]) -> frozenset[int]:
        """The equations that nothing needs once `outvars` are computed from `invars` in another way."""
        unused = {self.positions[var] for var in outvars}
        queue = sorted(-index for index in unused)  # latest first, so that readers are decided before
        seen = set(unused)
        while queue:
            eqn = self.eqns[index := -heapq.heappop(queue)]
            is_needed = index not in unused and any(
                var in invars or not unused.issuperset(self.readers[var]) for var in eqn.outvars
            )
            if is_needed or eqn.effects:
                continue
            unused.add(index)
            for var in variables(eqn.invars):
                if var in self.positions and self.positions[var] not in seen:
                    seen.add(self.positions[var])
                    heapq.heappush(queue, -self.positions[var])
        return frozenset(unused)

    def _fold(self, eqn: JaxprEqn) -> None:
        if eqn.primitive.name not in _FOLDS:
            return
        operands = [self.constant(atom) for atom in eqn.invars]
        dtype = eqn.outvars[0].aval.dtype
        if None in operands or not _is_real(dtype):
            return
        with np.errstate(all="ignore"):
            result = np.asarray(_FOLDS[eqn.primitive.name](*operands)).astype(dtype)
        self._constants[eqn.outvars[0]] = float(result)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def is_cast(eqn: JaxprEqn) -> bool:
    """Whether `eqn` returns its floating-point operand, up to rounding."""
    return eqn.primitive.name in ("convert_element_type", "copy", "pvary") and all(
        atom.aval.dtype in FLOATS for atom in (*eqn.invars, *eqn.outvars)
    )


def rounds(cast: JaxprEqn) -> bool:
    return cast.outvars[0].aval.dtype not in (cast.invars[0].aval.dtype, np.float32)


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _as_number(value: Any, aval: Any) -> float | None:
    is_number = getattr(aval, "size", None) == 1 and _is_real(aval.dtype)
    return float(np.asarray(value, aval.dtype).reshape(())) if is_number else None
