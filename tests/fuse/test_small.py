"""What "auto" leaves to XLA for its size."""

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from jaxnorm.backends.cuda import costs
from tests.fuse.blocks import arguments, assert_close, block, gradient, kernels, scanned


def bfloat16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def layer_types(tokens, width, hidden):
    weights = {
        "gate": bfloat16(width, hidden),
        "up": bfloat16(width, hidden),
        "down": bfloat16(hidden, width),
    }
    return {"weight": bfloat16(width), **weights}, bfloat16(*tokens, width)


def test_a_decode_step_gets_no_kernel(emulated):
    assert kernels(jaxnorm.fuse(block), *layer_types((8, 1), 4096, 14336)) == []


def test_a_tiny_training_step_gets_no_kernel_whatever_the_cost_model_says(emulated, monkeypatch):
    monkeypatch.setattr(costs, "_gemm_pays", lambda call: True)
    calls = jaxnorm.explain(gradient(jaxnorm.fuse(block)), *layer_types((16, 96), 128, 384))
    assert {call.backend for call in calls} == {"reference"}
    too_small = {call.operation for call in calls if "so small" in call.reason}
    assert too_small == {"rms_norm", "rms_norm_backward", "dot_general"}


def test_the_size_is_that_after_an_outer_vmap(emulated):
    mapped = gradient(jax.vmap(jaxnorm.fuse(block), (None, 0)))
    assert {"rms_norm", "flex_gemm"} <= set(kernels(mapped, *layer_types((256, 64), 1024, 3072)))


@pytest.mark.parametrize("layers", [(), (3,)], ids=["unrolled", "scan"])
def test_what_is_left_to_xla_has_the_same_gradients(emulated, layers):
    function, args = scanned(block) if layers else block, arguments(*layers)
    fused = jax.jit(gradient(jaxnorm.fuse(function)))
    assert kernels(fused, *args) == []
    assert_close(fused(*args), jax.jit(gradient(function))(*args))


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "is_fused"),
    [
        (16384, 1024, 151936, True),
        (8192, 768, 32000, True),
        (4096, 4096, 128256, True),
        (32768, 4096, 32000, False),
        (8192, 1024, 8192, False),
        (256, 768, 32000, False),
        (2**20, 1024, 256, False),
    ],
)
def test_a_loss_needs_many_logits_and_many_for_each_token(emulated, tokens, width, vocabulary, is_fused):
    def loss(x, weight, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(jnp.float32(x @ weight)), labels[:, None], -1).mean()

    types = bfloat16(tokens, width), bfloat16(width, vocabulary), jax.ShapeDtypeStruct((tokens,), jnp.int32)
    calls = jaxnorm.explain(jax.value_and_grad(jaxnorm.fuse(loss)), *types)
    (call,) = (call for call in calls if call.operation == "linear_cross_entropy")
    assert (call.backend == "cuda", "as fast" in call.reason) == (is_fused, not is_fused)
    assert "linear_cross_entropy" in kernels(jaxnorm.fuse(loss, backend="cuda"), *types)
