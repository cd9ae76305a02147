"""What may follow the norm: linear layers, each with its epilogue and that epilogue's derivative."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm.backends.reference.gemm import product
from jaxnorm.ops import checks
from jaxnorm.ops.fold import arguments
from jaxnorm.ops.fold.gated import Gated, swiglu, swiglu_backward
from jaxnorm.ops.fold.linear import Linear
from jaxnorm.ops.fold.steps import Steps, given, or_zeros, row, sharded_like, split_last, wide
from jaxnorm.sharding import partitions

_STATIC = {"static": True}


class Normalised(NamedTuple):
    """The norm's result: `rows`, which if `folded` still lack the factor `rstd`."""

    rows: jax.Array
    rstd: jax.Array
    folded: bool
    steps: Steps

    def project(self, linear: Linear, epilogue: Callable[[jax.Array], Any] | None = None) -> Any:
        """`epilogue` of the layer's float32 result; by default, that result rounded."""
        if epilogue is None and not self.folded:
            return linear.apply(self.rows)

        def whole(acc: jax.Array) -> Any:
            z = linear.biased(acc * self.rstd if self.folded else acc)
            return z.astype(self.rows.dtype) if epilogue is None else epilogue(z)

        return self.steps.gemm(self.rows, linear.kernel, whole)


class Projection(ABC):
    """A pytree of parameters."""

    @abstractmethod
    def checked(self, name: str, depth: int, dtype: Any) -> "Projection":
        """With its arrays checked for normalised rows of this length and dtype."""

    def explicit(self, stream: jax.Array) -> "Projection":
        """With every array that it reads as a leaf, so that gradients reach them all."""
        return self

    @abstractmethod
    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        """The result, and what `backward` needs."""

    @abstractmethod
    def backward(self, saved: Any, cotangent: Any, steps: Steps) -> tuple[Self, jax.Array | None]:
        """The gradient, in which each `Linear` still holds the cotangent `dz` of its result `z`.

        Beside it each row's `sum(dz * (z - bias))`, if that takes no pass over memory.
        """


def checked(name: str, value: Any, depth: int, dtype: Any) -> Projection:
    return (value if isinstance(value, Projection) else Plain(value)).checked(name, depth, dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plain(Projection):
    linear: Any

    def checked(self, name: str, depth: int, dtype: Any) -> Projection:
        return Plain(arguments.linear(name, self.linear, depth, dtype))

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        return normalised.project(self.linear), None

    def backward(self, saved: Any, cotangent: Any, steps: Steps) -> tuple["Plain", None]:
        return Plain(Linear(cotangent)), None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorm(Projection):
    """A linear layer, then RMSNorm of each head. `gain` is `(head_dim,)` or `(heads, head_dim)`."""

    linear: Any
    gain: Any
    eps: float = dataclasses.field(default=1e-6, metadata=_STATIC)

    def checked(self, name: str, depth: int, dtype: Any) -> Projection:
        linear, gain = (
            arguments.linear(name, self.linear, depth, dtype),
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
            heads, dtype = split_last(z, self.gain.shape[-1]), normalised.rows.dtype
            rstd = lax.rsqrt(jnp.mean(heads * heads, -1, keepdims=True) + self.eps)
            y = heads * rstd * row(self.gain, heads)
            return y.reshape(z.shape).astype(dtype), (z.astype(dtype), rstd)

        return normalised.project(self.linear, epilogue)

    def backward(self, saved: Any, cotangent: Any, steps: Steps) -> tuple["HeadNorm", None]:
        z, rstd = saved
        heads, dy = (split_last(a, self.gain.shape[-1]) for a in (z, or_zeros(cotangent, z)))
        dz, _, dgain = steps.norm_backward(heads, rstd, self.gain, dy, None)
        return HeadNorm(Linear(dz.reshape(z.shape)), sharded_like(dgain, self.gain), self.eps), None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SwiGLU(Projection):
    """`silu(gate(x)) * up(x)` of two linear layers, as a `Gated`."""

    gate: Any
    up: Any

    def checked(self, name: str, depth: int, dtype: Any) -> Projection:
        gate, up = (
            arguments.linear(f"{name}.gate", self.gate, depth, dtype),
            arguments.linear(f"{name}.up", self.up, depth, dtype),
        )
        arguments.array(f"{name}.up", up.kernel, gate.kernel.shape)
        return SwiGLU(gate, up)

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        # One GEMM for both would need a copy of the weights, and training stores `up` anyway.
        up = normalised.project(self.up)
        value, gate = normalised.project(
            self.gate.meeting(1, partitions(up)[-1]),
            lambda z: (swiglu(z, wide(up)).astype(up.dtype), z.astype(up.dtype)),
        )
        return Gated.of(value, gate, up, jnp.ones_like(normalised.rstd), normalised.steps), (gate, up)

    def backward(self, saved: Any, cotangent: Any, steps: Steps) -> tuple["SwiGLU", jax.Array | None]:
        gate, up = saved
        dgate, dup = or_zeros(cotangent._gate, gate), or_zeros(cotangent._up, up)
        dots = given(cotangent._unit) if self.gate.bias is None and self.up.bias is None else None
        if given(cotangent.value) is not None:
            terms = swiglu_backward(wide(gate), wide(up), wide(cotangent.value))
            dgate, dup = (
                (wide(d) + term).astype(up.dtype) for d, term in zip((dgate, dup), terms, strict=True)
            )
            dots = None
        return SwiGLU(Linear(dgate), Linear(dup)), dots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fused(Projection):
    """A linear layer, then a `flex_gemm` epilogue of its float32 result. XLA runs the derivative."""

    linear: Any
    epilogue: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    _captured: Any = ()

    def checked(self, name: str, depth: int, dtype: Any) -> Projection:
        if not callable(self.epilogue):
            raise TypeError(f"the epilogue of {name} must be a function, got {type(self.epilogue).__name__}.")
        return Fused(arguments.linear(name, self.linear, depth, dtype), self.epilogue)

    def explicit(self, stream: jax.Array) -> Projection:
        (z,) = jax.make_jaxpr(partial(product, transpose_b=False))(stream, self.linear.kernel).out_avals
        closed, shapes = jax.make_jaxpr(self.epilogue, return_shape=True)(z)
        jaxpr, tree = closed.jaxpr, jax.tree.structure(shapes)

        def epilogue(z: jax.Array, *captured: jax.Array) -> Any:
            return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, captured, z))

        return Fused(self.linear, epilogue, tuple(closed.consts))

    def forward(self, normalised: Normalised) -> tuple[Any, Any]:
        dtype = normalised.rows.dtype
        return normalised.project(self.linear, lambda z: (self.epilogue(z, *self._captured), z.astype(dtype)))

    def backward(self, saved: Any, cotangent: Any, steps: Steps) -> tuple["Fused", None]:
        # Results without a cotangent stay out of it: differentiating a quantised one would raise.
        live = {i: leaf for i, leaf in enumerate(jax.tree.leaves(cotangent)) if given(leaf) is not None}

        def live_results(z: jax.Array, captured: Any) -> dict[int, jax.Array]:
            results = jax.tree.leaves(self.epilogue(wide(z), *captured))
            return {i: results[i] for i in live}

        dz, dcaptured = jax.vjp(live_results, saved, self._captured)[1](live)
        return Fused(Linear(dz), self.epilogue, dcaptured), None
