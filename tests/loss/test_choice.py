"""Each device takes the steps of a small head or of a large one, by its own share of the work."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm import linear_cross_entropy
from jaxnorm.backends.cuda import costs
from tests.loss.harness import QUICK, both_passes
from tests.loss.oracle import check, draw
from tests.support.meshes import make_mesh


def total(x, weight, labels):
    return linear_cross_entropy(x, weight, labels).sum()


def plain(x, weight, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(jnp.float32(x @ weight)), labels[:, None], -1).sum()


def types(*shape, mesh=None):
    *tokens, width, vocabulary = shape
    rows, whole = (mesh and NamedSharding(mesh, spec) for spec in (P(("a", "b")), P()))
    return (
        jax.ShapeDtypeStruct((*tokens, width), jnp.bfloat16, sharding=rows),
        jax.ShapeDtypeStruct((width, vocabulary), jnp.bfloat16, sharding=whole),
        jax.ShapeDtypeStruct(tokens, jnp.int32, sharding=rows),
    )


def sorts_and_waits(loss, *arguments):
    """The host waits for the condition of a loop."""
    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arguments).as_text()
    assert ("stablehlo.sort" in text) == ("stablehlo.while" in text)
    return "stablehlo.sort" in text


@pytest.mark.parametrize(
    ("shape", "is_large"),
    [((65536, 1024, 256), False), ((32768, 4096, 32000), False), ((8192, 768, 32000), True)],
)
def test_only_a_large_head_sorts_its_labels_and_waits(emulated, shape, is_large):
    assert sorts_and_waits(total, *types(*shape)) == is_large
    assert emulated


@pytest.mark.parametrize("loss", [total, jaxnorm.fuse(plain)], ids=["direct", "fused"])
def test_the_tokens_of_a_vmap_count(emulated, loss):
    assert not sorts_and_waits(loss, *types(1024, 768, 32000))
    assert sorts_and_waits(lambda *a: jax.vmap(loss, (0, None, 0))(*a).sum(), *types(8, 1024, 768, 32000))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_device_counts_its_own_tokens(monkeypatch, kind):
    asked, mesh = [], make_mesh(kind)
    monkeypatch.setattr(costs, "is_small_head", lambda *sizes: not asked.append(sizes))
    with jax.set_mesh(mesh):
        jax.jit(lambda *a: total(*a)).lower(*types(64, 16, 32, mesh=mesh)).compile(QUICK)
    assert asked[-1] == (8, 16, 32, False)


@pytest.mark.parametrize("small_pass", ["forward", "backward"])
def test_the_two_passes_may_choose_differently(emulated, monkeypatch, small_pass):
    """A `vmap` of the pullback alone makes that happen."""
    problem = draw(spread=8)._replace(bias=None)

    def loss(x, weight):
        return linear_cross_entropy(x, weight, problem.labels, softcap=20.0, backend="cuda")

    monkeypatch.setattr(costs, "is_small_head", lambda *sizes: small_pass == "forward")
    losses, pullback = jax.jit(lambda *a: jax.vjp(loss, *a), compiler_options=QUICK)(*problem[:2])
    monkeypatch.setattr(costs, "is_small_head", lambda *sizes: small_pass == "backward")
    dx, dweight = jax.jit(lambda f, g: f(g), compiler_options=QUICK)(pullback, problem.g)
    check({"losses": losses, "x": dx, "weight": dweight}, problem, softcap=20.0)


def test_a_tiny_head_gets_no_kernel(emulated):
    calls = jaxnorm.explain(both_passes, draw((1024,), width=128, vocabulary=256))
    assert [call.backend for call in calls] == ["reference"] * 2


@pytest.mark.parametrize(("tokens", "kernels"), [(128, (0, 0)), (256, (0, 1)), (1024, (1, 1))])
def test_few_logits_get_no_kernel_and_sooner_one_for_gradients(emulated, tokens, kernels):
    for function, wanted in zip((total, jax.grad(total)), kernels, strict=True):
        emulated.clear()
        jax.jit(lambda *a, f=function: f(*a)).lower(*types(tokens, 768, 32000))
        assert len(emulated) == wanted


def test_xla_reads_the_logits_of_a_tiny_head_once(emulated):
    text = jax.jit(lambda *a: total(*a)).lower(*types(64, 16, 40)).as_text()
    assert len(re.findall(r"stablehlo.reduce.*dimensions = \[1\].*tensor<64x40xf32>", text)) == 1


def test_x_is_masked_only_when_needed_if_the_head_has_few_classes(emulated):
    def branches(loss, *shape):
        return "stablehlo.case" in jax.jit(jax.grad(loss, 1)).lower(*types(*shape)).as_text()

    assert branches(total, 65536, 1024, 256)
    assert not branches(total, 8192, 1024, 8192) and not branches(total, 16384, 1024, 256)
