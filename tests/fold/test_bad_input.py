import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from jaxnorm import fold


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


W = ones(8, 12)
GOOD = {"x": ones(2, 4), "linear": ones(4, 8), "residual": ones(2, 8), "gain": ones(8), "projections": W}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones()}, ValueError, "x must have a last axis"),
        ({"x": ones(2, 4, dtype=np.int32)}, TypeError, "x must be .* got int32"),
        ({"linear": ones(5, 8)}, ValueError, r"linear must have shape \(4, N\), got \(5, 8\)"),
        ({"linear": ones(4, 8, dtype=np.float16)}, TypeError, "linear must be float32 .* got float16"),
        ({"linear": fold.Linear(ones(4, 8), ones(1))}, ValueError, "the bias of linear must have shape"),
        ({"residual": ones(1, 8)}, ValueError, r"residual must have shape \(2, 8\)"),
        ({"gain": ones(2, 8)}, ValueError, r"gain must have shape \(8,\)"),
        ({"gain": None}, TypeError, "gain must be a JAX or NumPy array"),
        ({"projections": ()}, ValueError, "at least one matrix"),
        (
            {"projections": {"q": W, "k": ones(7, 8)}},
            ValueError,
            r"projections\['k'\] must have shape \(8, N\)",
        ),
        ({"projections": fold.HeadNorm(W, ones(5))}, ValueError, r"heads \* head_dim is 12, got \(5,\)"),
        ({"projections": fold.HeadNorm(W, ones(2, 4))}, ValueError, r"heads \* head_dim is 12, got \(2, 4\)"),
        (
            {"projections": fold.SwiGLU(W, ones(8, 4))},
            ValueError,
            r"projections.up must have shape \(8, 12\)",
        ),
        ({"projections": fold.Fused(W, "gelu")}, TypeError, "must be a function, got str"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"eps": 1e60}, ValueError, "eps must be finite in float32"),
        ({"fold": "yes"}, TypeError, "fold must be True or False"),
        ({"backend": "cuda"}, jaxnorm.BackendError, "runs on the cuda platform"),
    ],
)
def test_the_error_names_the_cause(change, error, message):
    with pytest.raises(error, match=message):
        fold.linear_norm_linear(**GOOD | change)


@pytest.mark.parametrize(
    "use",
    [
        lambda hidden: hidden * 2,
        lambda hidden: jnp.ones(12) * hidden,
        lambda hidden: hidden.reshape(-1),
        jnp.tanh,
        lambda hidden: nnx.Linear(12, 4, rngs=nnx.Rngs(0))(hidden),
    ],
    ids=["times", "an array times", "a method", "a function", "a layer"],
)
def test_a_gated_that_is_taken_for_an_array_points_to_its_value(use):
    hidden, _ = fold.norm_linear(ones(2, 8), ones(8), fold.SwiGLU(W, W))
    with pytest.raises((TypeError, AttributeError), match=r"\.value"):
        use(hidden)


def test_a_gated_value_cannot_be_replaced():
    hidden, _ = fold.norm_linear(ones(2, 8), ones(8), fold.SwiGLU(W, W))
    with pytest.raises(AttributeError, match="value"):
        hidden.value *= 2
