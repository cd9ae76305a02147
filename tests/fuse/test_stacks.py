"""In a `scan`, the kernels read and write the loop's stacks in place, and no other slice."""

import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxnorm.backends.cuda import device
from tests.fuse.blocks import assert_close, fuse, gradient, norm, normal
from tests.support import gpu_compiler

TOKENS, WIDTH, HIDDEN = 1024, 512, 1024


def layer(x, p):
    return x + jax.nn.gelu(norm(x, p["gain"]) @ p["up"]) @ p["down"], None


def with_odd_slice(x, p, copied=lambda weight: weight):
    """Its weight starts 6 bytes into a step of the stack."""
    up = copied(p["flat"][3:-125].reshape(WIDTH, HIDDEN))
    return x + jnp.tanh(x @ up) @ p["down"].astype(x.dtype), None


def with_copied_slice(x, p):
    """The same for plain JAX, where XLA would hand cuBLAS the misaligned view."""
    return with_odd_slice(x, p, jax.lax.optimization_barrier)


def shapes(layers):
    own = {"gain": (WIDTH,), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "flat": (WIDTH * HIDDEN + 128,)}
    return {name: (layers, *shape) for name, shape in own.items()}


def model(step, **options):
    return lambda weights, x: jax.lax.scan(step, x, weights, **options)[0]


def sliced_buffers(step, layers, **options):
    """The shapes of the larger arrays of which XLA hands a kernel a part, in the forward pass's program."""
    sharding = NamedSharding(Mesh(gpu_compiler.devices(8)[:1], ("one",)), P())
    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding),
        (shapes(layers), (TOKENS, WIDTH)),
        is_leaf=lambda node: isinstance(node, tuple) and isinstance(node[0], int),
    )
    text = (
        jax.jit(lambda *args: jax.vjp(fuse(model(step, **options)), *args)).lower(*types).compile().as_text()
    )
    fusions = re.findall(r"^%?dynamic[-_]slice[-_]fusion.*?^}", text, re.MULTILINE | re.DOTALL)
    heads = "".join(fusion.partition("\n")[0] for fusion in fusions if "jaxnorm_cuda" in fusion)
    return sorted(set(re.findall(rf"bf16\[{layers},([\d,]+)\]", heads)))


def test_which_slices_reach_the_kernels():
    plain, odd, unrolled = gpu_compiler.printed_by(__name__)
    assert plain == ["1024,1024", "1024,512", "512,1024"]
    assert "1024,512" in odd and not any("," not in shape for shape in odd)
    assert unrolled == []


@pytest.mark.gpu
@pytest.mark.parametrize(("step", "plain_step"), [(layer, layer), (with_odd_slice, with_copied_slice)])
def test_on_the_real_kernels(step, plain_step):
    if device.target().arch != "sm_90a":
        pytest.skip("needs the GEMM kernel")
    weights = {name: normal(len(name), *shape, scale=0.04) for name, shape in shapes(3).items()}
    args = weights | {"gain": weights["gain"] + 1}, normal(9, TOKENS, WIDTH)
    ours = jax.jit(gradient(fuse(model(step)))).lower(*args).compile()
    assert "jaxnorm_cuda" in ours.as_text()
    expected = jax.jit(gradient(model(plain_step)))(*args)
    for _ in range(3):  # XLA records a graph only after the first runs.
        assert_close(ours(*args), expected)


if __name__ == "__main__":
    for step, options in ((layer, {}), (with_odd_slice, {}), (layer, {"unroll": True})):
        print(json.dumps(sliced_buffers(step, 3, **options)), flush=True)
