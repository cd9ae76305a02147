"""Many calls, and many row counts, leave host and device memory as they found it."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm

pytestmark = pytest.mark.gpu

WIDTH = 128
MIB = 2**20


def norm(x, weight):
    return jaxnorm.rms_norm(x, weight, eps=0.0, backend="cuda")


def step(x, weight):
    """Rows of ones stay ones, and each adds one to the gradient of the weight."""
    y, pullback = jax.vjp(norm, x, weight)
    return y, pullback(y)[1]


def memory():
    """The bytes of this process on the host, and on the GPU those that XLA has handed out."""
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array(
        [resident_pages * os.sysconf("SC_PAGE_SIZE"), jax.devices()[0].memory_stats()["bytes_in_use"]]
    )


def test_a_hundred_thousand_calls():
    @jax.jit
    def five_steps(x, weight):  # ten calls, forward and backward
        total = 0
        for _ in range(5):
            x, dweight = step(x, weight)
            total += dweight
        return x, total

    def run(times):
        x, weight = jnp.ones((8, WIDTH)), jnp.ones(WIDTH)
        for _ in range(times):
            x, total = five_steps(x, weight)
        np.testing.assert_allclose(total, 40, rtol=1e-6)

    run(1000)
    before = memory()
    run(10_000)
    host, device = memory() - before
    assert host < 3 * MIB  # a leak of one smallest allocation a call would be more
    assert device == 0


def test_five_hundred_row_counts():
    weight = np.ones(WIDTH, np.float32)

    def program(batches, weight):  # gradients are slow to trace, so only some counts get one
        return [norm(x, weight) for x in batches], [step(x, weight) for x in batches[::10]]

    def run(row_counts):
        """In one program, since XLA takes much longer to compile one for each count."""
        batches = [np.ones((rows, WIDTH), np.float32) for rows in row_counts]
        ys, steps = jax.jit(program)(batches, weight)
        for y in ys:
            np.testing.assert_allclose(y, 1, rtol=1e-6)
        for y, dweight in steps:
            np.testing.assert_allclose(dweight, len(y), rtol=1e-6)
        jax.clear_caches()  # JAX itself keeps a trace for each shape

    run(range(1, 501, 10))
    run(range(2, 501, 10))
    before, compiles = memory(), jaxnorm.cache_info().compiles
    for first in range(3, 11):
        run(range(first, 501, 10))
    host, device = memory() - before
    assert jaxnorm.cache_info().compiles == compiles
    assert host < 20 * MIB  # keeping the kernels of each count would be more
    assert device == 0
