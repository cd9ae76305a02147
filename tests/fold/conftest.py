import jax
import pytest


@pytest.fixture(autouse=True)
def cpu_unless_marked(request):
    """On a GPU, float32 products are only TF32."""
    device = None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]
    with jax.default_device(device):
        yield
