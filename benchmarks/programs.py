"""From a case to calls that are ready to time: their inputs, and their compilation on every core."""

import concurrent.futures as futures
import contextlib
import functools
import importlib
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks.case import Case, Contender, Integers, Random, types_of
from benchmarks.suites import SUITES
from benchmarks.timing import Call
from jaxnorm.backends.cuda import device

Key = tuple[str, str, int]  # a suite, a case of it, and the index of a contender

_HOST_ELEMENTS = 2**18  # up to here NumPy is quicker than compiling a generator
_ROTATED_BYTES = 200e6  # several times any L2 cache
_CACHED_BYTES = 4e6  # inputs this small would be in the cache in a real model too


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def input_sets(case: Case) -> list[Any]:
    """Enough copies of the inputs that calls which take them in turn find none in the cache."""
    leaves, tree = jax.tree.flatten(case.inputs)
    size = sum(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize for leaf in leaves)
    count = 1 if size < _CACHED_BYTES else math.ceil(_ROTATED_BYTES / size)
    seeds = itertools.count()
    return [tree.unflatten(_draw(leaf, next(seeds)) for leaf in leaves) for _ in range(count)]


def _draw(leaf: Random | Integers, seed: int) -> jax.Array:
    if isinstance(leaf, Integers):
        return jax.device_put(np.random.default_rng(seed).integers(0, leaf.below, leaf.shape, leaf.dtype))
    if math.prod(leaf.shape) <= _HOST_ELEMENTS:
        normal = np.random.default_rng(seed).normal(leaf.mean, leaf.scale, leaf.shape)
        return jax.device_put(normal.astype(leaf.dtype))
    return _generator(leaf.shape, leaf.dtype)(seed, float(leaf.scale), float(leaf.mean))


@functools.cache
def _generator(shape: tuple[int, ...], dtype: Any) -> Any:
    def draw(seed: jax.Array, scale: jax.Array, mean: jax.Array) -> jax.Array:
        return (jax.random.normal(jax.random.key(seed), shape) * scale + mean).astype(dtype)

    return jax.jit(draw).lower(0, 1.0, 0.0).compile()


def lower(case: Case, contender: Contender, cuda: bool) -> list[Any]:
    """Its setup, if it has one, and its function. For CUDA, a call that no kernel serves is an error."""
    types = types_of(case.inputs[: contender.takes])
    stages = []
    with jaxnorm.use_backend("cuda" if cuda else "auto"):
        for function in filter(None, (contender.setup, contender.function)):
            traced = jax.jit(function).trace(*types)
            stages.append(
                traced.lower() if on_gpu() or not cuda else traced.lower(lowering_platforms=("cuda",))
            )
            types = stages[-1].out_info
    return stages


def compile_all(work: dict[Key, tuple[Case, Contender]], patience: float) -> dict[Key, futures.Future]:
    """The executables of each JAX contender, or the error that stopped them.

    Kernels compile in other processes, since CuTeDSL holds the interpreter, and arrive through the disk
    caches. XLA compiles in threads of this one, so that its autotuner has the GPU to itself. After
    `patience` seconds, measuring starts with whatever is ready. Cases compile one after another, so that
    those are whole.
    """
    start, cores = time.perf_counter(), min(os.cpu_count() or 1, 16)

    def left() -> float:
        return max(0.0, start + patience - time.perf_counter())

    def reached(stage: str) -> None:
        print(f" {stage} {time.perf_counter() - start:.1f} s,", end="", file=sys.stderr, flush=True)

    def build(keys: list[Key], share: float) -> dict[Key, futures.Future]:
        if not keys or not on_gpu():
            return {}
        context, arch = multiprocessing.get_context("spawn"), device.target().arch
        pool = futures.ProcessPoolExecutor(math.ceil(cores * share), context, _keep_jax_off_the_gpu, (arch,))
        return {key: pool.submit(_build_kernels, key) for key in keys}

    keys = list(reversed(work))  # the last suites hold the largest programs, which should start first
    in_jax = [key for key in keys if work[key][1].needs is None]
    quacks = build([key for key in keys if work[key][1].needs == "quack"], 3 / 8)
    first_keys: dict[Hashable, Key] = {}
    for key in in_jax:
        first_keys.setdefault(_program(*work[key]), key)
    ours = build([key for key in first_keys.values() if work[key][1].name.startswith("jaxnorm")], 5 / 8)

    threads, shared = futures.ThreadPoolExecutor(cores), {}
    leaves = jax.tree.leaves([case.inputs for case, _ in work.values()])
    for drawn in {(leaf.shape, leaf.dtype) for leaf in leaves if math.prod(leaf.shape) > _HOST_ELEMENTS}:
        threads.submit(_generator, *drawn)
    for program, key in first_keys.items():
        if key in ours:
            futures.wait([ours[key]], left())
        if left():
            shared[program] = _compile(*work[key], threads)
    reached("kernels")
    for module in {contender.needs for _, contender in work.values()} - {None}:
        with contextlib.suppress(Exception):  # slow, so done while others compile; calls record a failure
            importlib.import_module(module)
    reached("imports")
    futures.wait(shared.values(), left())
    reached("XLA")
    futures.wait(quacks.values(), left())
    reached("all")

    threads.shutdown(wait=False, cancel_futures=True)
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
    late = _failed(TimeoutError(f"not compiled within --patience {patience:g}"))
    ready = {
        program: future for program, future in shared.items() if future.done() and not future.cancelled()
    }
    return {key: ready.get(_program(*work[key]), late) for key in in_jax}


def _program(case: Case, contender: Contender) -> Hashable:
    """Equal for contenders that can share their executables."""
    return contender.function, contender.setup, repr(case.inputs[: contender.takes])


def _failed(error: Exception) -> futures.Future:
    future = futures.Future()
    future.set_exception(error)
    return future


def _compile(case: Case, contender: Contender, threads: futures.Executor) -> futures.Future:
    try:
        stages = lower(case, contender, on_gpu())
    except Exception as error:
        return _failed(error)
    return threads.submit(lambda: [stage.compile() for stage in stages])


def _keep_jax_off_the_gpu(arch: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAXNORM_CUDA_ARCH"] = arch


def _build_kernels(key: Key) -> None:
    """An error here goes unheard: the main process meets it again, and records it."""
    suite, name, index = key
    case = next(case for case in SUITES[suite]() if case.name == name)
    contender = case.contenders[index]
    if contender.needs is None:
        lower(case, contender, cuda=True)
        return
    import torch

    def empty(leaf: Random) -> Any:
        return torch.empty(leaf.shape, dtype=getattr(torch, jnp.dtype(leaf.dtype).name), device="cuda")

    _torch_call(contender, [jax.tree.map(empty, case.inputs)]).finish()
    torch.cuda.empty_cache()


def warm_call(contender: Contender, executables: futures.Future | None, sets: list[Any]) -> Call:
    """A call that takes the input sets in turn, and has run on each."""
    sets = [inputs[: contender.takes] for inputs in sets]
    if executables is None:
        import torch

        call = _torch_call(contender, jax.tree.map(torch.from_dlpack, jax.block_until_ready(sets)))
    else:
        *setup, function = executables.result()
        call = Call(_rotating(function, [setup[0](*inputs) for inputs in sets] if setup else sets))
    for _ in range(len(sets) + 1):
        call.finish()
    return call


def _torch_call(contender: Contender, sets: list[Any]) -> Call:
    import torch

    if contender.setup:
        sets = [contender.setup(*inputs) for inputs in sets]
    return Call(
        _rotating(contender.function, sets), lambda _: torch.cuda.is_available() and torch.cuda.synchronize()
    )


def _rotating(function: Callable[..., Any], sets: Iterable[Any]) -> Callable[[], Any]:
    turns, results = itertools.cycle(enumerate(sets)), {}

    def start() -> Any:
        turn, arguments = next(turns)
        results.pop(turn, None)  # so that the call gets the same buffers, and XLA can replay its graph
        results[turn] = function(*arguments)  # kept, so that the outputs' addresses rotate too
        return results[turn]

    return start
