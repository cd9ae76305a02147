"""What `fast_math` leaves out of a program, and what it keeps."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxnorm.compiler.graph import Graph
from jaxnorm.compiler.translate import translate
from tests.gemm.cases import BF16, E4M3, F16, F32


def program(epilogue, **options):
    graph = Graph(lambda acc: jax.tree.leaves(epilogue(acc)), jax.ShapeDtypeStruct((8, 64), F32))
    return translate(graph, **options).program


def roundings(epilogue, **options):
    return [step.detail for step in program(epilogue, **options).steps if step.op == "narrow"]


def test_steps_stay_in_float32():
    def gelu(acc):
        return jax.nn.gelu(acc.astype(BF16))

    fast = program(gelu, fast_math=True)
    assert {"narrow", "tanh"} <= {step.op for step in program(gelu).steps}
    assert not {"narrow", "tanh"} & {step.op for step in fast.steps}
    assert fast.results[0].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("rounding", "dtype"),
    [
        (lambda x: lax.reduce_precision(x, 8, 7), "bfloat16"),
        (lambda x: lax.reduce_precision(x, 5, 10), "float16"),
        (lambda x: lax.reduce_precision(x.astype(BF16), 8, 7), "bfloat16"),
        (lambda x: lax.optimization_barrier(x.astype(F16)), "float16"),
        (lambda x: x.astype(E4M3), "float8_e4m3fn"),
    ],
)
def test_deliberate_roundings_stay(rounding, dtype):
    assert roundings(lambda acc: rounding(acc).astype(F32) * 3, fast_math=True) == [dtype]


@pytest.mark.parametrize(
    ("epilogue", "dtype"),
    [
        (lambda acc: jnp.tanh(acc.reshape(2, 4, 64).astype(BF16)), "bfloat16"),
        (lambda acc: [half.astype(F16) for half in jnp.split(acc, 2, -1)], "float16"),
        (lambda acc: (acc + 1).astype(BF16), "float32"),
        (lambda acc: (acc.astype(BF16), acc.reshape(-1)), "float32"),
        (lambda acc: (acc.astype(BF16), acc.astype(F16)), "float32"),
    ],
)
def test_a_program_knows_whether_the_product_is_rounded_first(epilogue, dtype):
    assert program(epilogue, fast_math=True).product_dtype == dtype
