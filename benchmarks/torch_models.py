"""The models of `models.py` in PyTorch, under `torch.compile`. It is not imported until one runs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import models
from benchmarks.case import Contender
from benchmarks.models import Model, Weights


def _rms_norm(model: Model, x: Any, weight: Any) -> Any:
    wide, weight = x.float(), weight.float()
    normalised = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (normalised * (1 + weight if model.gemma else weight)).to(x.dtype)


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    import torch

    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _linear(x: Any, weight: Any) -> Any:
    """For torchao, each matrix is a module."""
    return weight(x) if callable(weight) else x @ weight


def _layer(model: Model, tables: tuple[Any, Any], x: Any, weights: Weights) -> Any:
    from torch.nn import functional

    y = _rms_norm(model, x, weights["attention_norm"])
    q, k, v = (_linear(y, weights[name]).unflatten(-1, (-1, model.head_width)) for name in "qkv")
    if model.qk_norm:
        q, k = _rms_norm(model, q, weights["q_norm"]), _rms_norm(model, k, weights["k_norm"])
    q, k, v = (heads.transpose(1, 2) for heads in (_rotate(q, *tables), _rotate(k, *tables), v))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    y = _linear(attended.transpose(1, 2).flatten(2), weights["out"])
    x = x + (_rms_norm(model, y, weights["post_attention_norm"]) if model.gemma else y)

    y = _rms_norm(model, x, weights["mlp_norm"])
    gate = _linear(y, weights["gate"])
    gate = functional.gelu(gate, approximate="tanh") if model.gemma else functional.silu(gate)
    y = _linear(gate * _linear(y, weights["up"]), weights["down"])
    return x + (_rms_norm(model, y, weights["post_mlp_norm"]) if model.gemma else y)


def _checkpointed_layer(model: Model, tables: tuple[Any, Any], x: Any, weights: Weights) -> Any:
    from torch.utils.checkpoint import checkpoint

    return checkpoint(_layer, model, tables, x, weights, use_reentrant=False, preserve_rng_state=False)


def _head(model: Model, x: Any, final_norm: Any, embedding: Any, labels: Any) -> Any:
    from torch.nn import functional

    logits = (_rms_norm(model, x, final_norm) @ embedding.T).float()
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """All layers share one compiled function, as they share the body of a `scan` in JAX."""
    import torch

    return torch.compile(function, dynamic=False, fullgraph=True)


def _arguments(model: Model, weights: Weights, tokens: Any, labels: Any) -> tuple[Any, ...]:
    """Each layer gets weights of its own. A slice of a stack would have a gradient of the stack's size."""
    layers = [{name: stack[i] for name, stack in weights["layers"].items()} for i in range(model.layers)]
    weights = jax.tree.map(lambda w: w.detach().clone().requires_grad_(), weights | {"layers": layers})
    return weights, _tables(model, tokens.device), tokens.long(), labels.long()


def _tables(model: Model, device: Any) -> tuple[Any, ...]:
    import torch

    return tuple(torch.as_tensor(np.array(table), device=device) for table in models.rotary_tables(model))


def _with_cudnn_attention() -> Any:
    """The JAX models use it too. The CPU has only the others."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    kernels = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels, set_priority=True)


def _gradients(model: Model, weights: Weights, tables: tuple[Any, Any], tokens: Any, labels: Any) -> Weights:
    import torch

    x = torch.nn.functional.embedding(tokens, weights["embedding"])
    x = x * model.width**0.5 if model.gemma else x
    with _with_cudnn_attention():
        for layer in weights["layers"]:
            x = _compiled(_checkpointed_layer)(model, tables, x, layer)
        loss = _compiled(_head)(model, x, weights["final_norm"], weights["embedding"], labels)
        leaves, tree = jax.tree.flatten(weights)
        return tree.unflatten(torch.autograd.grad(loss, leaves))


def whole_gradient(model: Model) -> Contender:
    """The gradient of `models.whole_loss`, with every layer under a checkpoint as it is there."""
    function, setup = functools.partial(_gradients, model), functools.partial(_arguments, model)
    return Contender("pytorch", function, setup, needs="torch")


def _torchao_arguments(model: Model, layers: list[Weights], x: Any) -> tuple[Any, ...]:
    import torch
    from torchao.float8 import convert_to_float8_training

    def parameter(weight: Any) -> Any:
        if weight.ndim == 1:
            return weight.detach().clone().requires_grad_()
        linear = torch.nn.Linear(*weight.shape, bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight.detach().T.contiguous())
        return convert_to_float8_training(linear)

    return jax.tree.map(parameter, layers), _tables(model, x.device), x.detach().requires_grad_()


def _torchao_gradients(model: Model, layers: list[Weights], tables: tuple[Any, Any], x: Any) -> Any:
    import torch

    y, leaves = x, [leaf.weight if callable(leaf) else leaf for leaf in jax.tree.leaves(layers)]
    with _with_cudnn_attention():
        for layer in layers:
            y = _compiled(_layer)(model, tables, y, layer)
        return torch.autograd.grad(_compiled(_mean_square)(y), [*leaves, x])


def _mean_square(x: Any) -> Any:
    return x.float().square().mean()


def torchao_gradient(model: Model) -> Contender:
    """The gradient of `models.layers_loss`, unrolled, in torchao's FP8 with a scale for each tensor."""
    function, setup = (functools.partial(own, model) for own in (_torchao_gradients, _torchao_arguments))
    return Contender("torchao", function, setup, needs="torchao")
