"""A folded chain refuses layers whose adapters it would drop."""

import numpy as np
import pytest
from flax import nnx

from jaxnorm.flax.nnx import LinearNormLinear, SwiGLU

X = np.ones((4, 8), np.float32)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [  # What `qwix.apply_lora_to_model` sets on a Linear, before and after it runs the model.
        ("qwix_path", ("linear",), "cannot apply Qwix's LoRA adapters"),
        ("kernel_lora_a", nnx.LoRAParam(np.ones((8, 2))), "would ignore kernel_lora_a"),
    ],
)
def test_every_linear_of_a_chain_is_checked(index, name, value, message):
    rngs = nnx.Rngs(0)
    out, gate, up = linears = [nnx.Linear(8, 8, rngs=rngs) for _ in range(3)]
    setattr(linears[index], name, value)
    with pytest.raises(TypeError, match=message):
        LinearNormLinear(out, nnx.RMSNorm(8, rngs=rngs), SwiGLU(gate, up))(X, X)
