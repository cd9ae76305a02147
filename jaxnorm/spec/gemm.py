"""The one description of a GEMM: `epilogue(sum(term.a @ term.b for term in terms), *captured)`.

`GemmInputs` is a pytree, so every layer reads the same named parts. Its leaves are arrays or their types in
the op, buffers in the kernel call, and tensors in the kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.program import Program

SCALE_BLOCK = 128  # FP8 factors have a scale for this much of K, and `b` for this much of N

Ragged = Literal["rows", "k"] | None  # the axis that groups cut
Side = Literal["a", "b"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor:
    """One side of a product.

    Attributes:
        values: One array. For `b` it may be a pair, such as the weights of gate and up. The product then has
            one more axis before those of N, which tells the two apart.
        k_major: Whether K is the last axis. If not, it is the first after those of the batch.
        fp8: How the values are quantised, if they are.
        scales: For FP8, those of each array.
        unquantized: For FP8, where each array's gradient goes, or None. No kernel gets these.
        roles: Where K or N has several axes, which of the two each of the last axes belongs to. A packed
            `(2, D, F)` has `"nkn"`. Factors keep their own axes, since a mesh may shard any of them.
        index: In a ragged GEMM, int32 of shape (*batch, M). The factor is then *gathered*: its one array is a
            table, and along the axis that the groups cut it holds `table[index]`. An index outside the table
            selects zeros. Only `fuse` gathers, after all derivatives.
        may_cast: For a 16-bit `b`, whether the kernel multiplies both factors as FP8. Only `fuse` sets it.
    """

    values: tuple[Any, ...]
    k_major: bool = field(default=True, metadata={"static": True})
    fp8: Fp8 | None = field(default=None, metadata={"static": True})
    scales: tuple[Any, ...] = ()
    unquantized: tuple[Any, ...] = ()
    roles: str = field(default="", metadata={"static": True})
    index: Any = None
    may_cast: bool = field(default=False, metadata={"static": True})

    def axes(self, role: str) -> tuple[int, ...]:
        """Those of "k" or of "n", counted from the end."""
        roles = self.roles or ("nk" if self.k_major else "kn")
        return tuple(axis - len(roles) for axis, own in enumerate(roles) if own == role)

    def extent(self, role: str) -> Any:
        """K, or the N of one array."""
        return math.prod(self.shape[axis] for axis in self.axes(role))

    @property
    def batch_rank(self) -> int:
        """For `b`, how many axes come before those of its matrices."""
        return len(self.shape) - (len(self.roles) or 2)

    @property
    def dtype(self) -> Any:
        return self.values[0].dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of each array, after any gathering."""
        shape = self.values[0].shape
        return shape if self.index is None else (*self.index.shape, *shape[len(self.index.shape) :])


class Term(NamedTuple):
    """A product. The terms of a GEMM have the same batch, rows and columns, and may differ in all else."""

    a: Factor
    b: Factor


class GemmInputs(NamedTuple):
    """With `groups` the GEMM is *ragged*: in every term, they cut the first axis of the matrix `a` in E runs.

    | what is cut | `a` | `b` | the product |
    | --- | --- | --- | --- |
    | the rows, if `a` is `k_major` | (M, K) | (E, K, N) or (E, N, K) | (M, N), zero past the last group |
    | K | (K, M) | (K, N) | (E, M, N) |

    The op takes the groups' sizes, as int32 of shape (E,). A kernel takes (E, 2), their starts and ends.
    The axes of a batch come before all of these.
    """

    terms: Sequence[Term]
    captured: Sequence[Any]  # what the epilogue reads beside the accumulator
    groups: Any = None


@dataclass(frozen=True)
class GemmCall:
    """A launch: `batch` results of shape (rows, halves, cols), on which `program` runs.

    `terms` holds the types of the kernel's factors. `a` is (batch, rows, K) and `b` is (batch, halves,
    cols, K), where K comes second unless it is `k_major`. Two arrays of `b` hold one half each. Scales are
    (batch, sequences, *layout). With several `devices`, XLA may run any part of the batch on each.

    A ragged call has so many `groups` for each example. They multiply the batch of `b` where they cut the
    rows, and that of the results where they cut K.
    """

    program: Program
    terms: tuple[Term, ...]
    batch: int
    rows: int
    cols: int
    devices: int
    operand_shapes: tuple[tuple[int, ...], ...]
    result_shapes: tuple[tuple[int, ...], ...]
    groups: int = 0

    @property
    def ragged(self) -> Ragged:
        return None if not self.groups else "rows" if self.terms[0].a.k_major else "k"

    @property
    def gathered(self) -> list[Side]:
        """The side of each factor that has an index."""
        sides: tuple[Side, ...] = "a", "b"
        return [side for term in self.terms for side in sides if getattr(term, side).index is not None]

    @property
    def depths(self) -> list[int]:
        """Each term's K."""
        return [a.shape[2 if a.k_major else 1] for a, _ in self.terms]

    @property
    def k(self) -> int:
        return sum(self.depths)

    @property
    def dtype(self) -> str:
        """That of the first term's factors."""
        return self.terms[0].a.dtype.name

    @property
    def is_scaled(self) -> bool:
        return any(a.fp8 for a, _ in self.terms)
