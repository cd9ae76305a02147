"""The loss under JAX's transforms, against the same transform of Optax's loss on float32 logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxnorm
from jaxnorm import linear_cross_entropy
from tests.loss.harness import QUICK
from tests.loss.oracle import draw
from tests.support.meshes import assert_close

optax = pytest.importorskip("optax")

X, WEIGHT, BIAS, LABELS, *_ = draw((2, 3), width=8, vocabulary=16, dtype=np.float32)
LABELS = np.abs(LABELS) % 16
WEIGHTS = np.stack([WEIGHT, WEIGHT[::-1]])


def plain(x, weight, labels, bias=0, label_smoothing=0.0):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 16), label_smoothing)
    return optax.softmax_cross_entropy(x @ weight + bias, targets)


def total(loss, **options):
    return lambda x, weight, labels=LABELS: jnp.sin(loss(x, weight, labels, **options)).sum()


def scanned(loss):
    body = jax.checkpoint(lambda weight, batch: (weight, total(loss)(batch[0], weight, batch[1])))
    return jax.grad(lambda weight: jax.lax.scan(body, weight, (X, LABELS))[1].sum())(WEIGHT)


def transposed_pullback(loss):
    losses, pullback = jax.vjp(lambda x: loss(x, WEIGHT, LABELS), X)
    return jax.linear_transpose(pullback, losses)((X,))


TRANSFORMS = {
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(total(f), (0, None, 0))(X, w, LABELS).sum())(
        WEIGHT
    ),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f), (0, 1)), (0, None, 0))(X, WEIGHT, LABELS),
    "mapped weights": lambda f: jax.grad(lambda w: jax.vmap(total(f, bias=BIAS), (None, 0))(X, w).sum())(
        WEIGHTS
    ),
    "scan of checkpoint": scanned,
    "hessian": lambda f: jax.hessian(total(f, label_smoothing=0.1))(X, WEIGHT),
    "grad of grad": lambda f: jax.grad(lambda w: jnp.square(jax.grad(total(f))(X, w)).sum())(WEIGHT),
    "transposed pullback": transposed_pullback,
}


def assert_same(transform, loss):
    with jax.default_matmul_precision("highest"):
        assert_close(*jax.jit(lambda: (transform(loss), transform(plain)), compiler_options=QUICK)())


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_same(TRANSFORMS[name], linear_cross_entropy)


def test_the_reference_has_forward_mode():
    loss = functools.partial(linear_cross_entropy, backend="reference", recompute=True)
    assert_same(lambda f: jax.jvp(total(f), (X, WEIGHT), (X, WEIGHT)), loss)


@pytest.mark.parametrize("options", [{}, {"backend": "reference", "recompute": True}], ids=str)
def test_export_with_symbolic_tokens(options):
    types = jax.export.symbolic_args_specs((X, WEIGHT, LABELS), ("b, t, _", None, "b, t"))
    loss = functools.partial(linear_cross_entropy, **options)
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(jax.jit(jax.grad(total(loss))))(*types)
        assert_close(exported.call(X[:1], WEIGHT, LABELS[:1]), jax.jit(jax.grad(total(plain)))(X, WEIGHT)[:1])


def test_a_precision_set_inside_jit_reaches_every_gemm():
    def step(x, weight):
        with jax.default_matmul_precision("highest"):
            return jax.grad(total(linear_cross_entropy), (0, 1))(x, weight)

    dots = [line for line in jax.jit(step).lower(X, WEIGHT).as_text().splitlines() if "dot_general" in line]
    assert len(dots) >= 3 and all("HIGHEST" in line for line in dots)


def large(tokens=4096, width=256, vocabulary=50257):
    shapes = ((tokens, width), jnp.bfloat16), ((width, vocabulary), jnp.bfloat16), ((tokens,), jnp.int32)
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def test_explain_lists_both_passes(hopper):
    calls = jaxnorm.explain(jax.grad(total(linear_cross_entropy)), *large(), platform="cuda")
    assert [(call.operation, call.backend) for call in calls] == [
        ("linear_cross_entropy", "cuda"),
        ("linear_cross_entropy_backward", "cuda"),
    ]
    (call,) = jaxnorm.explain(linear_cross_entropy, *large(width=100), platform="cuda")
    assert call.backend == "reference" and "multiples of 8" in call.reason


@pytest.mark.parametrize(
    ("argnums", "recompute", "stores", "dots"),
    [((), False, False, 0), ((0,), False, True, 1), ((0, 1), True, False, 4)],
)
@pytest.mark.parametrize("path", ["emulated", "small-emulated"], indirect=True)
def test_only_what_is_asked_for_is_computed(emulated, path, argnums, recompute, stores, dots):
    loss = total(linear_cross_entropy, backend="cuda", recompute=recompute)
    text = jax.jit(jax.grad(loss, argnums) if argnums else loss).lower(*large(64, 32, 2048)).as_text()
    assert any((1, 64, 1, 2048) in call.result_shapes for call in emulated) == stores
    # The emulated kernels' own products have a batch axis. Chunks are spelled twice: the first, and the loop.
    assert sum("dot_general" in line and "batching" not in line for line in text.splitlines()) == dots


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_recompute_saves_memory_with_no_kernel(backend):
    step = jax.grad(total(linear_cross_entropy, recompute=True, backend=backend), (0, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(step).lower(*large(width=32)).compile(QUICK)
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 50257 * 2


@pytest.mark.parametrize("is_fused", [False, True], ids=["direct", "fused"])
def test_checkify_reports_a_nan_only_for_a_label_out_of_range(emulated, is_fused):
    def indexed(x, weight, labels):
        return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(x @ weight), labels)

    loss = jaxnorm.fuse(indexed, backend="cuda") if is_fused else linear_cross_entropy
    step, arrays = (
        jax.value_and_grad(total(loss), (0, 1)),
        (X.astype(jnp.bfloat16), WEIGHT.astype(jnp.bfloat16)),
    )
    assert "cuda" in {call.backend for call in jaxnorm.explain(step, *arrays)} or not is_fused
    checked = jax.jit(checkify.checkify(step, checkify.float_checks), compiler_options=QUICK)
    assert checked(*arrays, LABELS)[0].get() is None
    assert "nan" in checked(*arrays, LABELS + 16)[0].get()
