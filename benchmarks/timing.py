"""The two clocks. A call is a function of no arguments that starts work on the device."""

import collections
import contextlib
import math
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

REPEATS = 12
_ROUNDS = 11
_LONG_SECONDS, _LONG_REPEATS = 0.01, 5  # a call this long varies little, so it gets fewer repeats and rounds
_ROUND_SECONDS = 0.04
_UNRESTED_SECONDS = 0.0005  # shorter calls are mostly gaps already


class Call(NamedTuple):
    start: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready

    def finish(self) -> None:
        self.wait(self.start())


def wall_times(calls: dict[Hashable, Call]) -> dict[Hashable, float]:
    """Median microseconds a call, back to back. They take turns in shuffled order, as the card throttles."""

    def seconds(call: Call, count: int) -> float:
        call.finish()  # after another's turn its buffers may have moved, and XLA then records its graph again
        begin = time.perf_counter()
        for _ in range(count - 1):
            call.start()
        call.finish()
        return (time.perf_counter() - begin) / count

    estimates = {key: seconds(call, 2) for key, call in calls.items()}
    counts = {key: math.ceil(_ROUND_SECONDS / estimate) + 3 for key, estimate in estimates.items()}
    seeds = range(_LONG_REPEATS if min(estimates.values(), default=0) > _LONG_SECONDS else _ROUNDS)
    orders = [random.Random(seed).sample(list(calls), len(calls)) for seed in seeds]
    rounds = [{key: seconds(calls[key], counts[key]) for key in order} for order in orders]
    return {key: 1e6 * statistics.median(times[key] for times in rounds) for key in calls}


class Kernel(NamedTuple):
    start: float  # microseconds
    end: float
    name: str


def busy_time(kernels: list[Kernel]) -> float:
    """The length of the union. A sum would count twice the wait of a kernel that was launched early."""
    total, reached = 0.0, -math.inf
    for start, end, _ in sorted(kernels):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class DeviceClock:
    """Times calls of any framework in one CUPTI session, through JAX's profiler.

    Each call runs alone, between two marker kernels, which cut the trace into calls afterwards. The card
    rests after a long call: at its power limit it slows by a sixth, so whoever came first would win.
    """

    def __init__(self) -> None:
        self._marker = jax.jit(jax.lax.population_count)  # no benchmark has a kernel of this name
        self._operand = jnp.arange(32)
        self._keys: list[Hashable] = []
        self._runs: dict[Hashable, list[list[Kernel]]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._marker(self._operand).block_until_ready()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.host_tracer_level, options.enable_hlo_proto = 0, 0, False
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                self._mark(None)
                yield
            self.attribute(read_kernels(next(Path(folder).rglob("*.xplane.pb"))))

    def record(self, key: Hashable, call: Call) -> None:
        try:
            for done in range(1, REPEATS + 1):
                self._mark(key)
                begin = time.perf_counter()
                call.finish()
                seconds = time.perf_counter() - begin
                time.sleep(2 * max(0.0, seconds - _UNRESTED_SECONDS))
                if seconds > _LONG_SECONDS and done >= _LONG_REPEATS:
                    break
        finally:
            self._mark(None)

    def attribute(self, kernels: list[Kernel]) -> None:
        markers = [i for i, kernel in enumerate(kernels) if kernel.name == kernels[0].name]
        if len(markers) != len(self._keys):
            raise RuntimeError(f"The profiler saw {len(markers)} of {len(self._keys)} marker kernels.")
        for key, begin, end in zip(self._keys, markers, [*markers[1:], None], strict=True):
            self._runs[key].append(kernels[begin + 1 : end])

    def microseconds(self, key: Hashable, pattern: str = "") -> float:
        """The median time of a call, or of its kernels whose names match."""
        matching = ([kernel for kernel in run if re.search(pattern, kernel.name)] for run in self._runs[key])
        return statistics.median(map(busy_time, matching))

    def kernels(self, key: Hashable) -> list[Kernel]:
        """Those of the last call."""
        return self._runs[key][-1]

    def _mark(self, key: Hashable) -> None:
        self._marker(self._operand).block_until_ready()
        self._keys.append(key)


def read_kernels(path: Path) -> list[Kernel]:
    """Kernels, copies and fills, in the order of their start."""
    return sorted(
        Kernel(event.start_ns / 1e3, event.end_ns / 1e3, event.name)
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
