"""Describes a call of a norm form, runs it on a back end, and holds every result against the oracle."""

import zlib

import jax
import numpy as np

import jaxnorm
from tests.conformance import form_oracle
from tests.conformance.bounded import Bounded
from tests.conformance.harness import BF16, F32, assert_quantized

_ARRAYS = {
    "gated_rms_norm": ("x", "gate", "weight"),
    "rms_norm_add": ("x", "residual", "weight"),
    "sandwich_rms_norm": ("x", "residual", "post_weight", "weight"),
    "rotary_rms_norm": ("x", "weight", "cos", "sin"),
}


class FormCase:
    """A call of `jaxnorm.<form>` on random arrays.

    Args:
        weight: The shape of each weight, True for that of a row, or None.
        table: The shape of `cos` and `sin`, which are float32.
        dtypes: Of single arrays by name, where they differ from `dtype`.
        wrt: The names of the arrays to differentiate. None is all of them; () runs the forward pass alone.
        options: Passed on to the form.
    """

    def __init__(self, form, shape, dtype=BF16, *, weight=True, table=None, dtypes=(), wrt=None, **options):
        self.form, self.options = form, options
        weight = shape[-1:] if weight is True else weight
        shapes = {"weight": weight, "post_weight": weight, "cos": table, "sin": table}
        dtypes = {"cos": F32, "sin": F32} | dict(dtypes)
        self.types = {
            name: jax.ShapeDtypeStruct(shapes.get(name, shape), dtypes.get(name, dtype))
            for name in _ARRAYS[form]
            if shapes.get(name, shape) is not None
        }
        self.wrt = tuple(self.types) if wrt is None else wrt

    def __repr__(self):
        arrays = [f"{name}={t.dtype}[{'x'.join(map(str, t.shape))}]" for name, t in self.types.items()]
        options = [f"{name}={value}" for name, value in self.options.items()]
        return "-".join([self.form, *arrays, *options, f"wrt={'+'.join(self.wrt) or 'none'}"]).replace(
            " ", ""
        )

    def call(self, arrays, backend):
        """The list of results."""
        arrays = dict.fromkeys(_ARRAYS[self.form]) | arrays
        results = getattr(jaxnorm, self.form)(**arrays, **self.options, backend=backend)
        return list(results) if isinstance(results, tuple) else [results]

    def differentiate(self, arrays, cotangents, backend):
        """The results, and the gradients by name. With FP8, the cotangent is that of the plain result."""

        def of_wrt(free):
            results = self.call(arrays | free, backend)
            return [getattr(result, "unquantized", result) for result in results], results

        if not self.wrt:
            return self.call(arrays, backend), {}
        _, pullback, results = jax.vjp(of_wrt, {name: arrays[name] for name in self.wrt}, has_aux=True)
        return results, pullback(cotangents)[0]

    @property
    def result_types(self):
        x = self.types["x"]
        other = self.types.get("gate", self.types.get("residual", x))
        usual = jax.numpy.promote_types(x.dtype, other.dtype)
        dtypes = [self.options.get("out_dtype", usual), usual][: 2 if "sandwich" in self.form else 1]
        return [jax.ShapeDtypeStruct(x.shape, dtype) for dtype in dtypes]

    def draw(self):
        """Seeded arrays and cotangents. Rows differ in scale, so that another's statistic cannot pass."""
        rng = np.random.default_rng(zlib.crc32(repr(self).encode()))

        def random(like):
            return (rng.normal(size=like.shape) * 2 ** rng.uniform(-2, 2, (*like.shape[:-1], 1))).astype(
                like.dtype
            )

        return jax.tree.map(random, (self.types, self.result_types))


def check_form(case, backend):
    """Runs `case` under `jax.jit`, and asserts the dtype, shape and values of each result and gradient."""
    arrays, cotangents = case.draw()
    results, gradients = jax.jit(case.differentiate, static_argnums=2)(arrays, cotangents, backend)
    if "quantize" in case.options:
        assert_quantized(results[0], results[0].unquantized)
        results[0] = results[0].unquantized

    exact = {name: Bounded.of(array) for name, array in arrays.items()}
    bounds, pullback = getattr(form_oracle, case.form)(**exact, **case.options)
    for index, (result, bound, like) in enumerate(zip(results, bounds, case.result_types, strict=True)):
        assert result.dtype == like.dtype
        bound.admits(f"result {index}", result)
    terms = pullback(*map(Bounded.of, cotangents))
    for name in case.wrt:
        assert gradients[name].dtype == arrays[name].dtype, name
        is_broadcast = arrays[name].shape != terms[name].value.shape
        (terms[name].sum_to(arrays[name].shape) if is_broadcast else terms[name]).admits(
            f"d{name}", gradients[name]
        )
