"""The emulator catches faults planted in a kernel's AscendC."""

import re

import jax
import pytest

from tests.ascend.test_conformance import PLAIN
from tests.conformance.harness import Sample


def substitute(pattern, replacement, count=1):
    return lambda text: re.sub(pattern, replacement, text, count=count)


def without_flags(source, target):
    return substitute(rf"asc_sync_\w+\({source}, {target}, .*;", "", count=0)


def twice(pattern):
    return substitute(pattern, r"\g<0>\g<0>")


def after_first_line(statement):
    return substitute(r"asc_init\(\);", rf"\g<0>{statement};")


def in_first_region(statements):
    """They may use `ub`, the start of the unified buffer, and `all`, a full mask."""
    names = "float* ub = nullptr; vector_bool all = asc_create_mask_b32(PAT_ALL);"
    return substitute(r"__simd_vf__.*\{", rf"\g<0>{{ using namespace simd_inst; {names} {statements}; }}")


def copy_in(ub=0, gm="x", size=32):
    return after_first_line(
        f"asc_copy_gm2ub_align((uint8_t*){ub}, (uint8_t*)({gm}), 1, {size}, 0, 0, 0, {{}}, 0, 0)"
    )


FAULTS = {
    "arithmetic before its input arrives": (
        without_flags("PIPE_MTE2", "PIPE_V"),
        "race .* a vector load does not wait for a copy in",
    ),
    "copy out before the result is ready": (
        without_flags("PIPE_V", "PIPE_MTE3"),
        "race .* a copy out does not wait for a vector store",
    ),
    "next tile overwrites one in use": (
        without_flags("PIPE_V", "PIPE_MTE2"),
        "race .* a copy in does not wait for a",
    ),
    "next result overwrites one in flight": (
        without_flags("PIPE_MTE3", "PIPE_V"),
        "race .* a vector store does not wait for a copy out",
    ),
    "missing barrier": (
        substitute(r"simd_inst::mem_bar\(VST_VLD\);", ""),
        "race .* a vector load does not wait for a vector store",
    ),
    "two stores to one place": (
        twice(r"simd_inst::vsts_1st.*;"),
        "race .* a vector store does not wait for a vector store",
    ),
    "store overtakes a load": (
        in_first_region("vlds_norm<float>(ub, 0); vsts_norm(vlds_norm<float>(ub, 64), ub, 0, all)"),
        "race .* a vector store does not wait for a vector load",
    ),
    "store waits for only the second of two loads": (
        in_first_region("vlds_norm<float>(ub, 0); vsts_norm(vlds_norm<float>(ub, 0), ub, 0, all)"),
        "race .* a vector store does not wait for a vector load",
    ),
    "wait that nothing ends": (substitute(r"asc_sync_notify.*;", ""), "wait on sync flag .* never ends"),
    "flag set twice": (twice(r"asc_sync_notify.*;"), "set twice without a wait"),
    "flag left set": (substitute(r"asc_sync_wait.*;\n}\s*$", "}"), "is left set"),
    "ninth flag": (substitute(r"<event_t>\(0\)", "<event_t>(8)"), "sync flag 8 does not exist"),
    "misaligned load": (
        substitute(r"\(chunk \* 64\)", "(chunk * 64 + 1)"),
        "vector load .* not aligned to 32",
    ),
    "misaligned copy": (copy_in(ub=16), "copy in at UB byte 16 is not aligned"),
    "copy past the unified buffer": (copy_in(ub=1 << 18), "UB byte 262144 is out of bounds"),
    "empty copy": (copy_in(size=0), "1 runs of 0 bytes is out of range"),
    "last tile taken for a full one": (
        substitute(r"min\(4, ", "max(4, 0 * ", count=0),
        "global memory access .* out of bounds",
    ),
    "saturation left to the core's mode": (
        substitute(r"asc_set_ctrl.*;", ""),
        "inherits the core's saturation",
    ),
    "read of a result": (copy_in(gm="y"), "read of a result"),
    "write to an operand": (substitute(r"&\(y\[", "&(x["), "write to an operand"),
    "all blocks take the same tiles": (substitute(r"\)block_idx", ")0", count=0), "written twice"),
    "result never stored": (substitute(r"simd_inst::vsts_pack_b32.*;", ""), "copied out unwritten"),
    "result never copied out": (substitute(r"asc_copy_ub2gm_align.*;", ""), "never written"),
}


def run():
    arrays, _ = Sample(PLAIN).arguments()
    return jax.block_until_ready(jax.jit(lambda arrays: PLAIN.call(arrays, "ascend-emulator"))(arrays))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, tamper, name):
    edit, message = FAULTS[name]
    tamper(text=edit)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run()


@pytest.mark.parametrize(
    ("size", "message"), [(lambda n: n - 32, "out of bounds"), (lambda _: 1 << 18, "exceed the core's")]
)
def test_the_unified_buffer_has_the_size_that_the_launch_asks_for(emulator, tamper, size, message):
    tamper(ub_bytes=size)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run()


def test_a_saturating_conversion_does_not_build(emulator, tamper):
    tamper(text=substitute("RS_DISABLE", "RS_ENABLE"))
    with pytest.raises(RuntimeError, match="RS_ENABLE"):
        run()
