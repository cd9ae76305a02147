"""Gives XLA's partitioning callbacks names that are the same in every process.

JAX names a callback by its address. That name is part of the program, so JAX's persistent cache would
never find a program that holds one.
"""

import functools
import hashlib
import itertools
import threading
import warnings
from typing import Any
from weakref import WeakValueDictionary

import jax

from jaxnorm import jax_internals

_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


class Keepalives(list[Any]):
    """What JAX must keep until a program is compiled. Lowering one call puts its callback here."""

    def __init__(self, call: Any) -> None:
        """Where two `call`s are equal, either one's callback can serve both."""
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        """JAX keeps the list with the executable too. That needs no callback, so none is pickled."""
        return list, ()

    def rename(self, description: str) -> None:
        """Names the callback that was just lowered after a description of its call.

        All programs of a process share the names. So equal calls share a callback, and calls that differ
        get different names even where their descriptions do not.
        """
        digest = hashlib.sha256(description.encode()).hexdigest()
        with _lock:
            for name in (f"jaxnorm-{digest}-{n}" for n in itertools.count()):
                if (owner := _owners.setdefault(name, self))._call == self._call:
                    break
            is_renamed = jax_internals.rename_partitioning_callback(self, name, owner)
        self.append(owner)
        settings = jax.config.values
        has_cache = settings.get("jax_enable_compilation_cache", True) and settings.get(
            "jax_compilation_cache_dir"
        )
        if not is_renamed and has_cache and not settings.get(_FLAG):
            _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"With JAX {jax.__version__}, the persistent compilation cache will miss programs that run jaxnorm's "
        f"kernels on an Auto mesh. To get hits, set {_FLAG}=True.",
        stacklevel=1,
    )


_lock = threading.Lock()
_owners: WeakValueDictionary[str, Keepalives] = WeakValueDictionary()
