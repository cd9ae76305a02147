"""Bad input is refused while tracing, by an error that names the argument, what it was and what it needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm

X = np.ones((4, 64), np.float32)

BAD_ARGUMENTS = [
    ({"x": X.astype(np.int32)}, TypeError, "x must be bfloat16.*got int32"),
    ({"x": X.astype(bool)}, TypeError, "x must be bfloat16.*got bool"),
    ({"x": X.astype(np.complex64)}, TypeError, "x must be bfloat16.*got complex64"),
    ({"x": X.astype(jnp.float8_e4m3fn)}, TypeError, "x must be bfloat16.*got float8_e4m3fn"),
    ({"x": None}, TypeError, "x must be a JAX or NumPy array, got NoneType"),
    ({"x": [1.0, 2.0]}, TypeError, "x must be a JAX or NumPy array, got list"),
    ({"x": np.float32(1)}, ValueError, "x must have at least one axis.*0-d"),
    ({"x": X[:, :0]}, ValueError, r"axis=-1 is empty.*\(4, 0\)"),
    ({"weight": np.ones(63, np.float32)}, ValueError, r"weight must broadcast.*\(4, 64\), got \(63,\)"),
    ({"weight": np.ones((2, 4, 64), np.float32)}, ValueError, r"weight must broadcast.*got \(2, 4, 64\)"),
    ({"x": X[:1], "bias": X}, ValueError, r"bias must broadcast.*\(1, 64\), got \(4, 64\)"),
    ({"weight": np.ones(64, np.int8)}, TypeError, "weight must be bfloat16.*got int8"),
    ({"bias": {"value": X}}, TypeError, "bias must be a JAX or NumPy array, got dict"),
    ({"bias": 1e-5}, TypeError, "bias got the number 1e-05.*eps=1e-05 by keyword"),
    ({"x2": X[0]}, ValueError, r"x2 must have the shape of x, \(4, 64\), got \(64,\)"),
    ({"axis": 2}, ValueError, r"axis must lie in \[-2, 2\).*got 2"),
    ({"axis": (-3,)}, ValueError, r"axis must lie in \[-2, 2\).*got \(-3,\)"),
    ({"axis": (1, -1)}, ValueError, r"axis must not repeat.*got \(1, -1\)"),
    ({"axis": ()}, TypeError, r"axis must be an integer.*got \(\)"),
    ({"axis": None}, TypeError, "axis must be an integer.*got None"),
    ({"axis": 1.0}, TypeError, "axis must be an integer.*got 1.0"),
    ({"eps": -1e-6}, ValueError, "eps must not be negative, got -1e-06"),
    ({"eps": float("nan")}, ValueError, "eps must be finite, got nan"),
    ({"eps": "1e-6"}, TypeError, "eps must be a number, got '1e-6'"),
    ({"x_scale": float("inf")}, ValueError, "x_scale must be finite, got inf"),
    ({"out_scale": X[0]}, TypeError, "out_scale must be a number"),
    ({"weight_offset": True}, TypeError, "weight_offset must be a number, got True"),
    ({"out_dtype": jnp.int8}, TypeError, "out_dtype must be bfloat16.*got int8"),
    ({"out_dtype": "bf16"}, TypeError, "out_dtype must be bfloat16.*got 'bf16'"),
    ({"round_before_weight": "no"}, TypeError, "round_before_weight must be True or False, got 'no'"),
    ({"backend": "gpu"}, ValueError, "backend must be one of.*'cuda'.*got 'gpu'"),
    ({"quantize": True}, TypeError, "quantize must be a jaxnorm.Fp8 or None, got True"),
    ({"quantize": jaxnorm.Fp8(128)}, ValueError, r"group_size=128 must divide.*\(4, 64\)"),
    ({"x": X[0], "quantize": jaxnorm.Fp8(32, scale_layout="column")}, ValueError, r"'column' needs.*\(64,\)"),
    ({"epsilon": 1e-6}, TypeError, "unexpected keyword argument 'epsilon'"),
]

BAD_RESIDUALS = [
    ({"residual": None}, TypeError, "residual must be a JAX or NumPy array, got NoneType"),
    ({"residual": X[:1]}, ValueError, r"residual must have the shape of x, \(4, 64\), got \(1, 64\)"),
    ({"residual": X.astype(np.uint8)}, TypeError, "residual must be bfloat16.*got uint8"),
    ({"residual_dtype": bool}, TypeError, "residual_dtype must be bfloat16.*got bool"),
    ({"round_residual": 1}, TypeError, "round_residual must be True or False, got 1"),
]

_KINDS = [("", "rms_norm"), ("", "layer_norm"), ("gemma_", "rms_norm")]
NORMS = [f"{kind}{add}{norm}" for kind, norm in _KINDS for add in ("", "fused_add_")]


def assert_refused(name, arguments, error, message):
    """Under `eval_shape`, which builds no kernel."""
    valid = {"x": X, "weight": np.ones(1, np.float32)} | ({"residual": X} if "fused_add" in name else {})
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(jaxnorm, name)(**valid | arguments))


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS)
def test_every_norm_refuses(arguments, error, message):
    for name in NORMS:
        residual = {"residual": arguments["x"]} if "fused_add" in name and "x" in arguments else {}
        assert_refused(name, arguments | residual, error, message)


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_RESIDUALS)
@pytest.mark.parametrize("name", [name for name in NORMS if "fused_add" in name])
def test_a_fused_add_refuses(name, arguments, error, message):
    assert_refused(name, arguments, error, message)


@pytest.mark.parametrize("option", ["eps", "weight_offset", "x_scale", "out_scale"])
def test_a_traced_constant_is_refused_with_the_remedy(option):
    with pytest.raises(TypeError, match=f"{option} must be a Python number.*static_argnames"):
        jax.jit(lambda value: jaxnorm.rms_norm(X, **{option: value}))(0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_size": 64}, r"group_size must be one of \(32, 128\), got 64"),
        ({"scale_format": "e8m0"}, "scale_format must be one of.*'ue8m0'.*got 'e8m0'"),
        ({"scale_layout": "col"}, "scale_layout must be one of.*'column'.*got 'col'"),
        ({"scale_layout": "packed16"}, "'packed16'.*needs scale_format='ue8m0', got 'float32'"),
        ({"scale_layout": "packed32", "scale_format": "pow2"}, "needs scale_format='ue8m0', got 'pow2'"),
    ],
)
def test_a_bad_fp8_format_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxnorm.Fp8(**arguments)


def test_a_misspelt_backend_names_its_source(monkeypatch):
    with pytest.raises(ValueError, match=r"use_backend must be one of.*got 'triton'"):
        jaxnorm.use_backend("triton")
    monkeypatch.setenv("JAXNORM_BACKEND", "CUDA")
    with pytest.raises(ValueError, match=r"JAXNORM_BACKEND must be one of.*got 'CUDA'"):
        jaxnorm.rms_norm(X)


def test_numpy_scalars_serve_as_options():
    y = jaxnorm.rms_norm(X, eps=np.float32(3), axis=np.int64(1), round_before_weight=np.True_)
    np.testing.assert_array_equal(y, X / 2)


@pytest.mark.parametrize("bias", [0.0, 0.5, np.array(2**-17, np.float32)])
def test_a_constant_bias_is_not_taken_for_an_eps(bias):
    np.testing.assert_array_equal(jaxnorm.rms_norm(X, None, bias, eps=3), X / 2 + bias)
