"""Ragged dots under `fuse`: which kernels they become, and that no result changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.core.calls import equations, without_dead_code
from jaxnorm.core.planning import likely_target
from tests.fuse import mixtures
from tests.fuse.blocks import assert_close, assert_same, fuse, gradient, kernels, normal
from tests.fuse.mixtures import D, E, F, K, T, with_gradients

pytestmark = pytest.mark.usefixtures("emulated")

SIZES = np.array([5, 0, 1, 11], np.int32)  # Seven of 24 rows lie past the last group.


def left_to_xla(fn, *args):
    jaxpr = without_dead_code(jax.make_jaxpr(fn)(*args).jaxpr)
    eqns = [eqn for eqn, _ in equations(jaxpr, likely_target()) if eqn.primitive.name != "jaxnorm_fuse"]
    return [(eqn.primitive.name, var.aval.shape) for eqn in eqns for var in eqn.outvars]


def assert_same_layer(fused, plain, args):
    assert_close(jax.jit(with_gradients(fused))(*args), jax.jit(with_gradients(plain))(*args))


@pytest.mark.parametrize("layer", mixtures.ALL)
def test_gate_up_and_the_activation_share_a_kernel_in_both_passes(layer):
    """tests/fuse/test_routing.py compares the results."""
    step, args = with_gradients(fuse(layer)), mixtures.arguments()
    count = {mixtures.stacked_halves: 6, mixtures.interleaved: 8}.get(layer, 7)  # Each bias adds one.
    assert kernels(step, *args) == ["flex_gemm"] * count
    left = left_to_xla(step, *args)
    assert [name for name, shape in left if shape == (T * K, F) and name in ("mul", "select_n", "max")] == []
    if layer is not mixtures.interleaved:  # Its biases keep the scores from moving.
        of_results = {name for name, shape in left if shape in ((T * K, D), (T, K, D))}
        assert not of_results & {"mul", "dot_general", "convert_element_type", "jaxnorm_combine"}
        assert ("jaxnorm_dispatch", (T * K, D // 2)) not in left and "jaxnorm_dispatch" not in of_results
    assert [name for name, shape in left if name == "transpose" and np.prod(shape) >= E * D * F] == []


@pytest.fixture
def automatic(emulated, monkeypatch):
    backends = jaxnorm.backends.choice.KERNEL_BACKENDS
    monkeypatch.setitem(backends, "cuda", backends["cuda"]._replace(automatic=True))


def test_auto_takes_a_small_product_with_no_epilogue(automatic):
    product = jaxnorm.fuse(lambda a, b: lax.ragged_dot(a, b, SIZES), backend="auto")
    assert kernels(gradient(product), normal(0, 24, 16), normal(1, 4, 16, 8)) == ["flex_gemm"] * 3


@pytest.mark.parametrize(
    ("tokens", "hidden", "copies"), [(16384, 768, 0), (16384, 14336, 3), (64, 768, 3)], ids=str
)
def test_auto_lets_the_gemms_gather_many_tokens_for_narrow_experts(automatic, tokens, hidden, copies):
    """Where XLA gathers, a barrier keeps it from holding the forward pass's copies for the backward pass."""
    shapes = {"gate": (8, 2048, hidden), "up": (8, 2048, hidden), "down": (8, hidden, 2048)}
    p = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in shapes.items()}
    rest = map(
        jax.ShapeDtypeStruct, [(tokens, 2048), (tokens, 8), (tokens, 8)], ["bfloat16", "int32", "bfloat16"]
    )
    left = left_to_xla(with_gradients(jaxnorm.fuse(mixtures.scattering, backend="auto")), p, *rest)
    assert sum(name == "jaxnorm_dispatch" and len(shape) == 2 for name, shape in left) == copies
    assert ("optimization_barrier" in dict(left)) == bool(copies)


ROWS, COLUMNS = np.arange(T * K)[:, None] % 3 > 0, np.arange(D) % 3 > 0
READERS = {
    "a mask of rows": (lambda rows, dot: dot(jnp.where(ROWS, 0, rows)), True),
    "a mask of columns": (lambda rows, dot: dot(jnp.where(COLUMNS, rows, 0)), False),
    "a mask that is not zero": (lambda rows, dot: dot(jnp.where(ROWS, rows, 1)), False),
    "a residual": (lambda rows, dot: dot(rows) + rows, False),
    "a result": (lambda rows, dot: (dot(rows), rows), False),
    "one term of a sum": (lambda rows, dot: dot(rows) + dot(normal(0, T * K, D)), False),
}


@pytest.mark.parametrize("name", READERS)
def test_the_gemms_gather_only_if_nothing_else_needs_the_rows(emulated, name):
    (reader, gathers), (p, x, chosen, _) = READERS[name], mixtures.arguments(hidden=D)

    def layer(p, x, chosen):
        order, sizes = mixtures.sort(p, chosen)
        return reader(x[order // K], lambda rows: lax.ragged_dot(rows, p["up"], sizes))

    assert_close(jax.jit(fuse(layer))(p, x, chosen), jax.jit(layer)(p, x, chosen))
    assert emulated and any(call.gathered for call in emulated) == gathers


def general(contracting, ragged, groups, batch=((), ())):
    numbers = lax.RaggedDotDimensionNumbers((contracting, batch), [ragged], groups)
    return functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)


FORMS = {
    "transposed weights": (general(([1], [2]), 0, [0]), (24, 16), (4, 8, 16)),
    "transposed first": (lambda a, b, sizes: lax.ragged_dot(a, b.mT, sizes), (24, 16), (4, 8, 16)),
    "transposed rows": (general(([0], [1]), 1, [0]), (16, 24), (4, 16, 8)),
    "groups in the middle": (general(([1], [0]), 0, [1]), (24, 16), (16, 4, 8)),
    "two axes of columns": (general(([1], [1]), 0, [0]), (24, 16), (4, 16, 2, 8)),
    "two axes of K": (general(([1, 2], [2, 1]), 0, [0]), (24, 2, 8), (4, 8, 2, 8)),
    "ragged K": (general(([0], [0]), 0, []), (24, 16), (24, 8)),
    "ragged K, transposed": (lambda *xs: general(([0], [0]), 0, [])(*xs).mT, (24, 16), (24, 16)),
    "ragged K last": (general(([1], [1]), 1, []), (16, 24), (8, 24)),
    "a batch": (general(([2], [2]), 1, [0], ([0], [1])), (2, 24, 16), (4, 2, 16, 8)),
    "a batch and ragged K": (general(([1], [1]), 1, [], ([0], [0])), (2, 24, 16), (2, 24, 8)),
    "in float32": (functools.partial(lax.ragged_dot, preferred_element_type="float32"), (24, 16), (4, 16, 8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_ragged_dot_general(form):
    product, *shapes = FORMS[form]
    args = [normal(seed, *shape, scale=0.4) for seed, shape in enumerate(shapes)]

    def fn(a, b):
        return jnp.tanh(product(a, b, SIZES) + 1)

    assert kernels(fuse(fn), *args) == ["flex_gemm"]
    assert_same(lambda fn: fn, fn, *args)


def test_products_with_other_groups_share_no_kernel():
    def fn(a, b, c):
        return lax.ragged_dot(a, b, SIZES) * lax.ragged_dot(a, c, SIZES[::-1])

    args = normal(0, 24, 16, scale=0.2), normal(1, 4, 16, F), normal(2, 4, 16, F)
    assert_same(gradient, fn, *args)
    assert kernels(fuse(fn), *args) == ["flex_gemm"] * 2


@pytest.mark.parametrize(("dtype", "width", "reason"), [("float32", 8, "float32"), ("bfloat16", 6, "of 8")])
def test_explain_says_why_a_product_stays_with_xla(dtype, width, reason):
    args = normal(0, 24, 16, dtype=dtype), normal(1, 4, 16, width, dtype=dtype)
    (call,) = jaxnorm.explain(fuse(lambda a, b: lax.ragged_dot(a, b, SIZES)), *args)
    assert (call.operation, call.backend) == ("ragged_dot", "reference") and reason in call.reason


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_a_table_s_gradient_is_right_for_any_index_and_keeps_a_nan_to_its_row(mode):
    index = np.random.default_rng(0).integers(-5, 5, 64).astype(np.int8)

    def fn(a, b, table):
        return table.at[index].add(lax.ragged_dot(a, b, np.array([64])), mode=mode)

    a, b, table = normal(0, 64, 16, scale=0.2), normal(1, 1, 16, 8), normal(2, 3, 8)
    args = a.at[np.argmax(index == 1)].set(jnp.nan), b, table
    found, expected = jax.jit(fuse(fn))(*args), jax.jit(fn)(*map(jnp.float32, args)).astype(table.dtype)
    assert kernels(fuse(fn), *args) == ["flex_gemm"] * 2 and np.isnan(found[1]).all()
    assert_close(found[::2], expected[::2])


def test_rows_past_the_last_group_give_their_scores_no_gradient():
    def layer(p, x, chosen, scores):
        order, sizes = mixtures.sort(p, chosen)
        hidden = jnp.log(jnp.abs(lax.ragged_dot(x[order // K], p["up"], sizes)))
        return lax.ragged_dot(hidden, p["down"], sizes) * scores.reshape(-1, 1)

    p, x, chosen, scores = mixtures.arguments()
    p = p | {"up": p["up"][:3], "down": p["down"][:3]}
    assert_same(gradient, lambda scores: layer(p, x, chosen, scores), scores)


@pytest.mark.parametrize("policy", ["none", "nothing_saveable", "dots_saveable"])
def test_layers_in_a_scan(policy):
    def layers(p, x, chosen, scores):
        def layer(x, own):
            return x + mixtures.scattering(own, x, chosen, scores) / 4, None

        body = (
            layer
            if policy == "none"
            else jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
        )
        return lax.scan(body, x, {name: jnp.stack([p[name], -p[name]]) for name in ("gate", "up", "down")})[0]

    args = mixtures.arguments()
    assert_same_layer(fuse(layers), layers, args)
    left = left_to_xla(with_gradients(fuse(layers)), *args)
    assert "ragged_dot_general" not in dict(left) and ("scatter-add", (T, D)) not in left


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "expert"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


def placed(mesh, tokens):
    p, *rest = mixtures.arguments()
    weights = {name: p[name] for name in ("gate", "up", "down")}
    return jax.device_put(weights, NamedSharding(mesh, P("expert"))), *jax.device_put(
        rest, NamedSharding(mesh, tokens)
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_experts_over_devices(check_vma):
    mesh = mesh_of(AxisType.Explicit)

    @jax.shard_map(
        mesh=mesh, in_specs=(P("expert"), *[P("data")] * 3), out_specs=P("data"), check_vma=check_vma
    )
    def layer(p, *tokens):
        args = p, *lax.pcast(tokens, "expert", to="varying")
        return lax.psum(mixtures.local_experts(*args, first=2 * lax.axis_index("expert")), "expert")

    with jax.set_mesh(mesh):
        args = placed(mesh, P("data"))
        found, step = jax.jit(with_gradients(fuse(layer)))(*args), with_gradients(fuse(layer))
        left = left_to_xla(step, *args)
        assert "ragged_dot_general" not in dict(left) and ("scatter-add", (T // 2, D)) not in left
        # JAX 0.10 takes the result of `argsort` for invariant, and its casts of the masks part gate from up.
        if not check_vma or jax.__version_info__ >= (0, 12):
            assert kernels(step, *args) == ["flex_gemm"] * 7
    assert_close(found, jax.jit(with_gradients(mixtures.scattering))(*jax.device_get(args)))


def test_an_auto_mesh():
    mesh = mesh_of(AxisType.Auto)
    with jax.set_mesh(mesh):
        args, step = placed(mesh, P("data")), jax.jit(with_gradients(fuse(mixtures.scattering)))
        found = step(*args)
        assert kernels(step, *args) == ["flex_gemm"] * 7
    assert_close(found, jax.jit(with_gradients(mixtures.scattering))(*jax.device_get(args)))
