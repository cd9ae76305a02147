"""RMSNorm folded into the linear layers on either side of it.

A *chain* is a linear layer, a residual add, an RMSNorm, and the *projections* that read the norm.
`linear_norm_linear` runs one, and `norm_linear` starts a model. To train a model of chains, put `fuse` around
its whole loss too, so that the work between two chains joins their GEMMs.

`x` and all the matrices have one dtype: bfloat16, float16 or float32. The residual, the gains and the biases
may each have another. A projection is one of these:

    a matrix, or Linear(kernel, bias)    the product
    HeadNorm(linear, gain, eps=1e-6)     RMSNorm of each head of the product, still of shape (..., N)
    SwiGLU(gate, up)                     silu(gate) * up, as a `Gated`
    Fused(linear, epilogue)              any `flex_gemm` epilogue of the float32 result

When a chain folds:
    With `fold=None`, `backend="auto"` folds only if the GEMM kernel takes every matrix of the chain. So it
    does not fold on the CPU, on GPUs other than Hopper, in float32, or with a row-parallel GEMM on Explicit
    axes. It chooses while tracing, for this process's GPU or `JAXNORM_CUDA_ARCH`. Either form is right on any
    platform. Inside an outer `fuse`, the outer back end decides which work joins a kernel.

    A chain in float16 never folds, because `s * gain` could overflow or underflow before `rstd` scales it.

Arithmetic:
    These steps are in float32, and `rd` rounds to the dtype of the matrices.

        s    = residual + rd(x @ W_out) + bias, rounded to the residual's dtype
        t    = rd(s * gain)
        rstd = rsqrt(mean(s * s) + eps)
        z    = rd(t @ W) * rstd + bias, for each projection
        y    = rd(epilogue(z))

    Unfused layers round `s * gain * rstd` where this rounds `s * gain`, which costs the same relative error.
    The tests hold every result and gradient to 1.5 times the unfused layers' error. A kernel rounds a product
    only if it stores it for the backward pass. A `Fused` epilogue always reads a float32 product. In float16,
    `HeadNorm` and SwiGLU's gate do too, since a rounded product could overflow.

    The gradient is JAX's own of these lines. It keeps `x`, `s`, `t`, `rstd` and each `t @ W`.

Transforms and meshes:
    A chain works under every transform and on any mesh. Let a `scan` or a checkpoint begin and end at
    attention, so that no `Gated` crosses it. The policy `save_only_these_names("flex_gemm")` saves the GEMMs'
    results. On Auto axes a chain is folded before the shardings are known, so XLA runs a row-parallel GEMM's
    epilogue after its all-reduce. Inside `shard_map`, every result varies over each mesh axis that any
    argument does.
"""

from jaxnorm.fold.chain import linear_norm_linear, norm_linear
from jaxnorm.fold.linear import Gated, Linear
from jaxnorm.fold.projections import Fused, HeadNorm, SwiGLU

__all__ = ["Fused", "Gated", "HeadNorm", "Linear", "SwiGLU", "linear_norm_linear", "norm_linear"]
