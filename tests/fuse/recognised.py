"""Applies `recognise` alone to a function, on any platform, and compares the result with the original."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

import jaxnorm
from jaxnorm.core.body import Body
from jaxnorm.fusion.trace.recognise import recognise
from jaxnorm.jax_internals import name_of


def _evaluate(jaxpr, consts, arguments, matches=()):
    """Runs a jaxpr with its `jit`s inlined, and `matches` in place of their equations."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))
    starts = {match.position: match for match in matches}
    skipped = {eqn for match in matches for eqn in match.replaces}

    def read(atoms):
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        if match := starts.get(index):
            for var, value in zip(match.outvars, match.compute(*read(match.invars)), strict=True):
                assert jax.typeof(value).update(weak_type=False) == var.aval
                values[var] = value
        elif eqn not in skipped:
            if eqn.primitive.name == "jit":
                results = _evaluate(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, read(eqn.invars))
            else:
                with eqn.ctx.manager:
                    results = eqn.primitive.bind(
                        *read(eqn.invars), **eqn.primitive.get_bind_params(eqn.params)
                    )
                results = results if eqn.primitive.multiple_results else [results]
            values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


class Recognised:
    """`function`, traced for these arguments. Calling it runs the matches in place of what they replace."""

    def __init__(self, function, *arguments):
        nested, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jax.tree.leaves(arguments)
        flat = jax.make_jaxpr(lambda *a: _evaluate(nested.jaxpr, nested.consts, a))(*leaves)
        jaxpr, _ = partial_eval.dce_jaxpr(flat.jaxpr, [True] * len(flat.out_avals), instantiate=True)
        self.jaxpr, self.consts, self.tree = jaxpr, flat.consts, jax.tree.structure(shapes)
        self.matches, self.misses = recognise(Body.of(core.ClosedJaxpr(jaxpr, flat.consts)))
        self.names = [match.name for match in self.matches]
        replaced = {eqn for match in self.matches for eqn in match.replaces}
        self.left = [name_of(eqn) for eqn in jaxpr.eqns if eqn not in replaced]

    def __call__(self, *arguments):
        return self.tree.unflatten(
            _evaluate(self.jaxpr, self.consts, jax.tree.leaves(arguments), self.matches)
        )


def values_and_gradients(function, *arguments):
    """The results, then the gradient of a fixed random mixture of them for each floating-point argument."""
    leaves, tree = jax.tree.flatten(arguments)
    floats = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def of_floats(*changed):
        merged = dict(enumerate(leaves)) | dict(zip(floats, changed, strict=True))
        return jax.tree.leaves(function(*tree.unflatten(merged.values())))

    results, pullback = jax.vjp(of_floats, *(leaves[i] for i in floats))
    rng = np.random.default_rng(0)  # Multiples of 1/8 are the same cotangents in every dtype.

    def cotangent(result):
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return np.zeros(result.shape, jax.dtypes.float0)
        return jnp.zeros_like(result) + (rng.integers(-8, 9, result.shape) / 8).astype(result.dtype)

    return [*results, *pullback(list(map(cotangent, results)))]


def assert_same(actual, expected, *arguments, tolerance=2e-5):
    """Values and gradients agree in type, in their NaNs, and to `tolerance` of their largest entry."""
    both = jax.jit(lambda *arrays: [values_and_gradients(f, *arrays) for f in (actual, expected)])
    with jaxnorm.use_backend("reference"):  # What is tested is the call, so the quickest back end will do.
        results = both(*arguments)
    for got, wanted in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def count_matched_and_same(functions, *arguments):
    """Checks each function in which something is recognised, and returns how many those are."""
    count = 0
    for function in functions:
        if (recognised := Recognised(function, *arguments)).matches:
            assert_same(recognised, function, *arguments)
            count += 1
    return count
