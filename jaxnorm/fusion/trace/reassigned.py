"""Tells from Python's bytecode whether a function reads a variable that is set again after a call."""

import dis
import functools
import gc
import os
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import jax

Frame = tuple[CodeType, int]  # a running function, and the offset of the call that it has reached
_JAX = os.path.join(os.path.dirname(jax.__file__), "")


def may_change(function: FunctionType, frames: Iterable[Frame]) -> bool:
    """Whether one of these frames may yet set something that `function` reads."""
    own = function.__code__
    cells = dict(zip(own.co_freevars, function.__closure__ or (), strict=True))
    for code, offset in frames:
        if code.co_filename != own.co_filename or code.co_filename.startswith(_JAX):
            continue
        is_around = own in _nested(code)
        for kind, name in _later_stores(code, offset):
            if kind == "STORE_DEREF":
                is_shared = name in cells and (is_around or name in code.co_freevars)
                if is_shared and not any(_is_definition(x, code) for x in gc.get_referents(cells[name])):
                    return True
            elif is_around and name in (cells if kind == "STORE_SUBSCR" else own.co_names):
                return True
    return False


def _is_definition(value: Any, code: CodeType) -> bool:
    """A loop that defines a function again gives it the same meaning, unless that one's variables change."""
    is_local = type(value) is FunctionType and value.__code__ in code.co_consts
    return is_local or isinstance(value, jax.custom_jvp | jax.custom_vjp)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@functools.lru_cache(1024)
def _later_stores(code: CodeType, offset: int) -> set[tuple[str, str]]:
    """Each kind of assignment with its name: after the offset, in a loop around it, or under `nonlocal`."""
    steps = list(dis.get_instructions(code))
    for step in reversed(steps):
        if step.opcode in dis.hasjrel and step.argval <= offset <= step.offset:
            offset = step.argval
    later = [step for step in steps if step.offset >= offset]
    found = set(_stores(later))
    # A rule may itself use `nonlocal` to tell another rule, so only the functions that are yet named count.
    named = jax.tree.leaves([step.argval for step in later if step.opcode not in dis.hasconst])
    for inner in (inner for inner in _nested(code) if inner.co_name in named):
        stores = _stores(list(dis.get_instructions(inner)))
        found.update((kind, name) for kind, name in stores if name in inner.co_freevars)
    return found


def _stores(steps: list[dis.Instruction]) -> Iterator[tuple[str, str]]:
    for step in steps:
        if step.opname in ("STORE_DEREF", "STORE_ATTR", "STORE_GLOBAL"):
            yield step.opname, step.argval
        elif step.opname == "STORE_SUBSCR" and (target := step.positions):
            start = target.lineno, target.col_offset  # `options["scale"]` starts where `options` does
            for load in steps:
                if load.opname == "LOAD_DEREF" and (at := load.positions) and (at[0], at[2]) == start:
                    yield step.opname, load.argval
