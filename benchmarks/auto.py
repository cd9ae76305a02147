"""Whether `"auto"` takes the faster of the GEMM kernel and XLA.

The cost model's rates were fitted on none of these epilogues and none of these shapes. Keep it so. Two
thresholds for under 128 rows, `_FEW_ROWS_MARGIN` and `_SHORT_K`, were chosen after a run of this suite.
"""

import functools
import itertools

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks.case import Case, Contender, Random
from jaxnorm import epilogues

BF16, F32 = jnp.bfloat16, jnp.float32
TOKENS = [1, 8, 32, 96, 192, 384, 768, 1536, 3000, 6144, 12288]
LAYERS = [(1536, 1536), (8960, 1536), (1536, 8960), (3584, 3584), (5120, 2560), (2560, 9728), (768, 3072)]
LAYERS += [(3072, 768), (11008, 4096), (640, 640), (7168, 2048), (2304, 384), (4608, 896)]  # (N, K)
_CASES = 48


def biased_silu(acc, bias):
    return jax.nn.silu(acc.astype(BF16) + bias)


def squared_relu(acc):
    return jnp.square(jax.nn.relu(acc)).astype(BF16)


def head_norm(acc):
    return epilogues.head_rms_norm(acc, 64).astype(BF16)


def swiglu_derivative(acc, gate, up):
    return jax.vjp(lambda gate, up: jax.nn.silu(gate) * up, gate, up)[1](acc.astype(BF16))


def capped_exponentials(acc):
    weights = jnp.exp(30 * jnp.tanh(acc / 30))
    return weights.astype(BF16), weights.sum(-1)


def scaled_residual(acc, residual, scale):
    return residual + acc.astype(BF16) * scale


def mish(acc):
    return jax.nn.mish(acc.astype(BF16))


def int8_groups(acc):
    groups = acc.reshape(len(acc), -1, 32)
    scales = jnp.abs(groups).max(-1, keepdims=True) / 127
    return jnp.round(groups / scales).astype(jnp.int8).reshape(acc.shape), scales


# Each with the ranks of its captured arrays, the dtype of the product in plain JAX, and `fast_math`.
EPILOGUES = [
    (biased_silu, (1,), BF16, True),
    (squared_relu, (), F32, False),
    (head_norm, (), F32, False),
    (swiglu_derivative, (2, 2), BF16, True),
    (capped_exponentials, (), F32, False),
    (scaled_residual, (2, 1), BF16, False),
    (mish, (), BF16, False),
    (int8_groups, (), F32, False),
]


def _case(entry, m, layer):
    (epilogue, ranks, dtype, fast_math), (n, k) = entry, layer

    def fused(backend, a, b, *captured):
        return jaxnorm.flex_gemm(
            a, b, lambda acc: epilogue(acc, *captured), fast_math=fast_math, backend=backend
        )

    def plain(a, b, *captured):
        return epilogue(jnp.dot(a, b, preferred_element_type=dtype), *captured)

    contenders = [
        Contender("jaxnorm", functools.partial(fused, "auto")),
        Contender("jaxnorm kernel", functools.partial(fused, "cuda")),
        Contender("xla", plain),
    ]
    inputs = (Random((m, k)), Random((k, n), scale=k**-0.5), *(Random((m, n)[-rank:]) for rank in ranks))
    return Case(f"{epilogue.__name__.replace('_', ' ')}, {m} x {n} x {k}", inputs, contenders)


def suite():
    """The lists' lengths have no common factor, so each epilogue meets sizes from decoding to training."""
    cycles = map(itertools.cycle, (EPILOGUES, TOKENS, LAYERS))
    return list(itertools.islice(map(_case, *cycles), _CASES))
