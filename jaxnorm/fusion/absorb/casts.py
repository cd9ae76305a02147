"""Takes the casts to FP8 out of the GEMMs, so that each array is read once for all of them.

The cast of what a GEMM makes then joins that GEMM's epilogue, and that of a norm's result joins the norm.
On a mesh, this applies only to the GEMMs in which nothing but the tokens is sharded.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, replacement, rewritten, type_of, variables
from jaxnorm.core.op import calls_op, inputs_of
from jaxnorm.core.planning import mesh_of
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.absorb import norms
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import CASTS, TRANSPOSES
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.gemm.casting import cast_factor, splits_only_tokens
from jaxnorm.ops.gemm.op import Gemm, fused_gemm
from jaxnorm.ops.gemm.terms import as_matrices
from jaxnorm.ops.gemm.weight_gradient import WeightGradient
from jaxnorm.ops.norm.casting import CastingNorm
from jaxnorm.sharding import mesh_axes, partitions, replicated, reshaped, reshaped_by_rows
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import Factor, Term


class Form(NamedTuple):
    spec: Fp8
    is_transposed: bool


def absorb(body: Body, planner: GroupPlanner) -> Body:
    if not can_share(planner.target.devices, body.invars):
        return body
    for step in (_taken_out, _shared, _in_epilogues, _in_norms):
        if replacements := list(step(body, planner)):
            body = body.pruned(replacements).inlined(lambda _: False).pruned()
    return body


def can_share(devices: int, atoms: Sequence[Any]) -> bool:
    """Whether the types show how every array is sharded."""
    return devices == 1 or mesh_of(list(map(type_of, atoms))).are_all_axes_explicit


def _taken_out(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    answers: dict[Any, Any] = {}
    for eqn in body.eqns:
        is_gemm = calls_op(eqn, Gemm) and any(b.may_cast for _, b in inputs_of(eqn, eqn.invars).terms)
        if (is_gemm or calls_op(eqn, WeightGradient)) and (planner.target.devices == 1 or _is_by_tokens(eqn)):
            if (key := _key(eqn)) not in answers:
                answers[key] = planner.trace(
                    functools.partial(_with_casts, eqn), eqn.invars, eqn.outvars, eqn
                )
            if not isinstance(answers[key], str):
                yield replacement(answers[key], eqn.invars, eqn.outvars, eqn)


def _is_by_tokens(call: JaxprEqn) -> bool:
    """Whether each device has tokens of its own, and needs all of the weights."""
    op, inputs = call.params["op"], inputs_of(call, list(map(type_of, call.invars)))
    if isinstance(op, WeightGradient):
        tokens = math.prod(inputs[0].shape[: op.token_axes])
        is_whole = {*itertools.chain(*op.result_axes(*inputs))} <= {*mesh_axes(inputs[0])[0]}
        return splits_only_tokens(tokens, *inputs) and is_whole and not op.out_sharding.spec.unreduced
    (a, b), acc = inputs.terms[0], op.epilogue.jaxpr.in_avals[0]
    tokens = math.prod(a.shape) // b.extent("k")
    is_on_mesh = all(not own.sharding.mesh.empty for own in jax.tree.leaves(inputs.terms))
    return is_on_mesh and splits_only_tokens(tokens, acc, *(term.a.values[0] for term in inputs.terms))


def _with_casts(call: JaxprEqn, *arrays: jax.Array) -> list[jax.Array]:
    """The GEMM of FP8 matrices, whose product takes its old shape in the epilogue.

    On a mesh the rows keep their axes, so that a table for each position serves all the examples.
    """
    op, inputs = call.params["op"], inputs_of(call, arrays)
    if isinstance(op, WeightGradient):
        return [op.in_fp8(*inputs)]

    def in_fp8(term: Term) -> Term:
        a, b = term
        if is_sharded := any(mesh_axes(a.values[0])):  # An FSDP weight is gathered as it is without FP8.
            b = jax.tree.map(replicated, b)
        b = as_matrices(b)
        k = b.extent("k")
        rows = a.shape[: -len(a.axes("k"))] if is_sharded else (math.prod(a.shape) // k,)
        a, b = (cast_factor(a, k, GROUPS), cast_factor(b, k, BLOCKS)) if b.may_cast else (Factor(a.values), b)
        return Term(jax.tree.map(lambda array: reshaped_by_rows(array, (*rows, -1)), a), b)

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        like = op.epilogue.jaxpr.in_avals[0]
        return op.epilogue(reshaped(acc, like.shape, partitions(like)), *inputs.captured)

    return fused_gemm(list(map(in_fp8, inputs.terms)), epilogue, op.backend, op.term_dtype)


def _shared(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    """One cast for all those of a matrix, and none if the forward pass has kept its result."""
    wanted: dict[Any, list[JaxprEqn]] = defaultdict(list)
    for cast in (eqn for eqn in body.eqns if calls_op(eqn, Cast)):
        source, matrix = _source(cast.invars[0], body), type_of(cast.invars[0]).shape
        maker = body.maker_of(source)
        kept = maker.params["op"] if maker and calls_op(maker, fp8.Restore) else None
        if kept and (kept.matrix, [Form(kept.spec, kept.is_transposed)]) == (matrix, _forms(cast)):
            yield rewritten(lambda *pair: pair, maker.invars, cast.outvars, cast)
        else:
            wanted[_parameter(source, body), matrix, cast.params["op"].dtype].append(cast)
    for (source, matrix, dtype), casts in wanted.items():
        forms = tuple(form for cast in casts for form in _forms(cast))
        results = [var for cast in casts for var in cast.outvars]
        yield rewritten(functools.partial(_in_forms, forms, matrix, dtype), [source], results, casts[0])


def _in_forms(forms: Sequence[Form], matrix: tuple[int, int], dtype: str, x: jax.Array) -> list[jax.Array]:
    found: dict[Form, Any] = {}
    specs = (dict.fromkeys(spec for spec, own in forms if own == side) for side in (False, True))
    for plain, transposed in itertools.zip_longest(*specs):
        casts = Cast(plain, transposed, dtype, "auto").bare(reshaped_by_rows(x, matrix))
        found |= {Form(plain, False): casts.plain, Form(transposed, True): casts.transposed}
    return [array for form in forms for array in found[form]]


def _in_epilogues(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    """A 16-bit result that only its cast reads is no longer stored."""
    casts: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
    for cast in (eqn for eqn in body.eqns if calls_op(eqn, Cast)):
        if (maker := body.maker_of(_source(cast.invars[0], body))) and calls_op(maker, Gemm):
            casts[maker].append(cast)
    joined = {cast for own in casts.values() for cast in own}
    read = set(body.results)
    for eqn in reversed(body.eqns):
        if eqn not in joined and not (storage.is_view(eqn) and read.isdisjoint(eqn.outvars)):
            read.update(variables(eqn.invars))
    answers: dict[Any, Any] = {}
    for gemm, own in casts.items():
        stored = tuple(i for i, var in enumerate(gemm.outvars) if var in read)
        sources = [gemm.outvars.index(_source(cast.invars[0], body)) for cast in own]
        steps = tuple(
            (i, type_of(c.invars[0]).shape, c.params["op"]) for i, c in zip(sources, own, strict=True)
        )
        results = [*(gemm.outvars[i] for i in stored), *(var for cast in own for var in cast.outvars)]
        if (key := (_key(gemm), stored, steps)) not in answers:
            function = functools.partial(_with_cast_results, gemm, stored, steps)
            answers[key] = planner.trace(function, gemm.invars, results, gemm)
        if not isinstance(answers[key], str):
            yield replacement(answers[key], gemm.invars, results, gemm)


def _with_cast_results(
    gemm: JaxprEqn, stored: Sequence[int], steps: Sequence[tuple[int, Any, Cast]], *arrays: jax.Array
) -> list[jax.Array]:
    """`stored` and `steps` name the old epilogue's results by their positions."""
    op, inputs = gemm.params["op"], inputs_of(gemm, arrays)

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        results = op.epilogue(acc, *inputs.captured)
        casts = [cast.bare(reshaped_by_rows(results[i], matrix)) for i, matrix, cast in steps]
        return [*(results[i] for i in stored), *jax.tree.leaves(casts)]

    return fused_gemm(inputs.terms, epilogue, op.backend, op.term_dtype, inputs.groups)


def _in_norms(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    """A norm's result that only its cast reads is no longer stored."""
    answers: dict[Any, Any] = {}
    for cast in (eqn for eqn in body.eqns if calls_op(eqn, Cast)):
        y = cast.invars[0]
        while (view := body.private_maker_of(y)) and _moves_nothing(view):
            y = view.invars[0]
        norm = body.private_maker_of(y)
        if norm and norms.is_forward_norm(norm) and norms.is_plain(norm) and y is norm.outvars[0]:
            op = CastingNorm(norm.params["op"], cast.params["op"], norm.params["op"].backend)
            results = [*norm.outvars[1:], *cast.outvars]
            if (key := (_key(norm), _key(cast))) not in answers:
                function = functools.partial(_in_place_of, norm, op)
                answers[key] = planner.trace(function, norm.invars, results, norm)
            if not isinstance(answers[key], str):
                yield replacement(answers[key], norm.invars, results, norm)


def _in_place_of(call: JaxprEqn, op: CastingNorm, *arrays: jax.Array) -> list[jax.Array]:
    return jax.tree.leaves(op.bare(inputs_of(call, arrays)))


def _key(call: JaxprEqn) -> tuple[Any, ...]:
    """Equal for calls that compute the same, as those of two layers do."""
    return call.params["op"], call.params["binding"].tree, *(atom.aval for atom in call.invars)


def _forms(cast: JaxprEqn) -> list[Form]:
    op = cast.params["op"]
    return [Form(spec, side) for spec, side in ((op.plain, False), (op.transposed, True)) if spec]


def _source(atom: Any, body: Body) -> Any:
    """The earliest variable that holds the same numbers in the same order."""
    while (eqn := body.maker_of(atom)) and _moves_nothing(eqn):
        atom = eqn.invars[0]
    return atom


def _moves_nothing(eqn: JaxprEqn) -> bool:
    if not storage.is_view(eqn) or eqn in TRANSPOSES:
        return False
    axes = (mesh_axes(atom.aval) for atom in (eqn.invars[0], eqn.outvars[0]))
    return all(before == after for before, after in itertools.zip_longest(*axes, fillvalue=()))


def _parameter(var: Var, body: Body) -> Any:
    """The float32 input that `var` is rounded from, or else `var`. The cast rounds it on the way."""
    eqn = body.maker_of(var)
    if eqn and eqn in CASTS and type_of(wide := _source(eqn.invars[0], body)).dtype == "float32":
        return var if body.maker_of(wide) else wide
    return var
