"""Writes out the casts that a product's `precision` implies, as `"BF16_BF16_F32"` does for float32 factors.

A cast is then cheap work like any other, and joins the kernel that makes the factor.
"""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Atom, Body, type_of
from jaxnorm.jax_internals import DOTS, RESHAPES, TRANSPOSES, annotation

_FACTOR_TYPES = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.dtype(jnp.bfloat16),
    lax.DotAlgorithmPreset.F16_F16_F32: jnp.dtype(jnp.float16),
}


def factor_dtype(dot: JaxprEqn) -> Any:
    """The 16-bit type to which a product rounds its factors before it sums in float32, or None."""
    dtype = _FACTOR_TYPES.get(dot.params["precision"])
    is_plain = all(type_of(atom).dtype in (dtype, jnp.float32) for atom in (*dot.invars, *dot.outvars))
    return dtype if dtype and is_plain else None


def with_casts(body: Body, tangents: Collection[Var] = ()) -> Body:
    """The body with those casts written out.

    A body that is still to be transposed names its `tangents`. Those are not cast, since the transposed cast
    would round a gradient. Their products keep their `precision`, which then applies to the cotangent.
    """
    eqns, narrow = list[JaxprEqn](), dict[tuple[Var, Any], Var]()

    def cast(atom: Atom, dtype: Any, like: JaxprEqn) -> Atom:
        if not isinstance(atom, Var) or type_of(atom).dtype == dtype or atom in tangents:
            return atom
        if (atom, dtype) not in narrow:
            maker, result = body.maker_of(atom), Var(type_of(atom).update(dtype=dtype, weak_type=False))
            if maker and (maker in RESHAPES or maker in TRANSPOSES) and isinstance(maker.invars[0], Var):
                eqns.append(maker.replace([cast(maker.invars[0], dtype, like)], [result]))
            else:
                eqns.append(cast_equation(atom, result, like))
            narrow[atom, dtype] = result
        return narrow[atom, dtype]

    for eqn in body.eqns:
        if eqn in DOTS and not (annotation(eqn) or _is_attention(eqn)) and (dtype := factor_dtype(eqn)):
            params = eqn.params | {"preferred_element_type": type_of(eqn.outvars[0]).dtype}
            factors = [cast(atom, dtype, eqn) for atom in eqn.invars]
            if all(isinstance(factor, Var) and factor not in tangents for factor in factors):
                params["precision"] = None
            eqns.append(eqn.replace(factors, params=params))
        else:
            eqns.append(eqn)
    return body.replace(eqns=eqns).pruned() if narrow else body.replace(eqns=eqns)


def cast_equation(source: Var, result: Var, like: JaxprEqn) -> JaxprEqn:
    params = {"new_dtype": type_of(result).dtype, "weak_type": False, "sharding": None}
    return like.replace([source], [result], lax.convert_element_type_p, params, set())


def _is_attention(dot: JaxprEqn) -> bool:
    """XLA casts the factors of a product over examples and heads while it transposes them."""
    return len(dot.params["dimension_numbers"][1][0]) > 1
