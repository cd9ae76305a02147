"""What a stored program needs from us: leave to export our custom calls, and their handlers when loading."""

import jax

from jaxnorm.backends import choice
from jaxnorm.errors import BackendError

_TARGETS = ("jaxnorm_cuda", "jaxnorm_ascend")


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` serialise jaxnorm's kernels.

    Example:
        exported = jax.export.export(jax.jit(model), disabled_checks=jaxnorm.export_checks())(x)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in _TARGETS]


def register_kernels(backend: str = "cuda") -> None:
    """Lets this process run stored programs that hold kernels of `"cuda"` or `"ascend"`.

    Call it before loading a program of `jax.export` or of `jax.experimental.serialize_executable`. The
    kernels travel inside the program; this registers the handler that launches them.

    Example:
        jaxnorm.register_kernels()
        y = jax.export.deserialize(data).call(x)
    """
    if backend not in choice.KERNEL_BACKENDS:
        raise ValueError(f"backend must be one of {tuple(choice.KERNEL_BACKENDS)}, got {backend!r}.")
    if reason := choice.load(backend).unavailable():
        raise BackendError(f"backend={backend!r} is unavailable: {reason}.")
    choice.load(backend).register()
    # An export may take or return these pytrees, which JAX can read once their modules are loaded.
    from jaxnorm.fold import Gated  # noqa: F401
    from jaxnorm.ops.quantized import Quantized  # noqa: F401
