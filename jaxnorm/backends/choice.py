"""Which back end serves a call, and why."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import jax

from jaxnorm.backends.base import Backend
from jaxnorm.errors import BackendError, Unsupported

Found = TypeVar("Found")


class Registration(NamedTuple):
    path: str  # "module:attribute", imported on first use
    platforms: tuple[str, ...]
    automatic: bool = True  # whether "auto" may take it


KERNEL_BACKENDS = {
    "cuda": Registration("jaxnorm.backends.cuda.backend:BACKEND", ("cuda",)),
    "ascend": Registration("jaxnorm.backends.ascend.backend:BACKEND", ("npu", "ascend", "ASCEND")),
    "ascend-emulator": Registration("jaxnorm.backends.ascend.emulator:BACKEND", ("cpu",), automatic=False),
}

# Unlike a plain variable, this is part of jit's cache key. JAX wants it made before anything is traced.
_ambient = jax.make_user_context(default_value=None)


class Choice(NamedTuple):
    name: str  # "reference", or a key of KERNEL_BACKENDS
    reason: str


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within this context, calls without `backend=` take `name`. It overrides `JAXNORM_BACKEND`.

    Example:
        with jaxnorm.use_backend("reference"):
            expected = model(x)
    """
    return _ambient(_checked(name, "use_backend"))


def requested_backend(argument: str | None) -> str:
    """The name that a call asks for: its argument, else the context's, else the environment's."""
    if argument is not None:
        return _checked(argument, "backend")
    return _ambient.value or _checked(os.environ.get("JAXNORM_BACKEND") or "auto", "JAXNORM_BACKEND")


def load(name: str) -> Backend:
    module, attribute = KERNEL_BACKENDS[name].path.split(":")
    return getattr(importlib.import_module(module), attribute)


def automatic_backend(platform: str) -> str | None:
    """The kernel back end that `"auto"` asks on a platform."""
    return next(
        (name for name, b in KERNEL_BACKENDS.items() if b.automatic and platform in b.platforms), None
    )


def choose(requested: str, platform: str, attempt: Callable[[Backend], Found]) -> tuple[Choice, Found | None]:
    """Settles a request on a platform, and returns what `attempt` made of the chosen back end.

    `attempt` raises `Unsupported` if an available back end declines the call.
    """
    if requested == "auto":
        if (name := automatic_backend(platform)) is None:
            return Choice("reference", f"there is no kernel for the {platform} platform"), None
    else:
        name, platforms = requested, KERNEL_BACKENDS[requested].platforms
        if platform not in platforms:
            raise BackendError(
                f"backend={name!r} runs on the {' or '.join(platforms)} platform, but this computation is "
                f"for {platform}. Move its arrays there, or use backend='auto'."
            )
    backend = load(name)
    if not (reason := (unavailable := backend.unavailable())):
        try:
            return served_by(name, "this call"), attempt(backend)
        except Unsupported as error:
            reason = str(error)
    if requested != "auto":
        raise BackendError.declined(name, reason)
    if unavailable:
        _warn_once(f"jaxnorm runs its slower jax.numpy reference on {platform}: {unavailable}.")
    return Choice("reference", reason), None


def served_by(name: str, what: str) -> Choice:
    caveat = load(name).caveat
    return Choice(name, f"a kernel serves {what}" + (f"; {caveat}" if caveat else ""))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _checked(name: str, source: str) -> str:
    names = ("auto", "reference", *KERNEL_BACKENDS)
    if name not in names:
        raise ValueError(f"{source} must be one of {names}, got {name!r}.")
    return name
