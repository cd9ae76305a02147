"""What is really inside a compiled kernel: its call ABI, and its host code. This needs no GPU."""

import ctypes
import dataclasses
import platform
import re
import subprocess

import jax
import numpy as np
import pytest

import jaxnorm

cutlass = pytest.importorskip("cutlass")

from jaxnorm.backends.cuda import runtime  # noqa: E402


@dataclasses.dataclass(frozen=True)
class WriteLength:
    """A launcher that starts nothing on a GPU, and so can run here."""

    @cutlass.cute.jit
    def __call__(self, stream, operands, result):
        result[0] = cutlass.Int64(result.shape[0])


def built_abi(folder):
    """Runs a compiled launcher on a buffer that both ABIs can read, and sees which of its fields it used."""
    (folder / "kernel.o").write_bytes(runtime.build(WriteLength(), "sm_90a", (), np.zeros(1, np.int64)))
    subprocess.run(["g++", "-shared", "kernel.o", "-o", "kernel.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "kernel.so"))
    name = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "cutlass_call_function_name")))
    launcher = library[name.decode()]

    data = {abi: ctypes.c_int64(0) for abi in (2, 3)}
    dims = {abi: ctypes.c_int64(100 * abi) for abi in (2, 3)}
    # ABI 2 passes {data, dims}. ABI 3 passes XLA_FFI_Buffer: {size, extension, dtype, data, rank, dims}.
    fields = [data[2], dims[2], None, data[3], None, dims[3]]
    buffer = (ctypes.c_void_p * 6)(*(field is not None and ctypes.addressof(field) for field in fields))
    stream_buffer_error = [ctypes.c_void_p(), ctypes.pointer(buffer), ctypes.c_int()]
    launcher((ctypes.c_void_p * 3)(*map(ctypes.addressof, stream_buffer_error)))
    (abi,) = (abi for abi in data if data[abi].value == dims[abi].value)
    return abi


def registered_abis(monkeypatch):
    """The versions in the names of the functions that XLA is given for our target."""
    targets = {}
    monkeypatch.setattr(jax.ffi, "pycapsule", lambda function: function)
    monkeypatch.setattr(
        jax.ffi, "register_ffi_target", lambda name, stages, **_: targets.update({name: stages})
    )
    monkeypatch.setattr(jax.ffi, "register_ffi_target_as_batch_partitionable", lambda name: None)
    runtime.register.__wrapped__()
    return {int(re.search(r"_v(\d+)$", stage.__name__)[1]) for stage in targets["jaxnorm_cuda"].values()}


def test_kernels_and_their_handler_have_the_abi_of_released_exports(tmp_path, monkeypatch):
    runtime.register()  # for real, before anything is replaced
    assert {built_abi(tmp_path)} == registered_abis(monkeypatch) == {2}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it looks for x86 instructions")
def test_a_kernels_host_code_runs_on_any_cpu_of_this_architecture(hopper, tmp_path, monkeypatch):
    modules, build = [], runtime.build
    monkeypatch.setattr(runtime, "build", lambda *arguments: modules.append(build(*arguments)) or modules[-1])
    traced = jax.jit(lambda x: jaxnorm.rms_norm(x, backend="cuda")).trace(np.ones((4, 384), np.float32))
    traced.lower(lowering_platforms=("cuda",))
    (tmp_path / "kernel.o").write_bytes(modules[0])
    code = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)
    assert "%xmm" in code and not re.search(r"\tv[a-z]+.*%[xyz]mm", code)  # SSE, but nothing from AVX on
