"""The result of FP8 group quantisation."""

import json
from dataclasses import asdict, dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.tangents import straight_through
from jaxnorm.sharding import partitions, with_partitions
from jaxnorm.spec.fp8 import Fp8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """FP8 values with one scale a group, as a pytree.

    Attributes:
        values: `float8_e4m3fn`, of the shape of the plain result.
        scales: In the format and layout that `spec` names.
        unquantized: The plain result with `keep_unquantized=True`, else `None`.
        spec: How it was quantised.
    """

    values: jax.Array
    scales: jax.Array
    unquantized: jax.Array | None
    spec: Fp8 = field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Each value times its scale. Gradients pass straight through to `unquantized`."""
        check_arrays(self)
        scales = lax.stop_gradient(self.scales)
        if self.unquantized is None:  # a gradient reaches `values`, which raises
            return fp8.dequantize(self.values, scales, self.spec).astype(dtype)
        product = fp8.dequantize(lax.stop_gradient(self.values), scales, self.spec).astype(dtype)
        return straight_through(with_partitions(product, partitions(self.unquantized)), self.unquantized)


def check_arrays(quantized: Quantized) -> None:
    """Raises unless the arrays are those that the spec describes.

    Whatever reads a `Quantized` calls this. The constructor cannot, because JAX also builds pytrees
    whose leaves are shardings, axes or placeholders.
    """
    values, scales, plain, spec = quantized.values, quantized.scales, quantized.unquantized, quantized.spec
    if values.dtype != jnp.float8_e4m3fn:
        raise ValueError(
            f"The values of a Quantized must be float8_e4m3fn, got {values.dtype}. "
            "If these are the bytes of FP8 values, use `values.view(jnp.float8_e4m3fn)`."
        )
    if scales.dtype != spec.scales_dtype:
        raise ValueError(
            f"The scales of a Quantized with {spec} must be {spec.scales_dtype}, got {scales.dtype}. "
            "Convert the scales, or use the spec that they were made with."
        )
    if scales.shape != (expected := spec.scales_shape(values.shape)):
        raise ValueError(
            f"Values of shape {values.shape} with {spec} need scales of shape {expected}, got "
            f"{scales.shape}. Use the spec that they were made with. To slice or concatenate the rows "
            "of a Quantized, use scale_layout='row' and treat all of its arrays alike."
        )
    if plain is not None and plain.shape != values.shape:
        raise ValueError(
            f"`unquantized` must have the shape of the values, {values.shape}, got {plain.shape}. "
            "Slice or reshape all the arrays of a Quantized alike."
        )


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxnorm.Quantized",
    serialize_auxdata=lambda static: json.dumps(asdict(static[0])).encode(),
    deserialize_auxdata=lambda data: (Fp8(**json.loads(data)),),
)
