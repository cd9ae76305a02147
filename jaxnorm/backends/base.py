"""What a kernel back end offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax

from jaxnorm.errors import Unsupported

if TYPE_CHECKING:  # Loading these would double the time of `import jaxnorm`.
    from jaxnorm.spec.cast import Casts, CastSpec
    from jaxnorm.spec.fp8 import Fp8
    from jaxnorm.spec.gemm import GemmCall, GemmInputs
    from jaxnorm.spec.norm import (
        BackwardInputs,
        BackwardOutputs,
        ForwardInputs,
        ForwardOutputs,
        Normalisation,
        NormSpec,
        Rows,
    )
    from jaxnorm.spec.row_program import RowProgram
    from jaxnorm.spec.work import Work

Type = jax.ShapeDtypeStruct


class Backend(ABC):
    """Each kind of kernel is a method, which takes types and returns a launch or raises `Unsupported`.

    Asking compiles nothing. A launch is traced while lowering, and sees no empty array and no JAX transform.
    """

    caveat = ""  # what `explain` adds wherever one of these kernels runs

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this back end can serve nothing on this machine, with the remedy."""

    @abstractmethod
    def fingerprint(self) -> str:
        """What its kernels depend on beside the call and jaxnorm's source: the chip and the compiler."""

    @abstractmethod
    def register(self) -> None:
        """Tells XLA the handler that launches its kernels. It compiles no kernel."""

    def check_faster(self, work: Work) -> None:  # noqa: B027 (without a cost model, every kernel is taken)
        """Raises `Unsupported` if XLA should be faster than a kernel. Only `"auto"` asks."""

    @abstractmethod
    def norm_forward(
        self, spec: NormSpec, rows: Rows, inputs: ForwardInputs[Type], results: ForwardOutputs[Type]
    ) -> Callable[[ForwardInputs[jax.Array]], ForwardOutputs[jax.Array]]:
        """The operands are arranged as `Rows` describes. The launch fills the results that have a type.

        With a scale layout other than "row", the scales are `(sequences, groups, rows a sequence)`.
        """

    @abstractmethod
    def norm_backward(
        self,
        spec: NormSpec,
        rows: Rows,
        inputs: BackwardInputs[Type],
        results: BackwardOutputs[Type],
        rounded_to: jax.typing.DTypeLike | None,
    ) -> Callable[[BackwardInputs[jax.Array]], BackwardOutputs[jax.Array]]:
        """`rounded_to` is the dtype that `round_before_weight` rounded the normalised value to."""

    def rows(
        self, name: str, program: RowProgram, operands: Sequence[Type], results: Sequence[Type]
    ) -> Callable[..., Sequence[jax.Array]]:
        """The launch of a row program, from its operands to its results.

        The results are its stores, its column sums, and then any FP8 values and scales. All arrays have one
        rank, with 1 along the leading axes that an operand is broadcast along or a sum runs over.
        """
        raise Unsupported("this back end has plain norms and fused adds, and runs no other program on a row")

    def gemm(self, call: GemmCall) -> Callable[[GemmInputs], Sequence[jax.Array]]:
        """The launch of a GEMM, from its terms and the program's operands to its results."""
        raise Unsupported("this back end has no GEMM")

    def quantize(self, x: Type, spec: Fp8) -> Callable[[jax.Array], Sequence[jax.Array]]:
        """The launch from `x` (1, sequences, S, N) to its values and scales."""
        raise Unsupported("this back end quantises only inside a norm")

    def cast(self, x: Type, spec: CastSpec) -> Callable[[jax.Array], Casts]:
        """The launch from a matrix to its FP8 factors."""
        raise Unsupported("this back end quantises only inside a norm")

    def normalised_cast(
        self, x: Type, spec: CastSpec, norm: NormSpec
    ) -> Callable[[jax.Array, Normalisation[jax.Array]], Casts]:
        """The launch from a 16-bit matrix, whose width is whole groups, to the FP8 factors of its norm."""
        raise Unsupported("this back end has no cast that applies a norm's statistics")
