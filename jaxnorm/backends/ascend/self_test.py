"""Proves that a JAX plugin really runs our custom calls. At least one plugin skips them silently."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxnorm.backends.ascend.description import FLOAT32
from jaxnorm.backends.base import Backend, Type
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, NormSpec, Rows

_SHAPE = (37, 256)  # a full tile and a partial one
_SPEC = NormSpec(
    center=False,
    axes=(-1,),
    eps=1e-6,
    weight_offset=0.0,
    x_scale=1.0,
    out_scale=1.0,
    out_dtype=FLOAT32,
    residual_dtype=None,
    round_before_weight=False,
    round_residual=False,
    quantize=None,
)


def self_test(backend: Backend, device: Any) -> str | None:
    """What is wrong with a small RMSNorm and its gradients on `device`. A failure to run it raises."""
    x, dy = np.random.default_rng(0).standard_normal((2, *_SHAPE), FLOAT32)
    weight = np.linspace(1, 2, _SHAPE[1], dtype=FLOAT32)[None]

    @jax.disable_jit(False)
    def run() -> Any:
        return jax.device_get(
            jax.jit(lambda *a: _on_kernels(backend, *a))(*jax.device_put((x, weight, dy), device))
        )

    # We are called while the user's function is lowered. A new thread has none of its context.
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(run).result()
    for name, expected in _on_host(x, weight, dy).items():
        if not np.allclose(results[name], expected, rtol=1e-4, atol=1e-4):
            return (
                f"the self-test got a wrong {name} on {device}; its JAX plugin may be skipping custom calls"
            )
    return None


def _on_kernels(backend: Backend, x: Any, weight: Any, dy: Any) -> dict[str, Any]:
    like_x, like_weight, statistic = (Type(s, FLOAT32) for s in (x.shape, weight.shape, (len(x), 1)))
    forward = ForwardInputs(like_x, weight=like_weight), ForwardOutputs(like_x, rstd=statistic)
    saved = backend.norm_forward(_SPEC, Rows(), *forward)(ForwardInputs(x, weight=weight))
    types = BackwardInputs(like_x, like_x, statistic, weight=like_weight)
    launch = backend.norm_backward(_SPEC, Rows(), types, BackwardOutputs(like_x, dweight=like_weight), None)
    gradients = launch(BackwardInputs[Any](x, dy, saved.rstd, weight=weight))
    return {"y": saved.y, "dx": gradients.dx, "dweight": gradients.dweight}


def _on_host(x: np.ndarray, weight: np.ndarray, dy: np.ndarray) -> dict[str, np.ndarray]:
    """In NumPy, because the platform under test may be the only one that JAX has."""
    rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + _SPEC.eps)
    h, dh = x * rstd, dy * weight
    dx = (dh - h * (dh * h).mean(-1, keepdims=True)) * rstd
    return {"y": h * weight, "dx": dx, "dweight": (dy * h).sum(0, keepdims=True)}
