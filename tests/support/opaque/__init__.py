"""A kernel back end for the CPU, built on an opaque custom call.

XLA can partition the reference any way it likes, which would hide every fault in how calls are split.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm.backends import cache, choice
from jaxnorm.backends.base import Backend
from jaxnorm.backends.custom_call import custom_call
from jaxnorm.backends.reference.fp8 import quantize
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.errors import Unsupported

REGISTRATION = choice.Registration(f"{__name__}:BACKEND", ("cpu",), automatic=False)
TARGETS = ("opaque_forward", "opaque_backward")

_SOURCE = Path(__file__).with_name("handler.cc")


class Work(NamedTuple):
    launches: int
    rows: int


def take_work():
    """What the handler did, on all devices together, since this was last called."""
    return Work(library().take_launches(), library().take_rows())


def install():
    choice.KERNEL_BACKENDS["opaque"] = REGISTRATION
    library()


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "handler.so")

        def build():
            flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
            subprocess.run(["g++", *flags, _SOURCE, "-o", path], check=True)
            return path.read_bytes()

        path.write_bytes(cache.cached(f"opaque {jax.__version__} {cache.source_digest(_SOURCE)}", build))
        loaded = ctypes.CDLL(str(path))
    for target, handler in zip(TARGETS, (loaded.forward, loaded.backward), strict=True):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return loaded


class OpaqueBackend(Backend):
    def unavailable(self):
        return None

    def fingerprint(self):
        return cache.source_digest(_SOURCE)

    def register(self):
        library()

    def norm_forward(self, spec, rows, inputs, results):
        _check_options(spec)
        return lambda arrays: self.forward(spec, rows, arrays, results)

    def norm_backward(self, spec, rows, inputs, results, rounded_to):
        _check_options(spec)
        return lambda arrays: self.backward(spec, rows, arrays, results)

    def forward(self, spec, rows, inputs, results):
        plain = jax.ShapeDtypeStruct(inputs.x.shape, np.float32)
        y, *others = _call(TARGETS[0], spec, rows, inputs, (plain, *results[1:4]))
        values = scales = None
        if spec.quantize is not None:
            rounded = round_to(y, spec.out_dtype)
            if spec.quantize.scale_layout != "row":
                rounded = rounded.reshape(results.scales.shape[0], -1, y.shape[-1])
            values, scales = quantize(rounded, spec.quantize)
            values = values.reshape(y.shape)
        return _exactly(results, (y, *others, values, scales))

    def backward(self, spec, rows, inputs, results):
        scratch = [
            None
            if total is None
            else jax.ShapeDtypeStruct((*total.shape[: rows.batch_rank], 3, total.shape[-1]), np.float32)
            for total in results.parameters
        ]
        return _exactly(results, _call(TARGETS[1], spec, rows, inputs, (*results, *scratch))[:4])


def _check_options(spec):
    if spec.round_before_weight or spec.round_residual:
        raise Unsupported("the handler does not round")


def _call(target, spec, rows, inputs, results):
    library()
    present = sum((field is not None) << bit for bit, field in enumerate((*inputs, *results)))
    integers = {"present": present, "center": spec.center}
    integers |= {"outer_rank": rows.outer_rank, "shared_rank": rows.shared_rank}
    attributes = {name: np.int64(value) for name, value in integers.items()}
    attributes |= {n: np.float32(getattr(spec, n)) for n in ("eps", "weight_offset", "x_scale", "out_scale")}
    operands = [array.astype(jnp.float32) for array in jax.tree.leaves(inputs)]
    types, tree = jax.tree.flatten(results)
    types = [jax.ShapeDtypeStruct(t.shape, np.float32) for t in types]
    options = {"batch_rank": rows.batch_rank, "microseconds": target == TARGETS[1]}  # Both ways get run.
    return tree.unflatten(custom_call(target, operands, types, attributes, **options))


def _exactly(results, arrays):
    def cast(wanted, array):
        assert array.shape == wanted.shape
        return array.astype(wanted.dtype)

    return results._make(None if t is None else cast(t, a) for t, a in zip(results, arrays, strict=True))


BACKEND = OpaqueBackend()
