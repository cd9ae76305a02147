import jax
import pytest


@pytest.fixture(autouse=True)
def cpu_unless_marked(request):
    """On a GPU, float32 products are only TF32. Without optimisation the tests take half the time."""
    is_cpu = not request.node.get_closest_marker("gpu")
    jax.config.update("jax_disable_most_optimizations", is_cpu)
    with jax.default_device(jax.devices("cpu")[0] if is_cpu else None):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
