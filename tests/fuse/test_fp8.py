"""`fuse(..., fp8=True)`, on the emulated kernels and on the real ones."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxnorm
import jaxnorm.flax.nnx
from jaxnorm.backends.cuda import device
from jaxnorm.core.calls import equations
from jaxnorm.core.op import calls_op
from jaxnorm.core.planning import Target
from jaxnorm.fusion.trace import permissions
from jaxnorm.jax_internals import SCANS, bodies
from jaxnorm.ops.cast import Cast
from tests.fuse.blocks import assert_close, block, gradient, norm, normal, scanned
from tests.support.meshes import Run, make_mesh, placed

WIDTH, HIDDEN = 128, 256
ROUNDING = 0.12  # E4M3 has an error of 2.7% a factor, and a gradient passes through several GEMMs.


@pytest.fixture
def small(monkeypatch):
    """Narrow layers count as wide ones, and the tests' eight devices as one."""
    monkeypatch.setattr(permissions, "_NARROWEST", WIDTH)
    monkeypatch.setattr(jax, "device_count", lambda backend=None: 1)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def either_kernels(request, small):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    elif device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")


@pytest.fixture
def narrow(emulated, small):
    return emulated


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


def rounded(matrix, block_rows):
    """In float64, with a power of two as the scale of each `block_rows` x 128."""
    matrix = np.array(matrix, np.float64)
    for row in range(0, len(matrix), block_rows):
        for column in range(0, matrix.shape[1], 128):
            part = matrix[row : row + block_rows, column : column + 128]
            scale = 2 ** np.ceil(np.log2(max(np.abs(part).max(), 1e-30) / 448))
            part[...] = (part / scale).astype(jnp.float8_e4m3fn).astype(np.float64) * scale
    return matrix


def linear_passes(x, weight, dy, linear=jnp.matmul):
    y, pullback = jax.vjp(in_fp8(linear), x, weight)
    return y, *pullback(dy)


@pytest.mark.parametrize(("tokens", "k", "n"), [((2, 128), 256, 128), ((3, 37), 200, 136)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_all_three_gemms_follow_the_recipe(either_kernels, tokens, k, n, is_transposed):
    x, weight, dy = drawn(*tokens, k), drawn(k, n), drawn(*tokens, n)
    linear = (lambda x, weight: x @ weight.T) if is_transposed else jnp.matmul
    passes, stored = functools.partial(linear_passes, linear=linear), weight.T if is_transposed else weight
    y, dx, dweight = jax.jit(passes)(x, stored, dy)
    assert gemms(passes, x, stored, dy) == [True] * 3

    x, dy = x.reshape(-1, k), dy.reshape(-1, n)
    products = [(x, weight.T), (dy, weight), (x.T, dy.T)]
    found = [y.reshape(-1, n), dx.reshape(-1, k), dweight.T if is_transposed else dweight]
    assert_close(found, [(rounded(a, 1) @ rounded(b, 128).T).astype(x.dtype) for a, b in products], 0.003)


def test_gradients_do_not_depend_on_the_scale_of_the_loss(either_kernels):
    x, weight, dy = drawn(128, 256), drawn(256, 128), drawn(128, 128)
    _, *expected = jax.jit(linear_passes)(x, weight, dy)
    for scale in (2.0**-60, 2.0**30):
        _, *found = jax.jit(linear_passes)(x, weight, dy * scale)
        jax.tree.map(np.testing.assert_array_equal, [array / scale for array in found], expected)


def test_an_outlier_channel_spoils_only_its_own_group(either_kernels):
    x, weight, dy = drawn(128, 256), drawn(256, 128).at[:128].set(0), drawn(128, 128)
    clean, spoiled = (jax.jit(linear_passes)(own, weight, dy) for own in (x, x.at[:, 5].mul(2.0**20)))
    np.testing.assert_array_equal(spoiled[0], clean[0])
    np.testing.assert_array_equal(np.delete(spoiled[2], 5, 0), np.delete(clean[2], 5, 0))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows(either_kernels, bad):
    arrays = [drawn(128, 256), drawn(256, 128), drawn(128, 128)]
    for i in range(3):
        spoiled = [*arrays[:i], arrays[i].at[3, 7].set(bad), *arrays[i + 1 :]]
        y, pullback = jax.vjp(jnp.matmul, *spoiled[:2])
        for ours, plain in zip(jax.jit(linear_passes)(*spoiled), (y, *pullback(spoiled[2])), strict=True):
            assert not (jnp.isfinite(ours) & ~jnp.isfinite(plain)).any()


def checkpointed(policy):
    return lambda fn: jax.checkpoint(fn, policy=policy)


@pytest.mark.parametrize(
    ("transform", "layers", "count"),
    [
        (lambda fn: fn, (), 7),
        (scanned, (2,), 7),
        (lambda fn: scanned(jax.checkpoint(fn)), (2,), 8),
        (checkpointed(jax.checkpoint_policies.dots_saveable), (), 7),
        (lambda fn: jax.vmap(fn, (None, 0)), (), 7),
    ],
    ids=["alone", "scan", "scan of checkpoint", "policy", "vmap"],
)
def test_a_block_keeps_its_fusions(either_kernels, transform, layers, count):
    """Gate and up are one GEMM, and so is the sum of their inputs' gradients."""
    model, args = transform(block), block_arguments(*layers)
    assert gemms(gradient(in_fp8(model)), *args) == [True] * count
    assert_close(jax.jit(gradient(in_fp8(model)))(*args), jax.jit(gradient(model))(*args), ROUNDING)


def test_an_adapter_stays_in_16_bits_within_the_same_gemm(either_kernels):
    def layer(x, weight, down, up):
        return jnp.tanh(x @ weight + (x @ down) @ up)

    args = drawn(256, 128), drawn(128, 128, scale=0.08), drawn(128, 16, scale=0.1), drawn(16, 128, scale=0.1)
    assert any("K = 128 in FP8 + 16" in call.sizes for call in jaxnorm.explain(in_fp8(layer), *args))
    assert_close(jax.jit(gradient(in_fp8(layer)))(*args), jax.jit(gradient(layer))(*args), ROUNDING)


def test_each_array_is_cast_once_and_kept_in_fp8(narrow):
    args = block_arguments(tokens=(9, 128))
    calls = jaxnorm.explain(gradient(in_fp8(block)), *args)
    casts = [call for call in calls if "quantize" in call.operation]
    assert [call.sizes for call in casts] == ["as it is and transposed"] * len(casts)
    assert sorted(call.shape for call in casts if 1152 not in call.shape) == [(128, 256)] * 2 + [(256, 128)]

    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(in_fp8(block), *args)[1], *args))
    large = sorted((str(array.dtype), array.size // 1152) for array in kept if array.size % (1152 * 128) == 0)
    assert large == [
        ("bfloat16", 128),
        *[("bfloat16", 256)] * 2,
        ("float8_e4m3fn", 128),
        ("float8_e4m3fn", 256),
    ]


@pytest.mark.parametrize(
    ("tokens", "dtype", "copies"), [(8192, jnp.bfloat16, 1), (32768, jnp.bfloat16, 3), (8192, jnp.float32, 3)]
)
def test_the_backward_pass_keeps_less_than_without_fp8(narrow, tokens, dtype, copies):
    """Copies of gate and up would take what FP8 saves on few tokens, so those weights are cast again."""

    def mlp(x, *weights):
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        y = norm(x, 1)
        return (jax.nn.silu(y @ gate) * (y @ up)) @ down

    def kept(fused):
        jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fused, *args)[1])(x, *weights).jaxpr
        return [var.aval for var in set(jaxpr.outvars) - set(jaxpr.invars)]

    x = jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16)
    weights = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(4096, 7168)] * 2 + [(7168, 4096)]]
    ours, plain = kept(in_fp8(mlp)), kept(jaxnorm.fuse(mlp, "cuda"))
    assert sum(array.size == 4096 * 7168 for array in ours) == copies
    assert sum(a.size * a.dtype.itemsize for a in ours) < sum(a.size * a.dtype.itemsize for a in plain)


def in_chunks(layer, **options):
    def model(weights, x):
        def step(total, chunk):
            y = layer(weights, chunk)
            return total / 2 + y, y

        return jax.lax.scan(step, jnp.zeros_like(x[0]), x, **options)

    return model


def weight_casts(eqns):
    return sum(calls_op(eqn, Cast) and 384 not in eqn.invars[0].aval.shape for eqn in eqns)


def accumulated(layer):
    """The loop is around the derivative."""
    return lambda weights, x: jax.lax.map(functools.partial(gradient(layer), weights), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fuse: fuse(in_chunks(block, reverse=True)),
        lambda fuse: gradient(fuse(in_chunks(jax.checkpoint(block)))),
        lambda fuse: jaxnorm.fuse(accumulated(fuse(block)), "cuda"),
    ],
    ids=["forward", "checkpoint", "accumulated"],
)
def test_a_weight_that_a_loop_does_not_change_is_cast_before_it(narrow, transform):
    if jax.config.values.get("jax_remat3"):
        pytest.skip("such a checkpoint ends the region, so fuse does not see the loop")
    args = block_arguments(tokens=(2, 384))
    traced = jax.jit(transform(in_fp8)).trace(*args)
    eqns = [eqn for eqn, _ in equations(traced.jaxpr.jaxpr, Target("cpu"))]
    looped = [own for eqn in eqns if eqn in SCANS for own, _ in equations(bodies(eqn)[0], Target("cpu"))]
    assert weight_casts(eqns) >= 3 and not weight_casts(looped)
    assert_close(traced.lower().compile()(*args), jax.jit(transform(lambda fn: fn))(*args), ROUNDING)


def test_a_float32_parameter_is_cast_in_one_pass(narrow):
    def layer(x, weight):
        return x @ weight.astype(x.dtype)

    args = drawn(384, 256), normal(0, 256, 128, dtype=jnp.float32)
    calls = jaxnorm.explain(gradient(in_fp8(layer)), *args)
    assert [call.dtype for call in calls if call.shape == (256, 128)] == ["float32"]
    narrowed = jax.jit(in_fp8(layer))(args[0], args[1].astype(jnp.bfloat16))
    np.testing.assert_array_equal(jax.jit(in_fp8(layer))(*args), narrowed)


LEFT_OUT = {
    "highest": lambda x, w: jnp.dot(x, w[:, :512], precision="highest"),
    "under 512": lambda x, w: x @ w[:, :256],
    "as a head does": lambda x, w: x @ w,
    "softmax or a ranking": lambda x, w: jax.nn.softmax(x @ w[:, :512]),
    "a router": lambda x, w: jax.lax.top_k(jax.nn.sigmoid(x @ w[:, :512]), 2),
    "as in attention": lambda x, w: jnp.dot(x, x, precision="highest") @ jnp.dot(w, w.T, precision="highest"),
    "two bfloat16": lambda x, w: jnp.float32(x) @ jnp.float32(w[:, :512]),
}


@pytest.mark.parametrize("reason", LEFT_OUT)
def test_what_stays_in_16_bits(emulated, reason):
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((512, 512), (512, 1024)))
    calls = jaxnorm.explain(in_fp8(LEFT_OUT[reason]), *args)
    assert not any("FP8" in call.sizes for call in calls)
    assert any(call.operation == "fp8" and reason in call.reason for call in calls)


@jax.custom_jvp
def own_softmax(z):
    return jnp.exp(z) / jnp.where(z > -9, jnp.exp(z), 0).sum(-1, keepdims=True)


own_softmax.defjvp(lambda primals, tangents: jax.jvp(own_softmax.fun, primals, tangents))

HIDDEN_ROLES = {
    "a softmax in a rule": lambda x, w: own_softmax(x @ w),
    "a loss in a checkpoint": lambda x, w: jax.checkpoint(jax.nn.logsumexp)(x @ w),
    "a rule before a ranking": lambda x, w: jax.lax.top_k(jax.nn.relu(x @ w), 2),
    "attention's values": lambda x, w: jax.nn.softmax(x) @ w,
    "a head's gradient": jax.grad(lambda x, w: jax.nn.logsumexp(x @ w, -1).sum()),
    "a head in an inner fuse": lambda x, w: jax.nn.softmax(in_fp8(jnp.matmul)(x, w)),
    "a head on the left": lambda x, w: jax.vmap(lambda row: jnp.tile(w, (2, 1)) @ row)(x),
    "an adapter on the left": lambda x, w: jax.vmap(lambda row: w[:8] @ row)(x),
}


@pytest.mark.parametrize("name", HIDDEN_ROLES)
def test_heads_attention_and_routers_are_found_in_any_spelling(narrow, name):
    if "checkpoint" in name and jax.config.values.get("jax_remat3"):
        pytest.skip("such a checkpoint ends the region, and fuse looks no further")
    square = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)
    assert set(gemms(in_fp8(HIDDEN_ROLES[name]), square, square)) == {False}


def test_a_softmax_in_a_checkpoint_keeps_no_earlier_layer_out(narrow):
    def model(x, weight):
        return jax.checkpoint(lambda h: h + jax.nn.softmax(h @ weight[:, :8]) @ weight[:8])(x @ weight)

    assert gemms(in_fp8(model), drawn(128, 128), drawn(128, 128)).count(True) == 1


def test_a_norm_that_is_folded_into_the_head_keeps_no_earlier_layer_out(narrow):
    def model(x, weight):
        stream = x @ weight
        return jax.nn.softmax(stream @ weight * jax.lax.rsqrt(jnp.square(stream).mean(-1, keepdims=True)))

    assert sorted(gemms(in_fp8(model), drawn(128, 128), drawn(128, 128))) == [False, True]


def wide_product(x, weight):
    return jnp.dot(x, weight, preferred_element_type=jnp.float32)


def preset_product(x, weight):
    return jnp.dot(jnp.float32(x), jnp.float32(weight), precision="BF16_BF16_F32")


@pytest.mark.parametrize("linear", [wide_product, preset_product])
def test_a_float32_product_has_kernels_for_all_its_casts(narrow, linear):
    args = drawn(128, 256), drawn(256, 128, scale=0.03)
    assert gemms(gradient(in_fp8(linear)), *args) == [True] * 3
    assert {call.backend for call in jaxnorm.explain(gradient(in_fp8(linear)), *args)} == {"cuda"}
    assert_close(jax.jit(gradient(in_fp8(linear)))(*args), jax.jit(gradient(wide_product))(*args), ROUNDING)


def test_a_preset_stays_as_it_is_where_fp8_does_not_pay(emulated):
    square = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    plain = jax.jit(gradient(jaxnorm.fuse(preset_product))).lower(square, square).as_text()
    with pytest.warns(UserWarning, match="so small"):
        ours = jax.jit(gradient(jaxnorm.fuse(preset_product, fp8=True))).lower(square, square).as_text()
    assert ours == plain


def packed_mlp(x, gate_up, down):
    gate, up = jnp.split(x @ gate_up, 2, -1)
    return (jax.nn.silu(gate) * up) @ down


def side_by_side(x, up, down):
    return jnp.concatenate([x, jax.nn.gelu(x @ up[:, :128])], -1) @ jnp.tile(down, (2, 1))


def attention(x, weight, out):
    """The cotangents of its heads come with the tokens last."""
    heads = jnp.einsum("btd,dhk->bthk", x.reshape(2, 64, 128), weight.reshape(128, 2, 128))
    return nnx.dot_product_attention(jnp.ones_like(heads), jnp.ones_like(heads), heads).sum(2) @ out


@pytest.mark.parametrize("layer", [packed_mlp, side_by_side, attention])
def test_no_factor_is_dequantized(narrow, layer):
    calls = jaxnorm.explain(gradient(in_fp8(layer)), drawn(128, 128), drawn(128, 256), drawn(128, 128))
    operations = {call.operation for call in calls}
    assert "quantize" in operations and "dequantize" not in operations


def rotated(x, weight):
    first, second = jnp.split((x @ weight).reshape(len(x), -1, 128), 2, -1)
    return jnp.concatenate([-second, first], -1)


@pytest.mark.parametrize(
    ("layer", "tokens", "weights"),
    [(rotated, 16384, [(4096, 4096)]), (packed_mlp, 8192, [(4096, 12288), (6144, 4096)])],
)
def test_a_weight_that_stays_whole_is_cast_once(narrow, layer, tokens, weights):
    def mixed(x, *weights):
        return layer(x, *(weight.astype(x.dtype) for weight in weights))

    x = jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16)
    wide = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in weights)
    calls = jaxnorm.explain(gradient(jaxnorm.fuse(mixed, fp8=True)), x, *wide)
    assert [call.sizes for call in calls if call.shape == weights[0]] == ["as it is and transposed"]
    assert "dequantize" not in [call.operation for call in calls]


def test_the_fused_loss_stays(narrow):
    def loss(weights, x, head):
        logits = jnp.float32(norm(block(weights, x), weights["weight"]) @ head)
        return -jax.nn.log_softmax(logits)[..., np.arange(64), np.arange(64)].mean()

    def labelled(weights, x, head):
        logits = jnp.float32(block(weights, x) @ head)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.zeros((2, 64, 1), int), -1).mean()

    args = *block_arguments(), drawn(WIDTH, WIDTH)
    assert gemms(in_fp8(loss), *args) == [True, True, False]
    assert "linear_cross_entropy" in [call.operation for call in jaxnorm.explain(in_fp8(labelled), *args)]


@pytest.mark.parametrize(("tokens", "width", "expected"), [(8192, 4096, 3), (256, 4096, 0), (16384, 1024, 0)])
def test_auto_takes_fp8_only_where_it_pays(emulated, tokens, width, expected):
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((tokens, width), (width, width)))
    assert sum(gemms(gradient(jaxnorm.fuse(jnp.matmul, fp8=True)), *args)) == expected


def test_nothing_is_rounded_without_the_permission(narrow):
    def outer(x, weight):
        return jaxnorm.fuse(jnp.matmul, "cuda", fp8=True)(x @ weight, weight)

    args = drawn(128, 128), drawn(128, 128)
    assert not any(gemms(gradient(jaxnorm.fuse(block, "cuda")), *block_arguments()))
    assert sorted(gemms(gradient(jaxnorm.fuse(outer, "cuda")), *args)) == [False] * 3 + [True] * 3


def test_it_warns_once_if_no_gemm_is_in_fp8(emulated):
    small, large = (jax.ShapeDtypeStruct((size, size), jnp.bfloat16) for size in (1024, 4096))
    fused = jaxnorm.fuse(jnp.matmul, fp8=True)
    with pytest.warns(UserWarning, match="runs no GEMM in FP8.*so small"):
        jax.eval_shape(fused, small, small)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda a, b: fused(a, b), small, small)
        jax.eval_shape(jaxnorm.fuse(jnp.matmul, fp8=True), large, large)
        jax.eval_shape(jax.vmap(jaxnorm.fuse(jnp.matmul, fp8=True), (0, None)), large, large)


def test_it_warns_if_the_function_stays_unfused(emulated):
    def layers(x):
        for scale in (1, 2):
            scaled = jax.custom_jvp(lambda y: y)
            scaled.defjvps(lambda tangent, *_: tangent * scale)  # noqa: B023
            x = scaled(x @ jnp.ones_like(x))
        return x

    with pytest.warns(UserWarning, match="runs no GEMM in FP8.*custom"):
        jax.eval_shape(jaxnorm.fuse(layers, fp8=True), jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16))


def test_another_gpu_says_why(emulated, monkeypatch):
    monkeypatch.setenv("JAXNORM_CUDA_ARCH", "sm_80")
    large = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    with pytest.warns(UserWarning, match="for Hopper"):
        jax.eval_shape(jaxnorm.fuse(jnp.matmul, fp8=True), large, large)


@pytest.mark.parametrize("fuse", [jaxnorm.fuse, jaxnorm.flax.nnx.fuse])
@pytest.mark.parametrize("value", [1, "e4m3", None, jaxnorm.Fp8()])
def test_the_permission_is_a_bool(fuse, value):
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        fuse(jnp.matmul, fp8=value)


def test_nnx_takes_it_too(narrow):
    layer = nnx.Linear(128, 128, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    fused = jaxnorm.flax.nnx.fuse(backend="cuda", fp8=True)(layer)
    assert_close(fused(drawn(128, 128)), layer(drawn(128, 128)), ROUNDING)
    assert [call.is_scaled for call in narrow] == [True]


def test_forward_mode_works_and_a_second_derivative_raises(narrow):
    args = drawn(128, 256), drawn(256, 128)
    ours, plain = (
        jax.jit(functools.partial(jax.jvp, fn))(args, args) for fn in (in_fp8(jnp.matmul), jnp.matmul)
    )
    assert_close(ours, plain, ROUNDING)
    first = jax.grad(lambda weight: jnp.square(in_fp8(jnp.matmul)(args[0], weight)).sum())
    with pytest.raises(NotImplementedError, match="Leave out fp8=True for second derivatives"):
        jax.grad(lambda weight: first(weight).sum())(args[1])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("tokens", "weights"), [(P("a", "b"), P()), (P(("a", "b")), P(("a", "b")))], ids=["sequence", "fsdp"]
)
def test_no_more_crosses_devices(narrow, any_size_pays, kind, tokens, weights):
    mesh, (own, x) = make_mesh(kind, (2, 2)), block_arguments(tokens=(4, 48))
    own = dict(zip(own, placed(mesh, own.values(), [weights] * 3 + [P()]), strict=True))
    (x,) = placed(mesh, [x], [tokens])
    shardings = jax.tree.map(lambda array: array.sharding, (x, (own, x)))
    with jax.set_mesh(mesh):
        plain = Run(gradient(jaxnorm.fuse(block)), own, x, out_shardings=shardings)
        narrow.clear()
        ours = Run(gradient(jaxnorm.fuse(block, fp8=True)), own, x, out_shardings=shardings)
        assert gemms(gradient(jaxnorm.fuse(block, fp8=True)), own, x) == [True] * 7
    assert narrow and all(call.is_scaled for call in narrow)
    assert_close(ours.results, plain.results, ROUNDING)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())


def test_an_explicit_mesh_that_splits_only_tokens_casts_as_one_device_does(narrow):
    """The model gathers gate and up itself, and leaves the gather of down to its product."""

    def model(own, x):
        return block(own | {name: jax.reshard(own[name], P()) for name in ("gate", "up")}, x)

    mesh, (own, x) = make_mesh("explicit", (2, 1)), block_arguments(tokens=(4, 192))
    expected = jax.jit(gradient(in_fp8(block)))(own, x)
    own = dict(zip(own, placed(mesh, own.values(), [P(("a", "b"))] * 3 + [P()]), strict=True))
    (x,) = placed(mesh, [x], [P(("a", "b"))])
    with jax.set_mesh(mesh):
        plain, ours = (Run(gradient(fn), own, x) for fn in (model, in_fp8(model)))
        calls = jaxnorm.explain(gradient(in_fp8(model)), own, x)
        kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(in_fp8(model), *args)[1], own, x))
    assert {call.backend for call in calls} == {"cuda"}
    assert [call.sizes for call in calls if call.shape == (768, 128)] == ["as it is and transposed"]  # dy
    assert sum("to FP8" in call.sizes or "to_fp8" in call.sizes for call in calls) == 3
    assert sum(array.dtype == jnp.float8_e4m3fn and 768 in array.shape for array in kept) == 2
    assert_close(ours.results, expected, 0.01)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())


@pytest.mark.parametrize(
    ("shape", "specs"),
    [((1, 1), [P("a"), P(None, "b"), P("a", "b")]), ((2, 2), [P("a"), P("b"), P("a")])],
    ids=["one device", "weights over another axis"],
)
def test_a_layer_on_other_explicit_meshes(narrow, shape, specs):
    mesh, args = make_mesh("explicit", shape), (drawn(256, 256), drawn(256, 128), drawn(256, 128))
    expected, sharded = jax.jit(linear_passes)(*args), placed(mesh, args, specs)
    with jax.set_mesh(mesh):
        ours = Run(linear_passes, *sharded)
    assert_close(ours.results[::2], expected[::2], 0.01)
    assert_close(ours.results[1], expected[1], ROUNDING)  # XLA may compute this one, in 16 bits.
    assert ours.traffic.get("all-reduce", 0) <= args[1].size // 2


def test_explain_shows_16_bits_where_xla_shards_k(narrow, any_size_pays):
    args = placed(make_mesh("auto", (2, 1)), [drawn(128, 256), drawn(256, 128)], [P(None, "a"), P("a")])
    assert gemms(jaxnorm.fuse(jnp.matmul, fp8=True), *args) == [False]


def test_inside_shard_map(narrow):
    mesh, args = make_mesh("auto", (2, 1)), block_arguments()
    mapped = jax.shard_map(block, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    assert gemms(gradient(in_fp8(mapped)), *args) == [True] * 7
    assert_close(jax.jit(gradient(in_fp8(mapped)))(*args), jax.jit(gradient(block))(*args), ROUNDING)


def test_an_epilogue_writes_the_activation_in_fp8_alone(narrow):
    jax.jit(gradient(in_fp8(block))).lower(*block_arguments(tokens=(3, 128)))
    forms = [sorted(bool(matrix.cast) for matrix in call.program.results) for call in narrow]
    assert forms[0] == [False, False, True]  # gate, up and the activation
    assert [True, True] in forms  # their cotangents


def test_gradients_of_each_example(narrow):
    def each(fn):
        return jax.jit(jax.vmap(gradient(fn), (0, None)))(drawn(2, 128, 256), drawn(256, 128, scale=0.03))

    assert_close(each(in_fp8(jnp.matmul)), each(jnp.matmul), ROUNDING)


def test_shardings_that_only_jit_knows(narrow, any_size_pays, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda backend=None: 8)
    args, mesh = block_arguments(), make_mesh("auto", (2, 1))
    shardings = jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("a"))
    plain = Run(gradient(jaxnorm.fuse(block)), *args, in_shardings=shardings)
    narrow.clear()
    ours = Run(gradient(jaxnorm.fuse(block, fp8=True)), *args, in_shardings=shardings)
    assert len(narrow) >= 6 and all(call.is_scaled for call in narrow)
    assert_close(ours.results, plain.results, ROUNDING)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())
