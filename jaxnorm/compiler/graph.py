"""An epilogue as a flat list of primitive operations, with its `jit`s and custom derivatives inlined."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxnorm.compiler import decisions
from jaxnorm.compiler.lookup import as_reduction
from jaxnorm.jax_internals import BARRIERS, CALLS, CUSTOM_CALLS, IDENTITIES, name_of, plainer_body_of
from jaxnorm.spec.cast import CastSpec


def trace(function: Callable[..., Any], *types: Any) -> tuple[Any, Any]:
    """The closed jaxpr of the function, and the shapes of its results.

    JAX caches traces by function object, and would hand back the values that a closure held on an earlier
    call. So each call wraps the function in a new object.
    """
    return jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*types)


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    producer: Operation | None = None
    literal: Any = None
    # The reduction that this value is a partial result of. Applied to this value, it gives its own result.
    partial_of: Operation | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Operation:
    equation: Any
    inputs: list[Value]
    caller: Any  # the outermost equation around it; JAX's cached helpers keep their first user's line
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "cast_to_fp8" if isinstance(self.params.get("op"), CastSpec) else name_of(self.equation)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def bind(self, *arrays: Any) -> Sequence[Any]:
        """Apply the primitive to arrays with no sharding in their types."""
        primitive = self.equation.primitive
        params = {key: None if key.endswith("sharding") else p for key, p in self.params.items()}
        results = primitive.bind(*arrays, **params)
        return results if primitive.multiple_results else [results]

    def describe(self) -> str:
        lines = (source_info_util.summarize(e.source_info) for e in (self.caller, self.equation))
        return f"`{self.name}` at {next(filter(None, lines), 'an unknown line')}"


class Graph:
    """A traced function from arrays to a list of arrays. An epilogue's first input is the accumulator.

    Graphs that compute the same values are equal, so that a call outside `jit` is compiled only once.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], *types: Any) -> None:
        self.jaxpr = trace(function, *types)[0]
        self._operations: list[Operation] = []
        self._key: list[Any] = [*self.jaxpr.in_avals]
        self._numbers: dict[Value, int] = {}
        self.read_by_custom_rules: set[Value] = set()  # the arguments of `custom_jvp` and `custom_vjp` calls
        self.inputs = [self._new_value(aval) for aval in self.jaxpr.in_avals]
        self.outputs = self._inline(self.jaxpr, self.inputs, caller=None)
        self._key += [self._numbers[value] for value in self.outputs]
        self._pin()

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        return core.jaxpr_as_fun(self.jaxpr)(*inputs)

    @classmethod
    def closure_converted(cls, function: Callable[..., Any], *types: Any) -> tuple[Graph, list[Any], Any]:
        """A user's function as it is now, with the arrays that it closes over as further inputs.

        Returns the graph, those arrays, and the pytree structure of the function's results.
        """
        closed, shapes = trace(function, *types)

        def explicit(*inputs: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(closed.jaxpr, inputs[len(types) :], *inputs[: len(types)])

        return cls(explicit, *types, *closed.consts), list(closed.consts), jax.tree.structure(shapes)

    def mapped(self, inputs: Sequence[Any], is_mapped: Sequence[bool]) -> Graph:
        """Its `vmap` over the first axis of some of these arrays or types."""
        return Graph(jax.vmap(self.__call__, tuple(0 if flag else None for flag in is_mapped)), *inputs)

    def pullback(self, inputs: Sequence[Any], free: Sequence[int], cotangents: Sequence[Any]) -> list[Any]:
        """The gradients of the inputs at the `free` positions, with None for the others.

        Results whose cotangent is None stay out of it, since differentiating a quantised one would raise.
        """
        live = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}

        def live_results(varied: dict[int, jax.Array]) -> dict[int, jax.Array]:
            results = self(*(varied.get(i, fixed) for i, fixed in enumerate(inputs)))
            return {i: results[i] for i in live}

        (gradients,) = jax.vjp(live_results, {i: inputs[i] for i in free})[1](live)
        return [gradients.get(i) for i in range(len(inputs))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(tuple(operation.name for operation in self._operations))

    def __repr__(self) -> str:
        return str(self.jaxpr)

    def needed(self, wanted: Sequence[Value], known: Any = ()) -> list[Operation]:
        """The operations that compute `wanted` from the inputs and the `known` values, in order."""
        live, needed = {value for value in wanted if value not in known}, []
        for operation in reversed(self._operations):
            if live.intersection(operation.outputs):
                live.update(value for value in operation.inputs if value not in known)
                needed.append(operation)
        return needed[::-1]

    def evaluate(self, wanted: Sequence[Value], known: dict[Value, Any]) -> list[Any]:
        """Compute some values with JAX, on arrays with no sharding in their types. Extends `known`."""

        def read(value: Value) -> Any:
            return known[value] if value.literal is None else jax.numpy.asarray(value.literal)

        for part in list(known):
            if reduction := part.partial_of:
                (total,) = reduction.outputs
                known[total] = reduction.bind(known[part])[0].astype(total.dtype)
        for operation in self.needed(wanted, known):
            known.update(zip(operation.outputs, operation.bind(*map(read, operation.inputs)), strict=True))
        return [read(value) for value in wanted]

    def _pin(self) -> None:
        """Puts a barrier after each pinned value, so that it is rounded, and computed in one place only."""
        operations, self._operations = self._operations, []
        pinned = decisions.pinned([decisions.Node(o.equation, o.inputs, o.outputs) for o in operations])
        names: dict[Value, Value] = {}
        for operation in operations:
            operation.inputs = [names.get(value, value) for value in operation.inputs]
            self._operations.append(operation)
            for value, var in zip(operation.outputs, operation.equation.outvars, strict=True):
                if value in pinned and not decisions.is_exact(operation.equation):
                    barrier = operation.equation.replace([var], [var], jax.lax.optimization_barrier_p, {})
                    (names[value],) = self._add(barrier, [value], [var], operation.caller)
        self.outputs = [names.get(value, value) for value in self.outputs]

    def _reads_acc(self, value: Value) -> bool:
        acc = self.inputs[0]
        return value is acc or any(acc in operation.inputs for operation in self.needed([value]))

    def _new_value(self, aval: Any, producer: Operation | None = None, literal: Any = None) -> Value:
        value = Value(aval.shape, aval.dtype, producer)
        self._numbers[value] = len(self._numbers)
        if literal is not None:
            value.literal = literal if isinstance(literal, jax.Array) else np.asarray(literal, aval.dtype)
            self._key.append(
                (aval, id(literal) if isinstance(literal, jax.Array) else value.literal.tobytes())
            )
        return value

    def _add(self, equation: Any, inputs: list[Value], outvars: Sequence[Any], caller: Any) -> list[Value]:
        operation = Operation(equation, inputs, caller or equation)
        operation.outputs = [self._new_value(variable.aval, operation) for variable in outvars]
        self._operations.append(operation)
        return operation.outputs

    def _inline(self, closed: Any, inputs: Sequence[Value], caller: Any) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            values[variable] = self._new_value(variable.aval, literal=constant)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self._new_value(atom.aval, literal=atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            name, arguments = equation.primitive.name, [read(atom) for atom in equation.invars]
            if equation in CALLS:
                self.read_by_custom_rules.update(arguments if equation in CUSTOM_CALLS else ())
                results = self._inline(plainer_body_of(equation), arguments, caller or equation)
            elif name == "gather" and self._reads_acc(arguments[0]) and (spelled := as_reduction(equation)):
                types = (jax.ShapeDtypeStruct(value.shape, value.dtype) for value in arguments)
                results = self._inline(jax.make_jaxpr(spelled)(*types), arguments, caller or equation)
            else:
                self._key.append((equation.primitive, equation.params, [self._numbers[a] for a in arguments]))
                if equation in IDENTITIES:
                    results = arguments
                elif equation in BARRIERS:  # one each, as some may be the kernel's and some XLA's
                    pairs = zip(arguments, equation.outvars, strict=True)
                    results = [self._add(equation.replace([o], [o]), [v], [o], caller)[0] for v, o in pairs]
                else:
                    results = self._add(equation, arguments, equation.outvars, caller)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
