"""Stands in for overlapped collectives on one GPU. It needs CuPy.

NCCL's blocks each take a whole multiprocessor, on a stream of high priority. So do the blocks here.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_SHARED_BYTES = 226 * 1024  # This leaves no room for another block on Hopper.
_THREADS = 512
_SOURCE = """
__device__ long long nanoseconds() {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void occupy(long long duration) {
    for (long long end = nanoseconds() + duration; nanoseconds() < end;) __nanosleep(200);
}
"""


class Load(NamedTuple):
    """Holds so many multiprocessors for `busy` seconds of each `period`. By default it holds them always."""

    multiprocessors: int = 0
    busy: float = 0.02
    period: float = 0.02

    def __str__(self) -> str:
        is_steady = self.busy >= self.period
        share = "" if is_steady else f" for {1e3 * self.busy:g} in {1e3 * self.period:g} ms"
        return f"{self.multiprocessors} held{share}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Compile and warm up first: whatever waits for the whole device also waits for the load."""
        if not self.multiprocessors:
            yield
            return
        hold, is_over = _holder(), threading.Event()

        def keep_holding() -> None:
            while not is_over.is_set():
                begin = time.perf_counter()
                hold(self.multiprocessors, self.busy)
                if (rest := begin + self.period - time.perf_counter()) > 0:
                    time.sleep(rest)

        hold(1, 0)  # The first launch compiles.
        with ThreadPoolExecutor(1) as thread:
            holding = thread.submit(keep_holding)
            try:
                time.sleep(0.002)
                yield
            finally:
                is_over.set()
        holding.result()  # A load that failed must not pass for one that cost nothing.


@functools.cache
def _holder() -> Callable[[int, float], None]:
    import cupy

    kernel = cupy.RawKernel(_SOURCE, "occupy")
    kernel.max_dynamic_shared_size_bytes = _SHARED_BYTES
    stream = cupy.cuda.Stream(non_blocking=True, priority=-5)

    def hold(blocks: int, seconds: float) -> None:
        duration = cupy.int64(1e9 * seconds)
        kernel((blocks,), (_THREADS,), (duration,), stream=stream, shared_mem=_SHARED_BYTES)
        stream.synchronize()

    return hold
