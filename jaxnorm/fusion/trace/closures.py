"""Lets a custom derivative rule close over arrays that the fused function computes.

JAX runs a rule only when it differentiates, and by then `fuse` has finished its trace. So each array that a
rule holds becomes an operand of its call, and stands in for the old tracer when the rule runs.
"""

import dataclasses
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import ad

from jaxnorm import jax_internals
from jaxnorm.core.body import Atom, Body, replacement, traced, variables
from jaxnorm.fusion.trace.reassigned import Frame, may_change
from jaxnorm.jax_internals import CUSTOM_CALLS, CUSTOM_VJPS

# The search for tracers ends at these, through which it would reach the whole process.
_DEAD_ENDS = (types.ModuleType, type, types.FrameType, jax.core.Trace, jax.core.Tracer, jax.Array, Jaxpr)


class StaleClosure(Exception):
    """A rule would see other values after the trace than it would have seen during its call."""

    def __str__(self) -> str:
        return (
            "a custom derivative rule closes over a variable that may be set after its call, as in a loop; "
            "pass that value as an argument"
        )


def with_explicit_closures(closed: Any, trace: Any, entry: types.CodeType) -> Any:
    """The closed jaxpr that `trace` has made of the function `entry`, with no rule that depends on it."""
    seen, bodies, atoms = set[int](), set[Any](), list[tuple[Any, Atom]]()
    for eqn in closed.jaxpr.eqns:  # in order, so that each rule is judged by its first call
        for call in _custom_calls(eqn, bodies):
            frames = _frames(eqn, entry)
            for held in _reachable(call, seen):
                if (atom := jax_internals.atom_of(held, trace)) is not None:
                    atoms.append((held, atom))
                elif type(held) is types.FunctionType and may_change(held, frames):
                    raise StaleClosure
    for tracer, _ in atoms:
        jax_internals.disown(tracer)
    return _converted(closed, atoms, closed.jaxpr.eqns) if atoms else closed


def _custom_calls(outer: JaxprEqn, seen: set[Any]) -> Iterator[JaxprEqn]:
    """Those in an equation, and in its bodies that have not been `seen`."""
    stack = [outer]
    while stack:
        if (eqn := stack.pop()) in CUSTOM_CALLS:
            yield eqn
        for body in set(jax_internals.bodies(eqn)) - seen:
            seen.add(body)
            stack += body.eqns


def _reachable(call: JaxprEqn, seen: set[int]) -> Iterator[Any]:
    """The objects that a call's rules hold. Tracing the rules would show less, and some raise on purpose."""
    stack = list(call.params.values())
    while stack:
        if id(held := stack.pop()) not in seen:
            seen.add(id(held))
            yield held
            if type(held) is types.FunctionType:
                stack += (held.__closure__, held.__defaults__, held.__kwdefaults__)
            elif not issubclass(type(held), _DEAD_ENDS):
                stack += filter(gc.is_tracked, gc.get_referents(held))


def _frames(eqn: JaxprEqn, entry: types.CodeType) -> list[Frame]:
    """The Python calls that made an equation, from the innermost out to `entry`."""
    codes, offsets = eqn.source_info.traceback.raw_frames() if eqn.source_info.traceback else ((), ())
    return list(itertools.takewhile(lambda frame: frame[0] is not entry, zip(codes, offsets, strict=True)))


def _converted(closed: Any, atoms: Sequence[tuple[Any, Atom]], candidates: Iterable[JaxprEqn]) -> Any:
    """`atoms` pairs each old tracer with what holds its value in this jaxpr."""
    body, replacements = Body.of(closed), {}
    for eqn in candidates:
        reached = {call: set(map(id, _reachable(call, set()))) for call in _custom_calls(eqn, set())}
        holders = [call for call, ids in reached.items() if any(id(tracer) in ids for tracer, _ in atoms)]
        if not holders:
            continue
        tracers, held = zip(*(x for x in atoms if any(id(x[0]) in reached[c] for c in holders)), strict=True)
        if any(body.positions.get(var, -1) >= body.positions[eqn] for var in variables(held)):
            raise StaleClosure
        with_rules = _with_vjp if any(call in CUSTOM_VJPS for call in holders) else _with_jvp
        function, operands = with_rules(_Call(eqn, tracers)), [*held, *eqn.invars]
        replacements[eqn] = replacement(traced(function, operands, eqn), operands, eqn.outvars, eqn)
    return (
        body.replace(eqns=[replacements.get(eqn, eqn) for eqn in body.eqns]).inlined(lambda _: False).closed()
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    """An equation as a function of the values of `tracers`, followed by its own operands."""

    eqn: JaxprEqn
    tracers: Sequence[Any]

    def __call__(self, *arrays: Any) -> list[Any]:
        return list(jax_internals.bind(self.eqn, arrays[len(self.tracers) :]))

    def of_some(self, arrays: Sequence[Any]) -> Callable[[dict[int, Any]], list[Any]]:
        return lambda given: self(*(given.get(i, array) for i, array in enumerate(arrays)))

    def run(self, function: Callable[..., Any], arrays: Sequence[Any], *arguments: Any) -> Any:
        """`function(arrays, *arguments)`, with the first of `arrays` wherever it reads one of the tracers."""
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(arrays, *arguments)
        values = {id(tracer): array for tracer, array in zip(self.tracers, arrays, strict=False)}
        # A rule may make further custom calls, whose own rules give the higher derivatives.
        atoms = list(zip(self.tracers, closed.jaxpr.invars, strict=False))
        closed = _converted(closed, atoms, [eqn for eqn in closed.jaxpr.eqns if eqn in CUSTOM_CALLS])
        consts = [values.get(id(const), const) for const in closed.consts]
        results = jax.core.eval_jaxpr(closed.jaxpr, consts, *jax.tree.leaves((arrays, arguments)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _with_jvp(call: _Call) -> Callable[..., Any]:
    def derivative(arrays: Sequence[Any], live: dict[int, Any]) -> Any:
        return jax.jvp(call.of_some(arrays), [{i: arrays[i] for i in live}], [live])

    def rule(arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero}
        return call.run(derivative, arrays, live)

    function = jax.custom_jvp(lambda *arrays: call(*arrays))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(call: _Call) -> Callable[..., Any]:
    def forward(*primals: Any) -> Any:
        def pullback_of(arrays: Sequence[Any]) -> Any:
            return jax.vjp(call.of_some(arrays), {i: arrays[i] for i, x in enumerate(primals) if x.perturbed})

        arrays = [primal.value for primal in primals]
        results, pullback = call.run(pullback_of, arrays)
        return results, (arrays[: len(call.tracers)], pullback)

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = [ad.zeros_like_aval(c.aval) if type(c) is SymbolicZero else c for c in cotangents]
        (gradients,) = call.run(lambda _, pullback, given: pullback(given), *saved, given)
        return tuple(gradients.get(i) for i in range(len(call.tracers) + len(call.eqn.invars)))

    function = jax.custom_vjp(lambda *arrays: call(*arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
