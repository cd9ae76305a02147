"""Runs an epilogue program with jax.numpy, on whole matrices, in place of the kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm.backends.cuda.gemm.pairs import PAIR_BIT, with_pairs
from jaxnorm.backends.cuda.ptx.division import EXACT_DIVISION
from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.cast import cast
from jaxnorm.backends.reference.rounding import divide_exactly
from jaxnorm.spec.program import compress

_ALIASES = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "fast_tanh": lambda x: lax.reduce_precision(lax.tanh(x), 8, 10),  # as rough as the hardware's
    "round_away": lax.round,
    "round_even": jnp.round,
}
_INLINE_PTX = {
    EXACT_DIVISION: divide_exactly,
    "fma.rn.f32 $0, $1, $2, 0f3F800000;": lambda x, y: x * y + 1,
    "max.bf16 $0, $1, $2;": jnp.maximum,
    "cvt.f32.f16 $0, $1;": lambda x: x,
    "cvt.rzi.s16.f32 $0, $1;": lambda x: x,
}


def _joined(factor):
    """A factor as one array of float32, with K last."""

    def dequantized(values, scales):
        sequences, spec = values.reshape(*scales.shape[:2], -1, values.shape[-1]), factor.fp8
        assert (scales.shape, scales.dtype) == (spec.scales_shape(sequences.shape), spec.scales_dtype)
        return fp8.dequantize(sequences, scales, spec).reshape(values.shape)

    def gathered(table):
        rows = np.arange(table.shape[1]) == factor.index[..., None]
        return jax.vmap(lambda table, rows: jnp.where(rows.any(1), table[rows.argmax(1)].T, 0).T)(table, rows)

    arrays = map(dequantized, factor.values, factor.scales) if factor.fp8 else map(jnp.float32, factor.values)
    arrays = arrays if factor.index is None else map(gathered, arrays)
    return jnp.concatenate([array if factor.k_major else jnp.moveaxis(array, 1, -1) for array in arrays], 1)


def _product(call, a, b, bounds):
    """Like the kernel, it never multiplies what belongs to another group, not even by zero."""
    if not call.ragged:
        return jnp.einsum("lmk,lhck->lmhc", a, b, precision="highest")
    index = np.arange(call.terms[0].a.shape[1])
    inside = (bounds[..., :1] <= index) & (index < bounds[..., 1:])
    if call.ragged == "rows":
        each = jnp.einsum("lmk,lehck->lemhc", a, b.reshape(len(a), -1, *b.shape[1:]), precision="highest")
        return jnp.where(inside[..., None, None], each, 0).sum(1)
    a = jnp.where(inside[:, :, None], a[:, None], 0)
    b = jnp.where(inside[:, :, None, None], b[:, None], 0)
    return jnp.concatenate(jnp.einsum("lemk,lehck->lemhc", a, b, precision="highest"))


def launch(call, inputs):
    """Takes and returns what `jaxnorm.backends.cuda.gemm.backend.launch` does."""
    terms, operands, bounds = inputs
    assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), terms) == call.terms
    assert tuple(operand.shape for operand in operands) == call.operand_shapes
    acc = sum(_product(call, _joined(a), _joined(b), bounds) for a, b in terms)
    assert acc.shape == (call.batch, call.rows, call.program.halves, call.cols)
    operands = [
        own if (i := matrix.index_operand) is None else jnp.take_along_axis(own, operands[i], 1)
        for own, matrix in zip(operands, call.program.operands, strict=True)
    ]
    values = []
    program = with_pairs(call.program)
    for step in program.steps:
        value = _evaluate(step, [values[arg] for arg in step.args], acc, operands)
        value = jnp.broadcast_to(value, acc.shape).astype(step.dtype.removesuffix("x2"))
        values.append(lax.optimization_barrier(value) if step.dtype.endswith("x2") else value)
    results = [
        _moved(values[number], lambda index, mask: index[index & ~mask == 0], matrix.varies).astype(
            matrix.dtype
        )
        for number, matrix in zip(program.stored, program.results, strict=True)
    ]
    assert tuple(result.shape for result in results) == call.result_shapes
    for i, spec in program.casts.items():
        results[i] = jax.tree.map(lambda array: array[None], cast(results[i][0, :, 0], spec))
    return results


def _moved(value, source, bits, shape=None):
    """Along each of rows, halves and columns, element `i` comes from `source(i, that axis's bits)`."""
    for axis, mask in enumerate(bits, 1):
        index = source(np.arange((shape or value.shape)[axis]), mask)
        assert index.max() < value.shape[axis]
        if not np.array_equal(index, np.arange(value.shape[axis])):
            value = jnp.take(value, index, axis)
    return value


def _evaluate(step, args, acc, operands):
    match step.op:
        case "acc":
            return acc
        case "constant":
            return bool(step.detail) if step.dtype == "bool" else np.uint32(step.detail).view(step.dtype)
        case "load":
            varies = step.varies | PAIR_BIT if step.dtype.endswith("x2") else step.varies
            return _moved(operands[step.detail], compress, varies, acc.shape)
        case "pair" | "unpair":  # a pair is emulated as a matrix of its 16-bit type
            return args[0]
        case "reduce":
            (total,), (op, bits) = args, step.detail
            for bit in bits.singles():
                total = lax.optimization_barrier(getattr(lax, op)(total, _moved(total, np.bitwise_xor, bit)))
            return total
        case "pick":
            bit, is_set = step.detail
            return _moved(args[0], lambda index, mask: index | mask if is_set else index & ~mask, bit)
        case "join":
            is_set = sum(
                index & mask for index, mask in zip(np.indices(acc.shape[1:]), step.detail, strict=True)
            )
            return jnp.where(is_set, args[1], args[0])
        case "convert" | "narrow":
            return lax.optimization_barrier(args[0].astype(step.detail))
        case "mul" if step.detail == "rounded":  # XLA would join it with a sum, as ptxas would
            product = args[0] * args[1]
            return jnp.where(jnp.isnan(product), jnp.nan, product)
        case "saturate":
            limit = float(jnp.finfo(step.detail).max)
            return lax.optimization_barrier(jnp.clip(args[0], -limit, limit).astype(step.detail))
        case "bitcast_convert_type":
            return lax.bitcast_convert_type(args[0], step.dtype)
        case "inline_ptx":
            instructions, (result, *dtypes) = step.detail
            typed = (arg.astype(dtype) for arg, dtype in zip(args, dtypes, strict=True))
            return lax.optimization_barrier(_INLINE_PTX[instructions](*typed).astype(result))
        case "to_exponent":
            return lax.bitcast_convert_type(args[0].astype(jnp.float8_e8m0fnu), jnp.uint8)
        case "from_exponent":
            return lax.bitcast_convert_type(args[0].astype(jnp.uint8), jnp.float8_e8m0fnu)
    return (_ALIASES.get(step.op) or getattr(lax, step.op))(*args)
