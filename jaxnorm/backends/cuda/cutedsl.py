"""Everything that jaxnorm takes from CuTeDSL's non-public parts. Check this module first after an upgrade."""

import ctypes
import inspect
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from cutlass import Int32
from cutlass._mlir.dialects import arith, llvm
from cutlass.jax.ffi import find_cute_dsl_runtime_library, register_ffi
from cutlass.jax.types import DEFAULT_CUTLASS_DEVICE_MEMSPACE, JaxArray, JaxTracedArray, jax_to_cutlass_dtype

Buffer: TypeAlias = JaxTracedArray  # what a launcher gets for each of XLA's buffers

_ALIGNMENT = 16  # what XLA guarantees for a whole buffer

# The call ABI says how a handler passes XLA's buffers to a kernel. A kernel that is built for another ABI
# than its handler's reads wild pointers. Exported functions hold kernels of this one, so it never changes.
_CALL_ABI = 2
# CuTeDSL 4.8 has no other layout of buffers and lacks the argument. 4.9 builds for ABI 3 without it.
_ABI_ARGUMENT = (
    {"ffi_abi_version": _CALL_ABI} if "ffi_abi_version" in inspect.signature(JaxArray).parameters else {}
)


def element_type(dtype: Any) -> Any:
    """CuTeDSL's type for a JAX dtype."""
    return jax_to_cutlass_dtype(dtype)


def placeholder(array: Any) -> Buffer:
    """Stands for any row-major buffer of the array's dtype and rank while a kernel compiles."""
    shape = (1,) * array.ndim  # CuTeDSL assumes that run-time extents are multiples of these
    dtype = element_type(array.dtype)
    return Buffer(JaxArray(dtype, shape, DEFAULT_CUTLASS_DEVICE_MEMSPACE, _ALIGNMENT, **_ABI_ARGUMENT))


def handlers() -> dict[str, Any]:
    """The FFI handlers, by stage, that launch a kernel which was compiled with `placeholder`s."""
    register_ffi(_CALL_ABI)  # tells XLA the type of the state that the handlers keep
    library = ctypes.CDLL(runtime_library())
    return {
        stage: jax.ffi.pycapsule(getattr(library, f"CuteDSLRT_NvJaxCutlassCall{stage.title()}_v{_CALL_ABI}"))
        for stage in ("instantiate", "prepare", "execute")
    }


def runtime_library() -> str:
    path = find_cute_dsl_runtime_library()
    if path is None:
        raise RuntimeError("CuTeDSL's runtime library is missing; reinstall nvidia-cutlass-dsl.")
    return path


def inline_asm(
    text: str, constraints: str, results: Sequence[Any], args: Sequence[Any], volatile: bool
) -> list[Any]:
    """LLVM's inline assembly. `results` are CuTeDSL's scalar types, and `args` are values of such types."""
    types = [kind.mlir_type for kind in results]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        packed, [a.ir_value() for a in args], text, constraints, has_side_effects=volatile
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]
    return [kind(value) for kind in results]


def unsigned_quotient(dividend: Any, divisor: Any) -> Int32:
    return Int32(arith.divui(Int32(dividend).ir_value(), Int32(divisor).ir_value()))
