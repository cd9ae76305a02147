"""One layer of a mixture of experts: the router, dispatch, SwiGLU experts and combine."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnorm
from benchmarks.case import Case, Contender, Random


class Mixture(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    k: int
    skew: float = 0.0  # is added to the logits of the first eighth of the experts


MIXTURES = {
    "Qwen3-30B": Mixture(16384, 2048, 768, 128, 8),
    "OLMoE": Mixture(16384, 2048, 1024, 64, 8),
    "Mixtral": Mixture(8192, 4096, 14336, 8, 2),
}
SKEWS = {"Qwen3-30B": 1.13, "OLMoE": 1.47, "Mixtral": 6.0}  # These give that eighth half of all rows.
DECODE_TOKENS = (8, 32, 256)


def inputs(mixture: Mixture) -> tuple[Any, ...]:
    """The weights, the tokens and the result's cotangent."""
    tokens, width, hidden, experts, *_ = mixture
    first = Random((experts, width, hidden), scale=width**-0.5)
    weights = {
        "router": Random((width, experts), scale=width**-0.5),
        "gate": first,
        "up": first,
        "down": Random((experts, hidden, width), scale=hidden**-0.5),
    }
    return weights, Random((tokens, width)), Random((tokens, width))


def router_bias(mixture: Mixture) -> np.ndarray:
    return np.float32(mixture.skew) * (np.arange(mixture.experts) < mixture.experts // 8)


def route(mixture: Mixture, weights: Any, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's scores, the order of its copies by expert, and how many each expert gets."""
    logits = (x @ weights["router"]).astype(jnp.float32) + router_bias(mixture)
    top, chosen = lax.top_k(logits, mixture.k)
    sizes = jnp.bincount(chosen.ravel(), length=mixture.experts)
    return jax.nn.softmax(top).astype(x.dtype), jnp.argsort(chosen.ravel()), sizes


def swiglu(weights: Any, rows: jax.Array, sizes: jax.Array, dot: Callable[..., jax.Array]) -> jax.Array:
    hidden = jax.nn.silu(dot(rows, weights["gate"], sizes)) * dot(rows, weights["up"], sizes)
    return dot(hidden, weights["down"], sizes)


@jax.custom_vjp
def permute(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows[order]


permute.defvjp(
    lambda rows, order: (rows[order], order), lambda order, cotangent: (cotangent[jnp.argsort(order)], None)
)


def gathering_layer(mixture: Mixture, weights: Any, x: jax.Array, dot: Any = lax.ragged_dot) -> jax.Array:
    """As tuned code has it, with a `custom_vjp` that avoids scatters."""
    scores, order, sizes = route(mixture, weights, x)
    y = swiglu(weights, permute(jnp.repeat(x, mixture.k, 0), order), sizes, dot)
    return jnp.einsum("tkd,tk->td", permute(y, jnp.argsort(order)).reshape(*scores.shape, -1), scores)


def scattering_layer(mixture: Mixture, weights: Any, x: jax.Array) -> jax.Array:
    """As one would first write it."""
    scores, order, sizes = route(mixture, weights, x)
    y = swiglu(weights, x[order // mixture.k], sizes, lax.ragged_dot) * scores.ravel()[order, None]
    return jnp.zeros_like(x).at[order // mixture.k].add(y)


def both_passes(layer: Callable[..., jax.Array]) -> Callable[..., Any]:
    def step(weights: Any, x: jax.Array, cotangent: jax.Array) -> Any:
        y, pullback = jax.vjp(layer, weights, x)
        y, cotangent = lax.optimization_barrier((y, cotangent))  # As in a model, the passes cannot overlap.
        return y, pullback(cotangent)

    return step


def _even_groups(mixture: Mixture, weights: Any, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    """The factors of the six GEMMs, with gate and up as one and the same number of rows for each expert."""
    rows, dy = (
        jnp.tile(a, (mixture.k, 1)).reshape(mixture.experts, -1, mixture.width) for a in (x, cotangent)
    )
    first = jnp.concatenate([weights["gate"], weights["up"]], -1)
    return rows, first, rows @ weights["up"], weights["down"], dy, rows @ first


def _six_gemms(rows: Any, first: Any, hidden: Any, down: Any, dy: Any, dfirst: Any) -> list[jax.Array]:
    return [rows @ first, hidden @ down, dy @ down.mT, hidden.mT @ dy, dfirst @ first.mT, rows.mT @ dfirst]


def torch_layer(mixture: Mixture, weights: Any, x: Any, bias: Any) -> Any:
    import torch

    top, chosen = ((x @ weights["router"]).float() + bias).topk(mixture.k)
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(bias), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // mixture.k], weights["first"], ends).chunk(2, -1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights["down"], ends)
    return (y[order.argsort()].view(*top.shape, -1) * top.softmax(-1).to(x.dtype)[..., None]).sum(1)


def _torch_arguments(mixture: Mixture, weights: Any, x: Any, cotangent: Any) -> tuple[Any, ...]:
    """PyTorch gets gate and up as one weight."""
    import torch

    first = torch.cat([weights["gate"], weights["up"]], -1)
    own = {"router": weights["router"], "first": first, "down": weights["down"]}
    own, x = jax.tree.map(lambda tensor: tensor.detach().requires_grad_(), (own, x))
    bias = torch.as_tensor(router_bias(mixture), device=x.device)
    return torch.compile(functools.partial(torch_layer, mixture), dynamic=False), own, x, bias, cotangent


def _torch_both_passes(layer: Any, weights: Any, x: Any, bias: Any, cotangent: Any) -> Any:
    import torch

    y = layer(weights, x, bias)
    return y, torch.autograd.grad(y, [*weights.values(), x], cotangent)


def _fused(layer: Callable[..., jax.Array], mixture: Mixture) -> Callable[..., jax.Array]:
    return jaxnorm.fuse(functools.partial(layer, mixture), backend="auto")


def _tokamax_layer(mixture: Mixture, weights: Any, x: jax.Array) -> jax.Array:
    return gathering_layer(mixture, weights, x, importlib.import_module("tokamax").ragged_dot)


def _training(name: str, mixture: Mixture) -> Case:
    contenders = [
        Contender("bare", _six_gemms, functools.partial(_even_groups, mixture)),
        Contender("jaxnorm", both_passes(_fused(gathering_layer, mixture))),
        Contender("jaxnorm, scatter-add", both_passes(_fused(scattering_layer, mixture))),
        Contender(
            "jaxnorm, skewed", both_passes(_fused(gathering_layer, mixture._replace(skew=SKEWS[name])))
        ),
        Contender("pytorch", _torch_both_passes, functools.partial(_torch_arguments, mixture), needs="torch"),
    ]
    if mixture.experts <= 8:  # XLA multiplies every row by all the experts, so many do not fit in memory.
        contenders.append(Contender("xla", both_passes(functools.partial(gathering_layer, mixture))))
    if importlib.util.find_spec("tokamax"):
        contenders.append(Contender("tokamax", both_passes(functools.partial(_tokamax_layer, mixture))))
    return Case(f"{name}, both passes", inputs(mixture), contenders, scratch=True)


def _decode(name: str, mixture: Mixture) -> Case:
    contenders = [
        Contender("xla", functools.partial(gathering_layer, mixture)),
        Contender("jaxnorm", _fused(gathering_layer, mixture)),
    ]
    return Case(f"{name}, decoding {mixture.tokens} tokens", inputs(mixture)[:2], contenders)


def suite() -> list[Case]:
    decoded = [(name, tokens) for name in ("Qwen3-30B", "Mixtral") for tokens in DECODE_TOKENS]
    return [
        *(_training(name, mixture) for name, mixture in MIXTURES.items()),
        *(_decode(name, MIXTURES[name]._replace(tokens=tokens)) for name, tokens in decoded),
    ]
