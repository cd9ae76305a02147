"""The back ends under test.

One that is too slow for the whole suite calls `harness.check` on cases of its choice, or imports single
tests into a module with a `backend` fixture of its own.
"""

import jax
import pytest


@pytest.fixture(params=["reference", "auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """On the CPU, "auto" takes the kernels' own backward pass. "cuda" raises rather than fall back."""
    with jax.default_device(jax.devices("cuda" if request.param == "cuda" else "cpu")[0]):
        yield request.param
