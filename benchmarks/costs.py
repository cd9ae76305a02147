"""What a user pays beside kernel time: importing, compiling, and memory saved for the backward pass."""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks.case import Probe

_TIME_IMPORT = "import jax, time; t = time.perf_counter(); import jaxnorm; print(time.perf_counter() - t)"

_COMPILED = {
    "rms_norm": (lambda x, w: jaxnorm.rms_norm(x, w), 4096),
    "rms_norm gradient": (jax.grad(lambda x, w: jaxnorm.rms_norm(x, w).sum(), (0, 1)), 4096),
    "layer_norm gradient": (jax.grad(lambda x, w: jaxnorm.layer_norm(x, w, w).sum(), (0, 1)), 262144),
    "fused add with FP8": (lambda x, w: jaxnorm.fused_add_rms_norm(x, x, w, quantize=jaxnorm.Fp8()), 7168),
}


def in_fresh_process(code, use_gpu=False, **environment):
    """What `code` prints, as JSON. Unless it is to use a GPU that is there, it can only lower for an H100."""
    if not (use_gpu and jax.default_backend() == "gpu"):
        environment = {"JAX_PLATFORMS": "cpu", "JAXNORM_CUDA_ARCH": "sm_90a", **environment}
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-250:])
    return json.loads(done.stdout.splitlines()[-1])


def print_compile_times(*row_counts):
    """For each row count, the seconds of each kernel that each function had to compile."""
    seconds = []
    logger = logging.getLogger("jaxnorm")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: record.levelno != logging.INFO or seconds.append(record.args[0]))

    def compiles(function, shape):
        seconds.clear()
        types = (jax.ShapeDtypeStruct(own, jnp.bfloat16) for own in (shape, shape[1:]))
        with jaxnorm.use_backend("cuda"):
            jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
        return list(seconds)

    times = [
        {name: compiles(f, (rows, width)) for name, (f, width) in _COMPILED.items()} for rows in row_counts
    ]
    print(json.dumps(times))


def _compiling():
    code = "from benchmarks.costs import print_compile_times as run; run({})"
    with tempfile.TemporaryDirectory() as cache:
        cold, *others = in_fresh_process(code.format("8192, 1, 100003"), JAXNORM_CACHE_DIR=cache)
        warm = in_fresh_process(code.format("8192"), JAXNORM_CACHE_DIR=cache)

    def count(runs):
        return sum(len(seconds) for run in runs for seconds in run.values())

    return [
        *(
            (f"seconds for the slowest kernel of {name}, width {_COMPILED[name][1]}", max(cold[name]))
            for name in cold
        ),
        ("compiles for new row counts", count(others)),
        ("compiles in a second process", count(warm)),
    ]


def _importing():
    # The first run writes the bytecode that an installed package has.
    seconds = [in_fresh_process(_TIME_IMPORT, PYTHONDONTWRITEBYTECODE="") for _ in range(4)][1:]
    return [("milliseconds to import jaxnorm after jax", 1e3 * statistics.median(seconds))]


def _saving():
    x, weight = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, 4096), (4096,)))

    def bytes_a_row(norm):
        pullback = jax.eval_shape(lambda *inputs: jax.vjp(norm, *inputs)[1], x, weight)
        saved = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))
        return (saved - 2 * (x.size + weight.size)) / x.shape[0]

    return [
        (f"bytes a row that {norm.__name__} saves beside its inputs", bytes_a_row(norm))
        for norm in (jaxnorm.rms_norm, jaxnorm.layer_norm)
    ]


def suite():
    return [Probe("compiling", _compiling), Probe("importing", _importing), Probe("saving", _saving)]
