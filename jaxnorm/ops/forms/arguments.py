"""From a user's arguments to a checked form, and from the form to results."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference import forms as reference
from jaxnorm.backends.reference.norm import compute_dtype_of
from jaxnorm.ops import checks
from jaxnorm.ops.forms.row_op import map_rows
from jaxnorm.ops.norm.arguments import aligned
from jaxnorm.ops.quantized import Quantized
from jaxnorm.sharding import has_stray_array, varying_alike
from jaxnorm.spec.fp8 import Fp8

_ACTIVATIONS = ("x", "gate", "residual")
_TABLES = ("cos", "sin")


class Options(NamedTuple):
    """The keywords that all the forms take, as the user gave them."""

    eps: Any
    weight_offset: Any
    out_dtype: Any
    quantize: Any
    backend: Any


@dataclass(frozen=True)
class _Form:
    name: str
    formula: Callable[..., Sequence[jax.Array]]
    settings: tuple[tuple[str, Any], ...]  # the formula's own keywords
    eps: float
    weight_offset: float
    dtypes: tuple[np.dtype, np.dtype]  # of the first result, and of a second
    quantize: Fp8 | None
    backend: str


def call(
    name: str,
    formula: Callable[..., Sequence[jax.Array]],
    arrays: Mapping[str, Any],
    options: Options,
    **settings: Any,
) -> list[Any]:
    """The results of `formula(norm, **arrays, **settings)`. `arrays` begins with `x`."""
    checked = _checked_arrays(arrays)
    usual = functools.reduce(
        checks.promoted, (checked[name].dtype for name in _ACTIVATIONS if name in checked)
    )
    out_dtype = usual if options.out_dtype is None else checks.float_dtype("out_dtype", options.out_dtype)
    eps, weight_offset = checks.eps(options.eps), checks.constant("weight_offset", options.weight_offset)
    if compute_dtype_of(out_dtype, *(array.dtype for array in checked.values())) == np.float32:
        checks.fits_float32("eps", eps)
        checks.fits_float32("weight_offset", weight_offset)
    fp8, backend = checks.row_fp8(options.quantize, checked["x"].shape), requested_backend(options.backend)
    form = _Form(name, formula, tuple(settings.items()), eps, weight_offset, (out_dtype, usual), fp8, backend)

    # A user's function is traced on every call, since the values that it closes over may have changed.
    is_fixed = all(not callable(value) or _is_from_jax_nn(value) for value in settings.values())
    apply = _apply_compiled if is_fixed and backend != "reference" else _apply
    function: Any = functools.partial(apply, form, tuple(checked))
    if apply is _apply and has_stray_array(checked):
        function = jax.jit(function, inline=True)
    results = function(list(checked.values()))
    if fp8 is None:
        return results
    *plain, values, scales = results
    return [Quantized(values, scales, plain.pop(0) if fp8.keep_unquantized else None, fp8), *plain]


def _apply(form: _Form, names: Sequence[str], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    wide = compute_dtype_of(*form.dtypes, *(array.dtype for array in arrays))
    norm = functools.partial(reference.rms_norm, eps=form.eps, weight_offset=form.weight_offset)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = {name: array.astype(wide) for name, array in zip(names, arrays, strict=True)}
        results = form.formula(norm, **given, **dict(form.settings))
        return [result.astype(dtype) for result, dtype in zip(results, form.dtypes, strict=False)]

    activations = [array for name, array in zip(names, arrays, strict=True) if name in _ACTIVATIONS]
    arrays = varying_alike(aligned(arrays, activations))
    return map_rows(function, arrays, name=form.name, backend=form.backend, fp8=form.quantize)


_apply_compiled = jax.jit(_apply, static_argnums=(0, 1), inline=True)  # one dispatch when eager


def _checked_arrays(arrays: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Those that are given. Only a weight may be None."""
    x = checks.float_array("x", arrays["x"])
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"x must have a last axis with at least one element to normalise, got shape {x.shape}."
        )
    checked = {}
    for name, value in arrays.items():
        if name in _ACTIVATIONS:
            checked[name] = checks.float_array(name, value)
            checks.same_shape(name, checked[name], x.shape)
        elif name in _TABLES:
            checked[name] = checks.float_array(name, value)
        elif value is not None:
            checks.not_an_eps(name, value)
            checked[name] = checks.float_array(name, value)
            checks.broadcasts(name, checked[name], x.shape)
    if "cos" in checked:
        checks.rotary_tables(checked["cos"], checked["sin"], x.shape[:-1], x.shape[-1])
    return checked


def _is_from_jax_nn(function: Any) -> bool:
    return getattr(jax.nn, getattr(function, "__name__", ""), None) is function
