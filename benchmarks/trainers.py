"""Qwen3-0.6B under the losses that trainers write: with metrics, shifted by a token, and in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks import models
from benchmarks.case import Case, Contender, Random
from benchmarks.models import Model, Weights

WHOLE = models.MODELS["Qwen3-0.6B"]
SUPERVISED = WHOLE._replace(layers=4, batch=4)
POLICY = WHOLE._replace(layers=4, sequence=1024)
COMPLETION, CHUNK, TEMPERATURE = 768, 128, 0.9  # The other 256 tokens of a sequence are its prompt.


def hidden(model: Model, weights: Weights, tokens: jax.Array) -> jax.Array:
    stacking: models.Stacking = "unrolled" if isinstance(weights["layers"], list) else "checkpointed"
    x = models.run_layers(model, stacking, weights["layers"], weights["embedding"][tokens])
    return models.rms_norm(model, x, weights["final_norm"])


def head(weights: Weights, x: jax.Array) -> jax.Array:
    return (x @ weights["embedding"].T).astype(jnp.float32)


def pretraining(model: Model, logs_accuracy: bool, weights: Weights, tokens: Any, labels: Any) -> Any:
    logits = head(weights, hidden(model, weights, tokens))
    loss = -(jax.nn.one_hot(labels, model.vocabulary) * jax.nn.log_softmax(logits)).sum(-1).mean()
    return loss, (logits.argmax(-1) == labels).mean() if logs_accuracy else None


def supervised(model: Model, weights: Weights, tokens: jax.Array) -> Any:
    """The shift leaves a number of tokens that is no multiple of 8."""
    logits, counted = head(weights, hidden(model, weights, tokens))[:, :-1], tokens[:, 1:] != 0
    targets = jax.nn.one_hot(tokens[:, 1:], model.vocabulary) * counted[..., None].astype(jnp.float32)
    return -jnp.sum(targets * jax.nn.log_softmax(logits)) / counted.sum(), None


def scores(logits: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each chosen token, and the entropy of the policy that chose it."""
    logits /= TEMPERATURE
    picked = jnp.take_along_axis(logits, chosen[..., None], -1)[..., 0]
    log_p = jax.nn.log_softmax(logits)
    return picked - jax.nn.logsumexp(logits, -1), -(jax.nn.softmax(log_p) * log_p).sum(-1)


def grpo(model: Model, chunk: int | None, weights: Weights, tokens: Any, advantages: jax.Array) -> Any:
    """The entropy is only logged. Each chunk computes its logits again in the backward pass."""
    x, chosen = hidden(model, weights, tokens), tokens[:, -COMPLETION:]
    if chunk is None:
        log_p, entropy = scores(head(weights, x)[:, -COMPLETION - 1 : -1], chosen)
    else:
        arrays = (x[:, -COMPLETION - 1 : -1], chosen)
        chunks = [a.reshape(model.batch, -1, chunk, *a.shape[2:]).swapaxes(0, 1) for a in arrays]
        found = jax.lax.map(jax.checkpoint(lambda pair: scores(head(weights, pair[0]), pair[1])), chunks)
        log_p, entropy = (a.swapaxes(0, 1).reshape(chosen.shape) for a in found)
    ratio = jnp.exp(log_p - jax.lax.stop_gradient(log_p))
    gains = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    return -gains.mean(), entropy.mean()


def _step(loss: Callable[..., Any], fused: bool) -> Callable[..., Any]:
    return jax.grad(jaxnorm.fuse(loss, backend="auto") if fused else loss, has_aux=True)


def _case(name: str, loss: Callable[..., Any], inputs: tuple[Any, ...], *others: Contender) -> Case:
    contenders = [Contender("xla", _step(loss, False)), Contender("jaxnorm", _step(loss, True)), *others]
    return Case(name, inputs, contenders, scratch=True)


def _unrolled_inputs(model: Model) -> tuple[Any, ...]:
    weights, tokens, _ = models.whole_inputs(model)
    return weights | {"layers": models.layers_inputs(model, "unrolled")[0]}, tokens


def suite() -> list[Case]:
    with_accuracy, alone = (functools.partial(pretraining, WHOLE, flag) for flag in (True, False))
    without = Contender("jaxnorm with no accuracy", _step(alone, True))
    rollouts = (*_unrolled_inputs(POLICY), Random((POLICY.batch, 1), jnp.float32))
    return [
        _case("whole, with an accuracy", with_accuracy, models.whole_inputs(WHOLE), without),
        _case("supervised", functools.partial(supervised, SUPERVISED), _unrolled_inputs(SUPERVISED)),
        _case("GRPO", functools.partial(grpo, POLICY, None), rollouts),
        _case("GRPO in chunks", functools.partial(grpo, POLICY, CHUNK), rollouts),
    ]
