"""The back end `"ascend-emulator"`: the generated AscendC and the real handler, on the CPU platform.

A slow development tool that `"auto"` never takes. Its checks are in ffi/emulator/.
"""

import ctypes
import functools
from typing import Any

from jaxnorm.backends.ascend import toolchain
from jaxnorm.backends.ascend.backend import AscendBackend
from jaxnorm.backends.ascend.runtime import Handler, Runtime
from jaxnorm.backends.ascend.toolchain import KernelSource

_INCLUDE = ("-std=c++20", "-I", str(toolchain.FFI / "emulator/include"))
_KERNEL_FLAGS = (
    "-O1",  # tests build many kernels and run each briefly
    "-ffp-contract=off",  # each instruction rounds on its own
    "-fno-strict-aliasing",  # generated code reinterprets registers through pointers
    "-fno-delete-null-pointer-checks",  # the unified buffer starts at address zero
    "-Wl,--no-undefined",  # an instruction that is not modelled fails the build
)


class Emulator(Runtime):
    target = "jaxnorm_ascend_emulator"
    platforms = ("cpu",)

    def missing(self) -> list[str]:
        return toolchain.missing_host_tools()

    def binary(self, source: KernelSource) -> bytes:
        text = f"// {toolchain.tilelang_version()}\n{source.text}"  # its headers are compiled in too
        headers = f"{toolchain.tilelang_folder()}/src"
        flags = (*_INCLUDE, "-I", headers, *_KERNEL_FLAGS, f"-DKERNEL_ENTRY={source.entry}")
        return toolchain.host_library(["emulator/kernel.cc"], *flags, stdin=text)

    def acl_path(self) -> str:
        return self._path

    def entry_point(self, handler: Handler) -> Any:
        self._library.emulator_set_handler(handler.entry_point)
        return self._library.emulator_execute

    @functools.cached_property
    def _path(self) -> str:
        sources = ["emulator/acl.cc", "emulator/platform.cc"]
        return toolchain.as_file(toolchain.host_library(sources, *_INCLUDE))

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL(self._path)


class EmulatorBackend(AscendBackend):
    def unavailable(self) -> str | None:
        """No self-test: the CPU platform is known to run custom calls."""
        return "; ".join(self.runtime.missing()) or None


EMULATOR = Emulator()
BACKEND = EmulatorBackend(EMULATOR)
