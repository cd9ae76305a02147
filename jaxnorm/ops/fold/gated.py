"""SwiGLU's result, whose derivative belongs in the backward GEMM of the layer that reads it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax

from jaxnorm.core.op import Broadcast, Composite, Op
from jaxnorm.ops.fold import arguments
from jaxnorm.ops.fold.arrays import sharded_like, to_float32
from jaxnorm.ops.fold.kernels import Kernels
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.sharding import partitions

_NOT_AN_ARRAY = "A Gated is not an array. Use its `.value`, or multiply it by a matrix with `@`."


class GatedArrays(NamedTuple):
    """`value` is `swiglu(gate, up)`. A layer reads `value`, and may send its gradient to the other three."""

    value: Any
    gate: Any
    up: Any
    # Ones, which stand for a factor on each row of gate and up. Their cotangent is the row's
    # `sum(dgate * gate + dup * up)`, which the norm's backward needs.
    row_factor: Any


@jax.tree_util.register_pytree_node_class
class Gated:
    """`silu(gate) * up`. Pass it on as the next chain's `x`, multiply it with `@`, or take its `value`.

    The first two fuse SwiGLU's derivative into that layer's backward GEMM. As a pytree it has `value` as
    its only leaf. So after JAX has mapped a function over it, or carried it into a `jit` or a `scan`,
    the derivative is an ordinary one, which takes a pass of its own.
    """

    def __init__(self, value: Any, arrays: GatedArrays | None = None, kernels: Kernels | None = None) -> None:
        self._value, self._arrays, self._kernels = value, arrays, kernels

    @property
    def value(self) -> jax.Array:
        """The plain array."""
        return self._value

    def __matmul__(self, kernel: Any) -> jax.Array:
        linear = arguments.linear("the right side of @", kernel, self.value.shape[-1], self.value.dtype)
        x, linear = arguments.placed(arrays_of(self), linear)
        if self._kernels is None or self._kernels.backend == "reference":
            return linear.apply(value_of(x), Kernels("reference"))
        return _GatedLinear(self._kernels)((x, linear))

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._value,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any]) -> "Gated":
        return cls(*leaves)

    def __repr__(self) -> str:
        return f"Gated({self._value!r})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_AN_ARRAY} It has no attribute {name!r}.")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    __array__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


jax.export.register_pytree_node_serialization(
    Gated,
    serialized_name="jaxnorm.Gated",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def arrays_of(x: Gated) -> GatedArrays | jax.Array:
    return x.value if x._arrays is None else x._arrays


def value_of(x: Any) -> jax.Array:
    return x.value if isinstance(x, Gated | GatedArrays) else x


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(to_float32(gate)) * to_float32(up)


def linear_backward(kernels: Kernels, x: Any, linear: Linear, cotangent: jax.Array) -> tuple[Any, Linear]:
    """The cotangents of the input, an array or `GatedArrays`, and of the parameters."""
    dlinear = linear.gradient(value_of(x), cotangent)
    if not isinstance(x, GatedArrays):
        return sharded_like(kernels.dot(cotangent, linear.kernel, transpose_b=True), x), dlinear

    def epilogue(acc: jax.Array) -> tuple[jax.Array, ...]:
        gate, up = to_float32(x.gate), to_float32(x.up)
        dgate, dup = jax.vjp(swiglu, gate, up)[1](sharded_like(acc, x.value))
        drow_factor = (dgate * gate + dup * up).sum(-1, keepdims=True)
        return dgate.astype(cotangent.dtype), dup.astype(cotangent.dtype), drow_factor

    kernel = linear.gathered_to_match(0, partitions(x.value)[-1]).kernel
    dgate, dup, drow_factor = kernels.gemm(cotangent, kernel, epilogue, transpose_b=True)
    return GatedArrays(None, sharded_like(dgate, x.gate), sharded_like(dup, x.up), drow_factor), dlinear


def batched(activations: Any, mapped: Any, broadcast: Broadcast) -> Any:
    return jax.tree.map(
        lambda array, is_mapped: array if is_mapped else broadcast(array), activations, mapped
    )


@dataclass(frozen=True)
class _GatedLinear(Composite):
    """From `GatedArrays` and a `Linear` to their product."""

    kernels: Kernels

    def reference(self, inputs: tuple[GatedArrays, Linear]) -> jax.Array:
        x, linear = inputs
        return linear.apply(x.value, Kernels(self.kernels.backend))

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> tuple[Op, Any] | None:
        if any(jax.tree.leaves(mapped[1])):
            return None
        return self, (batched(inputs[0], mapped[0], broadcast), inputs[1])

    def forward(self, inputs: Any, wanted: Any) -> tuple[Any, Any]:
        return self.reference(inputs), inputs

    def backward(self, saved: tuple[GatedArrays, Linear], cotangent: jax.Array | None, wanted: Any) -> Any:
        return None if cotangent is None else linear_backward(self.kernels, *saved, cotangent)
