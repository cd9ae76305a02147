"""The values in a list of equations that are known while tracing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, Var

from jaxnorm.jax_internals import BROADCASTS, CASTS, RESHAPES, VARYING_CASTS, Kind

_KEEP_VALUE = Kind(BROADCASTS, CASTS, RESHAPES, VARYING_CASTS, lax.copy_p)
_FOLDS: dict[Primitive, Callable[..., Any]] = {
    lax.add_p: np.add,
    lax.sub_p: np.subtract,
    lax.mul_p: np.multiply,
    lax.div_p: np.divide,
    lax.neg_p: np.negative,
    lax.max_p: np.maximum,
    lax.pow_p: np.power,
    lax.sqrt_p: np.sqrt,
    lax.rsqrt_p: lambda value: 1 / np.sqrt(value),
    lax.gt_p: np.greater,
    lax.lt_p: np.less,
    lax.select_n_p: lambda which, *cases: cases[int(which)],
}


class Constants:
    def __init__(self, eqns: Sequence[Any], consts: Mapping[Var, Any]) -> None:
        self._arrays = {var: value for var, value in consts.items() if not isinstance(value, jax.core.Tracer)}
        self._numbers: dict[Var, float] = {}
        for eqn in eqns:
            fold: Any = np.asarray if eqn in _KEEP_VALUE else _FOLDS.get(eqn.primitive)
            if fold:
                operands, dtype = [self.number(atom) for atom in eqn.invars], eqn.outvars[0].aval.dtype
                if None not in operands and _is_real(dtype):
                    with np.errstate(all="ignore"):
                        self._numbers[eqn.outvars[0]] = float(np.asarray(fold(*operands)).astype(dtype))

    def array(self, atom: Any) -> Any:
        """The array behind a literal or a constant, or None."""
        return atom.val if isinstance(atom, Literal) else self._arrays.get(atom)

    def number(self, atom: Any) -> float | None:
        """The number that every element of `atom` equals, or None."""
        if (array := self.array(atom)) is None:
            return self._numbers.get(atom)
        is_number = getattr(atom.aval, "size", None) == 1 and _is_real(atom.aval.dtype)
        return float(np.asarray(array, atom.aval.dtype).reshape(())) if is_number else None


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
