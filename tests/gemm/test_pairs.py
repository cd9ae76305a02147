"""Arithmetic on pairs of 16-bit floats gives the bits that rounding after each step does."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.backends.cuda.gemm.pairs import with_pairs
from tests.gemm.cases import BF16, F16, F32
from tests.gemm.test_fast_math import program


def polynomial(xp, x, tile, column, row):
    """Each kind of argument that a pair is made of: a rounding, loads, a constant and an exact step."""
    shifted = (x + column) * row - tile
    return shifted * xp.abs(shifted) + x.dtype.type(0.75), shifted.astype(F32) * 3


def check_bits(dtype, reach):
    """Exponents go up to `reach` either way, so that steps may overflow or give subnormals."""
    random, (m, n) = np.random.default_rng(0), (136, 256)

    def draw(*shape):
        return (random.standard_normal(shape) * 2.0 ** random.integers(-reach, reach, shape)).astype(dtype)

    x, captured = draw(m, n), (draw(m, n), draw(1, n), draw(m, 1))
    got = jaxnorm.flex_gemm(
        x, np.eye(n, dtype=dtype), lambda acc: polynomial(jnp, acc.astype(dtype), *captured), backend="cuda"
    )
    with np.errstate(all="ignore"):
        wanted = polynomial(np, x, *captured)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(np.asarray(ours, F32), theirs.astype(F32))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_emulated_bits(emulated, dtype):
    check_bits(dtype, reach=12)  # XLA on a CPU would flush the subnormals of bfloat16
    assert sum(step.op == "unpair" for step in with_pairs(emulated[0].program).steps) == 5


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: (acc * 3).astype(BF16),
        lambda acc: (acc.astype(BF16).astype(F32) * 0.1).astype(BF16),
        lambda acc: (acc.astype(F16).astype(F32) * 3).astype(BF16),
    ],
)
def test_wider_arguments_are_not_paired(epilogue):
    assert with_pairs(program(epilogue)) == program(epilogue)
