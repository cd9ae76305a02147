"""What a norm computes, and the arrays that go in and out of its two passes."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxnorm.spec.fp8 import Fp8

T = TypeVar("T")  # an array, or whatever stands for one: its type, its dtype, a kernel's tensor


@dataclass(frozen=True)
class NormSpec:
    """Every option of a call. The six public norms differ only in these and in which inputs are given."""

    center: bool  # LayerNorm rather than RMSNorm
    axes: tuple[int, ...]  # negative and ascending, so that vmap leaves them alone
    eps: float
    weight_offset: float
    x_scale: float
    out_scale: float
    out_dtype: np.dtype
    residual_dtype: np.dtype | None  # of the new residual; None where that is not a result
    round_before_weight: bool
    round_residual: bool
    quantize: Fp8 | None

    @property
    def name(self) -> str:
        return "layer_norm" if self.center else "rms_norm"

    @property
    def returns_y(self) -> bool:
        return self.quantize is None or self.quantize.keep_unquantized


class ForwardInputs(NamedTuple, Generic[T]):
    """`x2` and `residual` have the shape of `x`; `weight` and `bias` have its rank."""

    x: T
    x2: T | None = None
    residual: T | None = None
    weight: T | None = None
    bias: T | None = None

    @property
    def activations(self) -> tuple[T | None, ...]:
        return self.x, self.x2, self.residual

    @property
    def parameters(self) -> tuple[T | None, ...]:
        return self.weight, self.bias


class ForwardOutputs(NamedTuple, Generic[T]):
    """The new residual is the value that gets normalised: `(x + x2) * x_scale + residual`.

    The statistics keep the normalised axes with size 1, and exist only when differentiating.
    """

    y: T | None = None
    new_residual: T | None = None
    mean: T | None = None
    rstd: T | None = None
    values: T | None = None
    scales: T | None = None


class Normalisation(NamedTuple, Generic[T]):
    """What turns a matrix into its norm: a column of each statistic, and a row of each parameter."""

    mean: T | None
    rstd: T | None
    weight: T | None
    bias: T | None


class BackwardInputs(NamedTuple, Generic[T]):
    """`prenorm` is the value that was normalised: `x` itself, unless the forward pass added or scaled."""

    prenorm: T
    dy: T
    rstd: T
    mean: T | None = None
    dnew_residual: T | None = None
    weight: T | None = None


class BackwardOutputs(NamedTuple, Generic[T]):
    """`dresidual` is the whole cotangent of `prenorm`, and `dx` is that times `x_scale`."""

    dx: T | None = None
    dresidual: T | None = None
    dweight: T | None = None
    dbias: T | None = None

    @property
    def activations(self) -> tuple[T | None, ...]:
        return self.dx, self.dresidual

    @property
    def parameters(self) -> tuple[T | None, ...]:
        return self.dweight, self.dbias


@dataclass(frozen=True)
class Gradients:
    """What a backward pass is asked for."""

    dtypes: BackwardOutputs[np.dtype]  # None: nobody asked
    x_dtype: np.dtype  # what round_before_weight rounds to
    bias_axes: tuple[int, ...]  # the negative axes along which the bias is broadcast


@dataclass(frozen=True)
class Rows:
    """How a kernel reads its operands' leading axes.

    Activations are `(*outer, *shared, *inner, width)` and statistics `(*outer, *shared, *inner, 1)`.
    Parameters and their gradients are `(*outer, *slots, *inner, width)`: they vary along the outer
    (per sample) and inner (per head) axes, and hold one copy a slot along the shared ones. A kernel
    may read any slot, and only the sum of a gradient over its slots counts.

    On one device there is one shared axis with one slot, and at most one outer and one inner axis.
    On several, XLA may split the first `batch_rank` axes after the kernel is compiled, so a kernel
    must read every extent at run time.
    """

    outer_rank: int = 0
    shared_rank: int = 1
    inner_rank: int = 0
    batch_rank: int = 0
    devices: int = 1  # over how many the operands may be split
