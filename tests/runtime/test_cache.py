"""The kernel cache never gives wrong bytes, and never costs more than time."""

import logging
import os
import shutil
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxnorm
from jaxnorm.backends import cache
from tests.support.meshes import output_of, run_python, start_python

# Loads the cache module alone, which spares each process the import of JAX.
LOAD_CACHE = f"import runpy, sys; cache = runpy.run_path({cache.__file__!r}); cached = cache['cached']\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", {})
    monkeypatch.setattr(cache, "_info", cache.CacheInfo())
    return tmp_path / "cache"


def after_restart(key, payload):
    cache._memory.clear()
    return cache.cached(key, lambda: payload)


def test_memory_then_disk_then_compile(caplog):
    with caplog.at_level(logging.INFO, "jaxnorm"):
        assert [cache.cached("a", lambda: b"1"), cache.cached("a", lambda: b"2")] == [b"1", b"1"]
        assert [after_restart("a", b"3"), after_restart("b", b"4")] == [b"1", b"4"]
    assert jaxnorm.cache_info()[:3] == (2, 1, 1) and jaxnorm.cache_info().compile_seconds > 0
    assert [message.split(" s: ")[1] for message in caplog.messages] == ["a", "b"]


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "another key's"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached("a", lambda: b"first kernel")
    (entry,) = folder.iterdir()
    cache.cached("b", lambda: b"other kernel")
    (other,) = set(folder.iterdir()) - {entry}
    good = entry.read_bytes()
    damaged = {"empty": b"", "truncated": good[:-1], "flipped": good[:-1] + b"L"}
    entry.write_bytes(damaged.get(damage, other.read_bytes()))
    assert after_restart("a", b"rebuilt") == b"rebuilt"
    assert after_restart("a", b"unused") == b"rebuilt"


def test_a_failed_build_stores_nothing():
    with pytest.raises(ZeroDivisionError):
        cache.cached("a", lambda: 1 / 0)
    assert cache.cached("a", lambda: b"1") == b"1"


@pytest.mark.parametrize("obstacle", ["a file", "read-only"])
def test_an_unwritable_folder_costs_only_time(folder, caplog, obstacle):
    if obstacle == "a file":
        folder.touch()
    else:
        folder.mkdir(mode=0o555)
        if os.access(folder, os.W_OK):
            pytest.skip("this user may write anywhere")
    assert [cache.cached("a", lambda: b"1"), cache.cached("a", lambda: b"2")] == [b"1", b"1"]
    assert "could not store" in caplog.text


@pytest.mark.parametrize("killed", [False, True], ids=["a full disk", "a killed process"])
def test_an_interrupted_write_leaves_no_entry(folder, killed):
    """A limit on file size stops the write half way: with an error, or with a signal that kills."""
    process = start_python(
        f"{LOAD_CACHE}import resource, signal\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))\n"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'})\n"
        "assert cached('a', lambda: bytes(10000)) == bytes(10000)"
    )
    process.communicate()
    assert process.returncode == (-signal.SIGXFSZ if killed else 0)
    assert [path.suffix for path in folder.iterdir()] == [".partial"] * killed
    assert after_restart("a", b"rebuilt") == b"rebuilt"


def test_four_processes_fill_one_cold_cache(folder):
    source = (
        f"{LOAD_CACHE}for i in range(200):\n"
        "    payload = bytes([i]) * 50000\n"
        "    assert cached(str(i), lambda: payload) == payload"
    )
    for process in [start_python(source) for _ in range(4)]:
        output_of(process)
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 200
    assert all(after_restart(str(i), b"") == bytes([i]) * 50000 for i in range(200))


def test_eight_threads_build_once():
    def build():
        time.sleep(0.05)  # lets the others arrive
        return b"1"

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.cached("a", build), range(8))) == {b"1"}
    assert jaxnorm.cache_info()[:2] == (1, 7)


def test_ctrl_c_interrupts_the_caller_but_not_the_compiler():
    interrupted = threading.Event()

    def build():
        time.sleep(0.05)  # lets the caller start to wait
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(60)
        return b"finished"

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            cache.cached("a", build)
    finally:
        signal.signal(signal.SIGINT, previous)
        interrupted.set()
    assert cache.cached("a", lambda: b"built again") == b"finished"


def test_another_toolkit_or_host_does_not_get_our_kernel(hopper, monkeypatch):
    from jaxnorm.backends.cuda import runtime

    keys = set()
    monkeypatch.setattr(cache, "cached", lambda key, build: keys.add(key))
    for major, machine in [(12, "x86_64"), (13, "x86_64"), (12, "aarch64"), (12, "x86_64")]:
        monkeypatch.setattr("cutlass.CUDA_VERSION", types.SimpleNamespace(major=major, minor=0))
        monkeypatch.setattr("platform.machine", lambda machine=machine: machine)
        runtime.build("a kernel", "sm_90a", (), ())
    assert len(keys) == 3


def test_eight_threads_trace_real_kernels_at_once(monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    barrier = threading.Barrier(8)

    def lower(index):
        x = np.ones((4, 128 << index % 2), np.float32)
        barrier.wait()
        with jaxnorm.use_backend("reference" if index == 7 else "cuda"):
            return (
                jax.jit(lambda x: jaxnorm.rms_norm(x)).trace(x).lower(lowering_platforms=("cuda",)).as_text()
            )

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lower, range(8)))
    assert ["jaxnorm_cuda" in text for text in texts] == [True] * 7 + [False]
    assert len(set(texts[:7])) == jaxnorm.cache_info().compiles == 2


def test_a_second_process_gets_the_same_module_until_the_source_changes(tmp_path, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_90a")
    x = np.ones((4, 128), np.float32)
    cold = jax.jit(lambda x: jaxnorm.rms_norm(x)).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    (tmp_path / "module").write_text(cold)
    shutil.copytree(os.path.dirname(jaxnorm.__file__), tmp_path / "jaxnorm")
    source = """
        import pathlib, sys
        sys.path.insert(0, sys.argv[1])
        import jax, jaxnorm
        folder, x = pathlib.Path(sys.argv[1]), jax.ShapeDtypeStruct((4, 128), "float32")

        def lower():
            return jax.jit(lambda x: jaxnorm.rms_norm(x)).trace(x).lower(lowering_platforms=("cuda",))

        assert lower().as_text() == (folder / "module").read_text()
        assert jaxnorm.cache_info()[:3] == (0, 0, 1)
        with open(folder / "jaxnorm/backends/cuda/runtime.py", "a") as file:
            file.write("# an upgrade")
        jaxnorm.backends.cache.source_digest.cache_clear()
        lower()
        assert jaxnorm.cache_info()[:3] == (1, 0, 1)
    """
    run_python(source, tmp_path, JAX_PLATFORMS="cpu")
