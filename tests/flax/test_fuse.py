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


@pytest.mark.filterwarnings("ignore:This function is deprecated")
@pytest.mark.parametrize("fuse", [fuse, jaxnorm.fuse], ids=["for NNX", "plain"])
def test_state_in_refs_changes_in_place(fuse):
    def train(wrap):
        model = nnx.vars_as(nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), Counter()), ref=True)
        step = nnx.jit(wrap(lambda model: model.layers[1](model.layers[0](X).sum())))
        return [step(model), step(model), model.layers[1].count[...]]

    first, second, count = results = train(fuse)
    assert_close(results, train(lambda fn: fn))
    assert second == count != 2 * first


def apply(x, model):
    return model(x)


TRANSFORMS = {
    "jit": nnx.jit(apply),
    "remat": nnx.remat(apply),
    "remat in jit": nnx.jit(nnx.remat(apply)),
    "cond": lambda x, model: nnx.cond(x[0, 0] < 9, apply, lambda x, model: x, x, model),
    "loop": lambda x, model: nnx.fori_loop(0, 2, lambda _, pair: (apply(*pair), pair[1]), (x, model))[0],
    "scan": nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry),
    "scan along axis 1": nnx.scan(apply, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_plain_fuse_takes_a_model_that_is_passed_to_a_transform(name):
    def loss(model, frozen, x):
        return jnp.sin(TRANSFORMS[name](x, model) * TRANSFORMS[name](x, frozen)).sum()

    model = nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), nnx.RMSNorm(16, rngs=nnx.Rngs(0)))
    if name.startswith("scan"):
        model = jax.tree.map(lambda array: jnp.stack([array, -array], int(name != "scan")), model)
    frozen = jax.tree.map(np.asarray, model)

    def step(loss):
        return lambda model, x: jax.grad(loss)(model, frozen, x)

    assert_close(*(jax.jit(step(wrap(loss)))(model, X) for wrap in (jaxnorm.fuse, jax.jit)))
    assert "rms_norm_backward" in str(jaxnorm.explain(step(jaxnorm.fuse(loss)), model, X))


@pytest.mark.parametrize(
    "change",
    [
        lambda counter: counter(1.0),
        lambda counter: nnx.jit(Counter.__call__)(counter, 1.0),
        lambda counter: nnx.remat(Counter.__call__)(counter, 1.0),
        lambda counter: setattr(counter, "name", "new"),
        lambda counter: counter.count.set_value(np.ones((), np.float32)),
    ],
    ids=["directly", "in jit", "in remat", "structure", "to a constant"],
)
def test_plain_fuse_refuses_to_lose_a_change_of_state(change):
    counter = Counter()
    with pytest.raises(ValueError, match=r"Use jaxnorm\.flax\.nnx\.fuse"):
        jaxnorm.fuse(change)(counter)
    assert counter.count[...] == 0
    with pytest.raises(Exception, match=r"Use jaxnorm\.flax\.nnx\.fuse"):
        jaxnorm.fuse(lambda: change(counter))()


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="fuse takes a function"):
        fuse(X)
    with pytest.raises(ValueError, match="backend must be one of"):
        fuse(backend="gpu")
