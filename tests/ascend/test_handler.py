"""The real FFI handler, against the emulator's stand-in for ACL."""

import ctypes.util
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import pytest

from jaxnorm.backends.ascend import toolchain
from jaxnorm.backends.ascend.runtime import AclError, Argument, Handler, Kind
from tests.ascend import counters
from tests.ascend.test_conformance import PLAIN
from tests.conformance.harness import Sample, assert_same_bits


def norm():
    """Lowered afresh, so that it sees what a test has tampered with."""
    return jax.jit(lambda arrays: PLAIN.call(arrays, "ascend-emulator")[0])


@pytest.fixture
def arrays():
    return Sample(PLAIN).arguments()[0]


def test_threads_load_a_binary_once_for_each_device(emulator, monkeypatch, arrays):
    expected = norm()(arrays)
    binary, suffix = emulator.binary, uuid.uuid4().bytes
    monkeypatch.setattr(emulator, "binary", lambda source: binary(source) + suffix)  # one never loaded yet
    placed = [jax.device_put(arrays, device) for device in jax.devices("cpu")[:4]]
    calls = [(norm().lower(a).compile(), a) for a in placed] * 8
    loads, launches = counters.binaries_loaded(), counters.launches()

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda call: call[0](call[1]).block_until_ready(), calls))

    assert (counters.binaries_loaded() - loads, counters.launches() - launches) == (4, 32)
    for result in results:
        assert_same_bits(result, expected)


def test_a_binary_that_acl_rejects(emulator, monkeypatch, arrays):
    monkeypatch.setattr(emulator, "binary", lambda _: b"not an executable")
    message = "rms_norm_forward_kernel: aclrtBinaryLoadFromData failed with ACL error 500000: .*not a device"
    for _ in range(2):  # a failed load is not remembered as a loaded kernel
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            norm()(arrays).block_until_ready()


def test_a_function_that_the_binary_lacks(emulator, monkeypatch, tamper, arrays):
    build = emulator.binary
    tamper(entry=lambda _: "absent")
    monkeypatch.setattr(emulator, "binary", lambda s: build(replace(s, entry="rms_norm_forward_kernel")))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"aclrtBinaryGetFunction failed .* no function absent"
    ):
        norm()(arrays).block_until_ready()


def test_a_launch_that_acl_rejects(emulator, tamper, arrays):
    tamper(parameters=lambda names: names[1:])
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"aclrtLaunchKernelWithHostArgs failed .* signature"
    ):
        norm()(arrays).block_until_ready()


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (Argument(Kind.POINTER, "b").encode([*"aaaaaaab"]), "no buffer 7"),
        (Argument(Kind.EXTENT, "a", range(5)).encode(["a"]), "names no extent"),
        (b"x", "malformed"),
    ],
    ids=["buffer", "axis", "length"],
)
def test_a_bad_argument_list_is_refused(emulator, monkeypatch, arrays, encoded, message):
    monkeypatch.setattr(Argument, "encode", lambda *_: encoded)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        norm()(arrays).block_until_ready()


def test_a_thread_without_a_device(emulator, arrays):
    """A second copy of the stand-in, which the emulated platform never tells about a call."""
    with open(emulator.acl_path(), "rb") as library:
        stranger = Handler(toolchain.as_file(library.read()))
    own = emulator.handler()
    emulator.entry_point(stranger)
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"aclrtGetDevice failed .* has no device"):
            norm()(arrays).block_until_ready()
    finally:
        emulator.entry_point(own)


def test_a_python_without_memfd_create(emulator, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert Handler(emulator.acl_path()).vector_cores() == 3


def test_a_library_that_is_absent_or_too_old(emulator, tmp_path):
    with pytest.raises(AclError, match=r"libascendcl\.so: cannot open"):
        Handler(str(tmp_path / "libascendcl.so"))
    with pytest.raises(AclError, match="has no aclGetRecentErrMsg"):
        Handler(ctypes.util.find_library("m"))
