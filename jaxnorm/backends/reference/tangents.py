"""Derivatives of quantised results: passed straight through, or refused, but never silently zero."""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def refuse_fp8_gradient(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "Cannot differentiate through the `values` or `scales` of a jaxnorm.Quantized. Pass "
        "Fp8(keep_unquantized=True) and use `q.unquantized` or `q.dequantize()`, or apply "
        "jax.lax.stop_gradient to them where no gradient is meant to flow."
    )


@jax.custom_jvp
def straight_through(value: jax.Array, carrier: jax.Array) -> jax.Array:
    """`value`, with the derivative of `carrier`."""
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)


@jax.custom_jvp
def beside_carrier(array: jax.Array, carrier: jax.Array | None) -> jax.Array:
    """Values or scales, whose gradient `carrier` takes. Differentiating them without it raises."""
    return array


@partial(beside_carrier.defjvp, symbolic_zeros=True)
def _beside_carrier_jvp(primals: Any, tangents: Any) -> Any:
    moves, carrier_moves = (not isinstance(tangent, SymbolicZero | None) for tangent in tangents)
    if moves and not carrier_moves:
        raise ValueError(
            "Cannot differentiate `values` or `scales` that were put into a jaxnorm.Quantized by hand, "
            "because its gradient goes to `unquantized` alone. Apply a learned scale to the dequantised "
            "array or in the epilogue, or apply jax.lax.stop_gradient where no gradient is meant to flow."
        )
    return beside_carrier(*primals), tangents[0]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(value: jax.Array, may_be_unused: bool) -> jax.Array:
    """`value`, with a tangent that raises as soon as anything depends on it.

    Eager forward mode computes unused tangents too; with `may_be_unused` it gets NaN, not the error.
    """
    return value


@without_derivative.defjvp
def _without_derivative_jvp(may_be_unused: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], _refused_p.bind(tangents[0], may_be_unused=may_be_unused)


_refused_p = Primitive("jaxnorm_refused_tangent")
_refused_p.def_abstract_eval(lambda tangent, **_: tangent)
_refused_p.def_impl(
    lambda tangent, *, may_be_unused: tangent * jnp.nan if may_be_unused else refuse_fp8_gradient()
)
ad.deflinear2(_refused_p, refuse_fp8_gradient)
batching.defvectorized(_refused_p)
mlir.register_lowering(_refused_p, refuse_fp8_gradient)
