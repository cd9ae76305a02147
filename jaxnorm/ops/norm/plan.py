"""Plans one pass of a norm for a platform: which back end runs it, on operands of which shapes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.backends import choice
from jaxnorm.backends.reference import norm as reference
from jaxnorm.backends.reference.fp8 import arrange_scales
from jaxnorm.ops.norm.rows import Arrangement, Shape, arrange
from jaxnorm.sharding import shard_counts
from jaxnorm.spec.norm import (
    BackwardInputs,
    BackwardOutputs,
    ForwardInputs,
    ForwardOutputs,
    Gradients,
    NormSpec,
)

Type = jax.ShapeDtypeStruct
Pass = tuple[choice.Choice, Callable[[Any], Any]]  # and the function from its inputs to its outputs


def plan_forward(
    types: ForwardInputs[Any], platform: str, devices: int, *, spec: NormSpec, statistics: bool, backend: str
) -> Pass:
    def fallback(inputs: ForwardInputs[jax.Array]) -> ForwardOutputs[jax.Array]:
        return reference.forward(inputs, spec, statistics)

    parameters = [p.shape for p in (types.weight, types.bias) if p is not None]
    layout = _arrangement(types.x, spec, parameters, devices)
    if isinstance(layout, str):
        return choice.choose(backend, platform, lambda _: layout), fallback

    expected = jax.eval_shape(fallback, _plain(types))
    kernel_spec = _kernel_spec(spec, layout)
    results = _retyped(expected._replace(scales=None), layout, statistics=("mean", "rstd"))
    if (fp8 := kernel_spec.quantize) is not None:
        shape = layout.activation()
        if fp8.scale_layout != "row":
            shape = (math.prod(types.x.shape[:-2]), *types.x.shape[-2:])
        results = results._replace(scales=Type(fp8.scales_shape(shape), fp8.scales_dtype))
    operands = _retyped(types, layout, parameters=("weight", "bias"))
    chosen = choice.choose(
        backend, platform, lambda name: choice.load(name).why_not(kernel_spec, layout.rows, operands, results)
    )

    def run(inputs: ForwardInputs[jax.Array]) -> ForwardOutputs[jax.Array]:
        arranged = _arranged(inputs, operands, layout)
        outputs = choice.load(chosen.name).forward(kernel_spec, layout.rows, arranged, results)
        if spec.quantize is not None and outputs.scales is not None and kernel_spec.quantize != spec.quantize:
            by_row = outputs.scales.reshape(*inputs.x.shape[:-1], -1)
            outputs = outputs._replace(scales=arrange_scales(by_row, spec.quantize))
        return jax.tree.map(lambda output, like: output.reshape(like.shape), outputs, expected)

    return chosen, fallback if chosen.name == "reference" else run


def plan_backward(
    types: BackwardInputs[Any],
    platform: str,
    devices: int,
    *,
    spec: NormSpec,
    wanted: Gradients,
    backend: str,
) -> Pass:
    def fallback(inputs: BackwardInputs[jax.Array]) -> BackwardOutputs[jax.Array]:
        return reference.backward(inputs, spec, wanted)

    expected = jax.eval_shape(fallback, _plain(types))
    parameters = [p.shape for p in (types.weight, expected.dbias) if p is not None]
    layout = _arrangement(types.prenorm, spec, parameters, devices)
    if isinstance(layout, str):
        return choice.choose(backend, platform, lambda _: layout), fallback

    kernel_spec = dataclasses.replace(spec, axes=(-1,), quantize=None)
    operands = _retyped(types, layout, statistics=("mean", "rstd"), parameters=("weight",))
    results = _retyped(expected, layout, parameters=("dweight", "dbias"))
    for name in ("dweight", "dbias"):
        if (gradient := getattr(expected, name)) is not None and gradient.shape != layout.expanded:
            wide = jnp.promote_types(gradient.dtype, np.float32)  # it has yet to be summed
            results = results._replace(**{name: Type(layout.parameter, wide)})
    chosen = choice.choose(
        backend, platform, lambda name: choice.load(name).why_not(kernel_spec, layout.rows, operands, results)
    )

    def run(inputs: BackwardInputs[jax.Array]) -> BackwardOutputs[jax.Array]:
        arranged = _arranged(inputs, operands, layout)
        rounded_to = wanted.x_dtype if spec.round_before_weight else None
        outputs = choice.load(chosen.name).backward(kernel_spec, layout.rows, arranged, results, rounded_to)
        return BackwardOutputs(
            *jax.tree.map(lambda g, like: g.reshape(like.shape), outputs.activations, expected.activations),
            *jax.tree.map(
                lambda g, like: layout.collect(g, like.shape).astype(like.dtype),
                outputs.parameters,
                expected.parameters,
            ),
        )

    return chosen, fallback if chosen.name == "reference" else run


def _arrangement(x: Any, spec: NormSpec, parameters: list[Shape], devices: int) -> Arrangement | str:
    """How any kernel would read this call, or why none can."""
    rank = len(spec.axes)
    if spec.axes[0] != -rank:
        return f"the normalised axes {spec.axes} are not the last ones"
    if not all(isinstance(extent, int) for extent in x.shape[-rank:]):
        return "the width is symbolic"
    mesh, shards = x.sharding.mesh, shard_counts(x)
    if math.prod(shards[-rank:]) > 1:
        return "a normalised axis is sharded, so only the row statistics cross devices"
    # Explicit axes that x does not use stay unused, so they add no ways to split it.
    idle = math.prod(mesh.shape[name] for name in mesh.explicit_axes) // math.prod(shards)
    return arrange(x.shape, rank, parameters, shards, max(1, devices // idle))


def _kernel_spec(spec: NormSpec, layout: Arrangement) -> NormSpec:
    """Scales are laid out by the kernel only where its rows are the user's, and all on one device."""
    fp8 = spec.quantize
    if fp8 is not None and (len(spec.axes) > 1 or layout.rows.batch_rank):
        fp8 = dataclasses.replace(fp8, scale_layout="row")
    return dataclasses.replace(spec, axes=(-1,), quantize=fp8)


def _plain(types: Any) -> Any:
    return jax.tree.map(lambda t: Type(t.shape, t.dtype), types)


def _retyped(types: Any, layout: Arrangement, statistics: Any = (), parameters: Any = ()) -> Any:
    """The named tuple `types` with the kernel's shapes. Fields not named are activations."""

    def shape(name: str) -> Shape:
        return (
            layout.parameter if name in parameters else layout.activation(1 if name in statistics else None)
        )

    return types._make(
        None if t is None else Type(shape(name), t.dtype) for name, t in types._asdict().items()
    )


def _arranged(inputs: Any, operands: Any, layout: Arrangement) -> Any:
    def one(name: str, array: jax.Array) -> jax.Array:
        return (
            layout.spread(array)
            if name in ("weight", "bias")
            else array.reshape(getattr(operands, name).shape)
        )

    return inputs._make(None if a is None else one(name, a) for name, a in inputs._asdict().items())
