"""The epilogues reach the layouts of public models, and the results stay as accurate."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.backends.cuda import device
from tests.fuse import layouts
from tests.fuse.blocks import assert_close, assert_same, fuse, gradient, kept_shapes, norm, normal, scanned
from tests.fuse.layouts import ALL, HEAD, arrays, rotated
from tests.support.meshes import MESH_KINDS, Run

MIXED = "BF16_BF16_F32"
# For each layer, patterns for lines that `explain` must give to kernels in its two passes.
LAYERS = {
    "packed": (layouts.packed, ["N = 64, K = 32, .*rsqrt.*concatenate"] * 2 + [r"K = 64 \+ 64 \+ 64"]),
    "grouped": (
        layouts.grouped,
        ["N = 64, .*rsqrt", "N = 16, .*concatenate", "N = 16, .*tanh", r"K = 64 \+ 16 \+ 16"],
    ),
    "packed axis": (layouts.packed_axis, ["N = 64, .*concatenate"] * 2 + [r"K = 64 \+ 64 \+ 64"]),
    "heads first": (layouts.heads_first, ["rsqrt.*concatenate", "fused_rms_norm_backward"]),
    "there and back": (layouts.there_and_back, ["rsqrt.*stack", "fused_rms_norm_backward"]),
    "parallel block": (
        layouts.parallel_block,
        ["rsqrt"] * 2 + ["fused_rms_norm_backward"] * 2 + ["tanh"] * 2 + [r"K = 64 \+ 64, with add"],
    ),
    "rolls": (rotated(layouts.by_rolls), ["rsqrt.*stack", "fused_rms_norm_backward"]),
    "tiled rolls": (
        rotated(functools.partial(layouts.by_rolls, choose=layouts.tiled_select)),
        ["rsqrt.*stack"],
    ),
    "half a roll": (rotated(layouts.by_half_a_roll), ["rsqrt.*concatenate"]),
    "adapter": (layouts.adapter, [r"K = 32 \+ 8, .*tanh", r"K = 8 \+ 64"]),
    "adapter after a bias": (layouts.adapter_after_bias, [r"K = 32 \+ 8, with add, .*tanh"]),
    "adapter by einsum": (layouts.adapter_by_einsum, [r"K = 32 \+ 8, .*concatenate"]),
    "packed adapter": (layouts.packed_adapter, [r"K = 32 \+ 8, .*concatenate"] * 2),
    "three adapters": (layouts.three_adapters, [r"K = (\d+ \+ ){5}"]),
}


def kernel_lines(fn, *args):
    return [f"{c.operation} {c.sizes}" for c in jaxnorm.explain(fn, *args) if c.backend == "cuda"]


def has_lines(lines, patterns):
    return all(sum(bool(re.search(p, line)) for line in lines) >= patterns.count(p) for p in patterns)


def assert_as_accurate(fn, args, plain_fn=None, exact_fn=None):
    """Each array of the gradient, against float64. Small sums are noisy, so they count as one array.

    The errors are pooled over several cotangents: with one, a scalar's gradient is a single random number.
    """
    on_cpu = jax.default_backend() == "cpu" or jax.default_device.value is not None
    types = jax.eval_shape(plain_fn or fn, args)
    draws = [jax.tree.map(lambda r, seed=seed: normal(seed, *r.shape), types) for seed in range(100, 116)]

    def pullbacks(fn, args):
        def run(args, cotangents):
            results, back = jax.vjp(fn, args)
            return results, back(jax.tree.map(lambda c, r: c.astype(r.dtype), cotangents, results))

        run = jax.jit(run, compiler_options={"xla_allow_excess_precision": False} if on_cpu else None)
        return list(zip(*(jax.tree.leaves(run(args, cotangents)) for cotangents in draws), strict=True))

    ours, plain = (pullbacks(f, args) for f in (fuse(fn), plain_fn or fn))
    with jax.enable_x64():
        exact = pullbacks(exact_fn or fn, jax.tree.map(lambda a: np.asarray(a, "f8"), args))

    def errors(found):
        pairs = [(np.asarray(a, "f8"), np.asarray(e)) for a, e in zip(found, exact, strict=True) if np.any(e)]
        each = [(a[0].size, np.linalg.norm(a - e) / np.linalg.norm(e)) for a, e in pairs]
        return [*(error for n, error in each if n >= 256), np.linalg.norm([error for _, error in each])]

    np.testing.assert_array_less(errors(ours), 1.25 * np.array(errors(plain)))


@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_reach_it(emulated, name):
    layer, patterns = LAYERS[name]
    lines = kernel_lines(gradient(fuse(layer)), arrays())
    assert has_lines(lines, patterns), lines


@pytest.mark.parametrize(
    "name", ["grouped", "parallel block", "rolls", "adapter after a bias", "adapter by einsum"]
)
def test_gradients_are_as_accurate(emulated, name):
    assert_as_accurate(LAYERS[name][0], arrays())


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_on_the_real_kernels(name):
    if device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")
    layer, patterns = LAYERS[name]
    args = arrays(batch=3, tokens=200)
    assert has_lines(kernel_lines(gradient(fuse(layer)), args), patterns)
    assert_as_accurate(layer, args)


def lowered(fn, *args):
    return jax.jit(gradient(fuse(fn))).lower(*args).as_text()


@pytest.mark.parametrize("layer", [layouts.there_and_back, layouts.parallel_block])
def test_heads_that_are_transposed_back_never_move(emulated, layer):
    assert not re.search(r"tensor<2x4x64x\d+x", lowered(layer, arrays()))


def test_a_concatenation_that_a_gemm_reads_is_never_made(emulated):
    assert not re.search("tensor<2x64x(128|256)x", lowered(layouts.parallel_block, arrays()))


def cut(*runs, then=jnp.tanh):
    return lambda p: [then(part) for y in [p["x"] @ p["qkv"]] for part in (y[..., run] for run in runs)]


def joined(p, reread=False):
    both = jnp.concatenate([p["x"] @ p["w"], jnp.tanh(p["x"] @ p["qkv"][:, :64])], -1)
    return both @ p["down"], both.max(-1) if reread else None


NEAR_MISSES = {
    "overlapping parts": cut(np.s_[:72], np.s_[64:]),
    "a gap between parts": cut(np.s_[:56], np.s_[64:]),
    "odd parts": cut(np.s_[:61], np.s_[61:]),
    "strided parts": cut(np.s_[::2], np.s_[1::2]),
    "parts within heads": lambda p: jnp.split(layouts.heads(p["x"] @ p["qkv"]), [4], -1),
    "parts that cut a head": lambda p: jnp.split(
        jnp.einsum("btd,dhq->bthq", p["x"], p["w"].reshape(-1, 4, HEAD)).reshape(2, -1, ALL), [24], -1
    ),
    "a bias for each token": lambda p: jnp.split(p["x"] @ p["qkv"] + p["x"][..., :1], 3, -1),
    "a concatenation that is read again": functools.partial(joined, reread=True),
    "rolls with another mask": rotated(
        lambda x: layouts.by_rolls(x, lambda odd, *c: jnp.where(odd == 0, *c))
    ),
    "rolls with a traced mask": lambda p: layouts.by_rolls(
        layouts.heads(p["x"] @ p["w"]), lambda _, *cases: jnp.where(p["gain"] > 0, *cases)
    ),
    "a table for each head": lambda p: layouts.heads(p["x"] @ p["w"]).swapaxes(1, 2) * p["w"][:4, :8, None],
    "a sum over the heads": lambda p: jnp.tanh(layouts.heads(p["x"] @ p["w"]).swapaxes(1, 2)).sum(1),
    "a decision on a part": cut(
        np.s_[:64], np.s_[64:], then=lambda t: jnp.where(t > 0, jnp.abs(t), 1) ** 0.5
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_meaning(emulated, name):
    assert_same(gradient, NEAR_MISSES[name], arrays(tokens=8))


def test_a_batch_of_one_is_cut_too(emulated):
    assert_same(gradient, layouts.packed, arrays(batch=1))
    assert any(len(call.terms) == 3 for call in emulated)


def test_parts_that_meet_again_stay_one_gemm(emulated):
    def gated(p):
        gate, up = jnp.split(p["x"] @ p["qkv"], 2, -1)
        return jax.nn.silu(gate) * up

    assert has_lines(kernel_lines(fuse(gated), arrays()), ["N = 192, .*logistic"])


@pytest.mark.parametrize(("tokens", "widths"), [(8192, ["1024"] * 3), (2048, ["3072"]), (8, ["3072"])])
def test_auto_cuts_a_gemm_only_if_it_has_many_rows(emulated, tokens, widths):
    def layer(x, w):
        return [jnp.tanh(part) for part in jnp.split(x @ w, 3, -1)]

    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((tokens, 1024), (1024, 3072)))
    calls = jaxnorm.explain(jaxnorm.fuse(layer), *types)
    assert [re.match(r"N = (\d+)", call.sizes)[1] for call in calls] == widths


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: gradient(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)),
        lambda f: gradient(lambda p: jax.vmap(lambda x: f(p | {"x": x}))(jnp.stack([p["x"], p["x"] ** 2]))),
    ],
    ids=["checkpoint", "vmap"],
)
def test_under_transforms(emulated, transform):
    assert_same(transform, lambda p: (cut(np.s_[:64], np.s_[64:])(p), joined(p)), arrays(tokens=8))


@pytest.mark.parametrize(
    ("kind", "weights", "is_cut"),
    [("explicit", P(), True), ("auto", P(None, "data"), False)],
)
def test_no_more_moves_between_devices(emulated, any_size_pays, kind, weights, is_cut):
    def layers(p):
        return cut(np.s_[:64], np.s_[64:96], np.s_[96:])(p), joined(p)

    mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model"), axis_types=MESH_KINDS[kind])
    specs = {"x": P("data"), "qkv": weights, "down": weights}
    args = {n: jax.device_put(a, NamedSharding(mesh, specs.get(n, P()))) for n, a in arrays(batch=4).items()}
    with jax.set_mesh(mesh):
        ours, plain = (Run(gradient(fn), args) for fn in (jaxnorm.fuse(layers), layers))
    assert_close(ours.results, plain.results, 0.05)
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values())
    assert any(call.cols == 96 for call in emulated) == is_cut


def language_model(p, dot=lambda x, w: jnp.dot(x, w, precision=MIXED)):
    x = p["x"] + dot(jax.nn.gelu(dot(norm(p["x"], p["bias"][:32]), p["wide"][:, :128])), p["down"])
    logits = dot(norm(x, p["bias"][32:64]), p["qkv"])
    labels = jnp.arange(x.size // 32).reshape(*x.shape[:2], 1) % 192
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, -1)


def exact_dot(x, w):
    return jnp.dot(x, w, precision="highest")


@jax.custom_vjp
def rounding_dot(x, w):
    """What that precision means on a GPU. On the CPU, XLA rounds nothing."""
    return exact_dot(rounded(x), rounded(w))


def rounded(x):
    return lax.reduce_precision(x, 8, 7)


rounding_dot.defvjp(
    lambda x, w: (rounding_dot(x, w), (rounded(x), rounded(w))),
    lambda factors, cotangent: jax.vjp(exact_dot, *factors)[1](rounded(cotangent)),
)


def assert_mixed_precision_is_fused():
    args = arrays(jnp.float32)
    lines = kernel_lines(gradient(fuse(language_model)), args)
    assert has_lines(
        lines, ["fused_rms_norm", "tanh", "tanh", "K = 128, with add", "linear_cross_entropy"]
    ), lines
    plain, exact = (functools.partial(language_model, dot=dot) for dot in (rounding_dot, exact_dot))
    assert_as_accurate(language_model, args, plain, exact)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its CPU lacks a product of bfloat16 into float32")
def test_mixed_precision(emulated):
    assert_mixed_precision_is_fused()


@pytest.mark.gpu
def test_mixed_precision_on_the_real_kernels():
    if device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")
    assert_mixed_precision_is_fused()


def test_a_factor_is_kept_after_its_cast(emulated):
    def layer(x, up, down):
        with jax.default_matmul_precision(MIXED):
            return jnp.tanh(x @ up) @ down

    args = [normal(0, *shape, dtype=jnp.float32) for shape in ((24, 16), (16, 32), (32, 8))]
    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fuse(layer), *args)[1], *args))
    assert sorted(str(array.dtype) for array in kept if array.shape == (24, 32)) == ["bfloat16", "float32"]


@pytest.mark.parametrize(
    ("precision", "is_advised"), [(None, True), ("highest", False), ("TF32_TF32_F32", False)]
)
def test_explain_suggests_mixed_precision(emulated, precision, is_advised):
    layer = fuse(lambda p: jnp.tanh(jnp.dot(p["x"], p["w"], precision=precision)))
    (call,) = jaxnorm.explain(layer, arrays(jnp.float32))
    assert (MIXED in call.reason) == is_advised


def looped(p, x):
    hidden = checkpoint_name(jax.nn.gelu(x @ p["up"]), "hidden")
    return x + hidden @ p["down"]


def test_a_scan_does_not_stack_a_cheap_value_for_its_name(emulated):
    weights = {"up": normal(0, 3, 16, 48), "down": normal(1, 3, 48, 16)}
    assert kept_shapes(fuse(scanned(looped)), weights, normal(2, 8, 16)).count((3, 8, 48)) == 1
