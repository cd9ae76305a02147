"""XLA's real GPU compiler partitions the real kernels for many H100s."""

import json
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

from tests.support import gpu_compiler, layers
from tests.support.meshes import MESH_KINDS, traffic

LENGTH, WIDTH, HIDDEN = 2048, 1024, 4096
# Each kernel's rows, the width of its first operand, and that of its widest result.
NORM, UP, DOWN = (2048, WIDTH, WIDTH), (2048, WIDTH, HIDDEN), (2048, HIDDEN, WIDTH)
TENSOR_NORM, TENSOR_UP = (4096, WIDTH, WIDTH), (4096, WIDTH, HIDDEN // 2)
CASES = {  # by the kind and the shape of the mesh, the scheme, and whether the layers are scanned
    ("auto", (4, 2), "sequence", False): {NORM, UP, DOWN},
    ("auto", (4, 2), "fsdp and tensor", True): {TENSOR_NORM, TENSOR_UP},
    ("auto", (4, 2), "hidden axis", True): {TENSOR_UP},
    ("explicit", (4, 2), "fsdp and tensor", False): {TENSOR_NORM, TENSOR_UP},
    ("mixed", (4, 2), "tensor", False): {TENSOR_NORM, TENSOR_UP},
    ("auto", (8, 8), "sequence", False): {NORM, UP, DOWN},
    ("auto", (64, 8), "fsdp", False): {NORM, UP, DOWN},
}


@pytest.fixture
def compiled():
    return dict(zip(CASES, gpu_compiler.printed_by(__name__), strict=True))


def test_the_kernels_get_their_shards_and_nothing_more_moves(compiled):
    for case, (kernels, ours, plain) in compiled.items():
        assert set(map(tuple, kernels)) == CASES[case], case
        assert sum(ours.values()) <= sum(plain.values()), case


def compile_case(kind, shape, name, scan):
    count = math.prod(shape)
    mesh = Mesh(gpu_compiler.devices(*shape), ("data", "model"), axis_types=MESH_KINDS[kind])
    shardings = layers.shardings(mesh, layers.SCHEMES[name])
    sizes = zip(layers.shapes(count, LENGTH, WIDTH, HIDDEN), shardings, strict=True)
    types = [jax.ShapeDtypeStruct(size, jnp.bfloat16, sharding=sharding) for size, sharding in sizes]
    functions = (layers.gradient(flag, mesh, layers.SCHEMES[name], scan=scan) for flag in (True, False))
    ours, plain = (
        jax.jit(function, out_shardings=(None, tuple(shardings))).lower(*types).compile().as_text()
        for function in functions
    )
    kernels = []
    for line in re.findall(r'.*custom_call_target="jaxnorm_cuda".*', ours):
        results, operands = (
            [[int(n) for n in shape.split(",")] for shape in re.findall(r"\w\[([\d,]+)\]", text)]
            for text in (line.partition(" custom-call(")[0], line.partition("operand_layout_constraints")[2])
        )
        kernels.append((math.prod(operands[0][:-1]), operands[0][-1], max(shape[-1] for shape in results)))
    return kernels, traffic(ours), traffic(plain)


if __name__ == "__main__":
    for case in CASES:
        print(json.dumps(compile_case(*case)), flush=True)
