"""SwiGLU's result, whose derivative belongs in the backward GEMM of the layer that reads it."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxnorm.ops.fold import arguments
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.ops.fold.steps import Steps, dot, partial_sums, sharded_like, wide
from jaxnorm.sharding import partitions


@dataclass(frozen=True)
class _PreferredSteps(Steps):
    """Either `fuse` is right, so the results of chains that chose differently can be one `scan`'s carry."""

    fuse: bool = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`silu(gate) * up`. Pass it on as the next chain's `x`, multiply it with `@`, or take its `value`.

    The first two fuse the derivative, which would miss any change made to this pytree's leaves.
    """

    _value: Any
    _gate: Any
    _up: Any
    # Ones: a factor on each row of gate and up. Its cotangent is the sum that the norm's backward needs.
    _unit: Any
    _steps: Steps = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: jax.Array, gate: jax.Array, up: jax.Array, unit: jax.Array, steps: Steps) -> "Gated":
        return cls(value, gate, up, unit, _PreferredSteps(steps.backend, steps.fuse))

    @property
    def value(self) -> jax.Array:
        """The plain array. It is not a field, so that `dataclasses.replace` cannot change it."""
        return self._value

    def __matmul__(self, kernel: Any) -> jax.Array:
        linear = arguments.linear("the right side of @", kernel, self.value.shape[-1], self.value.dtype)
        if self._steps.backend == "reference":
            return linear.apply(self.value)
        return _multiply(jax.default_matmul_precision.value, *arguments.placed(self, linear))


def value_of(x: jax.Array | Gated) -> jax.Array:
    return x.value if isinstance(x, Gated) else x


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def swiglu_backward(gate: jax.Array, up: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    sigmoid = jax.nn.sigmoid(gate)
    dup = cotangent * sigmoid * gate
    return up * (cotangent * sigmoid + dup * (1 - sigmoid)), dup


def linear_backward(x: jax.Array | Gated, linear: Linear, cotangent: jax.Array) -> tuple[Any, Linear]:
    """The cotangents of the input and of the parameters."""
    dlinear = linear.gradient(value_of(x), cotangent)
    if not isinstance(x, Gated):
        return sharded_like(dot(cotangent, linear.kernel, transpose_b=True), x), dlinear

    def epilogue(acc: jax.Array) -> tuple[jax.Array, ...]:
        gate, up = wide(x._gate), wide(x._up)
        dgate, dup = swiglu_backward(gate, up, acc)
        return (
            dgate.astype(cotangent.dtype),
            dup.astype(cotangent.dtype),
            partial_sums(dgate * gate + dup * up),
        )

    kernel = linear.meeting(0, partitions(x.value)[-1]).kernel
    dgate, dup, sums = x._steps.gemm(cotangent, kernel, epilogue, transpose_b=True)
    dgate, dup = sharded_like(dgate, x._gate), sharded_like(dup, x._up)
    return Gated(None, dgate, dup, sums.sum(-1, keepdims=True), x._steps), dlinear


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(precision: str | None, x: Gated, linear: Linear) -> jax.Array:
    with jax.default_matmul_precision(precision):
        return linear.apply(x.value)


def _multiply_backward(precision: str | None, saved: tuple[Gated, Linear], cotangent: jax.Array) -> Any:
    with jax.default_matmul_precision(precision):
        return linear_backward(*saved, cotangent)


_multiply.defvjp(
    lambda precision, *factors: (_multiply.fun(precision, *factors), factors), _multiply_backward
)
