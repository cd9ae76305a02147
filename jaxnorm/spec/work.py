"""The sizes by which a back end judges whether its kernel is faster than XLA."""

from typing import NamedTuple

from jaxnorm.spec.gemm import GemmCall


class NormWork(NamedTuple):
    """A norm among the other operations of a step."""

    elements: int


class DotWork(NamedTuple):
    """A matrix product among the other operations of a step, whatever its epilogue."""

    elements: int  # of both factors and the product
    rows: int
    shares_input: bool = False  # with another product


class GatherWork(NamedTuple):
    """Rows that XLA would gather for ragged GEMMs, which could gather them while they load them."""

    elements: int
    columns: int  # of the other factors of all those GEMMs


class PartsWork(NamedTuple):
    """A GEMM that could run in parts, so that its weight is cut and no array of its rows is cut or joined."""

    saved: int  # the elements that would no longer be copied
    weight: int  # those of the weight
    smallest: int  # those of the smallest part


class GateWork(NamedTuple):
    """A GEMM that is repeated only for a gate's gradient, which each example's weight gradient also gives."""

    tokens: int  # that share a gate
    width: int  # of the gate
    smallest: int  # the elements of the smallest part of those weight gradients


class HeadWork(NamedTuple):
    """A head and its loss, as the user has written them. An outer `vmap` may yet add tokens."""

    tokens: int  # of one device
    width: int
    vocabulary: int


class Fp8Work(NamedTuple):
    """A layer that could run in FP8, with the layers that share its input and so its input's cast."""

    tokens: int  # of one device
    k: int
    n: int  # of all those layers


class LossWork(NamedTuple):
    """One device's share of a call of `linear_cross_entropy`."""

    logits: int
    has_gradient: bool


Work = GemmCall | NormWork | DotWork | GatherWork | PartsWork | GateWork | HeadWork | Fp8Work | LossWork
