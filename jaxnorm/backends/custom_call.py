"""An XLA FFI call that XLA may split over devices along its leading axes. For use while lowering."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxnorm.jax_internals import is_partitioning_callback


def custom_call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    attributes: Mapping[str, Any],
    *,
    batch_rank: int = 0,
    in_place: Mapping[int, int] | None = None,
    microseconds: float = 0,
) -> list[jax.Array]:
    """Calls a registered FFI target on row-major buffers.

    Args:
        attributes: Hashable values, passed to the handler.
        batch_rank: How many leading axes all operands and results share. XLA may run the target on any
            block of those, if it was registered as batch-partitionable.
        in_place: Operands that the kernel may overwrite with a result, by index.
        microseconds: How long the call should take, if that is known. XLA's scheduler otherwise counts it
            as nearly free, and spends many kernels on hiding one collective while the others wait.
    """
    return _call_p.bind(
        *operands,
        target=target,
        results=tuple((tuple(r.shape), r.dtype) for r in results),
        attributes=tuple(attributes.items()),
        batch_rank=batch_rank,
        in_place=tuple((in_place or {}).items()),
        microseconds=microseconds,
    )


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Any,
    attributes: Any,
    batch_rank: int,
    in_place: Any,
    microseconds: float,
) -> Any:
    hints = {"num_batch_dims": batch_rank, "latency_metadata": math.ceil(1000 * microseconds)}
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({name: str(n) for name, n in hints.items() if n})}
    if batch_rank:
        extra["sdy.sharding_rule"] = _sharding_rule(ctx.avals_in, ctx.avals_out, batch_rank)
    aliases = {
        operand: result
        for operand, result in in_place
        if ctx.avals_in[operand].dtype == ctx.avals_out[result].dtype
        and not batch_rank  # the partitioner drops aliasing
        and _donates(ctx.module_context.module, operands[operand].type)
    }
    rule: Any = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, extra_attributes=extra)
    if not (microseconds and is_partitioning_callback(ctx)):
        return rule(ctx, *operands, **dict(attributes))
    # XLA strips the hints from what a callback gives it, but not from the inside of a branch. It removes a
    # conditional with one branch soon afterwards.
    types = [ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype)) for shape, dtype in results]
    # With a plain constant for its index, MLIR would remove it too early.
    index: Any = stablehlo.optimization_barrier([mlir.ir_constant(np.int32(0))])
    conditional = stablehlo.CaseOp(types, index=index, num_branches=1)
    with ir.InsertionPoint(conditional.regions[0].blocks.append()):
        stablehlo.return_(rule(ctx, *operands, **dict(attributes)))
    return conditional.results


def _donates(module: Any, operand_type: Any) -> bool:
    """Whether the program is given a buffer of the operand's size and dtype to overwrite.

    Aliasing an operand that must survive makes XLA copy it first, which doubles the time of a
    memory-bound kernel. Not aliasing a donated one costs a scratch buffer. Results are the same.
    """
    main = next(iter(module.body.operations))
    if "arg_attrs" not in main.attributes:
        return False
    return any(
        ("tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes)
        and argument.element_type == operand_type.element_type
        and math.prod(argument.shape) == math.prod(operand_type.shape)
        for argument, attributes in zip(main.type.inputs, main.arg_attrs, strict=True)
    )


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> ir.Attribute:
    """Shardy's rule: the batch axes are shared by everything, and every other axis needs replication."""
    sizes = list(operands[0].shape[:batch_rank])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch_rank)
        sizes.extend(aval.shape[batch_rank:])
        return f"[{', '.join(map(factor, (*range(batch_rank), *own)))}]"

    mapping = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    extents = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    replicated = ", ".join(map(factor, range(batch_rank, len(sizes))))
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{extents}}} need_replication={{{replicated}}}, custom>"
    )


_call_p = Primitive("jaxnorm_custom_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, results, **__: [ShapedArray(*result) for result in results])
mlir.register_lowering(_call_p, _lower)
