"""RMSNorm with FP8 output in groups of 128, in every scale layout."""

import functools
import math

import jax

import jaxnorm
from benchmarks import floor, norm, xla
from benchmarks.case import Case, Contender

LAYOUTS = {"row": "float32", "column": "float32", "packed16": "ue8m0", "packed32": "ue8m0"}
NORMS = ("rms_norm", "fused_add_rms_norm")


def _xla(name, between, *inputs):
    result = getattr(xla, name)(*inputs)
    y, *stream = result if isinstance(result, tuple) else (result,)
    return xla.quantize(between(y)), *stream


def _case(name, shape, layout):
    spec = jaxnorm.Fp8(128, LAYOUTS[layout], layout)
    scale_bytes = math.prod(spec.scales_shape(shape)) * spec.scales_dtype.itemsize / math.prod(shape)
    moved = (3 if name == "rms_norm" else 7) + scale_bytes  # an element, where a copy moves 4
    contenders = [
        *floor.copy(moved / 4),
        Contender("jaxnorm", functools.partial(getattr(jaxnorm, name), quantize=spec)),
    ]
    if layout == "row":  # the others would only cost XLA more
        for between in (lambda y: y, jax.lax.optimization_barrier):
            contenders.append(Contender("xla", functools.partial(_xla, name, between)))
    return Case(norm.label(f"{name}, {layout},", shape), norm.inputs(name, shape), contenders)


def suite():
    shapes = [shape for shape in norm.LARGE_SHAPES if shape[1] % 128 == 0 and shape[1] <= 16384]
    return [_case(name, shape, layout) for name in NORMS for shape in shapes for layout in LAYOUTS]
