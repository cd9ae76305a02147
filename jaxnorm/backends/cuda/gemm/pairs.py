"""Moves a program's 16-bit arithmetic to the instructions that work on two elements at once.

A sum, difference or product of 16-bit floats has the same bits whether it is rounded once, or first to
float32. So half an instruction for each element can replace a float32 one and a rounding.

A *pair* holds two neighbouring columns in one register, and its dtype is `bfloat16x2` or `float16x2`. It
is a `load`, one of those three operations, or a `pair` step, which rounds and packs a float32 step. An
`unpair` step widens it again.
"""

import dataclasses
import functools

import numpy as np

from jaxnorm.spec.program import HALF_TYPES, Bits, Program, Step

PAIR_BIT = Bits(cols=1)
_PAIRED_OPS = ("add", "sub", "mul")
_KEEP_VALUES = ("neg", "abs", "max", "min", "pick", "join", "select_n")  # they never need a rounding


@functools.lru_cache(maxsize=64)
def with_pairs(program: Program) -> Program:
    """The same program, in which some steps may no longer be read."""
    steps: list[Step] = []
    numbers: dict[Step, int] = {}

    def add(step: Step) -> int:
        if step not in numbers:
            numbers[step] = len(steps)
            steps.append(step)
        return numbers[step]

    def pair(number: int, dtype: str) -> int:
        step, varies = steps[number], steps[number].varies & ~PAIR_BIT
        if step.op == "unpair" and step.detail == dtype:
            return step.args[0]
        if step.op == "load" and step.varies & PAIR_BIT:
            return add(step._replace(dtype=f"{dtype}x2", varies=varies))
        if step.op == "narrow" and step.detail == dtype:
            (number,) = step.args
        return add(Step("pair", f"{dtype}x2", (number,), varies, dtype))

    exact_in, renumbered = _exact_types(program), list[int]()
    for step in program.steps:
        source = program.steps[step.args[0]] if step.op == "narrow" and step.varies & PAIR_BIT else None
        if source and source.op in _PAIRED_OPS and all(step.detail in exact_in[arg] for arg in source.args):
            args = tuple(pair(renumbered[arg], step.detail) for arg in source.args)
            both = add(Step(source.op, f"{step.detail}x2", args, step.varies & ~PAIR_BIT))
            renumbered.append(add(step._replace(op="unpair", args=(both,))))
        else:
            renumbered.append(add(step._replace(args=tuple(renumbered[arg] for arg in step.args))))
    stored = tuple(renumbered[number] for number in program.stored)
    return dataclasses.replace(program, steps=tuple(steps), stored=stored)


def _exact_types(program: Program) -> list[set[str]]:
    """For each step, the 16-bit types that hold all of its values exactly."""
    found: list[set[str]] = []
    for step in program.steps:
        types = set(HALF_TYPES) if step.dtype == "float32" else set()
        if step.op == "narrow":
            types &= {step.detail}
        elif step.op == "load":
            types &= {program.operands[step.detail].dtype}
        elif step.op == "constant":
            value = np.uint32(step.detail).view(np.float32)
            with np.errstate(over="ignore"):
                types = {dtype for dtype in types if np.float32(value.astype(dtype)) == value}
        elif step.op in _KEEP_VALUES:
            choices = step.args[1:] if step.op == "select_n" else step.args
            types = types.intersection(*(found[arg] for arg in choices))
        else:
            types = set()
        found.append(types)
    return found
