"""Drop-in Flax layers, in `jaxnorm.flax.nnx` and `jaxnorm.flax.linen`."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError("jaxnorm.flax needs Flax; run `pip install 'jaxnorm[flax]'`.", name="flax")
