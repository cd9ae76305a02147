"""A flat list of equations, indexed by who defines and who reads each variable."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var, jaxprs_in_params

# JAX's annotations give a variable's type no shape or dtype, so these two are left unchecked.
Atom = Any  # a Var or a Literal
Equation = Any  # a JaxprEqn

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
    def __init__(self, eqns: Sequence[Equation], outvars: Sequence[Atom], known: Mapping[Var, Any]) -> None:
        self.eqns = eqns
        self._known = {var: value for var, value in known.items() if not isinstance(value, jax.core.Tracer)}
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

    def producer(self, atom: Atom) -> Equation | None:
        return self.eqns[self.positions[atom]] if isinstance(atom, Var) and atom in self.positions else None

    def value(self, atom: Atom) -> Any:
        """The array behind a literal or a constant of the body, or None."""
        return atom.val if isinstance(atom, Literal) else self._known.get(atom)

    def constant(self, atom: Atom) -> float | None:
        """The number that every element of `atom` equals, if it is known while tracing."""
        value = self.value(atom)
        return self._constants.get(atom) if value is None else _as_number(value, atom.aval)

    def before_casts(self, atom: Atom, *, exact: bool = False) -> Atom:
        """What `atom` was cast from. With `exact`, only casts that do not round are undone."""
        while (eqn := self.producer(atom)) and is_cast(eqn) and not (exact and rounds(eqn)):
            atom = eqn.invars[0]
        return atom

    def ancestors(self, atom: Atom, stop: Callable[[Equation], bool]) -> Iterator[Equation]:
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

    def hoisted(self, wanted: Sequence[Var], position: int) -> tuple[list[Equation], list[Var]] | None:
        """A few pure equations that compute `wanted` at `position`, and the variables that they read."""
        late, early, stack = set[int](), dict[Var, None](), list(reversed(wanted))
        while stack:
            index = self.positions.get(var := stack.pop(), -1)
            if index < position:
                early[var] = None
            elif index not in late:
                eqn = self.eqns[index]
                is_call = any(True for _ in jaxprs_in_params(eqn.params))
                if eqn.effects or is_call or len(late) == _SEARCH_LIMIT:
                    return None
                late.add(index)
                stack += variables(eqn.invars)
        return [self.eqns[index] for index in sorted(late)], list(early)

    def _fold(self, eqn: Equation) -> None:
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


def evaluate(eqns: Sequence[Equation], values: dict[Var, Any]) -> None:
    """Adds the results of `eqns` to `values`."""
    for eqn in eqns:
        operands = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*operands, **eqn.params)
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))


def is_cast(eqn: Equation) -> bool:
    """Whether `eqn` returns its floating-point operand, up to rounding."""
    return eqn.primitive.name in ("convert_element_type", "copy", "pvary") and all(
        atom.aval.dtype in FLOATS for atom in (*eqn.invars, *eqn.outvars)
    )


def rounds(cast: Equation) -> bool:
    return cast.outvars[0].aval.dtype not in (cast.invars[0].aval.dtype, np.float32)


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _as_number(value: Any, aval: Any) -> float | None:
    is_number = getattr(aval, "size", None) == 1 and _is_real(aval.dtype)
    return float(np.asarray(value, aval.dtype).reshape(())) if is_number else None
