"""Compiles a kernel and calls it from XLA."""

import ctypes
import functools
import hashlib
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import cuda.bindings.driver as cuda
import cutlass
import cutlass.cute as cute
import jax

import jaxnorm.spec
from jaxnorm.backends import cache
from jaxnorm.backends.cuda import cutedsl
from jaxnorm.backends.custom_call import custom_call

# Exported functions name this target, so it and its two attributes never change.
TARGET = "jaxnorm_cuda"

_SYMBOL = "cutlass_call"  # the entry point that CuTeDSL's handler looks up
_SOURCES = (Path(__file__).parent, Path(jaxnorm.spec.__file__).parent)  # all that a kernel is made from
# Left to itself, CuTeDSL uses every instruction of this CPU, which another that loads the kernel may lack.
_HOST_TARGET = f"llvm -mtriple={platform.machine()}-unknown-linux-gnu"


class Kernel(Protocol):
    """A frozen dataclass. Its repr and the back end's source are its cache key."""

    def __call__(self, stream: cuda.CUstream, operands: Any, results: Any, /) -> None:
        """The launcher that CuTeDSL traces. It gets pytrees of row-major tensors with dynamic extents."""


def launch(
    kernel: Kernel,
    arch: str,
    operands: Any,
    results: Any,
    *,
    batch_rank: int = 0,
    in_place: Mapping[int, int] | None = None,
    microseconds: float = 0,
) -> Any:
    """Runs `kernel` on a pytree of arrays, to fill a pytree of `ShapeDtypeStruct`s. See `custom_call`."""
    register()
    module = build(kernel, arch, operands, results)
    result_types, result_tree = jax.tree.flatten(results)
    attributes = {"module": module, "key": hashlib.sha256(module).digest()}
    buffers = _own_buffers(jax.tree.leaves(operands))
    flat = custom_call(
        TARGET,
        buffers,
        result_types,
        attributes,
        batch_rank=batch_rank,
        in_place=in_place,
        microseconds=microseconds,
    )
    return jax.tree.unflatten(result_tree, _own_buffers(flat))


def build(kernel: Kernel, arch: str, operands: Any, results: Any) -> bytes:
    """The object file of `kernel`, for buffers of these dtypes and ranks. It needs no GPU."""
    buffers, tree = jax.tree.flatten((operands, results))
    signature = jax.tree.unflatten(tree, (f"{b.dtype}[{b.ndim}]" for b in buffers))
    key = f"{kernel!r} {signature} {arch} {toolchain()} source {cache.source_digest(*_SOURCES)}"

    def compile_kernel() -> bytes:
        # The object's writer looks up the runtime's symbols, which CuTeDSL loads only for a GPU that it has.
        ctypes.CDLL(cutedsl.runtime_library(), ctypes.RTLD_GLOBAL)
        compiled = cute.compile(
            _entry,
            cuda.CUstream(0),
            *map(cutedsl.placeholder, buffers),
            body=lambda stream, tensors: kernel(stream, *jax.tree.unflatten(tree, tensors)),
            options=f"--gpu-arch {arch} --host-target '{_HOST_TARGET}'",
        )
        return compiled.dump_to_object(_SYMBOL)

    return cache.cached(key, compile_kernel)


@functools.cache
def register() -> None:
    """Registers CuTeDSL's FFI handlers under our own name, so that only our calls become partitionable."""
    jax.ffi.register_ffi_target(TARGET, cutedsl.handlers(), platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET)


def toolchain() -> str:
    """Machines may share a cache, and an object holds host code that calls one version of CUDA's runtime."""
    toolkit = cutlass.CUDA_VERSION
    return f"CuTeDSL {cutlass.__version__} CUDA {toolkit.major}.{toolkit.minor} {platform.machine()}"


def _own_buffers(arrays: list[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from handing a kernel views into larger buffers.

    It fuses a slice or an update into an FFI call whatever its offset, so a view may be misaligned, and
    a result may overlap an operand. It does not look through a barrier on a single array.
    """
    return [jax.lax.optimization_barrier(array) for array in arrays]


@cute.jit
def _entry(stream: cuda.CUstream, *buffers: cutedsl.Buffer, body: cutlass.Constexpr) -> None:
    body(stream, [buffer.get_tensor() for buffer in buffers])
