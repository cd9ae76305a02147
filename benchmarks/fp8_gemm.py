"""flex_gemm on FP8 factors beside cuBLAS with the same scales, an FP8 MLP, `quantize` and the casts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks import floor, xla
from benchmarks.case import Case, Contender, Probe, Random
from jaxnorm import epilogues
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.norm.casting import CastingNorm
from jaxnorm.ops.norm.op import Norm
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.norm import ForwardInputs, NormSpec

SHAPES = [(8192, 14336, 4096), (16384, 3072, 1024)]  # (M, N, K)
WEIGHTS = jaxnorm.Fp8(block_rows=128)
EPILOGUES = {
    "no epilogue": lambda acc: acc.astype(jnp.bfloat16),
    "SwiGLU to FP8": lambda acc: epilogues.quantize(epilogues.swiglu(acc)),
}
CASTS = {"an activation": (GROUPS, GROUPS), "a cotangent": (GROUPS, BLOCKS), "a weight": (BLOCKS, BLOCKS)}


def _factors(a, b):
    return jaxnorm.quantize(a), jaxnorm.quantize(b, WEIGHTS)


def _torch_quantize(x, block_rows):
    import torch

    blocks = x.float().reshape(-1, block_rows, x.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scales).reshape(x.shape).to(torch.float8_e4m3fn), scales[:, 0, :, 0]


def _torch_factors(a, b):
    (a, a_scales), (b, b_scales) = _torch_quantize(a, 1), _torch_quantize(b, 128)
    return _in_cublas_order(a, b, a_scales, b_scales)


def _in_cublas_order(a, b, a_scales, b_scales):
    return a, b.T, a_scales.T.contiguous().T, b_scales.T


def _scaled_mm(*factors, dtype="bfloat16"):
    import torch

    return torch._scaled_mm(*factors, out_dtype=getattr(torch, dtype))


def gemm_case(name, m, n, k):
    ours = functools.partial(jaxnorm.flex_gemm, epilogue=EPILOGUES[name], transpose_b=True)
    contenders = [
        Contender("cublas", _scaled_mm, _torch_factors, needs="torch"),
        Contender("cublas in bf16", jnp.inner),
        Contender("jaxnorm", ours, _factors),
    ]
    return Case(f"{name}, {m} x {n} x {k}", (Random((m, k)), Random((n, k), scale=k**-0.5)), contenders)


def _mlp_in_bfloat16(x, weight, gate_up, down):
    gate, up = jnp.split(xla.rms_norm(x, weight) @ gate_up.T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ down.T


def _mlp_in_fp8(x, weight, gate_up, down):
    normalised = jaxnorm.rms_norm(x, weight, quantize=jaxnorm.Fp8())
    hidden = jaxnorm.flex_gemm(normalised, gate_up, EPILOGUES["SwiGLU to FP8"], transpose_b=True)
    return jaxnorm.flex_gemm(hidden, down, lambda acc: (acc + x).astype(x.dtype), transpose_b=True)


def _quantized_weights(x, weight, *matrices):
    return x, weight, *(jaxnorm.quantize(matrix, WEIGHTS) for matrix in matrices)


def _mlp_case(tokens, width, hidden):
    inputs = (
        Random((tokens, width)),
        Random((width,), scale=0.1, mean=1.0),
        Random((2 * hidden, width), scale=width**-0.5),
        Random((width, hidden), scale=hidden**-0.5),
    )
    contenders = [Contender("xla", _mlp_in_bfloat16), Contender("jaxnorm", _mlp_in_fp8, _quantized_weights)]
    return Case(f"MLP, {tokens} x {width} -> {hidden} -> {width}", inputs, contenders)


def _quantize_case(shape, block_rows):
    moved = 2 + 1 + 4 / (128 * block_rows)  # bytes an element, where a copy moves 4
    ours = functools.partial(jaxnorm.quantize, spec=jaxnorm.Fp8(block_rows=block_rows))
    contenders = [*floor.copy(moved / 4), Contender("jaxnorm", ours)]
    if block_rows == 1:
        contenders.append(Contender("xla", xla.quantize))
    return Case(f"quantize by {block_rows} x 128, {shape[0]} x {shape[1]}", (Random(shape),), contenders)


def _cast_case(name, shape, dtype="bfloat16"):
    """In both orientations, as `fuse` needs them with `fp8=True`."""
    size = jnp.dtype(dtype).itemsize
    ours = Cast(*CASTS[name], "bfloat16", "cuda").bare
    contenders = [*floor.copy((size + 2) / (2 * size)), Contender("jaxnorm", ours)]
    return Case(f"cast {name}, {dtype}, {shape[0]} x {shape[1]}", (Random(shape, dtype),), contenders)


def _norm_case(shape):
    """An RMSNorm in training, whose result only FP8 GEMMs read. The copy moves x and the two casts."""
    bfloat16 = np.dtype(jnp.bfloat16)
    spec = NormSpec(False, (-1,), 1e-6, 0.0, 1.0, 1.0, bfloat16, None, False, False, None)
    norm, cast = Norm(spec, "cuda", statistics=True), Cast(*CASTS["an activation"], "bfloat16", "cuda")

    def apart(x, weight):
        outputs = norm.bare(ForwardInputs(x, weight=weight))
        return outputs.rstd, cast.bare(outputs.y)

    def together(x, weight):
        outputs, casts = CastingNorm(norm, cast, "cuda").bare(ForwardInputs(x, weight=weight))
        return outputs.rstd, casts

    contenders = [*floor.copy(1), Contender("norm, then cast", apart), Contender("jaxnorm", together)]
    inputs = Random(shape), Random((1, shape[1]), scale=0.1, mean=1.0)
    return Case(f"RMSNorm with its casts, {shape[0]} x {shape[1]}", inputs, contenders)


def _cotangents_case(m, n, k):
    """The GEMM behind SwiGLU's gradients. It casts both in its epilogue, or leaves that to two passes."""
    cast = Cast(*CASTS["a cotangent"], "bfloat16", "auto").bare

    def gradients(inside, outside, a, b, gate, up):
        def epilogue(acc):
            pullback = jax.vjp(lambda g, u: jax.nn.silu(g) * u, jnp.float32(gate), jnp.float32(up))[1]
            return [inside(gradient.astype(jnp.bfloat16)) for gradient in pullback(acc)]

        return list(map(outside, jaxnorm.flex_gemm(a, b, epilogue, transpose_b=True, backend="cuda")))

    def prepare(a, b, *saved):
        return *_factors(a, b), *saved

    ways = {"no casts": (_same, _same), "casts as passes": (_same, cast), "jaxnorm": (cast, _same)}
    contenders = [Contender(name, functools.partial(gradients, *way), prepare) for name, way in ways.items()]
    inputs = Random((m, k)), Random((n, k), scale=k**-0.5), Random((m, n)), Random((m, n))
    return Case(f"SwiGLU's gradients, cast, {m} x {n} x {k}", inputs, contenders)


def _same(x):
    return x


def _errors(m=512, n=1024, k=4096):
    """Of float32 results, in millionths, against the product of the same dequantised factors in float64."""
    import torch

    draw = np.random.default_rng(0).standard_normal
    a, b = _factors(draw((m, k), np.float32), draw((n, k), np.float32))
    exact = np.asarray(a.dequantize(), np.float64) @ np.asarray(b.dequantize(), np.float64).T
    tensors = map(torch.from_dlpack, jax.block_until_ready((a.values, b.values, a.scales, b.scales)))
    products = {
        "jaxnorm": jaxnorm.flex_gemm(a, b, lambda acc: acc, transpose_b=True, backend="cuda"),
        "cuBLAS": _scaled_mm(*_in_cublas_order(*tensors), dtype="float32").cpu(),
    }
    return [
        (
            f"{name}'s relative error, millionths",
            1e6 * np.linalg.norm(np.asarray(y) - exact) / np.linalg.norm(exact),
        )
        for name, y in products.items()
    ]


def suite():
    return [
        *(gemm_case(name, *shape) for shape in SHAPES for name in EPILOGUES),
        _mlp_case(8192, 4096, 14336),
        _quantize_case((16384, 4096), block_rows=1),
        _quantize_case((14336, 4096), block_rows=128),
        _cast_case("an activation", (8192, 4096)),
        _cast_case("a cotangent", (8192, 14336)),
        _cast_case("a weight", (4096, 14336), "float32"),
        _norm_case((8192, 4096)),
        _norm_case((8192, 2048)),
        _cotangents_case(*SHAPES[0]),
        Probe("accuracy", _errors, alone=True),
    ]
