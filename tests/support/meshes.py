"""Meshes, seeded arrays, and what a compiled program does between devices."""

import collections
import math
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from tests.support import opaque

MESH_KINDS = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}

_QUICK = {"xla_backend_optimization_level": 0}  # LLVM's share of compiling, which has no say in partitioning


def make_mesh(kind, shape=(2, 4)):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    return Mesh(devices, ("a", "b"), axis_types=MESH_KINDS[kind])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def placed(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs, strict=True)]


def with_gradients(function):
    """Also gives every argument's gradient. The cotangents differ everywhere, and need no collective."""

    def both(*arguments):
        results, pullback = jax.vjp(function, *arguments)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return both


def on_reference(function, *arguments):
    """On one device. tests/conformance holds the reference to float64."""
    with jaxnorm.use_backend("reference"):
        return jax.jit(function, compiler_options=_QUICK)(*arguments)


def assert_close(actual, expected):
    """To float32 rounding, summed over a few hundred rows."""

    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(initial=1), equal_nan=False)

    jax.tree.map(compare, actual, expected)


class Run:
    """Compiles and runs a function. `traffic` counts the elements of each kind of collective's results."""

    def __init__(self, function, *arguments, **jit_options):
        compiled = jax.jit(function, **jit_options).lower(*arguments).compile(_QUICK)
        self.text = compiled.as_text()
        self.traffic = traffic(self.text)
        opaque.take_work()
        self.results = jax.block_until_ready(compiled(*arguments))
        self.work = opaque.take_work()


def traffic(hlo):
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    elements = collections.Counter()
    for types, kind in re.findall(rf"= (\S+|\(.*?\)) ({kinds})(?:-done)?\(", hlo):
        for shape in re.findall(r"\w\[([\d,]*)\]", types):
            elements[kind] += math.prod(int(extent) for extent in shape.split(",") if extent)
    return dict(elements)


def start_python(source, *arguments, **environment):
    """A fresh interpreter that can import this checkout."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output


def run_python(source, *arguments, **environment):
    return output_of(start_python(source, *arguments, **environment))
