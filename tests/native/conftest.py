import jax
import pytest

import jaxnorm
from jaxnorm.backends import choice
from tests.native import opaque


@pytest.fixture
def kernels(monkeypatch):
    """Norms run on the opaque CPU handler. It is asked for by name, so falling back is an error."""
    monkeypatch.setitem(choice.KERNEL_BACKENDS, "opaque", opaque.REGISTRATION)
    opaque.take_work()
    with jax.default_device(jax.devices("cpu")[0]), jaxnorm.use_backend("opaque"):
        yield


@pytest.fixture
def automatic_kernels(monkeypatch):
    """The opaque handler is what "auto" takes on the CPU."""
    monkeypatch.setitem(choice.KERNEL_BACKENDS, "opaque", opaque.REGISTRATION._replace(automatic=True))
    opaque.take_work()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
