"""Which calls the GEMM kernel serves, and its launch."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning, tuning
from jaxnorm.backends.cuda.gemm.config import Config
from jaxnorm.spec.cast import TILE
from jaxnorm.spec.gemm import GemmCall, GemmInputs
from jaxnorm.spec.program import HALF_TYPES


def why_not(call: GemmCall) -> str | None:
    gpu = device.target()
    if gpu.arch != "sm_90a":
        return f"the GEMM kernel is for Hopper (sm_90a), not {gpu.arch}"
    for (a, b), k in zip(call.terms, call.depths, strict=True):
        if a.dtype != b.dtype:
            return f"the tensor cores cannot multiply {a.dtype} by {b.dtype}"
        if not a.fp8 and a.dtype not in HALF_TYPES:
            return f"the GEMM kernel takes bfloat16 and float16, not {a.dtype}"
        if (k % 8 and call.ragged != "k") or call.cols % 8:
            width = "N" if call.program.halves == 1 else "N / 2"
            return f"TMA needs K and {width} to be multiples of 8, got {k} and {call.cols}"
        if not a.k_major and call.rows % 8:
            return f"TMA needs the rows of a transposed a to be a multiple of 8, got {call.rows}"
        if b.fp8 and len(b.values) < call.program.halves and call.cols % 64:
            return f"FP8 needs N / 2 to be a multiple of 64, so that a tile has one scale; got {call.cols}"
    if call.gathered and len(call.gathered) * len(call.terms) > 1:
        return "the kernel gathers one factor, in a GEMM of one term"
    if call.gathered == ["b"] and call.program.halves > 1:
        return "the kernel cannot gather b where the epilogue splits N in halves"
    if call.program.casts and (call.batch > 1 or call.ragged or call.rows % TILE or call.cols % TILE):
        return f"the kernel casts to FP8 only a single product that is not ragged, in squares of {TILE}"
    if _tuning(call).best_config(call, gpu.multiprocessors) is None:
        return "no tile holds both its groups of 128 rows and its groups of columns"
    return None


def launch(call: GemmCall, inputs: GemmInputs) -> list[Any]:
    from jaxnorm.backends.cuda import runtime
    from jaxnorm.backends.cuda.gemm.hopper.kernel import GemmKernel

    gpu, config = device.target(), chosen_config(call)
    kernel = GemmKernel(config, gpu.multiprocessors, gpu.uses_pdl)
    if call.ragged == "rows":
        inputs = inputs._replace(groups=with_tile_numbers(inputs.groups, call, config))
    matrices = zip(call.result_shapes, call.program.results, strict=True)
    results: list[Any] = [jax.ShapeDtypeStruct(shape, matrix.dtype) for shape, matrix in matrices]
    for i in config.transposed_results:
        results[i] = jax.eval_shape(_transposed, results[i])
    for i, cast in call.program.casts.items():
        types = cast.types(call.rows, call.cols)
        results[i] = jax.tree.map(lambda own: jax.ShapeDtypeStruct((1, *own.shape), own.dtype), types)
    # XLA may split the batch, and then each part needs a counter of its own.
    is_split = call.devices > 1
    counter = jax.ShapeDtypeStruct((call.batch if is_split else 1, 4), "uint32")
    time = _tuning(call).kernel_time(call, config, gpu.multiprocessors)
    outputs = results, counter
    arrays, _ = runtime.launch(kernel, gpu.arch, inputs, outputs, batch_rank=int(is_split), microseconds=time)
    return [_transposed(array) if i in config.transposed_results else array for i, array in enumerate(arrays)]


def _transposed(result: jax.Array) -> jax.Array:
    return result.swapaxes(1, 3)


def with_tile_numbers(bounds: jax.Array, call: GemmCall, config: Config) -> jax.Array:
    """Adds a group of the rows past the last, and to each group's bounds those of its tiles' numbers."""
    rest = jnp.stack([bounds[:, -1:, 1], jnp.full((call.batch, 1), call.rows, bounds.dtype)], -1)
    starts, ends = jnp.unstack(jnp.concatenate([bounds, rest], 1), axis=-1)
    across = math.ceil(call.cols / (config.tile_cols * config.tiling.cluster_n))
    tiles = -((starts - ends) // config.tiling.cluster_rows) * across
    tile_ends = jnp.cumsum(tiles, dtype=tiles.dtype).reshape(tiles.shape)
    return jnp.stack([starts, ends, tile_ends - tiles, tile_ends], -1)


def _tuning(call: GemmCall) -> ModuleType:
    return scaled_tuning if call.is_scaled else tuning


def chosen_config(call: GemmCall) -> Config:
    config = _tuning(call).best_config(call, device.target().multiprocessors)
    assert config is not None, "why_not declines such calls"
    return config
