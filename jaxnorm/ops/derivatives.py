"""What the derivative rules of every primitive share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad


def jvp_of_live(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, in only those arguments whose tangent is not a symbolic zero."""
    live = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    return jax.jvp(of_some(function, primals, list(live)), [primals[i] for i in live], list(live.values()))


def of_some(function: Callable[..., Any], arguments: Sequence[Any], free: list[int]) -> Callable[..., Any]:
    """`function` of the arguments at the `free` positions, with the others fixed."""

    def restricted(*values: Any) -> Any:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(i, fixed) for i, fixed in enumerate(arguments)))

    return restricted
