"""Inputs at which a loss is easy to get wrong. They make one test, so each path is compiled only once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.loss.oracle import check, draw, expected

WITH_LSE, RECOMPUTE = {"return_lse": True}, {"return_lse": True, "recompute": True}

pytestmark = pytest.mark.parametrize(
    ("path", "options"),
    [
        ("xla", {}),
        ("emulated", WITH_LSE),
        ("xla", RECOMPUTE),
        ("reference", {}),
        ("small-xla", WITH_LSE),
        ("small-emulated", {}),
        ("tiny-xla", {}),
        pytest.param("tiny-gpu", {}, marks=pytest.mark.gpu),
        *(pytest.param("small-gpu", options, marks=pytest.mark.gpu) for options in ({}, WITH_LSE)),
        *(pytest.param("gpu", options, marks=pytest.mark.gpu) for options in ({}, WITH_LSE, RECOMPUTE)),
    ],
    indirect=["path"],
    ids=str,
)
CHECKS = []


def checked(*cases):
    """Registers a function of `run`, `options` and each of the cases, if there are any."""

    def register(function):
        CHECKS.extend((function, case) for case in [(case,) for case in cases] or [()])

    return register


def test_extremes(run, options):
    failures = []
    for function, case in CHECKS:
        try:
            function(functools.partial(run, **options), options, *case)
        except AssertionError as error:
            error.add_note(f"in {function.__name__}{case}")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(CHECKS)} checks failed", failures)


def confident(margin):
    """Each label's logit is about `margin` above all others."""
    problem = draw(spread=0.5)
    x, weight = np.float32(problem.x), np.float32(problem.weight)
    x[:, :24], weight[:24] = np.eye(24), 0
    weight[np.arange(24), np.maximum(problem.labels, 0)] = margin
    return problem._replace(x=x.astype(jnp.bfloat16), weight=weight.astype(jnp.bfloat16))


@checked(0, 2, 12, 25, 150, 1e4)
def losses_of_any_size(run, options, spread):
    problem = draw(spread=spread)
    check(run(problem), problem, **options)


@checked(-300, 300)
def logits_far_from_zero(run, options, offset):
    problem = draw()
    problem = problem._replace(bias=problem.bias + offset)
    check(run(problem), problem, **options)


@checked(21, 50)
def a_nearly_certain_label_keeps_its_digits(run, options, margin):
    problem = confident(margin)._replace(h=np.zeros(24, np.float32))
    assert np.median(expected(problem)["losses"][0]) < 1e-6
    check(run(problem), problem, **options)


@checked(1e-15, 1e15)
def cotangents_of_any_size(run, options, scale):
    problem = draw(spread=8)
    problem = problem._replace(g=problem.g * np.float32(scale), h=problem.h * np.float32(scale))
    check(run(problem), problem, **options)


@checked()
def cotangents_that_cancel_leave_the_label_logit(run, options):
    problem = draw()
    problem = problem._replace(h=-problem.g)
    check(run(problem), problem, **options)


@checked()
def a_bias_of_minus_infinity_masks_entries(run, options):
    problem = draw()
    problem.bias[:130] = -np.inf  # some labels are masked too, and so is the one that ignored tokens borrow
    found = run(problem)
    check(found, problem, **options)
    assert np.isposinf(found["losses"]).any() and np.isfinite(found["x"]).all()


@checked()
def every_label_ignored(run, options):
    problem = draw()._replace(labels=np.full(24, -100, np.int32))
    check(run(problem), problem, **options)
    found = run(problem._replace(h=0 * problem.h))
    assert not any(found[name].any() for name in ("losses", "x", "weight", "bias"))


@checked()
def a_label_out_of_range_gives_nan_and_no_gradient(run, options):
    problem = draw()
    labels, ignored = problem.labels.copy(), problem.labels.copy()
    labels[:3], ignored[:3] = (-1, 384, 2**31 - 1), -100
    found, clean = run(problem._replace(labels=labels)), run(problem._replace(labels=ignored))
    clean["losses"] = np.where(np.arange(24) < 3, np.nan, clean["losses"])
    jax.tree.map(np.testing.assert_array_equal, found, clean)


@checked(np.nan, np.inf)
def nan_stays_in_its_token(run, options, poison):
    problem = draw()
    clean = run(problem)
    problem.x[5, :2] = poison, -poison
    found, others = run(problem), np.arange(24) != 5
    assert np.isnan(found["losses"][5]) and np.isnan(np.float32(found["x"][5])).all()
    for name in ("losses", "x"):
        np.testing.assert_array_equal(found[name][others], clean[name][others])


@checked(np.nan, np.inf)
def nan_in_an_ignored_token_reaches_no_gradient(run, options, poison):
    problem = draw()
    problem.h[3] = 0
    clean = run(problem)
    problem.x[3, 0], problem.h[3] = poison, np.nan  # a z-loss passes the NaN on to its cotangent
    found = run(problem)
    assert "lse" not in found or np.isnan(found["lse"][3])
    for name in ("losses", "x", "weight", "bias"):
        np.testing.assert_array_equal(found[name], clean[name])


@checked()
def one_huge_loss_changes_no_bit_of_the_others(run, options):
    problem = draw()
    clean = run(problem)
    problem.x[0] *= 100
    found = run(problem)
    assert found["losses"][0] > 100
    np.testing.assert_array_equal(found["losses"][1:], clean["losses"][1:])
