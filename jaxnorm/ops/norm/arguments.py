"""From a user's arguments to a checked spec, and from the spec to results."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference import norm as reference
from jaxnorm.core.contexts import explaining
from jaxnorm.core.notes import mark_reference
from jaxnorm.ops import checks
from jaxnorm.ops.norm.op import Norm
from jaxnorm.ops.quantized import Quantized
from jaxnorm.sharding import Tree, has_stray_array, partitions, varying_alike, with_partitions
from jaxnorm.spec.norm import ForwardInputs, ForwardOutputs, NormSpec


class Options(NamedTuple):
    """The keywords that all the norms take, as the user gave them."""

    eps: Any
    axis: Any
    weight_offset: Any
    x_scale: Any
    out_scale: Any
    out_dtype: Any
    round_before_weight: Any
    quantize: Any


class Add(NamedTuple):
    """The further arguments of a fused add."""

    residual: Any
    residual_dtype: Any
    round_residual: Any


def call(
    x: Any, x2: Any, add: Add | None, weight: Any, bias: Any, options: Options, backend: Any, *, center: bool
) -> tuple[Any, Any]:
    """`(y, new_residual)` for the arguments of a public norm."""
    inputs = _checked_inputs(x, x2, add, weight, bias)
    op = Norm(_checked_spec(center, inputs, options, add), requested_backend(backend))
    # A cached trace would hide from `explain` the caller's line, and that two calls are two.
    is_direct = (op.backend == "reference" and not has_stray_array(inputs)) or explaining.value
    outputs, spec = (_apply if is_direct else _apply_compiled)(op, inputs), op.spec
    if spec.quantize is None:
        return outputs.y, outputs.new_residual
    assert outputs.values is not None and outputs.scales is not None
    return Quantized(outputs.values, outputs.scales, outputs.y, spec.quantize), outputs.new_residual


def _apply(op: Norm, inputs: ForwardInputs[jax.Array]) -> ForwardOutputs[jax.Array]:
    inputs = aligned(inputs, inputs.activations)
    if op.backend == "reference":  # plain JAX, with its derivatives
        return op.reference(inputs._replace(x=mark_reference(inputs.x, op.describe(inputs)[0], op.backend)))
    return op(varying_alike(inputs))


_apply_compiled = jax.jit(_apply, static_argnums=0, inline=True)  # one dispatch when eager


def aligned(inputs: Tree, activations: Any) -> Tree:
    """Gives every input the activations' rank, and on an Explicit mesh their sharding.

    FSDP weights get gathered, and so does an axis whose size differs from theirs, such as a rotary table's.
    """
    activations = jax.tree.leaves(activations)
    leader = next((a for a in activations if any(partitions(a))), activations[0])
    meshes = (jax.typeof(array).sharding.mesh for array in (leader, *jax.tree.leaves(inputs)))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)  # a host array has none

    def align(array: jax.Array) -> jax.Array:
        array = lax.expand_dims(array, range(leader.ndim - array.ndim))
        entries = zip(array.shape, leader.shape, partitions(leader), strict=True)
        return with_partitions(
            array, tuple(p if own == full != 1 else None for own, full, p in entries), mesh
        )

    return jax.tree.map(align, inputs)


def _checked_inputs(x: Any, x2: Any, add: Add | None, weight: Any, bias: Any) -> ForwardInputs[jax.Array]:
    x = checks.float_array("x", x)
    if x.ndim == 0:
        raise ValueError("x must have at least one axis to normalise over, got a 0-d array.")
    checks.not_an_eps("weight", weight)
    checks.not_an_eps("bias", bias)

    def checked(name: str, value: Any, fits: Any) -> jax.Array:
        fits(name, array := checks.float_array(name, value), x.shape)
        return array

    return ForwardInputs(
        x,
        None if x2 is None else checked("x2", x2, checks.same_shape),
        None if add is None else checked("residual", add.residual, checks.same_shape),
        None if weight is None else checked("weight", weight, checks.broadcasts),
        None if bias is None else checked("bias", bias, checks.broadcasts),
    )


def _checked_spec(center: bool, inputs: ForwardInputs[Any], options: Options, add: Add | None) -> NormSpec:
    def dtype_or(name: str, dtype: Any, default: Any) -> Any:
        return default.dtype if dtype is None else checks.float_dtype(name, dtype)

    numbers = {"eps": checks.eps(options.eps)}
    numbers |= {n: checks.constant(n, getattr(options, n)) for n in ("weight_offset", "x_scale", "out_scale")}
    spec = NormSpec(
        center=center,
        axes=checks.negative_axes(options.axis, inputs.x.shape),
        out_dtype=dtype_or("out_dtype", options.out_dtype, inputs.x),
        residual_dtype=None
        if add is None
        else dtype_or("residual_dtype", add.residual_dtype, inputs.residual),
        round_before_weight=checks.switch("round_before_weight", options.round_before_weight),
        round_residual=add is not None and checks.switch("round_residual", add.round_residual),
        quantize=checks.row_fp8(options.quantize, inputs.x.shape),
        **numbers,
    )
    if reference.compute_dtype(inputs, spec) == np.float32:
        for name, number in numbers.items():
            checks.fits_float32(name, number)
    return spec
