"""A GEMM whose epilogue holds a `Cast` writes the FP8 factors itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.gemm import Factor, Term
from tests.fp8.factors import assert_casts, draw, entries_of_many_sizes
from tests.support.meshes import Run, make_mesh, placed

BF16 = jnp.bfloat16
ACTIVATION, COTANGENT = (Cast(GROUPS, spec, "bfloat16", "auto") for spec in (GROUPS, BLOCKS))


def factor(*quantized):
    values, scales = zip(*((q.values, q.scales) for q in quantized), strict=True)
    return Factor(values, True, quantized[0].spec, scales, (None,) * len(values))


def gemm(terms, epilogue, backend="cuda"):
    """The epilogue may return a pytree."""
    trees = []

    def flat(acc):
        leaves, tree = jax.tree.flatten(epilogue(acc))
        trees.append(tree)
        return leaves

    results = fused_gemm(terms, flat, backend)
    return jax.tree.unflatten(trees[0], results)


def forward(a, w_gate, w_up):
    """Also returns what it casts, since the last bit of a sigmoid differs between machines."""

    def epilogue(acc):
        gate, up = jnp.unstack(acc.astype(BF16), axis=-2)
        hidden = jax.nn.silu(gate) * up
        return gate, hidden, ACTIVATION.bare(hidden)

    return gemm([Term(factor(a), factor(w_gate, w_up))], epilogue)


def backward(a, b, gate, up):
    def epilogue(acc):
        return [COTANGENT.bare(acc.astype(BF16) * other) for other in (up, gate)]

    return gemm([Term(factor(a), factor(b))], epilogue)


def check_forward(rows, cols):
    (a, a64), (w_gate, gate64) = draw((rows, 256), GROUPS), draw((cols, 256), BLOCKS)
    gate, hidden, casts = jax.jit(forward)(a, w_gate, draw((cols, 256), BLOCKS, seed=1)[0])
    np.testing.assert_array_equal(gate, (a64 @ gate64.T).astype(BF16))
    assert_casts(casts, hidden, ACTIVATION)


def check_backward(rows, cols):
    """The kernel keeps these products in float32, which holds them exactly."""
    (a, a64), (b, b64) = draw((rows, 256), GROUPS), draw((cols, 256), BLOCKS)
    gate, up = entries_of_many_sizes((2, rows, cols))
    gate[1, 2], up[-1, -1] = np.nan, np.inf
    for casts, other in zip(jax.jit(backward)(a, b, gate, up), (up, gate), strict=True):
        assert_casts(casts, a64 @ b64.T * np.float64(other), COTANGENT)


def negated(a, b, op=COTANGENT, backend="cuda", shaped=lambda y: y):
    return gemm([Term(Factor((a,)), Factor((b,)))], lambda acc: op.bare(shaped(-acc)), backend)


def small_integers(*shapes):
    return [np.random.default_rng(0).integers(-9, 10, shape).astype(BF16) for shape in shapes]


@pytest.mark.parametrize(("check", "count"), [(check_forward, 1), (check_backward, 2)])
def test_the_casts_are_results_of_the_one_launch(emulated, check, count):
    check(128, 256)
    assert [len(call.program.casts) for call in emulated] == [count]


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_each_device_casts_its_part_of_the_product(emulated, kind):
    a, b = small_integers((4, 64, 8), (256, 8))
    run = Run(negated, *placed(make_mesh(kind, (2, 2)), [a, b], [P("a"), P("b")]))
    assert_casts(run.results, -np.float32(a) @ np.float32(b).T, COTANGENT)
    assert (emulated[-1].rows, emulated[-1].cols) == (128, 128) and not run.traffic


@pytest.mark.parametrize(
    ("rows", "options", "reason"),
    [
        (64, {}, "multiples of 128"),
        (128, {"shaped": jnp.transpose}, "the rows and the columns of the product"),
        (128, {"shaped": lambda y: y.reshape(-1, 2, 64)}, "the rows and the columns of the product"),
        (128, {"op": Cast(GROUPS, None, "float32", "auto")}, "16-bit"),
    ],
)
def test_what_the_kernel_cannot_cast_is_refused(emulated, rows, options, reason):
    with pytest.raises(jaxnorm.BackendError, match=reason):
        jax.jit(lambda a, b: negated(a, b, **options)).lower(*small_integers((rows, 8), (128, 8)))


def test_the_kernel_compiles(hopper):
    traced = jax.jit(negated).trace(*small_integers((128, 8), (128, 8)))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@jaxnorm_cuda") == 1


@pytest.fixture
def on_hopper(few_multiprocessors):
    """Each block then takes several tiles."""
    if device.target().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_tiles_that_reach_past_the_product(on_hopper, monkeypatch, check):
    monkeypatch.setattr(scaled_tuning, "STEP_TIMES", {next(iter(scaled_tuning.STEP_TIMES)): (1, 1)})
    check(384, 640)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [COTANGENT, Cast(BLOCKS, None, "float16", "auto")], ids=["both", "plain"])
def test_after_a_16_bit_product(on_hopper, op):
    a, b = small_integers((384, 64), (384, 64))
    assert_casts(jax.jit(lambda a, b: negated(a, b, op))(a, b), -np.float32(a) @ np.float32(b).T, op)
