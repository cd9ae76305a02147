"""A norm that makes the casts of FP8 training gives the bits of the norm and then the cast."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.norm.casting import CastingNorm
from jaxnorm.ops.norm.op import Norm
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.norm import ForwardInputs, NormSpec
from tests.fp8.factors import assert_casts, entries_of_many_sizes
from tests.fuse.blocks import gradient, norm, normal

BFLOAT16, FLOAT16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)
RMS = NormSpec(False, (-1,), 1e-6, 0.0, 1.0, 1.0, BFLOAT16, None, False, False, None)
SPECS = {
    "rms": RMS,
    "layer": dataclasses.replace(RMS, center=True, out_dtype=FLOAT16, weight_offset=1.0),
    "added": dataclasses.replace(RMS, residual_dtype=BFLOAT16, round_residual=True, round_before_weight=True),
}


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def either_kernels(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")


def casting(spec, plain=GROUPS, transposed=GROUPS):
    cast = Cast(plain, transposed, spec.out_dtype.name, "cuda")
    return CastingNorm(Norm(spec, "cuda", statistics=True), cast, "cuda")


def exact_inputs(spec, *rows, width):
    """Small integers about a whole mean, so that the statistics do not depend on the order of a sum."""
    random, row = np.random.default_rng(0), (*[1] * len(rows), width)
    half = random.integers(-9, 10, (*rows, width // 2)) * random.integers(1, 5, (*rows, 1))
    x = (np.concatenate([half, -half], -1) + random.integers(-8, 9, (*rows, 1))).astype(spec.out_dtype)
    if spec.center:
        weight, bias = random.standard_normal((2, *row), np.float32)
        return ForwardInputs(x, weight=weight, bias=bias)
    residual = None if spec.residual_dtype is None else np.roll(x, 1, -2)
    return ForwardInputs(x, residual=residual, weight=entries_of_many_sizes(row))


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("rms", (GROUPS, GROUPS)),
        ("layer", (GROUPS, BLOCKS)),
        ("added", (None, GROUPS)),
        ("added", (GROUPS, None)),
    ],
)
def test_the_bits_are_those_of_the_norm_and_then_the_cast(either_kernels, name, forms):
    op, inputs = casting(SPECS[name], *forms), exact_inputs(SPECS[name], 3, 215, width=384)
    (outputs, casts), expected = jax.jit(op.bare)(inputs), jax.jit(op.norm.bare)(inputs)
    jax.tree.map(np.testing.assert_array_equal, outputs, expected._replace(y=None))
    assert_casts(casts, expected.y.reshape(-1, 384), op.cast)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms", "layer"])
def test_both_runs_of_a_checkpoint_get_the_same_bits(name):
    spec = SPECS[name]
    x = entries_of_many_sizes((300, 4096), spec.out_dtype)
    x[1, 2], x[130, -1], x[200] = np.nan, -np.inf, 0
    inputs = exact_inputs(spec, 300, width=4096)._replace(x=x)
    runs = (jax.jit(casting(spec, GROUPS, transposed).bare)(inputs) for transposed in (None, GROUPS))
    first, second = (jax.tree.map(np.float32, (outputs, casts.plain)) for outputs, casts in runs)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_the_kernels_compile(hopper):
    traced = jax.jit(casting(SPECS["layer"]).bare).trace(exact_inputs(SPECS["layer"], 2, width=128))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@jaxnorm_cuda") == 2


def layer(x, weight, matrix):
    return norm(x, weight) @ matrix


def with_add(x, weight, matrix):
    return layer(x + jnp.flip(x, 0), weight, matrix)


def with_result(x, weight, matrix):
    y = norm(x, weight)
    return y, y @ matrix


def with_unrounded_sum(x, weight, matrix):
    y, residual = jaxnorm.fused_add_rms_norm(x, jnp.flip(x, 0), weight)
    return y @ matrix, residual


def with_float32_rows(x, weight, matrix):
    return jaxnorm.rms_norm(x, weight, out_dtype=matrix.dtype) @ matrix


def with_weight_per_sample(x, weight, matrix):
    return jax.vmap(jaxnorm.rms_norm)(x, jnp.stack([weight, -weight])) @ matrix


def arguments(dtype=jnp.bfloat16):
    return normal(0, 2, 64, 512, dtype=dtype), normal(1, 512), normal(2, 512, 512, scale=0.04)


def casts_in_norms(fn, *args):
    calls = jaxnorm.explain(fn, *args)
    assert any(call.operation == "flex_gemm" and "FP8" in call.sizes for call in calls)
    return [(call.operation, call.sizes) for call in calls if "norm" in call.operation and call.sizes]


@pytest.mark.parametrize(("fn", "name"), [(layer, "rms_norm"), (with_add, "fused_add_rms_norm")])
def test_fuse_moves_the_cast_into_the_norm(emulated, monkeypatch, fn, name):
    monkeypatch.setattr(jax, "device_count", lambda backend=None: 1)  # With more, 16-bit arrays are kept.

    def passes():
        fused = jaxnorm.fuse(fn, "cuda", fp8=True)
        return lambda *args: (gradient(fused)(*args), fused(*args))

    both, plain = casts_in_norms(passes(), *arguments())
    assert (both, plain) == ((name, "to FP8, as it is and transposed"), (name, "to FP8, as it is"))
    together = jax.jit(passes())(*arguments())
    monkeypatch.setattr("jaxnorm.fusion.absorb.casts._in_norms", lambda body, planner: ())
    assert not casts_in_norms(passes(), *arguments())
    jax.tree.map(np.testing.assert_array_equal, together, jax.jit(passes())(*arguments()))


@pytest.mark.parametrize("fn", [with_result, with_unrounded_sum, with_float32_rows, with_weight_per_sample])
def test_other_norms_keep_their_pass(emulated, fn):
    args = arguments(jnp.float32 if fn is with_float32_rows else jnp.bfloat16)
    assert not casts_in_norms(jaxnorm.fuse(fn, "cuda", fp8=True), *args)
