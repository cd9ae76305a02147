"""What may follow the norm: linear layers, each with its epilogue and that epilogue's derivative."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.gemm import product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops import checks
from jaxnorm.ops.fold import arguments
from jaxnorm.ops.fold.arrays import broadcastable, sharded_like, split_last, to_float32
from jaxnorm.ops.fold.gated import GatedArrays, swiglu
from jaxnorm.ops.fold.kernels import Kernels
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.sharding import partitions

_STATIC = {"static": True}


class Normalised(NamedTuple):
    """The norm's result: `rows`, which if `folded` still lack the factor `rstd`."""

    rows: jax.Array
    rstd: jax.Array
    folded: bool
    kernels: Kernels

    def project(self, linear: Linear, epilogue: Callable[[jax.Array], Any] | None = None) -> Any:
        """`epilogue` of the layer's float32 result; by default, that result rounded."""
        if epilogue is None and not self.folded:
            return linear.apply(self.rows, self.kernels)

        def whole(acc: jax.Array) -> Any:
            z = linear.biased(acc * self.rstd if self.folded else acc)
            return z.astype(self.rows.dtype) if epilogue is None else epilogue(z)

        return self.kernels.gemm(self.rows, linear.kernel, whole)

    def saved(self, z: jax.Array) -> jax.Array:
        """A layer's result for the backward pass. float16 could overflow where the epilogue does not."""
        return z if self.rows.dtype == jnp.float16 else z.astype(self.rows.dtype)


class Projection(ABC):
    """A pytree of parameters."""

    @abstractmethod
    def checked(self, name: str, k: int, dtype: Any) -> "Projection":
        """With its arrays checked for normalised rows of this length and dtype."""

    def traced(self, residual: jax.Array) -> "Projection":
        """With every array that it reads as a leaf, so that gradients reach them all."""
        return self

    def batched(self, mapped: Any, residual: jax.Array) -> "Projection | None":
        """For the rows of a whole `vmap`, or None if each example has parameters of its own."""
        return None if any(jax.tree.leaves(mapped)) else self

    @abstractmethod
    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        """The result, and what `backward` needs."""

    @abstractmethod
    def backward(self, saved: Any, cotangent: Any, kernels: Kernels) -> tuple[Self, jax.Array | None]:
        """The gradient, in which each `Linear` still holds the cotangent `dz` of its result `z`.

        It also returns each row's `sum(dz * (z - bias))`, if that takes no pass over memory.
        """


def checked(name: str, value: Any, k: int, dtype: Any) -> Projection:
    return (value if isinstance(value, Projection) else Plain(value)).checked(name, k, dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plain(Projection):
    linear: Any

    def checked(self, name: str, k: int, dtype: Any) -> Projection:
        return Plain(arguments.linear(name, self.linear, k, dtype))

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        return normalised.project(self.linear), None

    def backward(self, saved: Any, cotangent: Any, kernels: Kernels) -> tuple["Plain", None]:
        return Plain(Linear(cotangent)), None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorm(Projection):
    """A linear layer, then RMSNorm of each head. `gain` is `(head_dim,)` or `(heads, head_dim)`."""

    linear: Any
    gain: Any
    eps: float = dataclasses.field(default=1e-6, metadata=_STATIC)

    def checked(self, name: str, k: int, dtype: Any) -> Projection:
        linear, gain = (
            arguments.linear(name, self.linear, k, dtype),
            arguments.rows(f"the gain of {name}", self.gain),
        )
        heads, rest = divmod(linear.kernel.shape[1], gain.shape[-1])
        if rest or gain.shape[:-1] not in ((), (heads,)):
            raise ValueError(
                f"the gain of {name} must be (head_dim,) or (heads, head_dim), where heads * head_dim is "
                f"{linear.kernel.shape[1]}, got {gain.shape}."
            )
        return HeadNorm(linear, gain, checks.eps(self.eps))

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        def epilogue(z: jax.Array) -> tuple[Any, Any]:
            heads = split_last(z, self.gain.shape[-1])
            rstd = lax.rsqrt(jnp.mean(heads * heads, -1, keepdims=True) + self.eps)
            y = heads * rstd * broadcastable(to_float32(self.gain), heads)
            return y.reshape(z.shape).astype(normalised.rows.dtype), (normalised.saved(z), rstd)

        return normalised.project(self.linear, epilogue)

    def backward(self, saved: Any, cotangent: Any, kernels: Kernels) -> tuple["HeadNorm", None]:
        if cotangent is None:
            return HeadNorm(Linear(None), None, self.eps), None
        z, rstd = saved
        heads, dy = (split_last(a, self.gain.shape[-1]) for a in (z, cotangent))
        dz, _, dweight = kernels.norm_backward(heads, rstd, self.gain, dy, None)
        return HeadNorm(Linear(dz.reshape(z.shape)), sharded_like(dweight, self.gain), self.eps), None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SwiGLU(Projection):
    """`silu(gate(x)) * up(x)` of two linear layers, as a `Gated`."""

    gate: Any
    up: Any

    def checked(self, name: str, k: int, dtype: Any) -> Projection:
        gate, up = (
            arguments.linear(f"{name}.gate", self.gate, k, dtype),
            arguments.linear(f"{name}.up", self.up, k, dtype),
        )
        arguments.array(f"{name}.up", up.kernel, gate.kernel.shape)
        return SwiGLU(gate, up)

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        # One GEMM for both would need a copy of the weights, and training stores `up` anyway.
        up = normalised.project(self.up)
        value, gate = normalised.project(
            self.gate.gathered_to_match(1, partitions(up)[-1]),
            lambda z: (swiglu(z, up).astype(up.dtype), normalised.saved(z)),
        )
        return GatedArrays(value, gate, up, jnp.ones_like(normalised.rstd)), (gate, up)

    def backward(self, saved: Any, cotangent: Any, kernels: Kernels) -> tuple["SwiGLU", jax.Array | None]:
        (gate, up), (dvalue, dgate, dup, dots) = saved, cotangent
        if dvalue is not None:  # something read the value without fusing its derivative
            terms = jax.vjp(swiglu, to_float32(gate), to_float32(up))[1](to_float32(dvalue))
            dgate, dup = (
                t if d is None else t + to_float32(d) for t, d in zip(terms, (dgate, dup), strict=True)
            )
        has_dots = dvalue is None and self.gate.bias is None and self.up.bias is None
        dgate, dup = (Linear(None if d is None else d.astype(up.dtype)) for d in (dgate, dup))
        return SwiGLU(dgate, dup), dots if has_dots else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fused(Projection):
    """A linear layer, then a `flex_gemm` epilogue of its float32 result. XLA runs the derivative."""

    linear: Any
    epilogue: Any = dataclasses.field(metadata=_STATIC)  # a function, which `traced` turns into a `Graph`
    _captured: Any = ()
    _tree: Any = dataclasses.field(default=None, metadata=_STATIC)  # of the epilogue's results

    def checked(self, name: str, k: int, dtype: Any) -> Projection:
        if not callable(self.epilogue):
            raise TypeError(f"the epilogue of {name} must be a function, got {type(self.epilogue).__name__}.")
        return Fused(arguments.linear(name, self.linear, k, dtype), self.epilogue)

    def traced(self, residual: jax.Array) -> Projection:
        z = product_type(residual, self.linear.kernel, False)
        graph, captured, tree = Graph.closure_converted(self.epilogue, z)
        return Fused(self.linear, graph, captured, tree)

    def batched(self, mapped: Any, residual: jax.Array) -> Projection | None:
        if any(jax.tree.leaves(mapped.linear)):
            return None
        z = product_type(residual, self.linear.kernel, False)
        graph = self.epilogue.mapped([z, *self._captured], [True, *mapped._captured])
        return dataclasses.replace(self, epilogue=graph)

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        results, z = normalised.project(
            self.linear, lambda z: (self.epilogue(z, *self._captured), normalised.saved(z))
        )
        return self._tree.unflatten(results), z

    def backward(self, saved: Any, cotangent: Any, kernels: Kernels) -> tuple["Fused", None]:
        inputs = [to_float32(saved), *self._captured]
        free = [i for i, array in enumerate(inputs) if jnp.issubdtype(array.dtype, jnp.inexact)]
        dz, *dcaptured = self.epilogue.pullback(inputs, free, self._tree.flatten_up_to(cotangent))
        dlinear = Linear(dz.astype(self.linear.kernel.dtype))
        return dataclasses.replace(self, linear=dlinear, _captured=dcaptured), None
