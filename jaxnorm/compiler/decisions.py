"""The rule that gives a variable one value wherever a program decides something on it.

A kernel keeps float32 where the program rounds, and a cheap value is computed again instead of being stored.
Both change a value's last bits, which smooth steps do not notice. A comparison does: if the mask `t > 0`
comes from one `t` and `1 / t` from another, the guard lets a zero through. So does a maximum, since
`z - z.max()` must have a zero and nothing above it. We call such steps *decisions*, and the rule is:

    All readers of a variable that a decision reads see the same bits.

Such a variable is *pinned*. It is rounded to its dtype before anything reads it. It is computed only once,
unless it is an exact copy of other pinned variables. The logits of a softmax are pinned even if it takes no
maximum, so that its terms add up to its sum.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxnorm.jax_internals import (
    ARITHMETIC,
    CASTS,
    CLAMPS,
    COMPARISONS,
    CONSTRAINTS,
    EXACT_STEPS,
    EXTREMA,
    MOVES,
    RANKINGS,
    ROUNDINGS,
    SUMS,
    Kind,
    bodies,
)

_JUMPS = Kind(
    COMPARISONS, ROUNDINGS, RANKINGS, lax.is_finite_p, lax.rem_p, lax.bitcast_convert_type_p, lax.nextafter_p
)
_BRANCHES = Kind(_JUMPS, CLAMPS)  # A clamp's derivative jumps.
_EXACT = Kind(MOVES, CONSTRAINTS, EXACT_STEPS)
_COMPARABLE = Kind(_EXACT, ARITHMETIC, CASTS)  # Equal steps of these kinds on equal operands are merged.


class Node(NamedTuple):
    """An equation, with the caller's own names for its operands and its results."""

    equation: JaxprEqn
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def steps_of(eqns: Iterable[JaxprEqn]) -> list[Node]:
    return [Node(eqn, eqn.invars, eqn.outvars) for eqn in eqns]


def read_by(steps: Sequence[Node], test: Callable[[JaxprEqn], bool]) -> set[Any]:
    """The floating-point operands of the steps that pass `test`."""
    return {value for step in steps if test(step.equation) for value in _floats(step)}


def pinned(steps: Sequence[Node], also: Iterable[Any] = ()) -> set[Any]:
    """The floating-point values that must have one value, and those that pass it on to them.

    `also` names values on which something outside `steps` decides.
    """
    found = {*also, *read_by(steps, decides), *summed_exponents(steps)}
    if not found:
        return found
    firsts = first_spellings(steps)
    found = {firsts.get(value, value) for value in found}
    for step in reversed(steps):
        if not found.isdisjoint(step.outputs) and _passes_on(step.equation):
            found.update(firsts.get(value, value) for value in _floats(step))
    return found | {value for value, first in firsts.items() if first in found}


def computed_once(eqns: Sequence[JaxprEqn], also: Iterable[Any] = ()) -> set[Any]:
    """The pinned variables that must be stored, since a second copy could have other bits."""
    found = pinned(steps_of(eqns), also)
    return {var for eqn in eqns for var in eqn.outvars if var in found and not is_exact(eqn)}


def leading_to(steps: Sequence[Node], values: Iterable[Any], through: Callable[[JaxprEqn], bool]) -> set[Any]:
    """These values, and the floating-point ones that they are made of by the steps that `through` accepts."""
    found = set(values)
    for step in reversed(steps):
        if not found.isdisjoint(step.outputs) and through(step.equation):
            found.update(_floats(step))
    return found


def first_spellings(steps: Sequence[Node]) -> dict[Any, Any]:
    """For each value that repeats an earlier one, as in `t * 8 - floor(t * 8)`, that earlier one."""
    firsts, seen = dict[Any, Any](), dict[Hashable, Sequence[Any]]()
    for eqn, inputs, outputs in steps:
        if eqn in _COMPARABLE:
            operands = tuple(
                (atom.aval, np.asarray(atom.val).tobytes())
                if isinstance(atom, Literal)
                else firsts.get(value, value)
                for atom, value in zip(eqn.invars, inputs, strict=True)
            )
            earlier = seen.setdefault((eqn.primitive, tuple(eqn.params.items()), operands), outputs)
            firsts.update(zip(outputs, earlier, strict=True) if earlier is not outputs else ())
    return firsts


def decides(eqn: JaxprEqn) -> bool:
    """Whether an equation, or one in its bodies, tells apart values that differ in their last bit."""
    return _holds(eqn, lambda inner: inner in EXTREMA or _branches(inner))


def branches(eqn: JaxprEqn) -> bool:
    """Whether it decides element by element, so that its result or its derivative jumps."""
    return _holds(eqn, _branches)


def is_exact(eqn: JaxprEqn) -> bool:
    """Whether an equation rounds nothing, so that it gives the same bits wherever it runs."""
    if eqn in CASTS:
        source, target = _dtypes(eqn)
        return source == target or (target == np.float32 and source.itemsize < 4)
    return eqn in _EXACT


def is_reproducible(eqn: JaxprEqn) -> bool:
    """Whether a kernel and XLA agree on a step, if each rounds every 16-bit result.

    They differ in their functions, such as `tanh`, and in which float32 products they join with a sum.
    """
    is_narrow_product = eqn.primitive in (lax.mul_p, lax.square_p) and _dtypes(eqn)[1].itemsize == 2
    return is_exact(eqn) or eqn in CASTS or is_narrow_product or eqn in SUMS or eqn.primitive is lax.sub_p


def summed_exponents(steps: Sequence[Node]) -> set[Any]:
    """The `z` of each `sum(exp(z))`, perhaps masked. Rounding a large `z` moves its term by percents."""
    sums = read_by(steps, lambda eqn: eqn.primitive is lax.reduce_sum_p)
    terms = leading_to(steps, sums, lambda eqn: is_exact(eqn) or eqn in CASTS or eqn.primitive is lax.mul_p)
    summed = [step for step in steps if not terms.isdisjoint(step.outputs)]
    return read_by(summed, lambda eqn: eqn.primitive in (lax.exp_p, lax.exp2_p))


def _branches(eqn: JaxprEqn) -> bool:
    if eqn in CASTS:  # to an integer, a bool or FP8
        source, target = _dtypes(eqn)
        return _is_float(source) and not (_is_float(target) and target.itemsize > 1)
    return eqn in _BRANCHES and any(_is_float(_dtype(atom)) for atom in eqn.invars)


def _holds(eqn: JaxprEqn, test: Callable[[JaxprEqn], bool]) -> bool:
    return test(eqn) or any(_holds(inner, test) for body in bodies(eqn) for inner in body.eqns)


def _passes_on(eqn: JaxprEqn) -> bool:
    """Whether a decision on the result is one on the operand too, as `2 * t > 0` is on `t`."""
    arrays = {atom for atom in eqn.invars if not isinstance(atom, Literal)}
    return is_exact(eqn) or (eqn in ARITHMETIC and len(arrays) == 1)


def _floats(step: Node) -> list[Any]:
    pairs = zip(step.equation.invars, step.inputs, strict=True)
    return [value for atom, value in pairs if not isinstance(atom, Literal) and _is_float(_dtype(atom))]


def _dtypes(eqn: JaxprEqn) -> tuple[Any, Any]:
    return _dtype(eqn.invars[0]), _dtype(eqn.outvars[0])


def _dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)


def _is_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)
