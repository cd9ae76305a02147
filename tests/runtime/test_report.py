"""What `explain` prints."""

import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jaxnorm
from tests.fuse.blocks import arguments, block, fuse, gradient


def test_a_deep_model_s_report_is_no_longer_than_one_layer_s(emulated):
    def report(depth):
        def model(p, x):
            for _ in range(depth):
                x = block(p, x)
            return x

        calls = jaxnorm.explain(gradient(fuse(model)), *arguments())
        return calls, str(calls).splitlines()

    (_, short), (calls, lines) = report(2), report(12)
    assert len(lines) == len(short) < 25 < len(calls)
    fused = sum(call.backend == "cuda" for call in calls)
    assert lines[0].startswith(f"Kernels run {fused} of {len(calls)} calls: norm 13 of 13, GEMM ")
    assert sum(int(line.split()[0]) for line in lines if line.startswith(" ")) == len(calls)
    assert all("\n".join(lines).count(call.reason) == 1 for call in calls)


def test_the_largest_work_that_stays_with_xla_comes_first(emulated):
    def model(x, narrow, wide):
        return [x[:, :width] @ narrow[:width] for width in range(1, 8)], jnp.tanh(x @ wide), x @ narrow

    shapes = (((16, 32), jnp.bfloat16), ((32, 8), jnp.bfloat16), ((32, 512), jnp.float32))
    lines = str(
        jaxnorm.explain(fuse(model), *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    ).splitlines()
    assert "float32" in lines[2] and "N = 512" in lines[3]
    assert "K = 32" in lines[6] and "K = 7" in lines[7] and lines[-1] == "    4 x smaller ones"


def test_the_source_line_is_the_model_s_and_not_a_wrapper_s(monkeypatch, tmp_path):
    wrapper = types.ModuleType("qwix")
    wrapper.__path__, wrapper.norm = [str(tmp_path)], jaxnorm.rms_norm
    exec(compile("def call(x): return norm(x)", str(tmp_path / "layer.py"), "exec"), vars(wrapper))
    monkeypatch.setitem(sys.modules, "qwix", wrapper)
    (call,) = jaxnorm.explain(lambda x: wrapper.call(x), jnp.ones((2, 8)))
    assert call.source.startswith(__file__)


def test_a_result_in_place_of_the_function_is_an_error():
    with pytest.raises(TypeError, match=r"Write explain\(fn, \*args\)"):
        jaxnorm.explain(jnp.ones(8))
