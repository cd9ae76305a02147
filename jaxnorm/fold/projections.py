"""What may follow the norm: linear layers, each with the cheap work that its GEMM should take in."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.fold import arguments
from jaxnorm.fold.linear import Gated, Linear, checked_linear, saved
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.api import flex_gemm

Epilogue = Callable[[jax.Array], Any]

_STATIC = {"static": True}


class Normalised(NamedTuple):
    """The norm's result, `rows * rstd`. Where the norm is not folded, `rows` is all of it."""

    rows: jax.Array
    rstd: jax.Array | None
    backend: str

    def project(self, projection: "Linear | Projection") -> Any:
        if isinstance(projection, Linear):
            return self.result(projection, self.product(projection)).astype(self.rows.dtype)
        return projection.apply(self)

    def product(self, linear: Linear) -> jax.Array:
        """`rows @ kernel` in the dtype of the matrices. The backward pass keeps it."""
        return saved(linear.product(self.rows))

    def result(self, linear: Linear, product: jax.Array) -> jax.Array:
        """The layer's float32 result. The columns of `product` may be split into heads."""
        z, columns = product.astype(jnp.float32), product.shape[self.rows.ndim - 1 :]
        if self.rstd is not None:
            z *= lax.expand_dims(self.rstd, range(self.rstd.ndim, z.ndim))
        return z if linear.bias is None else z + arguments.broadcastable(linear.bias.reshape(columns), z)

    def unrounded(self, linear: Linear, epilogue: Epilogue) -> Any:
        """`epilogue` of the float32 product."""
        return flex_gemm(self.rows, linear.kernel, epilogue, backend=self.backend)

    def in_range(self, linear: Linear, epilogue: Epilogue) -> Any:
        """`epilogue` of the product. One in float16 could overflow where the epilogue does not."""
        is_narrow = self.rows.dtype == jnp.float16
        return self.unrounded(linear, epilogue) if is_narrow else epilogue(self.product(linear))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorm:
    """A linear layer, then RMSNorm of each head. `gain` is `(head_dim,)` or `(heads, head_dim)`."""

    linear: Any
    gain: Any
    eps: float = dataclasses.field(default=1e-6, metadata=_STATIC)

    def checked(self, name: str, k: int, dtype: Any) -> "HeadNorm":
        linear = checked_linear(name, self.linear, k, dtype)
        gain = arguments.rows(f"the gain of {name}", self.gain)
        heads, rest = divmod(linear.kernel.shape[1], gain.shape[-1])
        if rest or gain.shape[:-1] not in ((), (heads,)):
            raise ValueError(
                f"the gain of {name} must be (head_dim,) or (heads, head_dim), where heads * head_dim is "
                f"{linear.kernel.shape[1]}, got {gain.shape}."
            )
        return HeadNorm(linear, gain, checks.eps(self.eps))

    def apply(self, normalised: Normalised) -> jax.Array:
        def epilogue(product: jax.Array) -> jax.Array:
            # The heads are split first, so that the norm's backward kernel can take in all that follows.
            (*rows, columns), size = product.shape, self.gain.shape[-1]
            heads = normalised.result(self.linear, product.reshape(*rows, columns // size, size))
            rstd = lax.rsqrt(jnp.square(heads).mean(-1, keepdims=True) + self.eps)
            y = heads * rstd * arguments.broadcastable(self.gain, heads)
            return y.astype(normalised.rows.dtype).reshape(product.shape)

        return normalised.in_range(self.linear, epilogue)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SwiGLU:
    """`silu(gate(x)) * up(x)` of two linear layers, as a `Gated`."""

    gate: Any
    up: Any

    def checked(self, name: str, k: int, dtype: Any) -> "SwiGLU":
        gate = checked_linear(f"{name}.gate", self.gate, k, dtype)
        up = checked_linear(f"{name}.up", self.up, k, dtype)
        arguments.array(f"{name}.up", up.kernel, gate.kernel.shape)
        return SwiGLU(gate, up)

    def apply(self, normalised: Normalised) -> Gated:
        up = normalised.product(self.up)

        def epilogue(gate: jax.Array) -> jax.Array:
            gated = jax.nn.silu(normalised.result(self.gate, gate)) * normalised.result(self.up, up)
            return gated.astype(up.dtype)

        return Gated(normalised.in_range(self.gate.with_columns_like(up), epilogue))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fused:
    """A linear layer, then a `flex_gemm` epilogue of its float32 result."""

    linear: Any
    epilogue: Epilogue = dataclasses.field(metadata=_STATIC)

    def checked(self, name: str, k: int, dtype: Any) -> "Fused":
        if not callable(self.epilogue):
            raise TypeError(f"the epilogue of {name} must be a function, got {type(self.epilogue).__name__}.")
        return Fused(checked_linear(name, self.linear, k, dtype), self.epilogue)

    def apply(self, normalised: Normalised) -> Any:
        return normalised.unrounded(self.linear, lambda z: self.epilogue(normalised.result(self.linear, z)))


# Each is a pytree of parameters. `checked` checks them for normalised rows of length `k` and of this dtype.
Projection = HeadNorm | SwiGLU | Fused
