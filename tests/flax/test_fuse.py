"""`nnx.fuse` gives a function's results and leaves its modules in the state that the function would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm
from jaxnorm.flax.nnx import fuse
from tests.support.meshes import assert_close, normal

pytestmark = pytest.mark.usefixtures("kernels")  # with no kernels, `fuse` would only call the function

(X,) = normal((4, 16))


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
        self.dropout, self.statistics = (
            nnx.Dropout(0.5, rngs=rngs),
            nnx.BatchNorm(16, momentum=0.5, rngs=rngs),
        )

    def __call__(self, x, *, name="hidden"):
        hidden = self.dropout(self.norm(self.statistics(self.linear(x))))
        setattr(self, name, nnx.Intermediate(hidden))
        return jnp.sin(hidden).sum()


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))

    def __call__(self, step):
        self.count[...] += step
        return self.count[...]


def test_a_training_step_has_the_same_gradients_and_changes_the_same_state():
    def step_of(loss):
        return lambda model, x: nnx.value_and_grad(loss)(model, x)

    def train(loss):
        model, step = Model(), nnx.jit(step_of(loss))
        results = [step(model, X) for _ in range(2)]
        return results, nnx.state(model, nnx.Not(nnx.RngKey))

    def loss(model, x):
        return model(x, name="kept")

    (results, state), expected = train(fuse(loss)), train(loss)
    assert_close((results, state), expected)
    assert results[0][0] != results[1][0] and "kept" in state
    calls = jaxnorm.explain(step_of(fuse(loss)), Model(), X)
    assert [call.operation for call in calls if call.backend == "opaque"] == ["rms_norm", "rms_norm_backward"]


@pytest.mark.parametrize(
    "call",
    [
        lambda counter: fuse(counter)(2.0),
        lambda counter: fuse(counter.__call__)(step=2.0),
        lambda counter: fuse(functools.partial(counter, 2.0))(),
        lambda counter: fuse(functools.partial(Counter.__call__, self=counter))(step=2.0),
        lambda counter: fuse(backend="opaque")(lambda held: held["a"][0](2.0))(held={"a": [counter]}),
        lambda counter: fuse(lambda first, second: (first(1.0), second(1.0))[1])(counter, counter),
        lambda counter: fuse(fuse(Counter.__call__))(counter, 2.0),
    ],
    ids=["module", "method", "partial", "partial's keyword", "decorator", "given twice", "nested"],
)
def test_a_module_is_updated_in_place_however_it_is_given(call):
    counter = Counter()
    count = counter.count
    assert [call(counter), call(counter)] == [2, 4]
    assert counter.count is count and count[...] == 4


def test_a_change_of_structure_alone_is_written_back():
    model = Model()
    fuse(lambda model: model.eval())(model)
    assert model.dropout.deterministic


def test_a_returned_module_is_the_callers_own():
    counter = Counter()
    assert fuse(lambda counter, word: (counter, word))(counter, "word") == (counter, "word")


def test_a_frozen_module_under_grad_keeps_its_arrays():
    frozen = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    gradient = jax.jit(jax.grad(lambda x: fuse(frozen)(x).sum()))(X)
    np.testing.assert_allclose(gradient[0], np.asarray(frozen.kernel[...]).sum(1), atol=1e-5)


def test_changing_a_module_that_is_only_closed_over_is_an_error():
    counter = Counter()
    with pytest.raises(Exception, match="different trace level"):
        fuse(lambda: counter(1.0))()
    assert counter.count[...] == 0


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="fuse takes a function"):
        fuse(X)
    with pytest.raises(ValueError, match="backend must be one of"):
        fuse(backend="gpu")
