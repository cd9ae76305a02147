"""The NNX modules compute what the layers in them do, and train the same parameters."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxnorm import fold
from jaxnorm.flax import nnx as layers
from tests.fold import model

X = np.random.default_rng(0).normal(size=(2, 16, 32)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, **shared):
        shared["rngs"], init = nnx.Rngs(0), nnx.initializers.normal(1)
        self.linears = nnx.List(nnx.Linear(32, 32, bias_init=init, **shared) for _ in range(5))
        self.first = layers.RMSNorm(32, zero_centered_scale=True, scale_init=init, **shared)
        self.second = nnx.RMSNorm(32, use_scale=False, epsilon=0.5, **shared)
        self.head = nnx.RMSNorm(8, scale_init=init, epsilon=0.25, **shared)
        self.activation = nnx.PReLU()

    def plain(self, x):
        gate, up, down, q, v = self.linears
        x += down(jax.nn.silu(gate(self.first(x))) * up(self.first(x)))
        y = self.second(x)
        return self.head(q(y).reshape(2, 16, 4, 8)).reshape(x.shape), self.activation(v(y)), v(y), x

    def folded(self, x):
        gate, up, down, q, v = self.linears
        projections = (layers.HeadNorm(q, self.head), layers.Fused(v, self.activation), v)
        hidden, x = layers.NormLinear(self.first, layers.SwiGLU(gate, up))(x)
        results, x = layers.LinearNormLinear(down, self.second, projections, fold=True)(hidden, x)
        return *results, x


def test_results_and_gradients_are_those_of_the_layers():
    def run(method):
        def loss(block):
            results = method(block, X)
            return sum(jnp.sin(result).sum() for result in results), results

        return nnx.jit(nnx.grad(loss, has_aux=True))(Block())

    model.assert_close(run(Block.folded), run(Block.plain), 1e-4)


@pytest.mark.parametrize("stream", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_dtypes_are_those_of_the_layers(stream, dtype):
    block = Block(dtype=dtype)
    ours, theirs = (jax.eval_shape(f, X.astype(stream)) for f in (block.folded, block.plain))
    assert [ours[i].dtype for i in (0, 2, 3)] == [theirs[i].dtype for i in (0, 2, 3)]


def test_the_parameters_are_the_layers_own():
    gate, up, down, *_ = (block := Block()).linears
    chain = layers.LinearNormLinear(down, block.head, {"mlp": layers.SwiGLU(gate, up)})
    paths = {"/".join(path) for path, _ in nnx.to_flat_state(nnx.state(chain))}
    linears = ("linear", "projections/mlp/gate", "projections/mlp/up")
    assert paths == {"norm/scale", *(f"{name}/{leaf}" for name in linears for leaf in ("kernel", "bias"))}
    assert chain.linear.kernel is down.kernel


@pytest.mark.parametrize(
    ("norm", "linear", "message"),
    [
        (nnx.LayerNorm, nnx.Linear, "RMSNorm itself, got LayerNorm"),
        (lambda *a, **k: nnx.RMSNorm(*a, reduction_axes=(1, 2), **k), nnx.Linear, "default reduction_axes"),
        (nnx.RMSNorm, lambda *a, **k: nnx.LoRALinear(*a, lora_rank=2, **k), "itself, got LoRALinear"),
        (nnx.RMSNorm, lambda *a, **k: nnx.Linear(*a, precision="highest", **k), "default precision"),
        (partial(layers.RMSNorm, backend="cuda"), nnx.Linear, "default backend"),
    ],
)
def test_layers_that_compute_something_else_are_refused(norm, linear, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layers.NormLinear(norm(32, rngs=nnx.Rngs(0)), linear(32, 8, rngs=nnx.Rngs(0)))(X)


def test_the_functions_take_a_parameter_but_not_a_layer():
    linear, gain = nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0)), np.ones(32, np.float32)
    assert isinstance(fold.norm_linear(X, gain, linear.kernel)[0], jax.Array)
    with pytest.raises(TypeError, match="projections must be a JAX or NumPy array, got Linear"):
        fold.norm_linear(X, gain, linear)


def linear(**settings):
    return nnx.Linear(32, 32, rngs=nnx.Rngs(0), **settings)


def norm(width=32, **settings):
    return nnx.RMSNorm(width, rngs=nnx.Rngs(0), **settings)


@pytest.mark.parametrize(("of_linear", "of_norm"), [(jnp.bfloat16, None), (None, jnp.bfloat16)])
def test_a_head_norm_has_the_result_dtype_of_its_norm(of_linear, of_norm):
    head = layers.HeadNorm(linear(dtype=of_linear), norm(8, dtype=of_norm))
    result, _ = jax.eval_shape(layers.NormLinear(norm(), head), X)
    assert result.dtype == (of_norm or jnp.float32)


def test_a_gated_input_is_cast_like_any_other():
    hidden, x = layers.NormLinear(norm(), layers.SwiGLU(*[linear(dtype=jnp.bfloat16)] * 2))(X)
    chain = layers.LinearNormLinear(linear(), norm(), linear())
    model.assert_close(chain(hidden, x)[1], x + chain.linear(hidden.value))


def test_projections_in_the_containers_of_nnx():
    results, _ = layers.NormLinear(norm(), nnx.Dict(kv=nnx.List([linear(), linear()])))(X)
    assert jax.tree.structure(results) == jax.tree.structure({"kv": [0, 0]})
    model.assert_close(results["kv"][1], linear()(norm()(X)))


def test_layers_of_several_dtypes_are_refused():
    with pytest.raises(TypeError, match="one dtype, got bfloat16 and float32"):
        layers.LinearNormLinear(linear(dtype=jnp.bfloat16), norm(), linear())(X, X)


def test_a_projection_of_the_functions_is_refused():
    with pytest.raises(TypeError, match=r"takes jaxnorm\.flax\.nnx\.SwiGLU"):
        layers.NormLinear(norm(), fold.SwiGLU(linear(), linear()))(X)


def test_an_eager_call_sees_a_parameter_that_has_changed():
    block = Block()
    chain = layers.NormLinear(block.second, layers.Fused(block.linears[0], block.activation))
    for slope in (0.5, 3.0):
        block.activation.negative_slope[...] = jnp.float32(slope)
        model.assert_close(chain(X)[0], block.activation(block.linears[0](block.second(X))))


def test_strict_promotion():
    chain = layers.LinearNormLinear(*(layer(dtype=jnp.bfloat16) for layer in (linear, norm, linear)))
    with jax.numpy_dtype_promotion("strict"):
        strict = chain(X, X)
    assert strict[1].dtype == jnp.float32
    jax.tree.map(np.testing.assert_array_equal, strict, chain(X, X))
