"""Runs a problem forward and backward. Problems of one type share a compiled program."""

import functools

import jax
import pytest

from jaxnorm import linear_cross_entropy

# A back end that is asked for by name raises where its kernel does not run.
BACKENDS = {"emulated": "cuda", "gpu": "cuda", "xla": "auto", "reference": "reference"}
BACKENDS |= {f"small-{path}": backend for path, backend in BACKENDS.items()}
BACKENDS |= {"tiny-xla": "auto", "tiny-gpu": "auto"}
GPU_PATHS = ("gpu", "small-gpu")
QUICK = {"xla_backend_optimization_level": 0}


def only_on(*paths):
    """Chooses the `path` fixture's values. The real kernel always takes part."""
    return pytest.mark.parametrize(
        "path", [*paths, *(pytest.param(path, marks=pytest.mark.gpu) for path in GPU_PATHS)], indirect=True
    )


def both_passes(problem, loss=linear_cross_entropy, **options):
    """The results and the gradients, by the names of `oracle.expected`."""
    switches = {"lse": "return_lse", "entropy": "return_entropy", "predicted": "return_argmax"}
    names = ["losses", *(name for name, switch in switches.items() if options.get(switch))]
    each = {"losses": problem.g, "lse": problem.h, "entropy": problem.k}
    cotangents = {name: each[name] for name in names if each.get(name) is not None}

    def function(x, weight, bias, scale):
        weight = weight.T if options.get("transpose_weight") else weight
        traced = {} if scale is None else {"logit_scale": scale}
        results = loss(x, weight, problem.labels, bias=bias, **options, **traced)
        found = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        return {name: found[name] for name in cotangents}, found

    _, pullback, found = jax.vjp(function, *problem[:3], problem.scale, has_aux=True)
    gradients = zip(("x", "weight", "bias", "scale"), pullback(cotangents), strict=True)
    return found | {name: gradient for name, gradient in gradients if gradient is not None}


@functools.cache
def _jitted(path, **options):
    function = functools.partial(both_passes, backend=BACKENDS[path], **options)
    return jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0} if "gpu" in path else QUICK)


def run(path, problem, **options):
    with (
        jax.default_matmul_precision("highest" if problem.x.dtype == "float32" else None),
        jax.numpy_dtype_promotion("strict" if path.endswith("xla") else "standard"),
        jax.numpy_rank_promotion("raise" if path.endswith("xla") else "allow"),
    ):
        return jax.device_get(_jitted(path, **options)(problem))
