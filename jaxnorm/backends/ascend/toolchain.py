"""Finds and runs the compilers: TileLang, CANN's `bisheng`, and the host's C++ compiler."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib.version

import jaxnorm.spec
from jaxnorm.backends import cache
from jaxnorm.backends.ascend.description import KernelSpec

_HERE = Path(__file__).parent
# A wheel has the C++ sources inside the package; a checkout has them at its top.
FFI = _HERE / "ffi" if (_HERE / "ffi").is_dir() else _HERE.parents[2] / "ffi"
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class KernelSource:
    """A kernel as AscendC."""

    text: str
    entry: str  # the name of its function
    parameters: Sequence[str]
    ub_bytes: int


def missing_host_tools() -> list[str]:
    missing = []
    remedy = "install jaxnorm with its `ascend` extra"
    if (folder := tilelang_folder()) is None:
        missing.append(f"TileLang is not installed ({remedy})")
    elif not (folder / "ascend/language/simd.py").is_file():
        missing.append(f"the TileLang in {folder} has no Ascend 950 dialect ({remedy})")
    if shutil.which(_cxx()[0]) is None:
        missing.append(f"the C++ compiler `{_cxx()[0]}` is not found (install g++, or set CXX)")
    return missing


def missing_cann() -> list[str]:
    remedy = "install the CANN toolkit and source its set_env.sh"
    found = {"compiler `bisheng`": _bisheng(), "runtime `libascendcl.so`": acl_path()}
    absent = [name for name, path in found.items() if path is None]
    return [f"CANN's {' and '.join(absent)} cannot be found ({remedy})"] if absent else []


def acl_path() -> Path | None:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    folders += [f"{home}/lib64" for home in _cann_homes()]
    paths = (Path(folder, "libascendcl.so") for folder in folders if folder)
    return next(filter(Path.is_file, paths), None)


def lowered(kernel: KernelSpec) -> KernelSource:
    def lower() -> bytes:
        from jaxnorm.backends.ascend.kernels.lower import lower

        return json.dumps(lower(kernel)).encode()

    sources = (_HERE / "kernels", _HERE / "description.py", _HERE / "planner.py")
    version = cache.source_digest(*sources, Path(jaxnorm.spec.__file__).parent)
    return KernelSource(
        **json.loads(cache.cached(f"{kernel!r} {tilelang_version()} source {version}", lower))
    )


def device_binary(source: KernelSource) -> bytes:
    def compile_source() -> bytes:
        from jaxnorm.backends.ascend.kernels.lower import compile_for_device

        return compile_for_device(source.text)

    compiler = Path(_bisheng() or "bisheng").resolve()
    toolchain = f"{compiler} {compiler.stat().st_mtime_ns} {os.environ.get('ASCEND_NPU_ARCH', '')}"
    return cache.cached(
        f"{source.entry} {digest(source.text)} {tilelang_version()} {toolchain}", compile_source
    )


def host_library(sources: Sequence[str], *flags: str, stdin: str = "") -> bytes:
    """A shared library from files in one folder of `ffi/`. They may `#include "/dev/stdin"`."""
    command = [*_cxx(), "-O2", "-fPIC", "-shared", "-w", *flags, *(str(FFI / name) for name in sources)]

    def compile_library() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "library.so")
            arguments = [*command, "-isystem", jax.ffi.include_dir(), "-ldl", "-pthread", "-o", str(library)]
            done = subprocess.run(arguments, input=stdin, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"{shlex.join(arguments)} failed:\n{done.stderr}")
            return library.read_bytes()

    files = sorted(filter(Path.is_file, (FFI / sources[0]).parent.rglob("*")))
    # A handler runs only on a jaxlib at least as new as its headers. Hosts may share a cache.
    host = f"jaxlib {jaxlib.version.__version__} {platform.machine()} {platform.libc_ver()}"
    key = f"{shlex.join(command)} {digest(stdin)} {host} source {cache.source_digest(*files)}"
    return cache.cached(key, compile_library)


def as_file(library: bytes) -> str:
    """A path for `dlopen`, each time a new one. It is in memory, so a `noexec` cache does no harm."""
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python has no os.memfd_create
    if (descriptor := libc.memfd_create(b"jaxnorm", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb", closefd=False) as file:  # or a later library would get the same path
        file.write(library)
    return f"/proc/self/fd/{descriptor}"


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:32]


def tilelang_folder() -> Path | None:
    """Found without importing TileLang, which takes seconds."""
    package = importlib.util.find_spec("tilelang")
    return Path(package.origin).parent if package and package.origin else None


def tilelang_version() -> str:
    return f"TileLang {importlib.metadata.version('tilelang')}"


def _cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["g++"]


def _bisheng() -> str | None:
    """Where TileLang looks for it."""
    home = os.environ.get("BISHENG_HOME")
    return (home and shutil.which("bisheng", path=f"{home}/bin")) or shutil.which("bisheng")


def _cann_homes() -> list[str]:
    return [home for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME") if (home := os.environ.get(name))]
