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
        scales = lax.stop_gradient(self.scales)
        if self.unquantized is None:  # a gradient reaches `values`, which raises
            return fp8.dequantize(self.values, scales, self.spec).astype(dtype)
        product = fp8.dequantize(lax.stop_gradient(self.values), scales, self.spec).astype(dtype)
        return straight_through(with_partitions(product, partitions(self.unquantized)), self.unquantized)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxnorm.Quantized",
    serialize_auxdata=lambda static: json.dumps(asdict(static[0])).encode(),
    deserialize_auxdata=lambda data: (Fp8(**json.loads(data)),),
)
