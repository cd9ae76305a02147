"""Builds the FFI handler, registers it with XLA, and emits the custom calls that it launches."""

import ctypes
import struct
import threading
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorm.backends.ascend import toolchain
from jaxnorm.backends.ascend.toolchain import KernelSource
from jaxnorm.backends.base import Type
from jaxnorm.backends.custom_call import custom_call


class Kind(IntEnum):
    POINTER = 0
    EXTENT = 1
    VECTOR_CORES = 2


class Argument(NamedTuple):
    """Where the handler finds one value of a launch. It mirrors `Argument` in ffi/ascend/handler.cc."""

    kind: Kind
    buffer: str | None = None
    axes: range = range(0)  # an extent is their product

    def encode(self, buffers: list[str]) -> bytes:
        index = 0 if self.buffer is None else buffers.index(self.buffer)
        return struct.pack("=4i", self.kind, index, self.axes.start, self.axes.stop)


class Handler:
    """A private copy of the handler library, bound to one ACL library."""

    def __init__(self, acl_path: str) -> None:
        library = toolchain.host_library(["ascend/handler.cc"], "-std=c++17")
        self._library = ctypes.CDLL(toolchain.as_file(library))
        self.entry_point = self._library.jaxnorm_ascend_launch
        self._call("jaxnorm_ascend_open", acl_path.encode())

    def chip_name(self) -> str | None:
        name = ctypes.c_char_p()
        self._call("jaxnorm_ascend_chip_name", ctypes.byref(name))
        return None if name.value is None else name.value.decode(errors="replace")

    def vector_cores(self) -> int:
        cores = ctypes.c_int64()
        self._call("jaxnorm_ascend_vector_cores", ctypes.byref(cores))
        return cores.value

    def _call(self, name: str, argument: Any) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if (message := function(argument)) is not None:
            raise AclError(message.decode(errors="replace"))


class AclError(RuntimeError):
    """ACL could not be opened, or refused a query."""


class Runtime:
    """Runs kernels on an NPU. The emulator overrides all but `handler` and `launch`."""

    target = "jaxnorm_ascend"
    platforms: tuple[str, ...] = (
        "npu",
        "ascend",
        "ASCEND",
    )  # Huawei's PJRT plugin, and a community fork of it

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handler: Handler | None = None

    def missing(self) -> list[str]:
        return toolchain.missing_host_tools() + toolchain.missing_cann()

    def binary(self, source: KernelSource) -> bytes:
        return toolchain.device_binary(source)

    def acl_path(self) -> str:
        return str(toolchain.acl_path())

    def entry_point(self, handler: Handler) -> Any:
        """The function that XLA calls."""
        return handler.entry_point

    def handler(self) -> Handler:
        """Built and registered on first use."""
        with self._lock:
            if self._handler is None:
                handler = Handler(self.acl_path())
                for platform in self.platforms:
                    capsule = jax.ffi.pycapsule(self.entry_point(handler))
                    jax.ffi.register_ffi_target(self.target, capsule, platform=platform)
                jax.ffi.register_ffi_target_as_batch_partitionable(self.target)
                self._handler = handler
            return self._handler

    def launch(
        self,
        source: KernelSource,
        operands: Mapping[str, jax.Array],
        results: Mapping[str, Type],
        integers: Mapping[str, Argument],
        batch_rank: int = 0,
    ) -> dict[str, jax.Array]:
        """Runs `integers["blocks"]` blocks. Each parameter of `source` names a buffer or an integer."""
        self.handler()
        buffers, binary = [*operands, *results], self.binary(source)
        arguments = (integers.get(name) or Argument(Kind.POINTER, name) for name in source.parameters)
        attributes = {
            "binary": binary,
            "digest": toolchain.digest(binary),
            "entry": source.entry,
            "arguments": b"".join(argument.encode(buffers) for argument in arguments),
            "blocks": integers["blocks"].encode(buffers),
            "ub_bytes": np.int32(source.ub_bytes),
        }
        outputs = custom_call(
            self.target, list(operands.values()), list(results.values()), attributes, batch_rank=batch_rank
        )
        return dict(zip(results, outputs, strict=True))
