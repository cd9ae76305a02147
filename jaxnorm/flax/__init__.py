"""Drop-in Flax layers, in `jaxnorm.flax.nnx` and `jaxnorm.flax.linen`."""

import importlib.util
from types import ModuleType

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError("jaxnorm.flax needs Flax; run `pip install 'jaxnorm[flax]'`.", name="flax")


def __getattr__(name: str) -> ModuleType:
    if name not in ("linen", "nnx"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
