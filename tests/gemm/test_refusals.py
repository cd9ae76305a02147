"""What the kernel cannot do runs on the reference or names its cause, and bad input is an error."""

import dataclasses
import re
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnorm
from jaxnorm import epilogues
from jaxnorm.backends.cuda import device
from tests.gemm.cases import BF16, E4M3, F32, assert_close, cols, rows

UNSUPPORTED = {
    r"`cumsum`.*see docs/flex_gemm.md": lambda acc: jnp.cumsum(acc, 1),
    r"`reduce_max`.*spans 768 columns.*reshape\(M, -1, g\)": lambda acc: jax.nn.softmax(acc),
    r"`reduce_sum`.*spans 96 columns.*power of two": lambda acc: epilogues.head_rms_norm(acc, 96),
    r"`reduce_sum`.*spans 256 rows": lambda acc: acc - acc.sum(0),
    r"`reduce_max`.*not consecutive": lambda acc: acc.reshape(-1, 2, 32, 768).max(1),
    r"`slice`.*equal parts": lambda acc: acc[:, 1:],
    r"`slice`.*between rows": lambda acc: acc[::2],
    r"`add`.*unrelated positions": lambda acc: acc.reshape(-1, 2, 2).mT + acc.reshape(-1, 2, 2),
    r"`mul`.*outer product": lambda acc: cols(acc, 2)[..., None] * cols(acc, 2)[..., None, :],
    r"`div`.*lacks it for int32.*inline_ptx": lambda acc: lax.div(acc.astype(jnp.int32), 3),
    r"`reduce_precision`.*only float32": lambda acc: lax.reduce_precision(acc.astype(jnp.float16), 8, 7),
    r"`exp`.*accuracy=": lambda acc: lax.exp(acc, accuracy=lax.AccuracyMode.HIGHEST),
    r"`broadcast_in_dim`.*empty": lambda acc: jnp.broadcast_to(acc, (0, *acc.shape)).sum(0),
    r"`reduce_precision`.*rounds only": lambda acc: lax.reduce_precision(acc.astype(E4M3), 4, 3),
    r"`gather`": lambda acc: jnp.take_along_axis(acc, np.ones((256, 2), int), -1),
    r"`cond`.*control flow": lambda acc: lax.cond(True, jnp.abs, jnp.negative, acc),
    r"`reduce_sum`.*spans 768": lambda acc: acc - cols(acc, 128).sum(-1).sum(-1, keepdims=True),
}


def factors(m=256, n=768, k=16, dtype=BF16):
    random = np.random.default_rng(0)
    return ((random.integers(-4, 5, shape) / 4).astype(dtype) for shape in ((m, k), (k, n)))


def reason(epilogue, *args):
    (call,) = jaxnorm.explain(partial(jaxnorm.flex_gemm, epilogue=epilogue), *args, platform="cpu")
    assert call.backend == "reference"
    return call.reason


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_an_unsupported_operation_is_named_with_its_line(emulated, message):
    a, b = factors()
    epilogue = UNSUPPORTED[message]
    with pytest.raises(jaxnorm.BackendError, match=message) as error:
        jaxnorm.flex_gemm(a, b, epilogue, backend="cuda")
    assert f"test_refusals.py:{epilogue.__code__.co_firstlineno}:" in str(error.value)
    assert re.search(message, reason(epilogue, a, b))
    wanted = jax.jit(lambda a, b: epilogue(jnp.dot(a, b, preferred_element_type=F32)))(a, b)
    assert_close(jaxnorm.flex_gemm(a, b, epilogue), wanted)
    assert not emulated


@pytest.mark.parametrize(
    ("message", "shape", "epilogue"),
    [
        ("not float32", {"dtype": F32}, jnp.abs),
        ("multiples of 8, got 12 and 768", {"k": 12}, jnp.abs),
        ("N / 2 to be multiples of 8", {"n": 24}, epilogues.swiglu),
        ("empty", {"n": 0}, jnp.abs),
        ("no tile holds", {}, lambda acc: rows(cols(acc, 256).max(-1), 128).max(1)),
        ("chain of 201 steps", {}, lambda acc: reduce(jnp.maximum, range(200), acc)),
        ("all 33 rows.*even number", {"m": 33}, lambda acc: acc.sum(0)),
        ("no result", {}, jnp.zeros_like),
        ("side effects", {}, lambda acc: jax.debug.callback(lambda: None) or acc),
    ],
)
def test_other_calls_take_the_reference(emulated, message, shape, epilogue):
    a, b = factors(**shape)
    assert re.search(message, reason(epilogue, a, b))
    with pytest.raises(jaxnorm.BackendError, match=message):
        jaxnorm.flex_gemm(a, b, epilogue, backend="cuda")
    assert_close(jaxnorm.flex_gemm(a, b, epilogue), epilogue(jnp.dot(a, b, preferred_element_type=F32)))


def test_no_rows_need_no_kernel(emulated):
    assert jaxnorm.flex_gemm(*factors(m=0), jnp.abs, backend="cuda").shape == (0, 768)
    assert not emulated


def centred(groups):
    return groups - groups.max(-1, keepdims=True)


@pytest.mark.parametrize(
    ("width", "epilogue"),
    [
        (24, lambda acc: centred(acc.reshape(-1, 16))),
        (24, lambda acc: acc.reshape(-1, 16) * jnp.arange(16.0)),
        (24, lambda acc: jnp.concatenate(jnp.split(acc.reshape(-1, 16), 2, -1)[::-1], -1)),
        (384, lambda acc: jnp.maximum(*jnp.split(centred(cols(acc, 128)).reshape(acc.shape), 2, -1))),
        (288, lambda acc: jnp.maximum(*jnp.split((cols(acc, 32) * jnp.arange(32.0)).reshape(4, -1), 2, -1))),
    ],
)
def test_groups_that_straddle_rows_or_halves_take_the_reference(emulated, width, epilogue):
    a, b = factors(m=4, n=width)
    assert "cut across" in reason(epilogue, a, b)
    assert_close(jaxnorm.flex_gemm(a, b, epilogue), epilogue(jnp.dot(a, b, preferred_element_type=F32)))


def test_auto_takes_xla_only_where_tiles_are_few(emulated):
    def backend(m, n, k):
        types = jax.ShapeDtypeStruct((m, k), BF16), jax.ShapeDtypeStruct((k, n), BF16)
        return jaxnorm.explain(partial(jaxnorm.flex_gemm, epilogue=epilogues.swiglu), *types, platform="cpu")[
            0
        ].backend

    assert backend(16, 1024, 8192) == "reference"
    assert backend(8192, 14336, 4096) == backend(16384, 4096, 1024) == "cuda"


@pytest.mark.parametrize("multiprocessors", [132, 114, 78])
def test_auto_takes_large_gemms_on_any_hopper(emulated, monkeypatch, multiprocessors):
    """XLA's GEMM loses as much speed with fewer multiprocessors as the kernel does."""
    gpu = dataclasses.replace(device.target(), multiprocessors=multiprocessors)
    monkeypatch.setattr(device, "target", lambda: gpu)
    for m, n, k in [(8192, 14336, 4096), (16384, 4096, 1024), (8192, 28672, 4096), (4096, 8192, 2048)]:
        types = jax.ShapeDtypeStruct((m, k), BF16), jax.ShapeDtypeStruct((k, n), BF16)
        (call,) = jaxnorm.explain(
            partial(jaxnorm.flex_gemm, epilogue=epilogues.swiglu), *types, platform="cpu"
        )
        assert call.backend == "cuda"


def geglu_derivative(acc):
    gate = acc.astype(BF16)
    return jax.vjp(jax.nn.gelu, gate)[1](gate)


@pytest.mark.parametrize(
    ("shape", "epilogue", "backend"),
    [
        ((16384, 6912, 1152), geglu_derivative, "cuda"),
        ((8192, 3072, 1024), lambda acc: jnp.tan(jnp.sin(acc)) + jnp.cos(acc) ** acc, "reference"),
        # The last round of tiles is half empty, which costs less than a pass over float32, but not nothing.
        ((1280, 4096, 2048), lambda acc: (acc + np.ones(4096, F32)).astype(BF16), "cuda"),
        ((1280, 4096, 2048), lambda acc: acc.astype(BF16) + np.ones(4096, BF16), "reference"),
    ],
)
def test_auto_weighs_the_epilogue(emulated, shape, epilogue, backend):
    m, n, k = shape
    types = jax.ShapeDtypeStruct((m, k), BF16), jax.ShapeDtypeStruct((k, n), BF16)
    (call,) = jaxnorm.explain(partial(jaxnorm.flex_gemm, epilogue=epilogue), *types, platform="cpu")
    assert call.backend == backend


def test_other_gpus_take_the_reference(emulated, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_100a")
    assert "for Hopper" in reason(jnp.abs, *factors())


A, B, ACC = np.ones((4, 8), BF16), np.ones((8, 16), BF16), np.ones((4, 16), np.float32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"b must have shape \(8, N\).*got \(16, 8\)", lambda: jaxnorm.flex_gemm(A, B.T, abs)),
        (ValueError, r"b must have shape \(N, 8\)", lambda: jaxnorm.flex_gemm(A, B, abs, transpose_b=True)),
        (ValueError, r"got \(1, 8, 16\)", lambda: jaxnorm.flex_gemm(A, B[None], abs)),
        (ValueError, "a must have shape", lambda: jaxnorm.flex_gemm(A[0, 0], B, abs)),
        (TypeError, "bfloat16 and float32", lambda: jaxnorm.flex_gemm(A, B.astype(np.float32), abs)),
        (TypeError, "a must be.*int32", lambda: jaxnorm.flex_gemm(A.astype(np.int32), B, abs)),
        (TypeError, "epilogue must be a function", lambda: jaxnorm.flex_gemm(A, B, "gelu")),
        (ValueError, "backend must be one of", lambda: jaxnorm.flex_gemm(A, B, abs, backend="triton")),
        (ValueError, "head_dim.*divides", lambda: epilogues.head_rms_norm(ACC, 5)),
        (
            ValueError,
            r"weight must have shape \(8,\) or \(2, 8\)",
            lambda: epilogues.head_rms_norm(ACC, 8, ACC),
        ),
        (ValueError, "even number of columns", lambda: epilogues.swiglu(ACC[:, 1:])),
        (ValueError, "group_size=128 must divide", lambda: epilogues.quantize(ACC)),
        (ValueError, r"must write \$0", lambda: jaxnorm.inline_ptx("neg.f32 $0, $2;", ACC, reference=abs)),
        (TypeError, "got bool", lambda: jaxnorm.inline_ptx("neg.f32 $0, $1;", A > 0, reference=abs)),
        (
            ValueError,
            "one array of shape",
            lambda: jaxnorm.inline_ptx("neg.f32 $0, $1;", ACC, reference=jnp.sum),
        ),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_inline_ptx_is_its_reference_elsewhere():
    def square(x):
        return jaxnorm.inline_ptx("mul.f32 $0, $1, $1;", x, reference=jnp.square)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(square)))(jnp.array([2.0, -3.0]))
    assert (values.tolist(), slopes.tolist()) == ([4, 9], [4, -6])
