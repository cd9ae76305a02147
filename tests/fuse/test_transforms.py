"""`fuse` inside and around JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.fuse.blocks import (
    HIDDEN,
    TOKENS,
    WIDTH,
    arguments,
    assert_close,
    assert_same,
    block,
    fuse,
    gradient,
    kept_shapes,
    kernels,
    norm,
    normal,
    scanned,
)
from tests.support.meshes import make_mesh, placed

policies = jax.checkpoint_policies
NESTINGS = {
    "jit": lambda p, x: jax.jit(block)(p, x)[0],
    "checkpoint": jax.checkpoint(block),
    "cond": lambda p, x: jax.lax.cond(x[0, 0, 0] < 9, block, lambda p, x: x, p, x),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_both_passes_reach_the_kernels(emulated, nesting):
    assert_same(gradient, NESTINGS[nesting], *arguments())
    assert len(emulated) >= 3


def test_explain_lists_the_kernels_of_both_passes(emulated):
    expected = ["rms_norm", *["flex_gemm"] * 4, "rms_norm_backward"]
    assert kernels(gradient(fuse(block)), *arguments()) == expected


def test_a_scan_keeps_only_gemm_results_and_statistics(emulated):
    assert_same(gradient, scanned(block), *arguments(3))
    expected = [(3, *TOKENS, width) for width in (1, WIDTH, HIDDEN, HIDDEN)]
    assert kept_shapes(fuse(scanned(block)), *arguments(3)) == expected


def repeated(step, length=3):
    return lambda p, x: jax.lax.scan(lambda x, _: (step(p, x), None), x, length=length)[0]


@pytest.mark.parametrize(
    "loop",
    [
        lambda f, step: f(repeated(step)),
        lambda f, step: repeated(f(step)),
        lambda f, step: f(repeated(repeated(step), 2)),
    ],
    ids=["around", "inside", "around two"],
)
def test_a_scan_does_not_stack_what_is_the_same_in_every_step(emulated, loop):
    def step(p, x):
        product, part = p["up"] @ p["down"], jnp.tile(p["gate"], 8)[:, :WIDTH]
        return jnp.tanh(x @ product) @ part / 2 + x @ (p["down"][:WIDTH] / 4).T

    args = arguments()
    assert_close(*(jax.jit(gradient(loop(f, step)))(*args) for f in (fuse, lambda fn: fn)))
    assert {shape for shape in kept_shapes(loop(fuse, step), *args) if shape[-2] == WIDTH} == {(WIDTH, WIDTH)}


def test_a_linear_loop_with_a_counter_can_be_transposed(emulated):
    def powers(x):
        return jax.lax.scan(lambda c, _: ((c[0] + 1, c[1] * c[0]), None), (1.0, x), length=3)[0][1]

    assert jax.linear_transpose(fuse(powers), 1.0)(1.0) == (6.0,)


def test_a_scan_does_not_stack_a_carry_for_a_small_part_of_it(emulated):
    def loop(buffer):
        return jax.lax.scan(lambda b, _: (b + jnp.sin(b[:1]), None), buffer, length=3)[0]

    assert kept_shapes(fuse(loop), jnp.ones((64, WIDTH))) == [(3, 1, WIDTH)]


def test_a_jitted_function_compiles_once(emulated):
    fused, args = fuse(jax.jit(block)), arguments()
    first, count = fused(*args), len(emulated)
    assert_close(fused(*args), first, tolerance=0)
    assert len(emulated) == count > 0


def test_unrolled_layers_also_keep_the_operands_of_gemms(emulated):
    expected = [(*TOKENS, width) for width in (1, WIDTH, HIDDEN, HIDDEN, HIDDEN)]
    assert kept_shapes(fuse(block), *arguments()) == [(1, 1, WIDTH), *expected]  # with the norm's weight


@pytest.mark.parametrize(
    "policy",
    [None, policies.save_only_these_names("up"), policies.dots_saveable],
    ids=["none", "name", "dots"],
)
def test_a_policy_saves_what_it_saved_before(emulated, policy):
    checkpoint, args = functools.partial(jax.checkpoint, policy=policy), arguments()
    expected = kept_shapes(checkpoint(block), *args)
    assert kept_shapes(fuse(checkpoint(block)), *args) == expected
    assert kept_shapes(checkpoint(fuse(block)), *args) == expected


def test_saved_products_are_not_multiplied_again(emulated):
    def count(policy):
        layer = jax.checkpoint(fuse(block), policy=policy)
        return sum(bool(call.sizes) for call in jaxnorm.explain(gradient(layer), *arguments()))

    assert count(None) - count(policies.save_only_these_names("gate", "up")) == 1  # The two are one GEMM.
    policy = policies.save_only_these_names("gate")
    assert_same(lambda fn: gradient(scanned(jax.checkpoint(fn, policy=policy))), block, *arguments(2))


def test_a_while_loop(emulated):
    def twice(p, x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(p, s[1])), (0, x))[1]

    assert_same(lambda fn: fn, twice, *arguments())
    assert emulated


def test_vmap_leaves_unmapped_results_unmapped(emulated):
    def with_mean(p, x):
        y = block(p, x)
        return y, jax.lax.pmean(y, "example")

    assert_same(lambda fn: gradient(jax.vmap(fn, (None, 0), (0, None), "example")), with_mean, *arguments())
    assert emulated


def test_per_example_gradients(emulated):
    assert_same(lambda fn: jax.vmap(gradient(fn), (None, 0)), block, *arguments())


def test_forward_mode_and_second_derivatives(emulated):
    p, x = arguments(dtype=jnp.float32)

    def derivatives(fn):
        def total(scale):
            return jnp.sum(fn(p, x * scale) ** 2)

        return lambda scale: (jax.jacfwd(total)(scale), jax.hessian(total)(scale))

    scale = jnp.ones(WIDTH)
    assert_close(jax.jit(derivatives(fuse(block)))(scale), jax.jit(derivatives(block))(scale), 1e-4)
    assert "rms_norm" in kernels(derivatives(fuse(block)), scale)


def test_around_a_derivative_it_fuses_the_epilogues_and_says_where_the_norms_are(emulated):
    fused, args = fuse(gradient(block)), arguments()
    assert_close(jax.jit(fused)(*args), jax.jit(gradient(block))(*args))
    assert len(emulated) >= 3
    assert "only found inside the derivative" in str(jaxnorm.explain(fused, *args))


def test_without_jit(emulated):
    args = arguments()
    assert_close(fuse(block)(*args), jax.jit(block)(*args))
    assert emulated


def test_export_with_a_symbolic_batch(emulated):
    p, x = arguments()
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, 8, {WIDTH}"), x.dtype)
    exported = jax.export.export(jax.jit(gradient(fuse(block))))(p, batch)
    assert_close(exported.call(p, x), jax.jit(gradient(block))(p, x))
    assert "rms_norm" in kernels(gradient(fuse(block)), p, batch)


def test_shard_map(emulated):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    specs = {"weight": P(), "gate": P(None, "model"), "up": P(None, "model"), "down": P("model")}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    def sharded(p, x):
        return jax.lax.psum(block(p, x), "model")

    assert_same(gradient, sharded, *arguments())
    assert {call.cols for call in emulated} >= {HIDDEN // 2}
    assert {"flex_gemm", "rms_norm"} < set(kernels(gradient(fuse(sharded)), *arguments()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
def test_meshes(emulated, axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    p, x = arguments()

    def constrained(p, x):
        constrain = jax.reshard if axis_type == AxisType.Explicit else jax.lax.with_sharding_constraint
        return constrain(block(p, x), P("data"))

    def forward_and_dx(fn):
        return lambda p, x: gradient(functools.partial(fn, p))(x)

    with jax.set_mesh(mesh):
        args = jax.device_put((p, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))
        assert_same(forward_and_dx, constrained, *args)
        assert {call.batch * call.rows for call in emulated} >= {TOKENS[1]}


@pytest.mark.filterwarnings("ignore:jaxnorm.fuse leaves this function")
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec"),
    [(P("model"), P(), P(None, "model")), (P(None, "model"), P("model"), P(unreduced={"model"}))],
    ids=["from rows to columns", "unreduced"],
)
def test_a_gemm_whose_out_sharding_the_kernel_lacks_stays_with_xla(emulated, x_spec, w_spec, out_spec):
    def layer(x, gate, up):
        return jax.reshard(
            jnp.dot(x, gate, out_sharding=out_spec) + jnp.dot(x, up, out_sharding=out_spec), P()
        )

    p, x = jax.device_get(arguments())
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        args = jax.device_put((x[0], p["gate"], p["up"]), (x_spec, w_spec, w_spec))
        assert_same(lambda fn: fn, layer, *args)
        assert out_spec.unreduced or "out_sharding" in str(jaxnorm.explain(fuse(layer), *args))
    assert not emulated


def scores(p, x):
    """A head and its loss under `auto_axes`, which hides the weight's type from it."""

    def losses(weight, x):
        logits = (x @ weight).astype(jnp.float32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(jnp.arange(TOKENS[1]), HIDDEN)).sum(-1)

    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return (jax.sharding.auto_axes(losses, out_sharding=P("data")) if is_explicit else losses)(p["gate"], x)


@pytest.mark.parametrize("fn", [block, scores])
def test_reduced_weights_get_unreduced_gradients(emulated, recwarn, fn):
    def step(p, x):
        p = p | {name: jax.reshard(p[name], P(reduced={"data"})) for name in ("gate", "up", "down")}
        results = gradient(fuse(fn))(p, x)
        assert jax.typeof(results[1][0]["gate"]).sharding.spec.unreduced == {"data"}
        return jax.reshard(results, P())

    args = jax.device_get(arguments())
    expected = jax.jit(gradient(fn))(*args)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        assert_close(jax.jit(step)(*jax.device_put(args, (P(), P("data")))), expected)
    has_warned = any("needs JAX 0.12.1" in str(warning.message) for warning in recwarn)
    assert bool(emulated) == (not has_warned) == (jax.__version_info__ >= (0, 12, 1))


def test_a_gradient_outside_jit_on_an_explicit_mesh_that_is_not_set(emulated):
    """The derivative of `tanh` has a constant, whose type is on that mesh."""

    def layer(x, weight):
        return jnp.tanh(x @ weight)

    p, x = arguments()
    args = placed(make_mesh("explicit", (2, 1)), [x, p["gate"]], [P("a"), P()])
    assert_close(gradient(fuse(layer))(*args), gradient(layer)(*args))


def scaled_heads(x, table):
    heads = (x @ jnp.eye(16, dtype=x.dtype)).reshape(2, 32, 2, 8)
    return heads.transpose(0, 2, 1, 3) * table


@pytest.mark.parametrize(
    ("fn", "shape", "spec"),
    [(norm, (2, 1, 16), P("a", "b")), (scaled_heads, (2, 1, 1, 8), P("a", None, "b"))],
)
def test_a_weight_with_an_axis_of_one_element_that_is_sharded(emulated, fn, shape, spec):
    mesh = make_mesh("explicit", (2, 1))
    args = placed(mesh, [normal(0, 2, 32, 16), normal(1, *shape)], [P("a", "b"), spec])
    with jax.set_mesh(mesh):
        assert_same(gradient, fn, *args)
