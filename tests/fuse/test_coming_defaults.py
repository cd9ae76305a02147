"""JAX's coming checkpoints and custom derivatives get the same kernels as the classic ones.

JAX's own functions choose their kind on import, so `.ci/run` also sets the flags in the environment.
"""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from tests.fuse.blocks import arguments, assert_close, block, fuse, gradient, kept_shapes, norm, scanned

# Before JAX 0.12 the new custom derivatives are missing, or cannot be linearized.
NAMES = ["jax_remat3", *(["jax_custom_jvp3", "jax_custom_vjp3"] if jax.__version_info__ >= (0, 12) else [])]
FLAGS = [name for name in NAMES if name in jax.config.values]
SAVE_UP = jax.checkpoint_policies.save_only_these_names("up")


@contextlib.contextmanager
def flags(value):
    before = {name: jax.config.values[name] for name in FLAGS}
    for name in FLAGS:
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, old in before.items():
            jax.config.update(name, old)


def sandwich(p, x):
    """The backward pass of its last norm shares a kernel with that norm's second run."""
    return x + norm(block(p, x), p["weight"])


def with_custom_rules(p, x):
    smooth = jax.custom_jvp(jnp.tanh)
    smooth.defjvps(lambda tangent, y, _: tangent * (1 - y * y))
    halved = jax.custom_vjp(lambda x: jnp.sin(x))
    halved.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * jnp.cos(x) / 2,))
    hidden = halved(smooth(norm(x, p["weight"]) @ p["up"]))
    return jaxnorm.flex_gemm(hidden, p["down"], lambda acc: smooth(acc).astype(x.dtype), backend="cuda")


PROGRAMS = {
    "checkpoint inside": lambda: fuse(scanned(jax.checkpoint(lambda *a: sandwich(*a), policy=SAVE_UP))),
    "checkpoint outside": lambda: scanned(jax.checkpoint(fuse(block), policy=SAVE_UP)),
    "custom rules": lambda: fuse(scanned(with_custom_rules)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_kernels_keep_the_same_arrays(emulated, name):
    def run(value):
        with flags(value):
            fn, args = PROGRAMS[name](), arguments(2)
            calls = jaxnorm.explain(gradient(fn), *args)
            kernels = sorted((call.operation, call.sizes) for call in calls if call.backend == "cuda")
            return kernels, kept_shapes(fn, *args), jax.jit(gradient(fn))(*args)

    (*classic, expected), (*coming, actual) = run(False), run(True)
    assert coming == classic and len(classic[0]) >= 5
    assert_close(actual, expected)


def test_a_flag_that_jax_has_removed_is_no_error(emulated, monkeypatch):
    monkeypatch.delitem(jax.config._value_holders, "jax_use_shardy_partitioner", raising=False)
    assert "jax_use_shardy_partitioner" not in jax.config.values
    assert "flex_gemm" in str(jaxnorm.explain(fuse(block), *arguments()))
