"""`python -m jaxnorm`: what is installed, what will run, whether it is right, and how fast."""

import argparse
import collections
import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from jaxnorm.backends import cache, choice

_PACKAGES = ("jax", "jaxlib", "flax", "nvidia-cutlass-dsl", "tilelang")
_EPS = 1e-6
_TOLERANCE = 2**-8  # of bfloat16's rounding, relative to the largest value


def main() -> int:
    argparse.ArgumentParser(prog="python -m jaxnorm", description=__doc__).parse_args()
    _section("Versions", _versions())
    _section("Devices", _devices())
    _section("Back ends", _backends())
    try:
        errors = dict(_errors())
    except jaxnorm.BackendError as error:
        _section("Self-check", iter([("FAILED", str(error))]))
        return 1
    verdicts = {name: "ok" if error <= _TOLERANCE else "FAILED" for name, error in errors.items()}
    _section(
        "Self-check against float64, in bfloat16",
        ((name, f"{verdicts[name]}, error {error:.1e}") for name, error in errors.items()),
    )
    _section("Timing, by the wall clock", _timings())
    return int("FAILED" in verdicts.values())


def _section(title: str, rows: Iterator[tuple[str, str]]) -> None:
    print(title)
    for name, text in rows:
        print(f"  {name:<36}{text}", flush=True)


def _versions() -> Iterator[tuple[str, str]]:
    yield "jaxnorm", jaxnorm.__version__
    yield "python", platform.python_version()
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"


def _devices() -> Iterator[tuple[str, str]]:
    kinds = collections.Counter((device.platform, device.device_kind) for device in jax.local_devices())
    for (name, kind), count in kinds.items():
        yield name, f"{count} x {kind}"


def _backends() -> Iterator[tuple[str, str]]:
    yield "reference", "available"
    for name, registration in choice.KERNEL_BACKENDS.items():
        if registration.automatic:
            backend = choice.load(name)
            status = f"unavailable: {reason}" if (reason := backend.unavailable()) else "available"
            yield name, f"{status} ({caveat})" if (caveat := getattr(backend, "caveat", "")) else status
    yield "asked for", choice.requested_backend(None)
    yield "kernel cache", str(cache.cache_dir())


def _errors() -> Iterator[tuple[str, float]]:
    """The worst error of each norm's result and gradients, named with the back end that gave them."""
    rng = np.random.default_rng(0)
    x, dy, weight = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in [(67, 1024)] * 2 + [1024])
    for norm in (jaxnorm.rms_norm, jaxnorm.layer_norm):
        both = _with_gradients(norm)
        expected = _in_float64(x, weight, dy, center=norm is jaxnorm.layer_norm)
        errors = [
            np.abs(np.asarray(actual, np.float64) - wanted).max() / np.abs(wanted).max()
            for actual, wanted in zip(jax.jit(both)(x, weight, dy), expected, strict=True)
        ]
        backends = sorted({call.backend for call in jaxnorm.explain(both, x, weight, dy)})
        yield f"{norm.__name__} on {' and '.join(backends)}", float(np.max(errors))


def _in_float64(x: Any, weight: Any, dy: Any, center: bool) -> tuple[Any, ...]:
    def centred(v: Any) -> Any:
        return v - v.mean(-1, keepdims=True) if center else v

    x, weight, dy = (array.astype(np.float64) for array in (x, weight, dy))
    rstd = ((centred(x) ** 2).mean(-1, keepdims=True) + _EPS) ** -0.5
    h, dh = centred(x) * rstd, dy * weight
    return h * weight, centred(dh - h * (dh * h).mean(-1, keepdims=True)) * rstd, (dy * h).sum(0)


def _timings() -> Iterator[tuple[str, str]]:
    shape = (256, 1024) if jax.default_backend() == "cpu" else (8192, 4096)
    x, dy = (jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed in range(2))
    weight = jnp.ones(shape[-1], jnp.bfloat16)
    yield "rms_norm", f"bfloat16 {shape}"
    passes = {
        "forward": (lambda norm: norm, (x, weight)),
        "forward and backward": (_with_gradients, (x, weight, dy)),
    }
    for name, (wrap, arguments) in passes.items():
        ours, plain = (_seconds(jax.jit(wrap(norm)), arguments) for norm in (jaxnorm.rms_norm, _plain_norm))
        yield name, f"jaxnorm {ours * 1e6:.0f} us, plain jax.numpy {plain * 1e6:.0f} us"


def _plain_norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    v = x.astype(jnp.float32)
    return (v * jax.lax.rsqrt((v * v).mean(-1, keepdims=True) + _EPS) * weight).astype(x.dtype)


def _with_gradients(norm: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: jax.Array, weight: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(norm, x, weight)
        return y, *pullback(dy)

    return both


def _seconds(function: Callable[..., Any], arguments: tuple[Any, ...], calls: int = 20) -> float:
    """The best of a few rounds. The first one compiles."""

    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    return min(one_round() for _ in range(4))


if __name__ == "__main__":
    sys.exit(main())
