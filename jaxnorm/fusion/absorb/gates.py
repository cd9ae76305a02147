"""Finds the gradient of a gate without computing again the product that it scales.

A diffusion transformer's block ends in `gate * (x @ w + bias)`, with one gate for each example. LayerScale
has one for all. Under a checkpoint, the backward pass repeats that whole GEMM only for the gate's gradient,
which is the sum of `dy * (x @ w + bias)` over the tokens.

Let `g = x.T @ dy` for each example. Together these cost as much as the weight's gradient, and they give both
gradients. The weight's is the sum of `g * gate` over the examples. The gate's is the sum of `g * w` over K,
plus that of `dy * bias` over the tokens. `g` stays in float32, so nothing is rounded more often than before.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.backends import choice
from jaxnorm.compiler import decisions
from jaxnorm.core.body import Body, replacement, rewritten, size, traced, type_of, variables
from jaxnorm.fusion import storage
from jaxnorm.fusion.absorb.columns import MOST_PARTS, Columns, is_replicated
from jaxnorm.fusion.absorb.factors import Factors, fits_kernel, is_plain_gemm
from jaxnorm.fusion.absorb.joins import pieces_of
from jaxnorm.fusion.fp8 import is_permitted
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import CASTS, SUMS
from jaxnorm.sharding import partitions, replicated, with_partitions
from jaxnorm.spec.work import GateWork


class Gated(NamedTuple):
    product: JaxprEqn  # x @ w
    biases: list[Any]
    dy: Var
    gate: Var
    dgate: JaxprEqn  # the sum over the tokens
    dweight: JaxprEqn  # the product of x and `dy * gate`
    is_transposed: bool  # whether x is its right operand


def absorb(body: Body, planner: GroupPlanner) -> Body:
    """Only the CUDA back end has a rule for when this pays."""
    backend = planner.backend
    if (choice.automatic_backend(planner.target.platform) if backend == "auto" else backend) != "cuda":
        return body
    spellings = functools.cache(lambda: decisions.first_spellings(decisions.steps_of(body.eqns)))
    found = filter(None, (_gated(eqn, body, spellings) for eqn in body.eqns if _is_layer(eqn)))
    replacements = [eqn for gated in found for eqn in _without_product(gated, body, planner)]
    return body.pruned(replacements) if replacements else body


def _is_layer(eqn: JaxprEqn) -> bool:
    """A 16-bit GEMM that sums over the last axes of its left operand, and has one axis of columns."""
    if not _is_16_bit_gemm(eqn):
        return False
    factors = Factors.of(eqn, ())
    return len(factors.cols) == 1 and factors.rows == tuple(range(len(factors.rows)))


def _is_16_bit_gemm(eqn: JaxprEqn) -> bool:
    return is_plain_gemm(eqn) and fits_kernel(eqn) and not is_permitted(eqn)


def _gated(product: JaxprEqn, body: Body, spellings: Callable[[], dict[Any, Any]]) -> Gated | None:
    """The gradients around a product, if nothing but a gate's gradient needs it."""
    value, biases = product.outvars[0], list[Any]()
    while (step := _only_reader(value, body)) and (step in SUMS or _keeps_values(step)):
        biases += (atom for atom in step.invars if atom is not value)
        value = step.outvars[0]
    dgate = step and step.primitive is lax.mul_p and _only_reader(step.outvars[0], body)
    if not dgate or dgate.primitive is not lax.reduce_sum_p:
        return None
    dy, x = _source(step.invars[step.invars[0] is value], body), product.invars[0]
    shape, tokens = type_of(product.outvars[0]).shape, tuple(dgate.params["axes"])
    are_last_rows = bool(tokens) and tokens == tuple(range(tokens[0], len(shape) - 1))
    has_shape = all(type_of(atom).shape == shape for atom in (dy, value))
    if not (are_last_rows and has_shape and type_of(dy).dtype == type_of(x).dtype):
        return None

    def is_shared(atom: Any) -> bool:
        return size(atom) == 1 or size(atom, tokens) == 1

    # The backward pass may reshape or concatenate its way to x once more, under another name.
    firsts, rows = spellings(), tuple(range(len(shape) - 1))
    for dweight, side in itertools.product(filter(_is_16_bit_gemm, body.eqns), (0, 1)):
        own, contracted = dweight.invars[side], dweight.params["dimension_numbers"][0]
        if firsts.get(own, own) is firsts.get(x, x) and contracted == (rows, rows):
            gate = _gate_of(dweight.invars[1 - side], dy, body)
            if gate and all(map(is_shared, (gate, *biases))):
                return Gated(product, biases, dy, gate, dgate, dweight, is_transposed=side == 1)
    return None


def _gate_of(cotangent: Any, dy: Var, body: Body) -> Any:
    """The array by which `dy` is multiplied to give the product's cotangent, or None."""
    eqn = body.maker_of(_source(cotangent, body))
    if eqn and eqn in CASTS:  # A float32 gate makes a float32 cotangent, which is rounded for the GEMMs.
        eqn = body.maker_of(eqn.invars[0])
    for scaled, gate in (eqn.invars, eqn.invars[::-1]) if eqn and eqn.primitive is lax.mul_p else ():
        if _source(scaled, body) is dy and isinstance(gate, Var) and type_of(gate).ndim == type_of(dy).ndim:
            return gate
    return None


def _only_reader(var: Var, body: Body) -> Any:
    return body.readers_of(var)[0] if body.private_maker_of(var) else None


def _keeps_values(eqn: JaxprEqn) -> bool:
    """Whether an equation leaves each 16-bit or float32 element as it is, and where it is."""
    if eqn in CASTS:
        is_narrow = type_of(eqn.invars[0]).dtype in (jnp.bfloat16, jnp.float16)
        return is_narrow and eqn.params["new_dtype"] == jnp.float32
    return eqn.primitive is lax.reduce_precision_p and storage.is_view(eqn)


def _source(atom: Any, body: Body) -> Any:
    while (eqn := body.maker_of(atom)) and _keeps_values(eqn):
        atom = eqn.invars[0]
    return atom


def _without_product(gated: Gated, body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    """Replaces both gradients. If `x` is a concatenation, each piece gets a `g` of its own."""
    product, biases, dy, gate, dgate, dweight, _ = gated
    x, weight = variables(product.invars)
    # Devices that share the tokens would have to sum `g`, which is larger than the weight's gradient.
    if not all(is_replicated(atom, planner) for atom in (x, weight, dy, gate, *biases, *dweight.outvars)):
        return
    if any(type_of(var).sharding.spec.unreduced for var in (*dweight.outvars, *dgate.outvars)):
        return
    tokens, width = dgate.params["axes"], type_of(dy).shape[-1]
    pieces = pieces_of(x, Columns(type_of(dy).shape[:-1]), body)
    pieces = pieces if len(pieces) <= MOST_PARTS else [x]
    smallest = min(map(size, pieces)) // size(dy, tokens) * width
    if planner.why_slower(GateWork(size(dy, tokens), width, smallest)):
        return
    closed = traced(lambda *arrays: _for_each_example(tokens, *_unsharded(arrays)), [dy, *pieces], dweight)
    parts = [Var(aval) for aval in closed.out_avals]
    yield replacement(closed, [dy, *pieces], parts, dweight)
    yield _in_place_of(dweight, functools.partial(_weight_gradient, gated), [gate, *parts])
    yield _in_place_of(dgate, functools.partial(_gate_gradient, gated), [weight, dy, *biases, *parts])


def _unsharded(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Their types may name mesh axes of size 1, which move nothing but which JAX refuses to sum over."""
    return list(map(replicated, arrays))


def _in_place_of(eqn: JaxprEqn, function: Callable[..., jax.Array], operands: Sequence[Any]) -> JaxprEqn:
    like = type_of(eqn.outvars[0])

    def with_its_type(*arrays: jax.Array) -> list[jax.Array]:
        result = function(*_unsharded(arrays)).reshape(like.shape).astype(like.dtype)
        return [with_partitions(result, partitions(like), like.sharding.mesh)]

    return rewritten(with_its_type, operands, eqn.outvars, eqn)


def _for_each_example(tokens: Sequence[int], dy: jax.Array, *pieces: jax.Array) -> list[jax.Array]:
    """Each piece's `g`, of shape (*examples, K, N)."""
    axes = (tokens, tokens), (range(tokens[0]), range(tokens[0]))
    matrices = (piece.reshape(*dy.shape[:-1], -1) for piece in pieces)
    return [lax.dot_general(x, dy, axes, lax.Precision.DEFAULT, jnp.float32) for x in matrices]


def _weight_gradient(gated: Gated, gate: jax.Array, *parts: jax.Array) -> jax.Array:
    result, examples = type_of(gated.dweight.outvars[0]), parts[0].ndim - 2
    gate = gate.reshape(*gate.shape[:examples], 1, -1).astype(jnp.float32)
    matrix = jnp.concatenate([(g * gate).sum(range(examples)).astype(result.dtype) for g in parts])
    return matrix.T if gated.is_transposed else matrix


def _gate_gradient(gated: Gated, weight: jax.Array, dy: jax.Array, *rest: jax.Array) -> jax.Array:
    biases, parts = rest[: len(gated.biases)], rest[len(gated.biases) :]
    factors, tokens = Factors.of(gated.product, ()), gated.dgate.params["axes"]
    matrix = weight.transpose(*factors.b_contracted, *factors.cols).reshape(-1, dy.shape[-1])
    terms = [(dy.astype(jnp.float32) * bias.astype(jnp.float32)).sum(tokens) for bias in biases]
    for g, own in zip(parts, lax.split(matrix, [g.shape[-2] for g in parts]), strict=True):
        terms.append((g * lax.broadcast(own.astype(jnp.float32), g.shape[:-2])).sum(-2))
    return functools.reduce(jnp.add, terms)
