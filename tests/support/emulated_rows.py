"""Runs a row program with jax.numpy, on whole arrays, in place of the kernel."""

import jax.numpy as jnp
import numpy as np

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.rows import calls
from jaxnorm.backends.reference.fp8 import quantize
from jaxnorm.backends.reference.rounding import round_to
from tests.support import emulated_gemm


def rows(name, program, operands, results):
    """Takes, returns and declines what `Backend.rows` does."""
    calls.prepare(name, program, operands, results, device.target())
    lead = jnp.broadcast_shapes(*(array.shape[:-1] for array in operands))

    def launch(*arrays):
        assert [(a.shape, a.dtype) for a in arrays] == [(t.shape, t.dtype) for t in operands]
        values = []
        for step in program.steps:
            value = _evaluate(program, step, [values[arg] for arg in step.args], arrays)
            values.append(jnp.broadcast_to(value, (*lead, program.width)).astype(step.dtype))
        rows = [values[s.step][..., : s.type.span : s.type.repeat] for s in program.results]
        if program.fp8:
            rows[-1:] = quantize(round_to(rows[-1], jnp.dtype(program.quantized.type.dtype)), program.fp8)
        for i in range(len(program.stores), len(program.stores) + len(program.column_sums)):
            rows[i] = rows[i].sum([a for a, n in enumerate(results[i].shape) if n == 1], keepdims=True)
        assert [row.shape for row in rows] == [result.shape for result in results]
        return [row.astype(result.dtype) for row, result in zip(rows, results, strict=True)]

    return launch


def _evaluate(program, step, args, arrays):
    """Every value is as wide as the program. Positions past a value's end hold NaN, so reading them shows."""
    positions = np.arange(program.width)

    def at(value, places):
        return value if value.shape[-1] == 1 else jnp.take(value, places, -1, mode="fill")

    match step.op:
        case "load":
            row = program.operands[step.detail]
            return at(jnp.repeat(arrays[step.detail].astype(np.float32), row.repeat, -1), positions)
        case "sum":
            return args[0][..., : step.detail].sum(-1, keepdims=True)
        case "shift":
            return at(args[0], positions + step.detail)
        case "concatenate":
            parts = [arg[..., :span] for arg, span in zip(args, step.detail, strict=True)]
            return at(jnp.concatenate(parts, -1), positions)
        case "pick":
            return at(args[0], positions // 2 * 2 + step.detail)
        case "join":
            return jnp.where(positions % 2, *(at(arg, positions // 2 * 2) for arg in reversed(args)))
    return emulated_gemm._evaluate(step, args, None, None)
