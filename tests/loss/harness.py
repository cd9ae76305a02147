"""Runs a problem forward and backward. Problems of one type share a compiled program."""

import functools

import jax
import pytest

from jaxnorm import linear_cross_entropy

# A back end that is asked for by name raises where its kernel does not run.
BACKENDS = {"emulated": "cuda", "gpu": "cuda", "xla": "auto", "reference": "reference"}
BACKENDS |= {f"small-{path}": backend for path, backend in BACKENDS.items()}
GPU_PATHS = ("gpu", "small-gpu")
QUICK = {"xla_backend_optimization_level": 0}


def only_on(*paths):
    """Chooses the `path` fixture's values. The real kernel always takes part."""
    return pytest.mark.parametrize(
        "path", [*paths, *(pytest.param(path, marks=pytest.mark.gpu) for path in GPU_PATHS)], indirect=True
    )


def both_passes(problem, loss=linear_cross_entropy, **options):
    """The results and the gradients, by the names of `oracle.expected`."""
    transposed, return_lse = options.get("transpose_weight"), options.get("return_lse")

    def function(x, weight, bias):
        return loss(x, weight.T if transposed else weight, problem.labels, bias=bias, **options)

    results, pullback = jax.vjp(function, *problem[:3])
    gradients = pullback((problem.g, problem.h) if return_lse else problem.g)
    found = dict(zip(("losses", "lse"), results if return_lse else [results], strict=False))
    return found | {name: g for name, g in zip(problem._fields, gradients, strict=False) if g is not None}


@functools.cache
def _jitted(path, **options):
    function = functools.partial(both_passes, backend=BACKENDS[path], **options)
    return jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0} if path in GPU_PATHS else QUICK)


def run(path, problem, **options):
    with (
        jax.default_matmul_precision("highest" if problem.x.dtype == "float32" else None),
        jax.numpy_dtype_promotion("strict" if path.endswith("xla") else "standard"),
        jax.numpy_rank_promotion("raise" if path.endswith("xla") else "allow"),
    ):
        return jax.device_get(_jitted(path, **options)(problem))
