"""The layers, arguments and checks that the tests of `fuse(..., fp8=True)` share."""

import jax
import jax.numpy as jnp

import jaxnorm
import jaxnorm.flax.nnx
from tests.fuse.blocks import normal

WIDTH, HIDDEN = 128, 256
ROUNDING = 0.12  # E4M3 has an error of 2.7% a factor, and a gradient passes through several GEMMs.


def in_fp8(fn):
    return jaxnorm.fuse(fn, "cuda", fp8=True)


def drawn(*shape, scale=1.0):
    return normal(sum(shape), *shape, scale=scale)


def block_arguments(*layers, tokens=(2, 64)):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {name: normal(len(name), *layers, *own, scale=own[0] ** -0.5) for name, own in shapes.items()}
    weights["up"] *= -1
    return weights | {"weight": 1 + drawn(*layers, WIDTH, scale=0.1)}, drawn(*tokens, WIDTH)


def gemms(fn, *args):
    """For each GEMM that `explain` lists, whether it is in FP8."""
    calls = [call for call in jaxnorm.explain(fn, *args) if call.operation in ("flex_gemm", "dot_general")]
    assert all(call.backend == "cuda" for call in calls if "FP8" in call.sizes)
    return ["FP8" in call.sizes for call in calls]


def linear_passes(x, weight, dy, linear=jnp.matmul):
    y, pullback = jax.vjp(in_fp8(linear), x, weight)
    return y, *pullback(dy)


def preset_product(x, weight):
    return jnp.dot(jnp.float32(x), jnp.float32(weight), precision="BF16_BF16_F32")
