"""What a kernel back end offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import jax

if TYPE_CHECKING:  # Loading these would double the time of `import jaxnorm`.
    from jaxnorm.spec.fp8 import Fp8
    from jaxnorm.spec.gemm import GemmCall
    from jaxnorm.spec.norm import (
        BackwardInputs,
        BackwardOutputs,
        ForwardInputs,
        ForwardOutputs,
        NormSpec,
        Rows,
    )
    from jaxnorm.spec.row_program import RowProgram

Type = jax.ShapeDtypeStruct


class Backend(Protocol):
    """`forward` and `backward` are traced while lowering, on operands arranged as `Rows` describes.

    Each fills exactly the outputs that `results` gives a type for. Neither sees an empty array, a
    normalised axis other than the last, or any JAX transform.
    """

    def unavailable(self) -> str | None:
        """Why this back end can serve nothing on this machine, with the remedy."""

    def fingerprint(self) -> str:
        """What its kernels depend on beside the call and jaxnorm's source: the chip and the compiler."""

    def rows(
        self, name: str, program: RowProgram, operands: Sequence[Type], results: Sequence[Type]
    ) -> Callable[..., Sequence[jax.Array]]:
        """The launch of a row program, from its operands to its results. It may raise `Unsupported`.

        The results are its stores, its column sums, and then any FP8 values and scales. All arrays have one
        rank, with 1 along the leading axes that an operand is broadcast along or a sum runs over.
        """

    def why_not(
        self,
        spec: NormSpec,
        rows: Rows,
        inputs: ForwardInputs[Type] | BackwardInputs[Type],
        results: ForwardOutputs[Type] | BackwardOutputs[Type],
    ) -> str | None:
        """Why no kernel serves this pass."""

    def forward(
        self, spec: NormSpec, rows: Rows, inputs: ForwardInputs[jax.Array], results: ForwardOutputs[Type]
    ) -> ForwardOutputs[jax.Array]:
        """With a scale layout other than "row", the scales are `(sequences, groups, rows a sequence)`."""

    def backward(
        self,
        spec: NormSpec,
        rows: Rows,
        inputs: BackwardInputs[jax.Array],
        results: BackwardOutputs[Type],
        rounded_to: jax.typing.DTypeLike | None,
    ) -> BackwardOutputs[jax.Array]:
        """`rounded_to` is the dtype that `round_before_weight` rounded the normalised value to."""

    def gemm(self, call: GemmCall, automatic: bool) -> Callable[[Sequence[jax.Array]], Sequence[jax.Array]]:
        """The launch of a GEMM, from `a`, `b`, any scales and the program's operands to its results.

        Raises `Unsupported` if no kernel serves the call or, where `automatic`, if XLA should be faster.
        """

    def quantize(self, x: Type, spec: Fp8) -> Callable[[jax.Array], Sequence[jax.Array]]:
        """The launch from `x` (1, sequences, S, N) to its values and scales. Or it raises `Unsupported`."""
