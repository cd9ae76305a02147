"""What `jax.export` needs from us: leave to serialise our custom calls, and their handlers when loading."""

import jax

from jaxnorm.backends import choice
from jaxnorm.errors import BackendError

_TARGETS = {"cuda": "jaxnorm_cuda", "ascend": "jaxnorm_ascend"}


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` serialise jaxnorm's kernels.

    Example:
        exported = jax.export.export(jax.jit(model), disabled_checks=jaxnorm.export_checks())(x)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in _TARGETS.values()]


def register_kernels(backend: str = "cuda") -> None:
    """Lets this process run exported functions that hold kernels of `"cuda"` or `"ascend"`.

    The kernels travel inside the exported function; this registers the handler that launches them.

    Example:
        jaxnorm.register_kernels()
        y = jax.export.deserialize(data).call(x)
    """
    if backend not in _TARGETS:
        raise ValueError(f"backend must be one of {tuple(_TARGETS)}, got {backend!r}.")
    if reason := choice.load(backend).unavailable():
        raise BackendError(f"backend={backend!r} is unavailable: {reason}.")
    if backend == "cuda":
        from jaxnorm.backends.cuda import runtime

        runtime.register()
    else:
        from jaxnorm.backends.ascend.backend import BACKEND

        BACKEND.runtime.handler()
