"""What the emulator has counted."""

import ctypes
import itertools

from jaxnorm.backends.ascend.emulator import EMULATOR


def launches():
    """How many have succeeded."""
    return _count("emulator_launches")


def binaries_loaded():
    return _count("emulator_binaries_loaded")


def bytes_moved():
    """The last launch's traffic through global memory, for each operand and then each result."""
    counts = (_count("emulator_bytes_moved", ctypes.c_size_t(n)) for n in itertools.count())
    return list(itertools.takewhile(lambda count: count >= 0, counts))


def _count(name, *arguments):
    function = getattr(ctypes.CDLL(EMULATOR.acl_path()), name)
    function.restype = ctypes.c_int64
    return function(*arguments)
