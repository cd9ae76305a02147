"""The work that `"auto"` leaves to XLA because it is too small to pay for a kernel.

A step of such work is as fast as the host can launch it, and the host takes longer over a custom call than
over one of XLA's own kernels. The GEMM's cost model cannot see that, since it weighs one call on the device.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxnorm.backends.choice import KERNEL_BACKENDS
from jaxnorm.core.calls import equations
from jaxnorm.core.op import op_p
from jaxnorm.fusion.body import size, type_of
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.ops.loss.op import Loss

_NORM_ELEMENTS = 2**20  # such as 256 tokens of width 4096
_GEMM_ELEMENTS = 2**21  # of both factors and the product
_DECODE_ROWS = 256
# The loss saves XLA's passes over the logits, so its own costs are counted in logits. They were fitted to
# the small heads of the `loss` benchmark suite on an H200.
_FIXED_LOGITS = 2**27  # for sorting the labels, and for the host's wait
_LOGITS_PER_ELEMENT = 12  # of x, which is gathered and scaled


def why_not_norm(norm: JaxprEqn, planner: GroupPlanner) -> str | None:
    """XLA can merge a norm with a merged GEMM's slices, a sum over a split K, and a cache's update."""
    if _applies(planner, norm.invars[:1]) and size(norm.invars[0]) <= _NORM_ELEMENTS:
        return "it is so small that XLA is faster, by merging it with its neighbours"
    return None


def why_not_shared_input(dot: JaxprEqn, rows: int, planner: GroupPlanner) -> str | None:
    """For a GEMM whose input another GEMM reads too."""
    if _applies(planner, dot.invars) and rows <= _DECODE_ROWS:
        return "with so few rows XLA is faster, by merging the GEMMs that share an input"
    return None


def why_not_gemm(dot: JaxprEqn, planner: GroupPlanner) -> str | None:
    if _applies(planner, dot.invars) and sum(map(size, (*dot.invars, *dot.outvars))) <= _GEMM_ELEMENTS:
        return "it is so small that XLA is faster, since its own kernels are quicker to launch"
    return None


def why_not_loss(jaxpr: Any, planner: GroupPlanner) -> str | None:
    """`jaxpr` is what would replace the user's code, and need not hold a loss."""
    for eqn, _ in equations(jaxpr):
        if eqn.primitive is op_p and isinstance(op := eqn.params["op"], Loss):
            inputs = eqn.params["binding"].tree.unflatten(eqn.invars)
            cost = _FIXED_LOGITS * planner.target.devices + _LOGITS_PER_ELEMENT * size(inputs.x)
            if not op.spec.transpose_weight:  # The labels' terms then take a pass over the weight's gradient.
                cost += size(inputs.weight)
            if _applies(planner, eqn.invars) and size(inputs.labels) * op.spec.vocabulary < cost:
                return "it has so few logits that XLA is faster"
    return None


def _applies(planner: GroupPlanner, arrays: Sequence[Any]) -> bool:
    is_gpu = planner.target.platform in KERNEL_BACKENDS["cuda"].platforms
    is_known = all(isinstance(extent, int) for array in arrays for extent in type_of(array).shape)
    return planner.backend == "auto" and is_gpu and is_known
