"""The head and its loss: against the bare GEMMs, plain JAX, a chunked XLA version, and Liger."""

import functools

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks.case import Case, Contender, Integers, Random

# (tokens, D, V) of Qwen3-0.6B, Gemma3-1B, Llama-1B and Llama-8B. The weight is a (V, D) table.
SHAPES = [(16384, 1024, 151936), (16384, 1152, 262144), (8192, 2048, 128256), (8192, 4096, 128256)]
GPT2 = (16384, 768, 50257)
# All but the third take a small head's steps. The weight is (D, V), the slower layout.
SMALL_SHAPES = [(16384, 1024, 256), (8192, 1024, 8192), (8192, 768, 32000), (32768, 4096, 32000)]
CHUNKS = 8


def ours(x, weight, labels, transpose_weight=True, **options):
    return jaxnorm.linear_cross_entropy(
        x, weight, labels, transpose_weight=transpose_weight, **options
    ).mean()


def with_metrics(x, weight, labels):
    """The loss, and beside it the mean entropy and the accuracy."""
    losses, entropy, predicted = jaxnorm.linear_cross_entropy(
        x, weight, labels, transpose_weight=True, return_entropy=True, return_argmax=True
    )
    return losses.mean(), (entropy.mean(), (predicted == labels).mean())


def plain_with_metrics(x, weight, labels):
    z = _logits(x, weight).astype(jnp.float32)
    log_p = jax.nn.log_softmax(z)
    loss = -(log_p * jax.nn.one_hot(labels, z.shape[-1])).sum(-1).mean()
    return loss, (-(jnp.exp(log_p) * log_p).sum(-1).mean(), (z.argmax(-1) == labels).mean())


def _logits(x, weight, transpose_weight=True):
    return x @ (weight.T if transpose_weight else weight)


def indexed(x, weight, labels, **layout):
    """The arithmetic of `optax.softmax_cross_entropy_with_integer_labels`."""
    z = _logits(x, weight, **layout).astype(jnp.float32)
    return (jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[:, None], -1)[:, 0]).mean()


def one_hot(x, weight, labels, **layout):
    z = _logits(x, weight, **layout).astype(jnp.float32)
    return -(jax.nn.log_softmax(z) * jax.nn.one_hot(labels, z.shape[-1])).sum(-1).mean()


def chunked(x, weight, labels):
    chunks = x.reshape(CHUNKS, -1, x.shape[-1]), labels.reshape(CHUNKS, -1)
    return jax.lax.map(jax.checkpoint(lambda chunk: one_hot(chunk[0], weight, chunk[1])), chunks).mean()


def bare(x, weight, **layout):
    """The three GEMMs. The logits stand in for their own cotangent."""
    z, pullback = jax.vjp(functools.partial(_logits, **layout), x, weight)
    return pullback(jax.lax.optimization_barrier(z))


def _liger_inputs(x, weight, labels):
    return x.detach().requires_grad_(), weight.detach().requires_grad_(), labels.long()


def _liger(x, weight, labels):
    import torch
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    loss, *_ = LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels)
    return loss, torch.autograd.grad(loss, (x, weight))


def _step(name, loss, **options):
    return Contender(name, jax.value_and_grad(functools.partial(loss, **options), (0, 1)))


def _inputs(tokens, width, vocabulary, transpose_weight=True):
    weight = Random((vocabulary, width) if transpose_weight else (width, vocabulary), scale=width**-0.5)
    return Random((tokens, width)), weight, Integers((tokens,), vocabulary)


def _named(what, shape):
    return f"{what}, {' x '.join(map(str, shape))}"


def _with_gradients(shape):
    contenders = [
        Contender("bare", bare, takes=2),
        _step("jaxnorm", ours),
        _step("jaxnorm, recompute", ours, recompute=True),
        _step("xla", one_hot),
        _step("xla, as optax", indexed),
        _step("xla, chunked", chunked),
        Contender("liger", _liger, _liger_inputs, needs="liger_kernel"),
    ]
    return Case(_named("gradients", shape), _inputs(*shape), contenders, scratch=True)


def _untied(shape):
    contenders = [
        Contender("bare", functools.partial(bare, transpose_weight=False), takes=2),
        _step("jaxnorm", ours, transpose_weight=False),
        _step("xla", one_hot, transpose_weight=False),
    ]
    return Case(_named("gradients, (D, V) weight", shape), _inputs(*shape, False), contenders, scratch=True)


def _small(shape):
    """By the wall clock, since launches and any wait by the host count at these sizes."""
    losses = [("jaxnorm", ours), ("xla", one_hot), ("xla", indexed)]
    contenders = [_step(name, loss, transpose_weight=False) for name, loss in losses]
    return Case(_named("small head, wall", shape), _inputs(*shape, False), contenders, clock="wall")


def _alone(shape):
    contenders = [Contender("bare", _logits, takes=2), Contender("jaxnorm", ours), Contender("xla", indexed)]
    return Case(_named("loss alone", shape), _inputs(*shape), contenders, scratch=True)


def _small_alone(shape):
    losses = [("jaxnorm", ours), ("xla", one_hot), ("xla", indexed)]
    contenders = [Contender(name, functools.partial(loss, transpose_weight=False)) for name, loss in losses]
    return Case(_named("small head alone, wall", shape), _inputs(*shape, False), contenders, clock="wall")


def _with_metrics(shape):
    contenders = [
        Contender("jaxnorm", jax.value_and_grad(with_metrics, (0, 1), has_aux=True)),
        _step("jaxnorm, no metrics", ours),
        Contender("xla", jax.value_and_grad(plain_with_metrics, (0, 1), has_aux=True)),
    ]
    return Case(_named("gradients, entropy and argmax", shape), _inputs(*shape), contenders, scratch=True)


def suite():
    return [
        *map(_with_gradients, (*SHAPES, GPT2)),
        *map(_untied, (SHAPES[0], SHAPES[-1])),
        *map(_alone, SHAPES),
        *map(_small, SMALL_SHAPES),
        *map(_small_alone, SMALL_SHAPES),
        *map(_with_metrics, (SHAPES[0], SHAPES[-1])),
    ]
