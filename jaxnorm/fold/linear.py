"""A linear layer, and the SwiGLU result that one may read."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxnorm.backends.reference.gemm import product
from jaxnorm.fold import arguments
from jaxnorm.ops.gemm.op import CHECKPOINT_NAME
from jaxnorm.sharding import partitions, with_partitions

_NOT_AN_ARRAY = "A Gated is not an array. Use its `.value`, or multiply it by a matrix with `@`."


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """`x @ kernel + bias`. Wherever one is expected, a bare matrix stands for one with no bias."""

    kernel: Any
    bias: Any = None

    def product(self, x: jax.Array) -> jax.Array:
        """In the dtype of the factors, so that the GEMMs of its gradient have 16-bit factors too."""
        return product(x, self.kernel, False, x.dtype)

    def apply(self, x: jax.Array, dtype: Any) -> jax.Array:
        z = self.product(x)
        if self.bias is not None:
            z = z.astype("float32") + arguments.broadcastable(self.bias, z)
        return z.astype(dtype)

    def with_columns_like(self, array: jax.Array) -> "Linear":
        """Gathers the kernel's columns if an Explicit mesh shards them, and those of `array`, differently."""
        (rows, columns), theirs = partitions(self.kernel), partitions(array)[-1]
        if theirs in (None, columns):
            return self
        return Linear(with_partitions(self.kernel, (rows, None)), self.bias)


def checked_linear(name: str, value: Any, k: int, dtype: Any) -> Linear:
    """A `Linear` or a bare matrix, for rows of `k` elements of this dtype."""
    kernel, bias = (value.kernel, value.bias) if isinstance(value, Linear) else (value, None)
    kernel = arguments.rows(name, kernel)
    if kernel.shape[:-1] != (k,):
        raise ValueError(f"{name} must have shape ({k}, N), got {kernel.shape}.")
    if kernel.dtype != dtype:
        raise TypeError(
            f"{name} must be {dtype} like the other factors, got {kernel.dtype}. Cast it with .astype."
        )
    if bias is not None:
        bias = arguments.array(f"the bias of {name}", bias, kernel.shape[1:])
    return Linear(kernel, bias)


def linears(tree: Any) -> list[Linear]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Linear))
    return [node for node in nodes if isinstance(node, Linear)]


def saved(array: jax.Array) -> jax.Array:
    """Names what a GEMM gives, so that a checkpoint policy saves it together with `flex_gemm`'s results."""
    return checkpoint_name(array, CHECKPOINT_NAME)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gated:
    """`silu(gate) * up`. Pass it on as the next chain's `x`, multiply it with `@`, or take its `value`.

    Inside an outer `fuse`, SwiGLU's derivative joins the backward GEMM of the next layer. Without one, or
    across the edge of a `scan` or a checkpoint, that derivative takes a pass of its own.
    """

    value: jax.Array

    def __matmul__(self, kernel: Any) -> jax.Array:
        linear = checked_linear("the right side of @", kernel, self.value.shape[-1], self.value.dtype)
        x, linear = arguments.placed(self.value, linear)
        return linear.apply(x, x.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_AN_ARRAY} It has no attribute {name!r}.")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    __array__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


# Exports that are already stored hold this name, and no bytes beside it.
jax.export.register_pytree_node_serialization(
    Gated,
    serialized_name="jaxnorm.Gated",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)
