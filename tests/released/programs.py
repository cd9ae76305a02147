"""Programs that were written against release 0.1.0. They use its public names only, and never change."""

import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jaxnorm
from jaxnorm.flax import linen as our_linen
from jaxnorm.flax import nnx as our_nnx

MODULES = ("jaxnorm", "jaxnorm.epilogues", "jaxnorm.fold", "jaxnorm.flax.nnx", "jaxnorm.flax.linen")


def inputs():
    """Activations, a norm's weight and a matrix. They are exact in bfloat16, and need no random generator."""
    shapes = [(64, 128), (128,), (128, 128)]
    return [np.float32(np.arange(np.prod(shape)) ** 2 % 61 - 30).reshape(shape) / 32 for shape in shapes]


def step(x, weight, matrix):
    """A norm with its gradients, a GEMM with an epilogue, and a `Quantized` result."""
    y, pullback = jax.vjp(jaxnorm.layer_norm, x, weight)
    product = jaxnorm.flex_gemm(
        x.astype(jnp.bfloat16), matrix.astype(jnp.bfloat16), lambda acc: jax.nn.relu(acc + weight)
    )
    spec = jaxnorm.Fp8(32, "ue8m0", "packed32", keep_unquantized=True)
    return y, pullback(x), product, jaxnorm.rms_norm(x, weight, quantize=spec)


def model_inputs():
    """The inputs, in bfloat16 but for the norm's weight, and a label for each row."""
    x, weight, matrix = inputs()
    return (
        x.astype(jnp.bfloat16),
        weight,
        (matrix / 8).astype(jnp.bfloat16),
        np.int32(np.arange(64) ** 2 % 128),
    )


def model_loss(x, weight, matrix, labels):
    """A norm, a layer and a tied head with its loss, all in plain JAX."""
    h = x.astype(jnp.float32)
    h = (h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight).astype(x.dtype)
    logits = (jax.nn.silu(h @ matrix) @ matrix.T).astype(jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()


def fused_step(*arguments):
    return jax.value_and_grad(jaxnorm.fuse(model_loss), (0, 1, 2))(*arguments)


def fp8_inputs():
    """Activations, and a weight of 2 x 2 blocks with a different scale each. Its last blocks are short."""
    x, weight = (np.float32(np.arange(rows * 256) ** 2 % 17 - 8).reshape(rows, 256) for rows in (64, 192))
    scales, spec = np.float32([[1, 2], [3, 5]]) / 64, jaxnorm.Fp8(block_rows=128)
    return np.clip(x, -7, 7) * 64, jaxnorm.Quantized.from_arrays(
        weight.astype(jnp.float8_e4m3fn), scales, spec
    )


def fp8_step(x, weight):
    return jaxnorm.flex_gemm(jaxnorm.quantize(x), weight, jax.nn.relu, transpose_b=True)


def gated_step(hidden, stream, weight, matrix):
    """It takes a `Gated` and returns one."""
    return jaxnorm.fold.linear_norm_linear(
        hidden, matrix, stream, weight, jaxnorm.fold.SwiGLU(matrix, -matrix)
    )


def gated_inputs():
    x, weight, matrix = inputs()
    hidden, _ = jaxnorm.fold.norm_linear(x, weight, jaxnorm.fold.SwiGLU(matrix / 8, matrix / 8))
    return hidden, x, weight, matrix / 8


class NnxModel(nnx.Module):
    """Every NNX module that holds parameters."""

    def __init__(self, seed):
        rngs, random = nnx.Rngs(seed), nnx.initializers.normal(1.0)

        def linear():
            return nnx.Linear(8, 8, bias_init=random, rngs=rngs)

        def norm(width=8, **settings):
            return our_nnx.RMSNorm(width, scale_init=random, rngs=rngs, **settings)

        projections = (our_nnx.HeadNorm(linear(), norm(4)), our_nnx.Fused(linear(), jnp.tanh))
        self.first = our_nnx.NormLinear(norm(zero_centered_scale=True), our_nnx.SwiGLU(linear(), linear()))
        self.second = our_nnx.LinearNormLinear(linear(), norm(), projections)
        self.last = our_nnx.LayerNorm(8, scale_init=random, bias_init=random, rngs=rngs)

    def __call__(self, x):
        (q, v), stream = self.second(*self.first(x))
        return self.last(q + v, residual=stream)[0]


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        random = linen.initializers.normal(1.0)
        x = our_linen.RMSNorm(scale_init=random, zero_centered_scale=True)(x)
        return our_linen.LayerNorm(scale_init=random, bias_init=random)(x)


def public_functions():
    """Every public function, class and method, by its full name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value) and name not in ("BackendError", "Gated"):  # which callers never make
                yield full_name, value
            for method in ("__call__", "dequantize", "scales_shape"):
                if inspect.isclass(value) and method in dir(value):
                    yield f"{full_name}.{method}", getattr(value, method)


def parameters(function):
    """The name, kind and default of each. A default that is a function or a class goes by its name."""

    def default(value):
        return None if value is inspect.Parameter.empty else getattr(value, "__name__", None) or repr(value)

    every = inspect.signature(function).parameters.values()
    public = [p for p in every if not p.name.startswith("_") and p.name != "parent"]  # linen adds `parent`
    return [[p.name, p.kind.name, default(p.default)] for p in public]
