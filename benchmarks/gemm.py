"""flex_gemm against plain cuBLAS, and against XLA's version of the same function."""

import functools
import tempfile
import time

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks import xla
from benchmarks.case import Case, Contender, Probe, Random
from benchmarks.costs import in_fresh_process
from jaxnorm import epilogues

GEGLU_SHAPE = (16384, 6912, 1152)  # Gemma3-1B's
SHAPES = [(8192, 8192, 4096), (8192, 14336, 4096), (16384, 4096, 1024)]  # (M, N, K)


def _rounded(x):
    return x.astype(jnp.bfloat16)


EPILOGUES = {
    "no epilogue": _rounded,
    "FP8 groups": epilogues.quantize,
    "per-head norm": lambda acc: _rounded(epilogues.head_rms_norm(acc, 128)),
    "SwiGLU on halves": lambda acc: _rounded(epilogues.swiglu(acc)),
    "SwiGLU interleaved": lambda acc: _rounded(epilogues.swiglu(acc, interleaved=True)),
    "sums of squares": lambda acc: (_rounded(acc), epilogues.sum_of_squares(acc)),
}


def _unfused(epilogue, dtype, a, b):
    return epilogue(jnp.dot(a, b, preferred_element_type=dtype).astype(jnp.float32))


def epilogue_case(name, m, n, k):
    epilogue = EPILOGUES[name]
    contenders = [
        Contender("cublas", jnp.dot),
        Contender("jaxnorm", functools.partial(jaxnorm.flex_gemm, epilogue=epilogue)),
    ]
    if name != "no epilogue":
        spelling = xla.quantize if name == "FP8 groups" else epilogue
        contenders.append(Contender("xla", functools.partial(_unfused, spelling, jnp.float32)))
        # Not the same function, as it rounds the product first, but what most models run.
        contenders.append(Contender("xla via bf16", functools.partial(_unfused, spelling, jnp.bfloat16)))
    inputs = (Random((m, k)), Random((k, n), scale=k**-0.5))
    return Case(f"{name}, {m} x {n} x {k}", inputs, contenders, scratch=True)


def _geglu(gate, up):
    return jax.nn.gelu(_rounded(gate)) * up


def _geglu_derivative(acc, gate, up):
    return jax.vjp(_geglu, gate, up)[1](_rounded(acc))


def _geglu_case(name, epilogue, operands):
    m, n, k = GEGLU_SHAPE

    def fused(fast_math, a, b, *captured):
        return jaxnorm.flex_gemm(a, b, lambda acc: epilogue(acc, *captured), fast_math=fast_math)

    contenders = [
        Contender("cublas", jnp.dot, takes=2),
        Contender("jaxnorm", functools.partial(fused, True)),
        Contender("jaxnorm, each step rounded", functools.partial(fused, False)),
        Contender("xla", lambda a, b, *captured: epilogue(jnp.dot(a, b), *captured)),
    ]
    inputs = (Random((m, k)), Random((k, n), scale=k**-0.5), *[Random((m, n))] * operands)
    return Case(f"{name} with fast_math, {m} x {n} x {k}", inputs, contenders)


def print_cold_compile_time():
    m, n, k = SHAPES[0]
    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    function = functools.partial(jaxnorm.flex_gemm, epilogue=epilogues.quantize, backend="cuda")
    begin = time.perf_counter()
    jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
    print(time.perf_counter() - begin)


def _compiling():
    with tempfile.TemporaryDirectory() as cache:
        code = "from benchmarks.gemm import print_cold_compile_time as run; run()"
        seconds = in_fresh_process(code, JAXNORM_CACHE_DIR=cache)
    return [("seconds to import CuTeDSL and compile FP8 groups", seconds)]


def suite():
    return [
        *(epilogue_case(name, *shape) for shape in SHAPES for name in EPILOGUES),
        _geglu_case("GeGLU", _geglu, 1),
        _geglu_case("GeGLU's derivative", _geglu_derivative, 2),
        Probe("compiling", _compiling),
    ]
