"""Spells a layer with a low-rank adapter as a plain sum of two products, which runs as one GEMM."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnorm.core.body import Atom, Body, is_sum, rewritten, size, type_of
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.factors import is_plain_gemm, is_thin
from jaxnorm.fusion.precision import factor_dtype
from jaxnorm.jax_internals import SUMS, bind


def with_scales_inside(body: Body) -> Iterator[JaxprEqn]:
    """`y + (h @ b) * scale` as `y + (h * scale) @ b`. The backward pass then scales no large array either."""
    for eqn in body.eqns:
        if eqn.primitive in (lax.mul_p, lax.div_p) and any(map(is_sum, body.readers_of(eqn.outvars[0]))):
            for side in range(1 + (eqn.primitive is lax.mul_p)):
                product, scale = eqn.invars[side], eqn.invars[1 - side]
                dot = _own_product(product, body)
                if dot and is_thin(dot) and not type_of(scale).shape and _has_one_wide_type(dot, eqn):
                    function = functools.partial(_scaled_first, dot, eqn)
                    yield rewritten(function, [*dot.invars, scale], eqn.outvars, dot)


def with_biases_last(body: Body) -> Iterator[JaxprEqn]:
    """`(x @ w + bias) + h @ b` as `(x @ w + h @ b) + bias`."""
    for eqn in filter(is_sum, body.eqns):
        for biased, update in (eqn.invars, eqn.invars[::-1]):
            add, dot = body.private_maker_of(biased), _own_product(update, body)
            if add and add in SUMS and dot and is_thin(dot):
                product, bias = sorted(add.invars, key=size, reverse=True)
                if _own_product(product, body) and size(bias) * storage.COMPACT <= size(product):
                    yield rewritten(_biased_sum, [product, update, bias], eqn.outvars, eqn)


def _own_product(atom: Atom, body: Body) -> Any:
    dot = body.private_maker_of(atom)
    return dot if dot and is_plain_gemm(dot) else None


def _has_one_wide_type(dot: JaxprEqn, scaling: JaxprEqn) -> bool:
    """In float16, the scaled factor could overflow where the scaled product does not."""
    dtypes = {type_of(atom).dtype for atom in (*dot.invars, *scaling.invars, *scaling.outvars)}
    precision = dot.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) and factor_dtype(dot) != jnp.bfloat16:
        return False  # It may round the factors to float16.
    return dtypes in ({jnp.dtype(jnp.bfloat16)}, {jnp.dtype(jnp.float32)})


def _scaled_first(dot: JaxprEqn, scaling: JaxprEqn, h: jax.Array, b: jax.Array, scale: jax.Array) -> Any:
    return bind(dot, [h * scale if scaling.primitive is lax.mul_p else h / scale, b])


def _biased_sum(product: jax.Array, update: jax.Array, bias: jax.Array) -> list[jax.Array]:
    return [lax.add(lax.add(product, update), bias)]
