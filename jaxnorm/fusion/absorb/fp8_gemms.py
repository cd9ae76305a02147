"""Gives the FP8 kernel the permitted products that have no epilogue, the weights' gradients among them."""

import functools

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxnorm.core.body import Body, type_of, variables
from jaxnorm.fusion.absorb.factors import Factors
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.ops.gemm.op import fused_gemm
from jaxnorm.ops.gemm.weight_gradient import WeightGradient


def alone(dot: JaxprEqn, planner: GroupPlanner) -> JaxprEqn | str:
    """The equation that computes a product in FP8, or the reason why no kernel would."""
    if dot.invars[0] is dot.invars[1]:
        return "it multiplies an array by itself"
    factors = Factors.of(dot, ())
    function = functools.partial(
        _over_tokens if factors.why_not() else _by_weight, dot, factors, planner.backend
    )
    return planner.group(Body(variables(dot.invars), dot.outvars, [dot]), dot, function, "alone")


def _by_weight(dot: JaxprEqn, factors: Factors, backend: str, *operands: jax.Array) -> list[jax.Array]:
    return fused_gemm(
        [factors.term(operands)], lambda acc: [factors.product(acc, dot.outvars[0].aval)], backend
    )


def _over_tokens(
    dot: JaxprEqn, factors: Factors, backend: str, dy: jax.Array, x: jax.Array
) -> list[jax.Array]:
    """JAX puts the cotangent first, and transposes the product afterwards. That undoes the transpose here."""
    dy = lax.transpose(dy, (*factors.a_contracted, *factors.rows))
    x = lax.transpose(x, (*factors.b_contracted, *factors.cols))
    result, outputs, inputs = type_of(dot.outvars[0]), len(factors.rows), len(factors.cols)
    sharding = None
    if result.sharding.mesh.explicit_axes:
        spec = result.sharding.spec
        turned = (*spec.partitions[outputs:], *spec.partitions[:outputs])
        sharding = NamedSharding(result.sharding.mesh, spec.update(partitions=turned))
    gradient = WeightGradient(len(factors.a_contracted), result.dtype.name, backend, sharding).bare((x, dy))
    return [lax.transpose(gradient, (*range(inputs, inputs + outputs), *range(inputs)))]
