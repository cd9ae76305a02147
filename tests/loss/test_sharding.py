"""Every kind of mesh, on 8 CPU devices: the values, and what crosses between the devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxnorm import linear_cross_entropy
from tests.loss.harness import BACKENDS, both_passes
from tests.loss.oracle import Problem, check, draw
from tests.support.meshes import Run, make_mesh, placed

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 12, 64, 4 * 264
TOKENS = BATCH * LENGTH
# The specs of the tokens and of the weight. Mesh axis "a" has 2 devices, and "b" has 4.
LAYOUTS = {
    "tokens": (P("a", "b"), P(None, None)),
    "fsdp": (P("b", None), P("b", None)),
    "vocabulary": (P(None, None), P(None, "b")),
    "everything": (P("a", None), P("a", "b")),
}


def problem_with_a_huge_loss():
    problem = draw((BATCH, LENGTH), WIDTH, VOCABULARY)
    problem.x[0, 0] *= 64  # only this token's devices run the GEMM again
    return problem


def specs(tokens, weight):
    return Problem(tokens, weight, P(weight[1]), tokens, tokens, tokens, tokens, P())


def on_mesh(mesh, problem, specs):
    pairs = zip(problem, specs, strict=True)
    return Problem._make(None if array is None else placed(mesh, [array], [spec])[0] for array, spec in pairs)


def assert_traffic(run, layout):
    """Nothing crosses but the sums that the layout itself calls for, and a few numbers a token."""
    tokens, columns = {"tokens": (8, 1), "fsdp": (4, 1), "vocabulary": (1, 4), "everything": (2, 4)}[layout]
    weight = WIDTH * VOCABULARY // columns
    sums = (weight + VOCABULARY // columns) * (tokens > 1)
    sums += TOKENS // tokens * (WIDTH + 12) * (columns > 1)
    traffic = dict(run.traffic)
    assert 0 < traffic.pop("all-reduce", 0) + traffic.pop("reduce-scatter", 0) <= sums
    assert traffic.pop("all-gather", 0) <= weight * (layout in ("fsdp", "everything"))
    assert not traffic


@pytest.mark.parametrize(
    ("path", "kind", "layout", "options"),
    [
        ("xla", "auto", "tokens", {}),
        ("xla", "auto", "vocabulary", {"recompute": True}),
        ("xla", "explicit", "everything", {"label_smoothing": 0.1, "softcap": 50.0}),
        ("emulated", "mixed", "everything", {"return_lse": True}),
        ("reference", "explicit", "vocabulary", {}),
        ("small-xla", "auto", "fsdp", {}),
        ("tiny-xla", "auto", "everything", {}),
        ("tiny-xla", "explicit", "everything", {}),
        ("small-emulated", "mixed", "everything", {"label_smoothing": 0.1, "softcap": 50.0}),
    ],
    indirect=["path"],
    ids=str,
)
def test_meshes(path, kind, layout, options):
    problem, mesh = problem_with_a_huge_loss(), make_mesh(kind)
    arrays = on_mesh(mesh, problem, specs(*LAYOUTS[layout]))
    with jax.set_mesh(mesh):
        run = Run(functools.partial(both_passes, backend=BACKENDS[path], **options), arrays)
    check(jax.device_get(run.results), problem, **options)
    assert_traffic(run, layout)
    assert run.results["x"].sharding.is_equivalent_to(arrays.x.sharding, 3)


@pytest.mark.parametrize(
    ("path", "layout", "options"),
    [
        ("xla", "everything", {"label_smoothing": 0.1, "return_lse": True}),
        ("xla", "vocabulary", {}),
        ("small-xla", "vocabulary", {}),
        ("tiny-xla", "everything", {}),
        ("reference", "vocabulary", {}),
    ],
    indirect=["path"],
    ids=str,
)
def test_shard_map(path, layout, options):
    problem, mesh = problem_with_a_huge_loss(), make_mesh("auto")
    tokens, (_, columns) = LAYOUTS[layout]
    axis_name = [columns] if options else columns
    if not options.get("label_smoothing"):
        problem.bias[-264:] = -np.inf  # all the columns of one device
        problem.labels[problem.labels >= VOCABULARY - 264] = 5
    in_specs = specs(tokens, P(None, columns))

    def loss(x, weight, labels, bias, **options):
        def local(x, weight, bias, labels):
            return linear_cross_entropy(x, weight, labels, bias=bias, axis_name=axis_name, **options)

        return jax.shard_map(local, mesh=mesh, in_specs=in_specs[:4], out_specs=tokens)(
            x, weight, bias, labels
        )

    function = functools.partial(both_passes, loss=loss, backend=BACKENDS[path], **options)
    x = problem.x.copy()
    if not options.get("return_lse"):
        x[problem.labels == -100] = np.nan  # it must reach no gradient
    run = Run(function, on_mesh(mesh, problem._replace(x=x), in_specs))
    check(jax.device_get(run.results), problem, **options)
    assert_traffic(run, layout)


@pytest.mark.parametrize(("kind", "layout"), [("auto", "fsdp"), ("mixed", "everything")])
@pytest.mark.parametrize("path", ["xla", "small-xla"], indirect=True)
def test_a_mesh_whose_shardings_are_hidden(hidden_shardings, path, kind, layout):
    """XLA then partitions the same arithmetic by itself."""
    problem, mesh = problem_with_a_huge_loss(), make_mesh(kind)
    with jax.set_mesh(mesh):
        run = Run(functools.partial(both_passes), on_mesh(mesh, problem, specs(*LAYOUTS[layout])))
    check(jax.device_get(run.results), problem)
    # The weight may be gathered for the logits, for their redo and for dx, and its gradient is summed.
    # The labels' columns cross too, but the stored matrix must not.
    weight = WIDTH * VOCABULARY // (4 if layout == "everything" else 1)
    assert sum(run.traffic.values()) <= 4 * weight + VOCABULARY + 2 * TOKENS * WIDTH


@pytest.mark.parametrize("path", ["xla", "emulated"], indirect=True)
def test_a_reduced_weight_gets_an_unreduced_gradient(path):
    def step(arrays):
        weight = jax.reshard(arrays.weight, P(reduced={"a"}))
        results = both_passes(arrays._replace(weight=weight), backend=BACKENDS[path])
        assert jax.typeof(results["weight"]).sharding.spec.unreduced == {"a"}
        return jax.reshard(results, P())

    problem, mesh = draw((BATCH, LENGTH), WIDTH, VOCABULARY), make_mesh("explicit")
    with jax.set_mesh(mesh):
        results = jax.jit(step)(on_mesh(mesh, problem, specs(P("a", None), P(None, None))))
    check(jax.device_get(results), problem)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_numpy_arrays_join_an_explicit_mesh_with_no_set_mesh_and_no_jit(backend):
    problem = draw((BATCH, 2), WIDTH, 32)
    x, weight = placed(make_mesh("explicit"), problem[:2], (P("a"), P(None, "b")))
    found = both_passes(problem._replace(x=x, weight=weight), backend=backend, return_lse=True)
    check(jax.device_get(found), problem, return_lse=True)
