"""Lines in `explain` for work that goes straight to plain JAX."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxnorm.core.contexts import explaining
from jaxnorm.core.kernel_call import KernelCall
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.errors import BackendError


def note(array: jax.Array, operation: str, reason: str, sizes: str = "") -> jax.Array:
    """Returns `array`, the first operand of some work that no kernel does. Only `explain` sees the call."""
    return Note(operation, sizes, reason)(array) if explaining.value else array


def mark_reference(
    array: jax.Array, operation: str, requested: str, reason: str = "", sizes: str = ""
) -> jax.Array:
    """A `note` for a call that asked for the back end `requested`. If that is a kernel's, this raises."""
    if requested == "reference":
        reason = "backend='reference' was asked for"
    elif requested != "auto":
        raise BackendError.declined(requested, reason)
    return note(array, operation, reason, sizes)


@dataclass(frozen=True)
class Note(Op):
    operation: str
    sizes: str
    why_no_kernel: str | None = None
    backend: str = "reference"

    def reference(self, array: jax.Array) -> jax.Array:
        return array

    def describe(self, types: Any) -> tuple[str, str]:
        return self.operation, self.sizes

    def kernel_call(self, types: Any, on_mesh: bool) -> KernelCall:
        raise NotImplementedError("A note has no kernel.")

    def batch(self, array: jax.Array, mapped: bool, broadcast: Broadcast) -> tuple[Op, jax.Array]:
        return self, array
