"""One device's share of the head: its tokens, its columns of the vocabulary, and their three GEMMs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm.backends.reference.loss import biased, logits, scaled
from jaxnorm.ops.gemm.api import flex_gemm
from jaxnorm.spec.loss import LossSpec, accumulator_dtype, is_valid_label, stored_dtype

Carry = TypeVar("Carry")

KERNEL_COLUMNS = 8  # the kernel takes a multiple of this many
_ALIGNED_COLUMNS = 128  # a padded vocabulary, or a chunk, has a multiple of this many
GROUP = 128  # the most columns over which the kernel takes a maximum
_CHUNKS = 8
_FEW_LOGITS = 2**24  # A small head with no more is one chunk, since launches would outweigh its work.
_WIDEST_CHUNK = 16384  # enough columns to keep all three GEMMs at full speed


@dataclasses.dataclass(frozen=True)
class HeadShard:
    """The `width` columns of the vocabulary that begin at `first_column`.

    Attributes:
        end: The column of the whole vocabulary at which padding begins, or None if there is no padding.
        backend: What to ask of `flex_gemm`.
        may_be_sharded: Whether XLA may split these arrays further, on a mesh whose shardings it hides.
        is_small: Whether to make a pass over the logits, in place of a sort and a wait by the host.
        branches: Whether to test if `x` holds a NaN that must be masked, in place of masking it every time.
    """

    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    labels: jax.Array
    scale: jax.Array | None
    first_column: Any
    end: Any
    spec: LossSpec
    backend: str
    may_be_sharded: bool
    is_small: bool
    branches: bool

    @property
    def vocabulary_axis(self) -> int:
        return self.spec.vocabulary_axis % 2

    @property
    def width(self) -> int:
        return self.weight.shape[self.vocabulary_axis]

    @property
    def token_axes(self) -> tuple[int, ...]:
        return tuple(range(self.labels.ndim))

    @property
    def columns(self) -> jax.Array:
        """Their numbers within this head, as a row."""
        return self._as_row(jnp.arange(self.width, dtype=jnp.int32))

    @property
    def has_label(self) -> jax.Array:
        return is_valid_label(self.labels, self.spec)

    @property
    def is_skipped(self) -> jax.Array:
        """The tokens whose results are all 0."""
        return ~self.has_label & self.spec.skips_unlabelled

    @property
    def label_columns(self) -> jax.Array:
        """Each token's label as one of this head's columns, or `width` if it is not one."""
        columns = self.labels - self.first_column
        return jnp.where(self.has_label & (columns >= 0) & (columns < self.width), columns, self.width)

    @property
    def stored_dtype(self) -> Any:
        return stored_dtype(self.x.dtype)

    def map_logits(self, function: Callable[["HeadShard", jax.Array], Any]) -> Any:
        """`function(head, logits)`, as the epilogue of their GEMM. It returns matrices and row statistics."""
        return self.map_products(lambda head, products: function(head, head.logits(products)))

    def map_products(self, function: Callable[["HeadShard", jax.Array], Any]) -> Any:
        """As `map_logits`, on the products with their bias but no scale and no softcap."""
        if self.backend != "reference" and self.width % KERNEL_COLUMNS:
            results = self.padded().map_products(function)
            return jax.tree.map(lambda r: r[..., : self.width] if r.ndim == self.x.ndim else r, results)
        bias = None if self.bias is None else self._as_row(self.bias)
        if self.x.dtype == jnp.float64:  # flex_gemm's product is float32
            z = _contract(self.x, [self.x.ndim - 1], self.weight, [1 - self.vocabulary_axis], self.x.dtype)
            return function(self, biased(z, bias, self.spec))
        return flex_gemm(
            self.x,
            self.weight,
            lambda products: function(self, biased(products, bias, self.spec, self.backend != "reference")),
            transpose_b=self.spec.transpose_weight,
            backend=self.backend,
        )

    def logits(self, products: jax.Array) -> jax.Array:
        in_kernel = self.backend != "reference"
        if self.scale is not None:
            products = scaled(products, self.scale[..., None], in_kernel)
        return logits(products, self.spec, in_kernel)

    def grouped(self, matrix: jax.Array, group: int) -> jax.Array:
        return matrix.reshape(*self.labels.shape, self.width // group, group)

    def is_label(self) -> jax.Array:
        """True in each token's label column. A label beyond the vocabulary may match a column of padding."""
        if self.backend == "reference":
            return (self.labels - self.first_column)[..., None] == self.columns
        # Spelled by groups of columns, so that a thread of the kernel holds few column numbers.
        group = math.gcd(self.width, 32)
        arange: Any = np.arange if self.is_small else jnp.arange  # a constant saves a launch
        starts, places = (arange(n, dtype=np.int32) for n in (self.width // group, group))
        # XLA would turn a constant vector of even steps back into a launch, but it leaves a matrix.
        starts = (starts * group).reshape((1,) * self.labels.ndim + (-1,))
        offsets = (self.labels - self.first_column)[..., None] - starts
        return (offsets[..., None] == self._as_row(places[None])).reshape(*self.labels.shape, self.width)

    def without_padding(self, matrix: jax.Array, fill: float = 0.0) -> jax.Array:
        if self.end is None:
            return matrix
        return jnp.where(self.columns < self.end - self.first_column, matrix, fill)

    def row_sums(self, matrix: jax.Array) -> jax.Array:
        """By itself XLA cuts a long row into padded parts, and then sums it in a pass of its own."""
        if self.backend != "reference" or self.may_be_sharded or self.width % _ALIGNED_COLUMNS:
            return matrix.sum(-1)
        return lax.optimization_barrier(self.grouped(matrix, _ALIGNED_COLUMNS).sum(-1)).sum(-1)

    def logits_at(self, labels: jax.Array) -> jax.Array:
        """One logit for each token, with no GEMM. It is 0 where another head holds the label's column."""
        columns = labels - self.first_column
        own = self._weights_of(columns).astype(accumulator_dtype(self.x.dtype))
        bias = None if self.bias is None else jnp.take(self.bias, columns, mode="clip")
        products = biased((self.x.astype(own.dtype) * own).sum(-1), bias, self.spec)
        z = dataclasses.replace(self, backend="reference").logits(products[..., None])[..., 0]
        return jnp.where((columns >= 0) & (columns < self.width), z, 0)

    def x_gradient(self, dz: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """`dz @ weight.T`. The GEMM rounds it to `dtype` if it can, and otherwise not at all."""
        return _contract(dz, [dz.ndim - 1], self.weight, [self.vocabulary_axis], _result_dtype(dz, dtype))

    def weight_gradient(self, dz: jax.Array, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """`x.T @ dz`, laid out as the weight is."""
        a, b = (dz, x) if self.spec.transpose_weight else (x, dz)
        return _contract(a, self.token_axes, b, self.token_axes, _result_dtype(dz, dtype)).astype(dtype)

    def fold_chunks(
        self, first: Callable[["HeadShard"], Carry], step: Callable[[Carry, "HeadShard", Any], Carry]
    ) -> Carry:
        """Visits the columns in chunks: `first(chunk)`, and then `step(carry, chunk, where it starts)`.

        The first chunk is the short one, so that a loop can do the others.
        """
        size = min(math.ceil(self.width / (_CHUNKS * _ALIGNED_COLUMNS)) * _ALIGNED_COLUMNS, _WIDEST_CHUNK)
        if self.is_small and self.labels.size * self.width <= _FEW_LOGITS:
            size = self.width
        count = (self.width - 1) // size
        short = self.width - count * size

        def body(index: jax.Array, carry: Carry) -> Carry:
            start = short + index * size
            return step(carry, self._chunk(start, size), start)

        carry = first(self._chunk(0, short))
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry) if count else carry

    def padded(self) -> "HeadShard":
        weight, bias = padded(self.weight, self.bias, self.spec)
        end = self.first_column + self.width
        # A label of the next head's would match a column of the padding, which is masked anyway.
        end = end if self.end is None else jnp.minimum(self.end, end)
        return dataclasses.replace(self, weight=weight, bias=bias, end=end)

    def _weights_of(self, columns: jax.Array) -> jax.Array:
        """Each token's D weights."""
        if self.spec.transpose_weight:
            return jnp.take(self.weight, columns, axis=0, mode="clip")
        if self.backend == "reference" or self.may_be_sharded:
            return jnp.take(self.weight.T, columns, axis=0, mode="clip")
        # Gathered one row of the weight at a time, neighbouring columns are found in L2. It is twice as fast.
        indices = jnp.broadcast_to(columns.ravel(), (len(self.weight), columns.size))
        return jnp.take_along_axis(self.weight, indices, axis=1, mode="clip").T.reshape(self.x.shape)

    def _chunk(self, start: Any, size: int) -> "HeadShard":
        return dataclasses.replace(
            self,
            weight=lax.dynamic_slice_in_dim(self.weight, start, size, self.vocabulary_axis),
            bias=None if self.bias is None else lax.dynamic_slice_in_dim(self.bias, start, size),
            first_column=self.first_column + start,
        )

    def _as_row(self, array: ArrayLike) -> jax.Array:
        return jnp.expand_dims(array, self.token_axes)


def padded(weight: jax.Array, bias: jax.Array | None, spec: LossSpec) -> tuple[jax.Array, jax.Array | None]:
    """With columns of zeros, up to a width that suits the kernel and cuBLAS."""
    extra = -weight.shape[spec.vocabulary_axis] % _ALIGNED_COLUMNS
    return extended(weight, extra, spec.vocabulary_axis), None if bias is None else extended(bias, extra, -1)


def extended(array: jax.Array, extra: int, axis: int, fill: int = 0) -> jax.Array:
    """With `extra` more elements at the end of an axis."""
    return jnp.pad(
        array, [(0, extra * (i == axis % array.ndim)) for i in range(array.ndim)], constant_values=fill
    )


def weighted(weights: jax.Array, values: jax.Array) -> jax.Array:
    """The product of the two, where a masked entry's weight of 0 times its infinity counts as 0."""
    return weights * jnp.maximum(values, jnp.finfo(values.dtype).min)


def _result_dtype(dz: jax.Array, wanted: DTypeLike | None) -> Any:
    return dz.dtype if wanted is not None and wanted == dz.dtype else accumulator_dtype(dz.dtype)


def _contract(a: jax.Array, a_axes: Any, b: jax.Array, b_axes: Any, dtype: DTypeLike) -> jax.Array:
    common = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    dimensions = (a_axes, b_axes), ((), ())
    return lax.dot_general(a.astype(common), b.astype(common), dimensions, preferred_element_type=dtype)
