"""TileLang's compiler: from a kernel to AscendC, and from that to a device binary."""

from typing import Any

import tilelang
from tilelang import tvm
from tilelang.ascend.backend import tilelang_callback_ascend_compile

from jaxnorm.backends.ascend.description import KernelSpec
from jaxnorm.backends.ascend.kernels.program import program

_PASS_CONFIG = {
    tilelang.PassConfigKey.TIR_DISABLE_VECTORIZE: True,  # the kernels are written in vector instructions
    tilelang.PassConfigKey.TL_DISABLE_DATA_RACE_CHECK: True,  # it is for T.Parallel loops, which they lack
}
_PROLOGUE = "  asc_init();\n"


def lower(kernel: KernelSpec) -> dict[str, Any]:
    """The fields of a `toolchain.KernelSource`. This needs no CANN."""
    target = tvm.target.Target("ascend")
    with tvm.transform.PassContext(opt_level=3, config=_PASS_CONFIG), target:
        artifact = tilelang.lower(program(kernel), target=target)
    (function,) = artifact.device_mod.functions.values()
    return {
        "text": _with_saturation_by_instruction(str(artifact.kernel_source)),
        "entry": str(function.attrs["global_symbol"]),
        # TileLang drops unused arguments and reorders the rest.
        "parameters": [str(parameter.name) for parameter in function.params],
        "ub_bytes": int(function.attrs["dyn_shared_memory_buf"]),
    }


def compile_for_device(text: str) -> bytes:
    """Runs `bisheng` and `ld.lld`. TileLang caches the result under the toolchain's version."""
    return bytes(tilelang_callback_ascend_compile(text, tvm.target.Target("ascend")))


def _with_saturation_by_instruction(text: str) -> str:
    """A kernel starts with bit 60 of CTRL set, under which a global mode overrides `sat=False`.

    TileLang's scheduler sees nothing depend on a call that clears it, and may move one past the
    conversions. So the call goes into the finished source.
    """
    before, after = text.split(_PROLOGUE)
    return f"{before}{_PROLOGUE}  asc_set_ctrl(asc_get_ctrl() & ~((int64_t)1 << 60));\n{after}"
