"""The four ways by which the loss can run."""

import functools

import jax
import pytest

from tests.loss import harness


@pytest.fixture
def path(request):
    """One of "gpu", "emulated" (the kernel on the CPU), "xla" (its steps on XLA's GEMMs) or "reference"."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    with jax.default_device(jax.devices("cuda" if request.param == "gpu" else "cpu")[0]):
        yield request.param


@pytest.fixture
def run(path):
    return functools.partial(harness.run, path)
