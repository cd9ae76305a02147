"""How the arrays of a norm's two passes reach a kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnorm.backends.base import Backend, Type
from jaxnorm.backends.reference.fp8 import arrange_scales
from jaxnorm.backends.reference.norm import compute_dtype_of
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.norm.rows import RowLayout, arrange
from jaxnorm.sharding import mesh_axes, shard_counts
from jaxnorm.spec.norm import BackwardInputs, ForwardInputs, Gradients, NormSpec

_PARAMETERS = ("weight", "bias", "dweight", "dbias")
_STATISTICS = ("mean", "rstd")
_SHARDED = "a normalised axis is sharded, so only the row statistics cross devices"


class RowCall(KernelCall):
    """A call on rows. Each array has the rank of the first, and broadcasts against it.

    The leading axes may be sharded, and the last `rank` axes stay whole.
    """

    inputs_tree: Any
    results_tree: Any

    def __init__(self, inputs: Any, results: Any, rank: int, key: str) -> None:
        x = jax.tree.leaves(inputs)[0]
        if not all(isinstance(extent, int) for extent in x.shape[-rank:]):
            raise Unsupported("the width is symbolic")
        if math.prod(shard_counts(x)[-rank:]) > 1:
            raise Unsupported(_SHARDED)
        factors = [f"axis{i}" for i in range(x.ndim)]

        def buffer(array: Any) -> Buffer:
            axes = zip(factors, array.shape, x.shape, strict=False)
            return Buffer(
                array.shape, array.dtype, tuple(f if own == full != 1 else None for f, own, full in axes)
            )

        self.inputs_tree, self.results_tree = map(jax.tree.structure, (inputs, results))
        self.operands, self.results = (list(map(buffer, jax.tree.leaves(side))) for side in (inputs, results))
        self.whole, self.rank, self.key = dict.fromkeys(factors[-rank:], _SHARDED), rank, key
        self.explicit = dict(zip(factors[:-rank], mesh_axes(x), strict=False))


class ForwardCall(RowCall):
    def __init__(self, spec: NormSpec, types: ForwardInputs[Any], reference: Any, on_mesh: bool) -> None:
        results, self._spec, self._fp8 = (
            _result_types(spec, types, reference),
            _kernel_spec(spec),
            spec.quantize,
        )
        # The kernel lays out scales only where its rows are the user's, and all on one device.
        if (fp8 := spec.quantize) is not None and (len(spec.axes) > 1 or on_mesh):
            fp8 = dataclasses.replace(fp8, scale_layout="row")
            self._spec = dataclasses.replace(self._spec, quantize=fp8)
            results = results._replace(scales=Type(fp8.scales_shape(types.x.shape), fp8.scales_dtype))
        super().__init__(types, results, len(spec.axes), repr(self._spec))

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> Any:
        outputs = self.results_tree.unflatten(results)
        if self._fp8 is None or self._fp8 == self._spec.quantize:
            return outputs
        return outputs._replace(scales=arrange_scales(outputs.scales, self._fp8))

    def local(self, backend: Backend, shard: Shard) -> Launch:
        types, expected = (
            self.inputs_tree.unflatten(shard.operands),
            self.results_tree.unflatten(shard.results),
        )
        parameters = [p.shape for p in types.parameters if p is not None]
        layout = arrange(types.x.shape, self.rank, parameters, shard.devices)
        results = _as_rows(expected, layout)
        if (fp8 := self._spec.quantize) is not None:
            sequences = (math.prod(types.x.shape[:-2]), *types.x.shape[-2:])
            shape = layout.activation() if fp8.scale_layout == "row" else sequences
            results = results._replace(scales=Type(fp8.scales_shape(shape), fp8.scales_dtype))
        kernel = backend.norm_forward(self._spec, layout.rows, _as_rows(types, layout), results)

        def launch(*operands: jax.Array) -> list[jax.Array]:
            inputs = _arranged(self.inputs_tree.unflatten(operands), layout)
            outputs = jax.tree.leaves(kernel(inputs))
            return [output.reshape(like.shape) for output, like in zip(outputs, shard.results, strict=True)]

        return launch


class BackwardCall(RowCall):
    def __init__(self, spec: NormSpec, types: BackwardInputs[Any], reference: Any, wanted: Gradients) -> None:
        self._spec = dataclasses.replace(_kernel_spec(spec), quantize=None)
        self._rounded_to = wanted.x_dtype if spec.round_before_weight else None
        super().__init__(
            types, _result_types(spec, types, reference), len(spec.axes), repr((self._spec, wanted))
        )

    def local(self, backend: Backend, shard: Shard) -> Launch:
        types, expected = (
            self.inputs_tree.unflatten(shard.operands),
            self.results_tree.unflatten(shard.results),
        )
        parameters = [p.shape for p in (types.weight, expected.dbias) if p is not None]
        layout = arrange(types.prenorm.shape, self.rank, parameters, shard.devices)
        results = _as_rows(expected, layout)
        for name in ("dweight", "dbias"):
            if (gradient := getattr(expected, name)) is not None and gradient.shape != layout.expanded:
                partial = Type(layout.parameter, compute_dtype_of(gradient.dtype))
                results = results._replace(**{name: partial})  # it has yet to be summed
        kernel = backend.norm_backward(
            self._spec, layout.rows, _as_rows(types, layout), results, self._rounded_to
        )

        def finished(name: str, gradient: Any, like: Type) -> jax.Array:
            if name in _PARAMETERS:
                return layout.collect(gradient, like.shape).astype(like.dtype)
            return gradient.reshape(like.shape)

        def launch(*operands: jax.Array) -> list[jax.Array]:
            inputs = _arranged(self.inputs_tree.unflatten(operands), layout)
            outputs = kernel(inputs)
            each = zip(outputs._fields, outputs, expected, strict=True)
            return [finished(name, gradient, like) for name, gradient, like in each if like is not None]

        return launch


def _result_types(spec: NormSpec, types: Any, reference: Callable[[Any], Any]) -> Any:
    if spec.axes[0] != -len(spec.axes):
        raise Unsupported(f"the normalised axes {spec.axes} are not the last ones")
    return jax.eval_shape(reference, jax.tree.map(lambda t: Type(t.shape, t.dtype), types))


def _kernel_spec(spec: NormSpec) -> NormSpec:
    return dataclasses.replace(spec, axes=(-1,))


def _as_rows(types: Any, layout: RowLayout) -> Any:
    """The named tuple `types` with the shapes that the kernel sees."""

    def shape(name: str) -> tuple[Any, ...]:
        return (
            layout.parameter if name in _PARAMETERS else layout.activation(1 if name in _STATISTICS else None)
        )

    return types._make(
        None if t is None else Type(shape(name), t.dtype) for name, t in types._asdict().items()
    )


def _arranged(inputs: Any, layout: RowLayout) -> Any:
    return inputs._make(
        None if array is None else layout.spread(array) if name in _PARAMETERS else array.reshape(like.shape)
        for name, array, like in zip(inputs._fields, inputs, _as_rows(inputs, layout), strict=True)
    )
