"""Compiled kernels, kept in memory and on disk."""

import contextlib
import functools
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger("jaxnorm")


class CacheInfo(NamedTuple):
    compiles: int = 0
    memory_hits: int = 0
    disk_hits: int = 0
    compile_seconds: float = 0.0


_lock = threading.RLock()  # also serialises the compilers, which keep global state
_memory: dict[str, bytes] = {}
_info = CacheInfo()


def cache_info() -> CacheInfo:
    """This process's kernel compiles, memory hits, disk hits and seconds spent compiling."""
    return _info


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build()`. The key must name all that it depends on: see `source_digest`."""
    if key in _memory or threading.current_thread() is not threading.main_thread():
        return _load_or_build(key, build)
    # Python raises KeyboardInterrupt on the main thread, and CuTeDSL can crash if that happens in the middle
    # of a compile. So another thread compiles. After Ctrl-C it finishes, and stores the kernel.
    worker = ThreadPoolExecutor(1, thread_name_prefix="jaxnorm-compile")
    try:
        return worker.submit(_load_or_build, key, build).result()
    finally:
        worker.shutdown(wait=False)


def _load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    global _info
    with _lock:
        if key in _memory:
            _info = _info._replace(memory_hits=_info.memory_hits + 1)
        elif (stored := _read(key)) is not None:
            _memory[key] = stored
            _info = _info._replace(disk_hits=_info.disk_hits + 1)
        else:
            start = time.perf_counter()
            _memory[key] = build()
            seconds = time.perf_counter() - start
            _info = _info._replace(
                compiles=_info.compiles + 1, compile_seconds=_info.compile_seconds + seconds
            )
            logger.info("compiled in %.2f s: %s", seconds, key)
            _write(key, _memory[key])
        return _memory[key]


@functools.cache
def source_digest(*paths: Path) -> str:
    """A digest of these files, and of the Python files under these folders."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def cache_dir() -> Path:
    if chosen := os.environ.get("JAXNORM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxnorm"


def _path(key: str) -> Path:
    return cache_dir() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"


def _seal(key: str, payload: bytes) -> bytes:
    """Leads each entry. It covers the key too, so another kernel's entry fails it like a torn one."""
    return hashlib.sha256(key.encode() + b"\0" + payload).digest()


def _read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    seal, payload = entry[:32], entry[32:]
    return payload if seal == _seal(key, payload) else None


def _write(key: str, payload: bytes) -> None:
    """Only a whole file gets the entry's name. Its mode follows the umask, so a cache can be shared."""
    path = _path(key)
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_seal(key, payload) + payload)
        os.replace(partial, path)
    except OSError as error:
        logger.warning("could not store a kernel in %s, so it will be compiled again: %s", path.parent, error)
        with contextlib.suppress(OSError):
            partial.unlink()
