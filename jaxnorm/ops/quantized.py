"""FP8 values with their scales."""

import json
from dataclasses import InitVar, asdict, dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.backends.reference import fp8
from jaxnorm.backends.reference.tangents import beside_carrier, straight_through, without_derivative
from jaxnorm.sharding import partitions, with_partitions
from jaxnorm.spec.fp8 import VALUES_DTYPE, Fp8

# The first `Quantized` that holds each traced array of values, by that array's id.
_HOLDERS: WeakValueDictionary[int, "Quantized"] = WeakValueDictionary()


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
    # `dataclasses.replace` passes the original's scales and `unquantized` here, which shows what it changed.
    _original: InitVar[tuple[Any, Any]] = (None, None)

    def __post_init__(self, original: tuple[Any, Any]) -> None:
        scales, plain = original
        if plain is None and isinstance(self.values, jax.core.Tracer):
            first = _HOLDERS.setdefault(id(self.values), self)
            if first is not self and first.spec == self.spec:  # The constructor does what `replace` would.
                scales, plain = first.scales, first.unquantized
        is_replaced = plain is not None and self.unquantized is plain and self.scales is not scales
        if is_replaced and isinstance(self.scales, jax.core.Tracer):
            object.__setattr__(self, "scales", beside_carrier(self.scales, None))
        object.__setattr__(self, "_original", (self.scales, self.unquantized))

    @classmethod
    def from_arrays(cls, values: ArrayLike, scales: ArrayLike, spec: Fp8 | None = None) -> "Quantized":
        """Values and scales that were quantised elsewhere, as in a published FP8 checkpoint.

        Each value is multiplied by its scale. Qwen and DeepSeek-V3 call that `weight_scale_inv`, and
        DeepSeek-V4 calls it `scale` and needs `scale_format="ue8m0"`. Raises `ValueError` unless the shapes
        and dtypes are those that `spec` describes.

        Example:
            b = jaxnorm.Quantized.from_arrays(weight, weight_scale_inv, jaxnorm.Fp8(block_rows=128))
        """
        spec = checked_spec(spec)
        if spec.keep_unquantized:
            raise ValueError("from_arrays has no unquantised array to keep. Pass keep_unquantized=False.")
        quantized = cls(_array("values", values), _array("scales", scales), None, spec)
        check_arrays(quantized)
        return quantized

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Each value times its scale. Gradients pass straight through to `unquantized`."""
        check_arrays(self)
        quantized = with_one_gradient_path(self)
        product = fp8.dequantize(quantized.values, quantized.scales, self.spec)
        if self.unquantized is None:
            return without_derivative(product, False).astype(dtype)
        product = with_partitions(product.astype(dtype), partitions(self.unquantized))
        return straight_through(product, self.unquantized)


def with_one_gradient_path(quantized: Quantized) -> Quantized:
    """Where `unquantized` takes the gradient, stops that of the values and scales, which would raise."""
    if quantized.unquantized is None:
        return quantized
    values, scales = (
        lax.stop_gradient(beside_carrier(array, quantized.unquantized))
        for array in (quantized.values, quantized.scales)
    )
    return Quantized(values, scales, quantized.unquantized, quantized.spec)


def checked_spec(spec: Any) -> Fp8:
    """A `spec` argument, whose default is `Fp8()`."""
    if spec is not None and not isinstance(spec, Fp8):
        raise TypeError(f"spec must be a jaxnorm.Fp8, got {spec!r}.")
    return spec or Fp8()


def _array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}. Convert it first.")
    return jnp.asarray(value)


def check_arrays(quantized: Quantized) -> None:
    """Raises unless the arrays are those that the spec describes.

    Whatever reads a `Quantized` calls this. The constructor cannot, because JAX also builds pytrees
    whose leaves are shardings, axes or placeholders.
    """
    values, scales, plain, spec = quantized.values, quantized.scales, quantized.unquantized, quantized.spec
    if values.dtype != VALUES_DTYPE:
        remedy = (
            "If these are the bytes of FP8 values, use `values.view(jnp.float8_e4m3fn)`."
            if jnp.issubdtype(values.dtype, jnp.integer)
            else "Multiply them by their scales, and pass the product to jaxnorm.quantize."
        )
        raise ValueError(f"The values of a Quantized must be float8_e4m3fn, got {values.dtype}. {remedy}")
    if scales.dtype != spec.scales_dtype:
        remedy = {
            "float8_e8m0fnu": "Pass scale_format='ue8m0' for these.",
            "uint8": "For exponents, use `scales.view(jnp.float8_e8m0fnu)` and scale_format='ue8m0'.",
        }.get(str(scales.dtype), "Convert the scales, or use the spec that they were made with.")
        raise ValueError(
            f"The scales of a Quantized with {spec} must be {spec.scales_dtype}, got {scales.dtype}. {remedy}"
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
