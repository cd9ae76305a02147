"""The four ways by which the loss can run."""

import functools

import jax
import pytest

from tests.loss import harness

_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["emulated", "xla", "reference", _GPU])
def path(request):
    """The kernel emulated, the same arithmetic on XLA's GEMMs, the definition, and the real kernel."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    with jax.default_device(jax.devices("cuda" if request.param == "gpu" else "cpu")[0]):
        yield request.param


@pytest.fixture
def run(path):
    return functools.partial(harness.run, path)
