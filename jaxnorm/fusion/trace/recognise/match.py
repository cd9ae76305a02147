"""What recognition reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var


@dataclass(frozen=True)
class Match:
    """Equations that one call of a jaxnorm op can replace.

    Attributes:
        name: The op's name.
        invars: What `compute` takes. All are defined before the equation at `position`.
        outvars: What `compute` returns, with these variables' types.
        position: The index of the equation in whose place `compute` is called.
        replaces: The equations to skip, with the one at `position`. The equations that stay read none
            of their results except `outvars`.
        compute: Calls the op with the ambient back end.
        source_info: Where the user wrote the operation.
    """

    name: str
    invars: tuple[Var, ...]
    outvars: tuple[Var, ...]
    position: int
    replaces: frozenset[JaxprEqn]
    compute: Callable[..., list[jax.Array]]
    source_info: Any


@dataclass(frozen=True)
class NearMiss:
    """Something that looks like the op `name` and is left as written. `reason` can follow "because"."""

    name: str
    source_info: Any
    reason: str
