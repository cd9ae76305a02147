"""From a user's arguments to a checked spec, and from the spec to results."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference import norm as reference
from jaxnorm.ops import checks
from jaxnorm.ops.explain import mark_reference
from jaxnorm.ops.norm import vjp
from jaxnorm.ops.quantized import Quantized
from jaxnorm.sharding import partitions, varying_alike, with_partitions
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.norm import ForwardInputs, ForwardOutputs, NormSpec

_LARGEST_USUAL_EPS = 1e-3  # other libraries take eps after the weight, where we take the bias


def call(arguments: dict[str, Any], *, center: bool) -> tuple[Any, Any]:
    """`(y, new_residual)` for the arguments of a public norm, by name."""
    inputs = _checked_inputs(arguments)
    spec = _checked_spec(center, inputs, arguments)
    backend = requested_backend(arguments["backend"])
    outputs = (_apply if backend == "reference" else _apply_compiled)(inputs, spec, backend)
    if spec.quantize is None:
        return outputs.y, outputs.new_residual
    assert outputs.values is not None and outputs.scales is not None
    return Quantized(outputs.values, outputs.scales, outputs.y, spec.quantize), outputs.new_residual


def _apply(inputs: ForwardInputs[jax.Array], spec: NormSpec, backend: str) -> ForwardOutputs[jax.Array]:
    inputs = _aligned(inputs)
    if backend == "reference":
        return reference.forward(inputs._replace(x=mark_reference(inputs.x, spec.name, backend)), spec)
    return vjp.norm(varying_alike(inputs), spec, backend)


_apply_compiled = jax.jit(_apply, static_argnums=(1, 2), inline=True)  # one dispatch when eager


def _aligned(inputs: ForwardInputs[jax.Array]) -> ForwardInputs[jax.Array]:
    """Gives every input the rank of `x`, and on an Explicit mesh its sharding. FSDP weights get gathered."""
    rank = inputs.x.ndim
    activations = jax.tree.leaves(inputs.activations)
    leader = next((a for a in activations if any(partitions(a))), inputs.x)
    meshes = (jax.typeof(array).sharding.mesh for array in (leader, *jax.tree.leaves(inputs)))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)  # a host array has none

    def align(array: jax.Array) -> jax.Array:
        array = lax.expand_dims(array, range(rank - array.ndim))
        entries = zip(array.shape, partitions(leader), strict=True)
        return with_partitions(
            array, tuple(None if extent == 1 else entry for extent, entry in entries), mesh
        )

    return jax.tree.map(align, inputs)


def _checked_inputs(arguments: dict[str, Any]) -> ForwardInputs[jax.Array]:
    x = checks.float_array("x", arguments["x"])
    if x.ndim == 0:
        raise ValueError("x must have at least one axis to normalise over, got a 0-d array.")
    if isinstance(bias := arguments["bias"], float) and 0 < bias <= _LARGEST_USUAL_EPS:
        raise TypeError(
            f"bias got the number {bias}, which looks like an eps. Pass eps={bias} by keyword, or an array "
            "if a constant bias is meant."
        )
    given = {}
    for name in ForwardInputs._fields[1:]:
        is_required = name == "residual" and name in arguments
        if is_required or arguments.get(name) is not None:
            given[name] = checks.float_array(name, arguments[name])
            (checks.broadcasts if name in ("weight", "bias") else checks.same_shape)(
                name, given[name], x.shape
            )
    return ForwardInputs(x, **given)


def _checked_spec(center: bool, inputs: ForwardInputs[jax.Array], arguments: dict[str, Any]) -> NormSpec:
    def dtype_or(name: str, default: jax.Array) -> Any:
        return default.dtype if arguments[name] is None else checks.float_dtype(name, arguments[name])

    numbers = {"eps": checks.eps(arguments["eps"])}
    numbers |= {n: checks.constant(n, arguments[n]) for n in ("weight_offset", "x_scale", "out_scale")}
    quantize = arguments["quantize"]
    if quantize is not None:
        if not isinstance(quantize, Fp8):
            raise TypeError(f"quantize must be a jaxnorm.Fp8 or None, got {quantize!r}.")
        quantize.scales_shape(inputs.x.shape)
    spec = NormSpec(
        center=center,
        axes=checks.negative_axes(arguments["axis"], inputs.x.shape),
        out_dtype=dtype_or("out_dtype", inputs.x),
        residual_dtype=None if inputs.residual is None else dtype_or("residual_dtype", inputs.residual),
        round_before_weight=checks.switch("round_before_weight", arguments["round_before_weight"]),
        round_residual=checks.switch("round_residual", arguments.get("round_residual", False)),
        quantize=quantize,
        **numbers,
    )
    if reference.compute_dtype(inputs, spec) == np.float32:
        for name, number in numbers.items():
            checks.fits_float32(name, number)
    return spec
