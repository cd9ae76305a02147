"""Reverse mode: saves the stream, the weight and the row statistics, and computes only what is asked for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxnorm.backends.reference.norm import broadcast_axes
from jaxnorm.backends.reference.tangents import refuse_fp8_gradient
from jaxnorm.ops.derivatives import jvp_of_live
from jaxnorm.ops.norm import primitives
from jaxnorm.spec.norm import (
    BackwardInputs,
    BackwardOutputs,
    ForwardInputs,
    ForwardOutputs,
    Gradients,
    NormSpec,
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Request:
    dtypes: ForwardInputs[Any]  # of each input that is differentiated, else None
    x_dtype: np.dtype
    bias_axes: tuple[int, ...]


def norm(inputs: ForwardInputs[jax.Array], spec: NormSpec, backend: str) -> ForwardOutputs[jax.Array]:
    return primitives.forward(inputs, spec, False, backend)


def _norm_jvp(primals: Any, tangents: Any, *, tree: Any, spec: NormSpec, backend: str, **_: Any) -> Any:
    """The `custom_vjp` enters only here, after any inner `vmap` has made its examples into rows.

    Mapping a `custom_vjp` would give each example a dw of its own, rounded, and only then sum them.
    """

    def flat_norm(*flat: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_with_vjp(tree.unflatten(flat), spec, backend))

    return jvp_of_live(flat_norm, primals, tangents)


def _norm_forward(primals: ForwardInputs[Any], spec: NormSpec, backend: str) -> tuple[Any, Any]:
    inputs: ForwardInputs[jax.Array] = ForwardInputs._make(p and p.value for p in primals)
    saving = dataclasses.replace(spec, residual_dtype=_saved_dtype(inputs, spec))
    outputs = primitives.forward(inputs, saving, True, backend)
    stream = inputs.x if outputs.new_residual is None else outputs.new_residual
    request = _Request(
        ForwardInputs._make(p.value.dtype if p is not None and p.perturbed else None for p in primals),
        inputs.x.dtype,
        () if inputs.bias is None else broadcast_axes(inputs.bias.shape),
    )
    returned = None if spec.residual_dtype is None else stream.astype(spec.residual_dtype)
    saved = (stream, outputs.mean, outputs.rstd, inputs.weight, request)
    return outputs._replace(new_residual=returned, mean=None, rstd=None), saved


def _saved_dtype(inputs: ForwardInputs[jax.Array], spec: NormSpec) -> np.dtype | None:
    """The dtype in which the stream is saved; None where it is `x` itself."""
    if inputs.residual is None:
        return inputs.x.dtype if inputs.x2 is not None or spec.x_scale != 1 else None
    assert spec.residual_dtype is not None
    dtypes = {spec.residual_dtype, inputs.x.dtype, inputs.residual.dtype}
    if spec.round_residual or len(dtypes) == 1:
        return spec.residual_dtype
    # A stream narrower than an input would cost that input's gradient its precision.
    return max(np.dtype(np.float32), *dtypes, key=lambda dtype: dtype.itemsize)


def _norm_backward(spec: NormSpec, backend: str, saved: Any, cotangents: ForwardOutputs[Any]) -> tuple[Any]:
    stream, mean, rstd, weight, request = saved
    dy, dnew_residual, _, _, dvalues, dscales = (None if type(c) is SymbolicZero else c for c in cotangents)
    if dvalues is not None or (dscales is not None and jnp.issubdtype(dscales.dtype, jnp.floating)):
        refuse_fp8_gradient()

    asked = request.dtypes
    dx_dtype = None if asked.x is None and asked.x2 is None else request.x_dtype
    # Without a scale, x and the residual have one gradient, and one buffer serves both.
    share = (
        spec.x_scale == 1
        and dx_dtype is not None
        and asked.residual is not None
        and dx_dtype == asked.residual
    )
    if dy is not None:
        dtypes = BackwardOutputs(dx_dtype, None if share else asked.residual, asked.weight, asked.bias)
        wanted = Gradients(dtypes, request.x_dtype, request.bias_axes)
        inputs = BackwardInputs(stream, dy, rstd, mean, dnew_residual, weight)
        dx, dresidual, dweight, dbias = primitives.backward(inputs, spec, wanted, backend)
        gradients = (dx, dx, dx if share else dresidual, dweight, dbias)
    elif dnew_residual is not None:
        dx = dnew_residual.astype(rstd.dtype) * spec.x_scale
        gradients = (dx, dx, dnew_residual, None, None)
    else:
        gradients = (None,) * 5
    return (
        ForwardInputs._make(
            None if g is None or dtype is None else g.astype(dtype)
            for g, dtype in zip(gradients, asked, strict=True)
        ),
    )


_with_vjp = jax.custom_vjp(norm, nondiff_argnums=(1, 2))
_with_vjp.defvjp(_norm_forward, _norm_backward, symbolic_zeros=True)
ad.primitive_jvps[primitives.norm_p] = _norm_jvp
