"""Weights with more axes than a matrix, and what the kernel stores for the gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.gemm.cases import BF16, F32
from tests.gemm.test_transforms import assert_gradients, assert_same, draw, sharded

SPELLINGS = {
    "btk,khs->bths": {},
    "btk,hsk->bths": {"transpose_b": True},
    "btk,bks->bts": {"batch_dims": 1},
    "btk,bhsk->bths": {"batch_dims": 1, "transpose_b": True},
    "btk,btks->bts": {"batch_dims": 2},
}
SIZES = {"b": 2, "t": 4, "k": 16, "h": 4, "s": 8}


def centred(acc):
    return acc - acc.max(-1, keepdims=True) / 2


def factors(spelling):
    return [draw([SIZES[axis] for axis in axes]) for axes in spelling.partition("-")[0].split(",")]


def gradient(function):
    return jax.jit(jax.grad(lambda *args: (function(*args) ** 2).sum(), (0, 1)))


def plain(spelling, a, b):
    return centred(jnp.einsum(spelling, a.astype(F32), b.astype(F32)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_values_and_gradients(emulated, spelling):
    args, wanted = factors(spelling), partial(plain, spelling)
    fused = partial(jaxnorm.flex_gemm, epilogue=centred, **SPELLINGS[spelling])
    assert_same(fused(*args, backend="reference"), wanted(*args))
    assert_same(jax.jit(partial(fused, backend="cuda"))(*args), wanted(*args))
    assert_gradients(gradient(partial(fused, backend="cuda"))(*args), gradient(wanted)(*args))
    assert len(emulated) == 2


@pytest.mark.parametrize(("rows", "shape"), [(4, (2, 1, 1)), (4, (2, 1, 1, 8)), (1, (2, 1, 8))], ids=str)
def test_a_captured_array_that_only_some_batch_axes_share(emulated, rows, shape):
    a, b, bias = draw((2, 2, rows, 16)), draw((2, 2, 16, 8)), draw(shape)
    got = jaxnorm.flex_gemm(a, b, lambda acc: acc + bias, batch_dims=2, backend="cuda")
    assert_same(got, a.astype(F32) @ b.astype(F32) + bias)


@pytest.mark.parametrize("spelling", ["btk,khs->bths", "btk,bhsk->bths"])
def test_the_factors_are_only_reshaped(hopper, spelling):
    fused = jax.jit(partial(jaxnorm.flex_gemm, epilogue=abs, backend="cuda", **SPELLINGS[spelling]))
    text = fused.trace(*factors(spelling)).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxnorm_cuda" in text
    assert not any(f"stablehlo.{copy}" in text for copy in ("transpose", "broadcast", "concatenate"))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("weight", "epilogue"), [(P(None, "x"), centred), (P(None, "x", "y"), abs)])
def test_sharded_heads(emulated, weight, epilogue, kind):
    a, b = draw((2, 4, 16)), draw((16, 4, 16))
    mesh, placed = sharded((a, b), (P(), weight), kind)
    with jax.set_mesh(mesh):
        got = jax.jit(partial(jaxnorm.flex_gemm, epilogue=epilogue, backend="cuda"))(*placed)
    assert_same(got, epilogue(jnp.einsum("btk,khs->bths", a, b, preferred_element_type=F32)))
    shard = placed[1].addressable_shards[0].data
    assert got.addressable_shards[0].data.shape[2:] == shard.shape[1:]
    assert emulated[-1].cols == shard[0].size


def test_a_head_that_is_reduced_must_lie_on_one_device(emulated):
    args = factors("btk,khs->")
    mesh, placed = sharded(args, (P(), P(None, "x", "y")), AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert_same(
            jax.jit(partial(jaxnorm.flex_gemm, epilogue=centred))(*placed), plain("btk,khs->bths", *args)
        )
        with pytest.raises(jaxnorm.BackendError, match="a group of 8 columns would cross devices"):
            jax.jit(partial(jaxnorm.flex_gemm, epilogue=centred, backend="cuda"))(*placed)


def test_partial_sums_fit_the_shards(emulated):
    def sums(acc):
        return acc.sum(0), acc.sum(1)

    a, b = draw((16, 8)), draw((8, 32))
    mesh, placed = sharded((a, b), (P("x"), P(None, "y")), AxisType.Explicit)
    with jax.set_mesh(mesh):
        got = jax.jit(partial(jaxnorm.flex_gemm, epilogue=sums, backend="cuda"))(*placed)
    assert_same(got, sums(jnp.dot(a, b, preferred_element_type=F32)))


@pytest.mark.parametrize(
    ("message", "b_shape", "batch_dims"),
    [
        (r"shape \(16, N\).*pass batch_dims", (2, 16, 8), 0),
        (r"shape \(2, 16, N\)", (3, 16, 8), 1),
        (r"shape \(2, 16, N\)", (2, 16), 1),
        ("an int from 0 to 2", (2, 16, 8), 3),
        ("an int from 0 to 2", (2, 16, 8), True),
    ],
)
def test_bad_shapes(message, b_shape, batch_dims):
    with pytest.raises(ValueError, match=message):
        jaxnorm.flex_gemm(draw((2, 4, 16)), draw(b_shape), abs, batch_dims=batch_dims)


@jax.custom_jvp
def rounds_but_reads_every_bit(x):
    return x.astype(BF16)


rounds_but_reads_every_bit.defjvps(lambda tangent, _, x: (tangent * jnp.round(x * 512 % 2)).astype(BF16))


@pytest.mark.parametrize(
    ("epilogue", "stored"),
    [
        (lambda acc: [acc.astype(BF16) ** 2], ["bfloat16"] * 2),
        (lambda acc: [acc.astype(BF16), acc.astype(BF16) ** 2], ["bfloat16"] * 2),
        (lambda acc: [rounds_but_reads_every_bit(acc)], ["float32", "bfloat16"]),
    ],
)
def test_the_product_is_saved_as_the_epilogue_rounds_it(emulated, epilogue, stored):
    a, b = (draw((8, 16)) + 2**-7).astype(BF16), draw((16, 8))

    def step(backend):
        def function(a):
            return jaxnorm.flex_gemm(a, b, epilogue, backend=backend)

        results, pullback = jax.vjp(function, a)
        return *results, *pullback([np.ones((8, 8), BF16)] * len(results))

    assert_gradients(jax.jit(partial(step, "cuda"))(), jax.jit(partial(step, "reference"))())
    assert [result.dtype for result in emulated[0].program.results] == stored
