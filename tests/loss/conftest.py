"""The ways by which the loss can run."""

import functools

import jax
import pytest

from jaxnorm.backends.cuda import costs
from tests.loss import harness


@pytest.fixture
def path(request, monkeypatch):
    """One of "gpu", "emulated" (the kernel on the CPU), "xla" (its steps on XLA's GEMMs) or "reference".

    A head of any size takes the steps of a large one, unless the name begins with "small-". A name
    that begins with "tiny-" takes those of a GPU that has many tokens, few classes and so no kernel.
    """
    path = request.param.removeprefix("small-").removeprefix("tiny-")
    if request.param.startswith("tiny-"):
        monkeypatch.setattr(costs, "branch_beats_pass", lambda *sizes: True)
    monkeypatch.setattr(costs, "is_small_head", lambda *sizes: path != request.param)
    if path == "emulated" or request.param == "tiny-xla":
        request.getfixturevalue("emulated")
    with jax.default_device(jax.devices("cuda" if path == "gpu" else "cpu")[0]):
        yield request.param


@pytest.fixture
def run(path):
    return functools.partial(harness.run, path)
