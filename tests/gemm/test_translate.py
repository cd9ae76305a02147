"""The epilogue compiler: its programs, run by the emulator, compute what the user's function does."""

import functools
import inspect
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnorm
from jaxnorm import epilogues
from jaxnorm.compiler.translate import translate
from jaxnorm.ops.gemm import kernel_call as plan
from tests.gemm import cases
from tests.gemm.cases import BF16, F16, F32, cols, rows


def run_emulated(problem):
    problem.check(jax.jit(problem.function(backend="cuda"))(*problem.arguments))


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_case(emulated, case):
    run_emulated(cases.Problem(case, cases.ragged_shape(case, m=6), depth=16))
    assert len(emulated) == 1


class RandomEpilogue:
    """A chain of random moves on a matrix. All are exact, so that any misplaced element shows."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, acc, draw):
        self.random, self.draw, self.results = random.Random(self.seed), draw, []
        self.room = 128  # how many of the matrix's columns a tile can hold
        moves = [self.pointwise, self.capture, self.reduce_cols, self.reduce_rows, self.narrow, self.swap]
        matrix = acc.reshape(-1, acc.shape[-1])
        if self.random.random() < 0.25:
            matrix = jnp.maximum(*jnp.split(matrix, 2, axis=1))
        for move in self.random.choices(moves, k=4):
            matrix = move(matrix)
        return matrix.T if self.random.random() < 0.2 else matrix, self.results

    def group(self):
        return 2 ** self.random.randrange(1, self.room.bit_length())

    def pointwise(self, x):
        return self.random.choice(
            [jnp.abs, jax.nn.relu, jax.nn.hard_tanh, jax.jit(lambda x: x - jnp.floor(x))]
        )(x)

    def capture(self, x):
        (m, n), size = x.shape, self.random.choice([2, 3, 4])
        view = self.random.choice([x, cols(x, size), rows(x, size), x.reshape(m // size, size, n // 2, 2)])
        shape = tuple(self.random.choice([1, extent]) for extent in view.shape)
        return (view + self.draw(shape, self.random.choice([BF16, F32]))).reshape(m, n)

    def reduce(self, x, groups, axis):
        reduced = self.random.choice([jnp.max, jnp.min, jnp.mean])(groups, axis, keepdims=True)
        self.results += self.random.choice([[], [reduced], [reduced.squeeze(axis)]])
        if self.random.random() < 0.5:
            return (groups - reduced).reshape(x.shape)
        return jnp.where(jnp.repeat(reduced, groups.shape[axis], axis).reshape(x.shape) > 0, x, -x)

    def reduce_cols(self, x):
        return self.reduce(x, cols(x, self.group()), 2)

    def reduce_rows(self, x):
        return self.reduce(x, rows(x, self.random.choice([2, 4, 8, 16, 32])), 1)

    def narrow(self, x):
        first, second = jnp.split(cols(x, self.group()), 2, axis=-1)
        self.room //= 2
        return (first - 2 * second).reshape(x.shape[0], -1)

    def swap(self, x):
        return jnp.concatenate(jnp.split(cols(x, self.group()), 2, axis=-1)[::-1], -1).reshape(x.shape)


@pytest.mark.parametrize("seed", range(24))
def test_random_epilogue(emulated, seed):
    run_emulated(cases.Problem(RandomEpilogue(seed), (2, 48, 768), depth=8, seed=seed))
    assert len(emulated) == 1


@jax.custom_jvp
def exp_neg_sq(x):
    """A user's function, which only shares its name with one that JAX uses for the derivative of `erf`."""
    return x * x


exp_neg_sq.defjvps(lambda dx, square, x: dx * exp_neg_sq(x))


@pytest.mark.parametrize(
    "function", [lax.erf, lax.erfc, jax.scipy.special.ndtr, lambda x: jax.nn.gelu(x, False), exp_neg_sq]
)
def test_derivatives_of_the_error_function(emulated, function):
    def derivative(acc):
        return jax.vjp(function, acc)[1](jnp.ones_like(acc))[0]

    a, b = jnp.linspace(-4, 4, 128, dtype=BF16).reshape(8, 16), jnp.eye(16, dtype=BF16)
    actual = jaxnorm.flex_gemm(a, b, derivative, backend="cuda")
    np.testing.assert_allclose(actual, derivative(a.astype(F32)), rtol=1e-5, atol=1e-7)
    assert len(emulated) == 1


def test_a_broadcast_that_transposes(emulated):
    def transposed(x):
        return lax.broadcast_in_dim(x, x.shape[::-1], (1, 0))

    try:
        jax.eval_shape(transposed, np.ones((2, 3)))
    except TypeError:
        pytest.skip("this JAX wants a broadcast's axes in order")
    run_emulated(cases.Problem(lambda acc, draw: transposed(acc + transposed(draw((16, 6), F32))), (6, 16)))


@pytest.mark.parametrize("dtype", [F16, cases.E5M2])
def test_reduce_precision_keeps_the_subnormals_of_its_own_type(emulated, dtype):
    run_emulated(
        cases.Problem(lambda acc, draw: lax.reduce_precision((acc * 2**-15).astype(dtype), 5, 10), (6, 16))
    )


@pytest.mark.skipif("out_dtype" not in inspect.signature(lax.mul).parameters, reason="needs a newer JAX")
def test_a_product_with_an_out_dtype_casts_its_arguments(emulated):
    def case(acc, draw):
        integers = acc.astype(jnp.int8)
        return lax.mul(acc, acc, out_dtype=jnp.int32), lax.mul(integers, integers, out_dtype=F32)

    run_emulated(cases.Problem(case, (6, 16)))


def lowered_program(emulated, case, shape=(32, 512)):
    problem = cases.Problem(case, shape, depth=8)
    jax.jit(problem.function(backend="cuda")).lower(*problem.arguments)
    return emulated[-1]


def test_captured_arrays_are_loaded_as_they_are(emulated):
    """Not broadcast or widened first, which would cost a pass over memory."""

    def case(acc, draw):
        weight = jnp.broadcast_to(1 + draw((128,), BF16).astype(F32), (32, 4, 128))
        return cols(acc + draw(acc.shape, BF16).astype(F32), 128) * weight

    call = lowered_program(emulated, case)
    assert [operand.dtype for operand in call.program.operands] == ["bfloat16"] * 2
    assert call.operand_shapes == ((1, 32, 1, 512), (1, 1, 1, 128))


def test_barriers_stay_in_what_xla_computes(emulated):
    """Without one, XLA on a GPU drops a cast to FP8 that is cast back."""

    def case(acc, draw):
        acc, weight = lax.optimization_barrier((acc, draw((64,), F32).astype(cases.E4M3)))
        sums = cols(acc * jnp.flip(weight.astype(F32)), 16).sum(-1)
        return lax.optimization_barrier(jnp.flip(sums).astype(cases.E4M3)).astype(F32)

    problem = cases.Problem(case, (6, 64))
    text = jax.jit(problem.function(backend="cuda")).lower(*problem.arguments).as_text()
    assert len(re.findall(r"optimization_barrier.*f8E4M3", text)) == 2
    run_emulated(problem)


def test_a_statistic_meets_a_weight_before_the_values(emulated):
    def case(acc, draw):
        heads = cols(acc, 64)
        return heads * (heads.max(-1, keepdims=True) * draw((64,), F32))

    run_emulated(cases.Problem(case, (5, 192)))


def test_programs_do_not_depend_on_the_shape(emulated):
    small, large = (lowered_program(emulated, cases.residual, shape) for shape in ((3, 384), (40, 1024)))
    assert small.program == large.program


@pytest.mark.parametrize(
    ("shape", "reduction", "stored"),
    [
        ((2, 160, 64), lambda acc: acc.sum((0, 1)), (20, 64)),
        ((16, 7, 64), lambda acc: acc.sum((1, 0)), (7, 64)),
        ((64, 64), lambda acc: acc.sum(0), (4, 64)),
        ((300, 64), lambda acc: acc.max(0), (75, 64)),
        ((4, 1024), lambda acc: cols(acc, 512).sum(-1), (4, 16)),
        ((4, 480), lambda acc: acc.mean(-1), (4, 15)),
        ((32, 512), lambda acc: acc.sum(), (32, 8)),
        ((4, 768), lambda acc: jnp.maximum(*jnp.split(acc, 2, -1)).sum(-1), (4, 6)),
        ((4, 768), lambda acc: lax.reduce_max(acc.astype(BF16), (1,)), (4, 12)),
    ],
)
def test_long_reductions_are_split(emulated, shape, reduction, stored):
    run_emulated(cases.Problem(lambda acc, draw: reduction(acc), shape, depth=8))
    assert emulated[-1].result_shapes == ((1, stored[0], 1, stored[1]),)


@pytest.mark.parametrize("shape", [(1, 64), (2, 1, 3, 72)])
def test_one_column_a_row_with_any_leading_axes(emulated, shape):
    run_emulated(cases.Problem(cases.labels, shape, depth=8))


def test_a_mapped_index_is_one_column_a_row(emulated):
    def case(acc, draw):
        return jax.vmap(lambda row, index: row[index])(acc, (draw((6,), F32) * 30).astype(jnp.int32))

    run_emulated(cases.Problem(case, (6, 128), depth=8))


@pytest.mark.parametrize(("shape", "rows_loaded"), [((512, 8), 1024), ((2, 1, 8), 8), ((1, 8), 1)])
def test_a_bounded_row_period_repeats_captured_arrays(emulated, monkeypatch, shape, rows_loaded):
    monkeypatch.setattr(plan, "translate", lambda graph, *_, **__: translate(graph, max_row_period=128))
    run_emulated(cases.Problem(lambda acc, draw: acc * draw(shape, F32), (2, 512, 8), depth=8))
    assert emulated[-1].program.row_period <= 128
    assert emulated[-1].operand_shapes == ((1, rows_loaded, 1, 8),)


def called_from_deep(frames, function):
    return called_from_deep(frames - 1, function) if frames else function()


@pytest.mark.parametrize(("steps", "launches"), [(120, 1), (245, 0)])
def test_a_long_captured_chain_needs_no_recursion(emulated, any_size_pays, steps, launches):
    def case(acc, draw):
        return acc + functools.reduce(lambda bias, _: lax.neg(bias), range(steps), draw((16,), F32))

    problem = cases.Problem(case, (4, 16), depth=8)
    problem.check(called_from_deep(500, lambda: problem.function()(*problem.arguments)))
    assert len(emulated) == launches


def test_a_clamp_before_an_fp8_cast_is_free(emulated):
    ops = [step.op for step in lowered_program(emulated, cases.fp8).program.steps]
    assert "saturate" in ops and "min" not in ops


@pytest.mark.parametrize("interleaved", [False, True])
def test_shipped_epilogues_follow_their_formulas(interleaved):
    acc = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    x, weight = acc.astype(np.float64), np.linspace(0.5, 2, 16, dtype=np.float32)
    groups = x.reshape(3, 4, 16)
    gate, up = (x[:, ::2], x[:, 1::2]) if interleaved else (x[:, :32], x[:, 32:])
    normalised = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.01) * weight
    softmax = np.exp(groups) / np.exp(groups).sum(-1, keepdims=True)
    cases.assert_close(epilogues.swiglu(acc, interleaved=interleaved), gate / (1 + np.exp(-gate)) * up)
    cases.assert_close(epilogues.head_rms_norm(acc, 16, weight, eps=0.01), normalised.reshape(3, 64))
    cases.assert_close(epilogues.softmax(acc, 16), softmax.reshape(3, 64))
    cases.assert_close(epilogues.sum_of_squares(acc, 16), (groups**2).sum(-1))


def test_quantize_follows_its_formula():
    acc = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    acc[0, :128] = 0
    y = acc.astype(BF16).astype(np.float32).reshape(3, 2, 128)
    amax = np.maximum(np.abs(y).max(-1, keepdims=True), np.float32(448 * 2.0**-126))
    got = jax.jit(lambda acc: epilogues.quantize(acc, jaxnorm.Fp8(keep_unquantized=True)))(acc)
    np.testing.assert_array_equal(got.scales, amax[..., 0] / np.float32(448))
    np.testing.assert_array_equal(
        got.values, (y * (np.float32(448) / amax)).astype(cases.E4M3).reshape(3, 256)
    )
    np.testing.assert_array_equal(got.unquantized, acc.astype(BF16))


def test_xla_computes_what_does_not_depend_on_the_product(emulated):
    """Random bits, constants inside a helper, and a result that is no function of the product at all."""
    key, table = jax.random.key(0), jnp.arange(64.0)
    keep = jax.jit(lambda: jax.random.bernoulli(key, 0.5, (6, 64)) & (table > 9))

    def case(acc, draw):
        return jnp.where(keep(), jnp.tril(acc, 40), 0), draw((3,), F32).sum()

    problem = cases.Problem(case, (6, 64))
    wanted = problem.function(backend="reference")(*problem.arguments)
    jax.tree.map(cases.assert_close, problem.function(backend="cuda")(*problem.arguments), wanted)
    assert len(emulated) == 1
