"""flex_gemm under JAX's transforms, on the kernel's path with the kernel emulated."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import epilogues
from tests.gemm.cases import BF16, F32, assert_close

M, N, K = 64, 32, 16


def draw(shape, dtype=BF16, seed=0):
    """Small multiples of 1/4, so that products and most gradients are exact."""
    return (np.random.default_rng([seed, *shape]).integers(-4, 5, shape) / 4).astype(dtype)


def layer(a, b, bias, scale, backend="cuda"):
    def epilogue(acc):
        h = jax.nn.relu(acc * scale[..., None] + bias)
        return h, epilogues.sum_of_squares(h, 8)

    if backend is None:
        return epilogue(jnp.dot(a, b, preferred_element_type=F32))
    return jaxnorm.flex_gemm(a, b, epilogue, backend=backend)


plain_layer = partial(layer, backend=None)


def arguments(*lead):
    return draw((*lead, K)), draw((K, N)), draw((N,), F32), draw(lead, F32)


def gradient(function):
    def loss(*args):
        h, squares = function(*args)
        return h.sum() + squares.sum() / 16

    return jax.grad(loss, argnums=(0, 1, 2, 3))


def assert_same(got, wanted):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert_close(one, other)


def assert_gradients(got, wanted):
    """The product's cotangent is rounded to bf16 once, and each gradient once more."""
    for one, other in zip(got, wanted, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert np.linalg.norm(one - other) <= 2**-7 * np.linalg.norm(other)


@pytest.mark.parametrize("lead", [(), (M,), (2, 3, 8)])
def test_leading_axes_and_gradients(emulated, lead):
    args = arguments(*lead)
    assert_same(jax.jit(lambda *args: layer(*args))(*args), plain_layer(*args))
    assert_gradients(jax.jit(gradient(layer))(*args), jax.jit(gradient(plain_layer))(*args))
    assert len(emulated) == 2


def test_transposed_b_and_its_gradient(emulated):
    a, b = draw((M, K)), draw((N, K))
    fused = jax.value_and_grad(lambda b: jaxnorm.flex_gemm(a, b, abs, transpose_b=True, backend="cuda").sum())
    plain = jax.value_and_grad(lambda b: abs(jnp.dot(a, b.T, preferred_element_type=F32)).sum())
    assert_same(jax.jit(fused)(b), jax.jit(plain)(b))
    assert emulated[0].terms[0].b.k_major


def test_eager_calls_with_new_values_are_lowered_once(emulated):
    a, b, bias, scale = arguments(5)
    for shift in range(3):
        args = a, b, jnp.asarray(bias + shift), jnp.asarray(scale)
        assert_same(layer(*args), plain_layer(*args))
    assert len(emulated) == 1


def test_eager_calls_tell_constants_apart():
    a, b = draw((M, K)), draw((K, N))
    for factor in (2.0, 3.0):
        got = jaxnorm.flex_gemm(a, b, partial(jnp.multiply, factor))
        assert_same(got, factor * jnp.dot(a, b, preferred_element_type=F32))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_one_epilogue_object_sees_what_it_closes_over_now(transform):
    def firsts(biases):
        def epilogue(acc):
            return acc + bias

        results = []
        for bias in biases:  # noqa: B007
            results.append(jaxnorm.flex_gemm(np.ones((2, 8), BF16), np.ones((8, 8), BF16), epilogue)[0, 0])
        return jnp.stack(results)

    biases = [jnp.float32(value) for value in range(3)]
    assert transform(firsts)(biases).tolist() == [8, 9, 10]
    assert transform(jax.grad(lambda biases: firsts(biases) @ jnp.arange(1.0, 4)))(biases) == [1, 2, 3]


def test_the_reference_of_inline_ptx_is_fixed_at_the_call(caplog):
    def scaled(a, factors):
        def epilogue(acc):
            return jaxnorm.inline_ptx("mov.b32 $0, $1;", acc, reference=lambda v: v * factor)

        results = []
        for factor in factors:  # noqa: B007
            results.append(jaxnorm.flex_gemm(a, jnp.ones((8, 8)), epilogue)[0, 0])
        return jnp.stack(results)

    a = jnp.ones((2, 8))
    assert jax.jit(scaled, static_argnums=1)(a, (1, 2, 3)).tolist() == [8, 16, 24]
    assert jax.jacrev(scaled)(a, (1, 2, 3))[:, 0, 0].tolist() == [1, 2, 3]
    scaled(a, (1, 2, 3))
    with jax.log_compiles():
        assert scaled(a, (1, 2, 3)).tolist() == [8, 16, 24]
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        scaled(a, (4,))
    assert "Compiling" in caplog.text


def test_the_reference_of_inline_ptx_sees_whole_arrays():
    def function(x):
        return jaxnorm.inline_ptx("mov.b32 $0, $1;", x, reference=lambda v: v * np.float32([1, 2]) / v.size)

    assert jax.jit(jax.vmap(function))(jnp.ones((3, 2, 2))).tolist() == [[[0.25, 0.5]] * 2] * 3


def test_the_gradient_of_a_vmap_takes_no_more_memory_than_that_of_the_batch():
    def scratch(function):
        types = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((2048, 512), (512, 512)))
        gradient = jax.jit(jax.grad(lambda a, b: function(a, b).sum(), (0, 1)))
        return gradient.lower(*types).compile().memory_analysis().temp_size_in_bytes

    function = partial(jaxnorm.flex_gemm, epilogue=jnp.tanh)
    assert scratch(jax.vmap(function, (0, None))) <= scratch(function) < 2**25


@pytest.mark.parametrize(
    "in_axes", [(0, None, None, 0), (1, 2, 0, None), (None, 0, None, None), (None, None, 0, None)]
)
def test_vmap_of_values_and_gradients(emulated, in_axes):
    def stacked(array, axis):
        return (
            array if axis is None else np.stack([draw(array.shape, array.dtype, i) for i in range(3)], axis)
        )

    args = list(map(stacked, arguments(6), in_axes))
    assert_same(jax.jit(jax.vmap(layer, in_axes))(*args), jax.jit(jax.vmap(plain_layer, in_axes))(*args))
    assert_gradients(*(jax.jit(jax.vmap(gradient(f), in_axes))(*args) for f in (layer, plain_layer)))
    assert [call.batch for call in emulated] == [1 if in_axes[1] is None else 3] * 2


def test_the_ambient_matmul_precision_reaches_all_three_products():
    def loss(a, b):
        with jax.default_matmul_precision("highest"):
            return jaxnorm.flex_gemm(a, b, jnp.tanh).sum()

    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(draw((M, K), F32), draw((K, N), F32)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 3


def test_second_derivatives(emulated):
    a, b, bias, scale = arguments(4)
    hessians = (
        jax.jit(jax.hessian(lambda bias, f=f: f(a, b, bias, scale)[1].sum())) for f in (layer, plain_layer)
    )
    assert_same(*(hessian(bias) for hessian in hessians))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_checkpoint_policy_saves_the_product(backend):
    def products(policy):
        function = jax.checkpoint(partial(layer, backend=backend), policy=policy)
        loss = jax.value_and_grad(lambda *args: jnp.sin(function(*args)[1]).sum(), argnums=2)
        return jax.jit(loss).lower(*arguments(M)).as_text().count("dot_general")

    assert products(None) == 2
    assert products(jax.checkpoint_policies.save_only_these_names("flex_gemm")) == 1


def test_the_product_is_stored_only_for_gradients_that_read_it(emulated):
    a, b, bias, _ = arguments(M)
    for function in (lambda x: x, jnp.tanh):

        def loss(a, function=function):
            return jaxnorm.flex_gemm(
                a, b, lambda acc: function(acc + bias).astype(BF16), backend="cuda"
            ).sum()

        jax.jit(jax.value_and_grad(loss)).lower(a)
    stored = [[result.dtype for result in call.program.results] for call in emulated]
    assert stored == [["bfloat16"], ["float32", "bfloat16"]]


def test_quantised_results_pass_gradients_or_refuse_them():
    a, b = draw((M, K)), draw((K, N))

    def loss(a, keep):
        spec = jaxnorm.Fp8(32, keep_unquantized=keep)
        return jaxnorm.flex_gemm(a, b, partial(epilogues.quantize, spec=spec)).dequantize().sum()

    assert_close(jax.jit(jax.grad(partial(loss, keep=True)))(a), np.tile(b.astype(np.float64).sum(1), (M, 1)))
    with pytest.raises(ValueError, match="keep_unquantized"):
        jax.jit(jax.grad(partial(loss, keep=False)))(a)


def moves_shards(compiled):
    return any(word in compiled.as_text() for word in ("all-gather", "all-to-all", "collective-permute"))


def sharded(args, specs, kind):
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(kind, kind), devices=jax.devices("cpu"))
    return mesh, [
        jax.device_put(arg, NamedSharding(mesh, spec)) for arg, spec in zip(args, specs, strict=True)
    ]


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        (AxisType.Auto, (("x", "y"), None)),
        (AxisType.Auto, ("x", None)),
        (AxisType.Explicit, (("x", "y"), None)),
        (AxisType.Explicit, (None, "x")),
        (AxisType.Explicit, ("y", "x")),
    ],
)
def test_sharded_rows_are_not_gathered(emulated, kind, rows):
    args = arguments(8, 12)
    mesh, placed = sharded(args, (P(*rows), P(), P(), P(*rows)), kind)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *args: layer(*args)).lower(*placed).compile()
        got = compiled(*placed), jax.jit(gradient(layer))(*placed)
    assert not moves_shards(compiled)
    assert emulated[0].rows == math.prod(placed[0].sharding.shard_shape(args[0].shape)[:-1])
    assert_same(got[0], plain_layer(*args))
    assert_gradients(got[1], jax.jit(gradient(plain_layer))(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "specs", [(P(None, "x"), P("x")), (P("x"), P(None, "y")), (P("x"), P("x")), (P("x"), P(None, "x"))]
)
def test_sharded_depth_or_columns_give_right_values(emulated, any_size_pays, kind, specs):
    args, function = arguments(M), partial(layer, backend="auto")
    mesh, placed = sharded(args, (*specs, P(), P()), kind)
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*placed), jax.jit(gradient(function))(*placed)
    assert_same(got[0], plain_layer(*args))
    assert_gradients(got[1], jax.jit(gradient(plain_layer))(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_auto_gathers_no_sharded_sequence(emulated, any_size_pays, kind):
    mesh = jax.make_mesh((8,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))
    args, function = arguments(4, 16), partial(layer, backend="auto")
    shardings = [NamedSharding(mesh, spec) for spec in (P(None, "x"), P(), P(), P(None, "x"))]
    placed = jax.device_put(list(args), shardings)
    with jax.set_mesh(mesh):
        (call,) = jaxnorm.explain(function, *placed)
        compiled = jax.jit(function).lower(*placed).compile()
        assert_same(compiled(*placed), plain_layer(*args))
    assert not moves_shards(compiled)
    assert call.backend == "cuda"
    assert [launch.rows for launch in emulated] == [4 * 16 // 8]


def test_auto_sees_a_mesh_that_only_a_result_names(emulated, any_size_pays):
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))
    function = partial(layer, backend="auto")
    jax.jit(function, out_shardings=NamedSharding(mesh, P(None, "x"))).lower(*arguments(4, 16)).compile()
    assert [call.rows for call in emulated] == [4 * 16 // 8]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_groups_of_rows_do_not_cross_devices(emulated, any_size_pays, kind):
    def function(a, b, backend="auto"):
        def epilogue(acc):
            groups = acc.reshape(4, -1, 16, N, out_sharding=P("x") if kind == AxisType.Explicit else None)
            return groups.sum(2)

        return jaxnorm.flex_gemm(a, b, epilogue, backend=backend)

    args = arguments(4, 16)[:2]
    mesh, placed = sharded(args, (P("x", "y"), P()), kind)
    with jax.set_mesh(mesh):
        (call,) = jaxnorm.explain(function, *placed)
        got = jax.jit(function)(*placed)
    assert (call.backend, call.reason, emulated) == (
        "reference",
        "a group of 16 rows would cross devices",
        [],
    )
    assert_same(got, jnp.dot(*args, preferred_element_type=F32).sum(1, keepdims=True))


def test_shard_map(emulated):
    args, specs = arguments(M), (P("x"), P(), P(), P("x"))
    mesh, placed = sharded(args, specs, AxisType.Explicit)
    function = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("x"))
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*placed), jax.jit(gradient(function))(*placed)
    assert [(call.batch, call.rows) for call in emulated] == [(1, M // 4)] * 2
    assert_same(got[0], plain_layer(*args))
    assert_gradients(got[1], jax.jit(gradient(plain_layer))(*args))


def test_a_collective_in_the_epilogue():
    args, specs = arguments(M)[:2], (P(None, "x"), P("x"))
    mesh, placed = sharded(args, specs, AxisType.Auto)
    function = partial(jaxnorm.flex_gemm, epilogue=lambda acc: abs(lax.psum(acc, "x")))
    got = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P()))(*placed)
    assert_same(got, abs(jnp.dot(*args, preferred_element_type=F32)))
