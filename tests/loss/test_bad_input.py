"""Each error names the argument."""

import jax
import numpy as np
import pytest

import jaxnorm
from jaxnorm import linear_cross_entropy

GOOD = {
    "x": np.ones((3, 8), np.float32),
    "weight": np.ones((8, 5), np.float32),
    "labels": np.int32([0, 1, 2]),
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((3, 8), int)}, TypeError, "x must be bfloat16"),
        ({"x": np.float32(1)}, ValueError, r"x must have shape \(\.\.\., D\)"),
        ({"weight": np.ones((5, 8))}, ValueError, r"weight must have shape \(8, V\).*transpose_weight=True"),
        ({"transpose_weight": True}, ValueError, r"weight must have shape \(V, 8\).*transpose_weight=False"),
        ({"weight": np.ones(8)}, ValueError, "weight must have shape"),
        ({"weight": np.ones((8, 0))}, ValueError, "vocabulary of at least one"),
        ({"bias": np.ones((1, 5))}, ValueError, r"bias must have shape \(5,\)"),
        ({"labels": np.ones((3, 5))}, TypeError, "labels must be integers"),
        ({"labels": np.ones(3, bool)}, TypeError, "labels must be integers"),
        ({"labels": [0, 1, 2]}, TypeError, "labels must be a JAX or NumPy array"),
        ({"labels": np.ones((3, 1), int)}, ValueError, r"labels must have shape \(3,\)"),
        ({"logit_scale": np.inf}, ValueError, "logit_scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": "30"}, TypeError, "softcap must be a number"),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must lie in \[0, 1\]"),
        ({"ignore_index": 0.0}, TypeError, "ignore_index must be a Python integer"),
        ({"return_lse": 1}, TypeError, "return_lse must be True or False"),
        ({"return_entropy": None}, TypeError, "return_entropy must be True or False"),
        ({"return_argmax": 1}, TypeError, "return_argmax must be True or False"),
        ({"recompute": "yes"}, TypeError, "recompute must be True or False"),
        ({"checkpoint_name": True}, TypeError, "checkpoint_name must be a string"),
        ({"axis_name": "model"}, ValueError, "axis_name must name axes of an enclosing shard_map"),
        ({"backend": "triton"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**GOOD | change)


def test_a_traced_option():
    with pytest.raises(TypeError, match="softcap must be a Python number"):
        jax.jit(lambda cap: linear_cross_entropy(**GOOD, softcap=cap))(2.0)
    scaled = jax.jit(lambda scale: linear_cross_entropy(**GOOD, logit_scale=scale))
    with pytest.raises(ValueError, match=r"logit_scale must be a scalar.*\(3,\)"):
        scaled(np.ones(3))
    with pytest.raises(TypeError, match="logit_scale must be a real number, got bool"):
        scaled(True)


def test_a_named_back_end_does_not_fall_back(emulated):
    with pytest.raises(jaxnorm.BackendError, match="not float32"):
        linear_cross_entropy(**GOOD, backend="cuda")
