"""What the three stages share for `fuse(..., fp8=True)`: the mark on a product, and a factor kept in FP8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.backends.reference import fp8
from jaxnorm.core.body import Body, size
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.fusion.planner import GroupPlanner, Remark
from jaxnorm.jax_internals import DOTS
from jaxnorm.sharding import reshaped
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.work import Fp8Work


class Permission(tuple[lax.Precision, lax.Precision]):
    """The `precision` of a product whose factors may be rounded to FP8.

    JAX hands a product's precision on to the products of its gradient, through every transform, so this mark
    goes with it. To JAX and to XLA it is the default precision.

    Attributes:
        widths: The layer's K and N, and the N of all the layers that share its input. None once it is settled
            that FP8 pays.
    """

    widths: tuple[int, int, int] | None

    def __new__(cls, widths: tuple[int, int, int] | None) -> "Permission":
        permission = super().__new__(cls, (lax.Precision.DEFAULT,) * 2)
        permission.widths = widths
        return permission

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Permission) and self.widths == other.widths

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.widths)


def is_permitted(eqn: JaxprEqn) -> bool:
    return eqn in DOTS and isinstance(eqn.params["precision"], Permission)


def with_precision(dot: JaxprEqn, precision: Permission | None) -> JaxprEqn:
    return dot.replace(params=dot.params | {"precision": precision})


def why_in_16_bits(dot: JaxprEqn, planner: GroupPlanner) -> str | None:
    """For a permitted product, now that any `vmap` has shown all its tokens.

    A layer's three GEMMs, and a checkpoint's two runs of one, do the same work and so get the same answer.
    """
    if (widths := dot.params["precision"].widths) is None:
        return None
    if dot.params["dimension_numbers"][1][0]:
        return "a vmap has made it a batch of products"
    k, _, all_n = widths
    return planner.why_slower(Fp8Work(tokens(dot) // planner.target.devices, k, all_n))


def tokens(dot: JaxprEqn) -> int:
    """The number of tokens in a permitted product's layer. It can be read only before `settled` has run."""
    (k, n, _), ((contracted, _), _) = dot.params["precision"].widths, dot.params["dimension_numbers"]
    return size(dot.outvars[0]) * size(dot.invars[0], contracted) // (k * n)


def remark(dot: JaxprEqn, reason: str) -> Remark:
    return Remark("fp8", dot.invars[0].aval, f"it stays in 16 bits, since {reason}", dot.source_info)


def settled(body: Body, planner: GroupPlanner) -> Body:
    """Takes the permission from each product that is too small. All the others then have the same one."""

    def settle(dot: JaxprEqn) -> JaxprEqn:
        if reason := why_in_16_bits(dot, planner):
            planner.remarks.append(remark(dot, reason))
        return with_precision(dot, None if reason else Permission(None))

    return body.replace(eqns=[settle(eqn) if is_permitted(eqn) else eqn for eqn in body.eqns])


@dataclass(frozen=True)
class Restore(Op):
    """From the values and scales that a `Cast` made of a matrix, to that matrix as an array of `shape`.

    It lets the backward pass be written with plain products. Its GEMMs then read the FP8 values directly.
    """

    spec: Fp8
    matrix: tuple[int, int]
    is_transposed: bool
    shape: tuple[int, ...]
    dtype: str
    partitions: tuple[Any, ...]

    backend = "auto"
    why_no_kernel = "the GEMM that reads this FP8 array needs it in another form"

    def reference(self, inputs: Sequence[jax.Array]) -> jax.Array:
        found = fp8.dequantize(inputs[0], inputs[1], self.spec).astype(self.dtype)
        found = found[:, : math.prod(self.shape) // found.shape[0]]
        return reshaped(found.T if self.is_transposed else found, self.shape, self.partitions)

    def describe(self, types: Any) -> tuple[str, str]:
        return "dequantize", ""

    def kernel_call(self, types: Any, on_mesh: bool) -> Any:
        raise NotImplementedError

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> None:
        return None
