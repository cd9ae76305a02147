"""On one device, takes the casts to FP8 out of the GEMMs, so that each array is read once for all of them.

The cast of what a GEMM makes then joins that GEMM's epilogue, and that of a norm's result joins the norm.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core.body import Body, replacement, rewritten, type_of, variables
from jaxnorm.core.op import calls_op, inputs_of
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.absorb import norms
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.jax_internals import CASTS, TRANSPOSES
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.gemm.casting import cast_factor
from jaxnorm.ops.gemm.op import Gemm, fused_gemm
from jaxnorm.ops.gemm.terms import as_matrices
from jaxnorm.ops.gemm.weight_gradient import WeightGradient
from jaxnorm.ops.norm.casting import CastingNorm
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.gemm import Factor, Term


class Form(NamedTuple):
    spec: Fp8
    is_transposed: bool


def absorb(body: Body, planner: GroupPlanner) -> Body:
    if planner.target.devices > 1:
        return body
    for step in (_taken_out, _shared, _in_epilogues, _in_norms):
        if replacements := list(step(body, planner)):
            body = body.pruned(replacements).inlined(lambda _: False).pruned()
    return body


def _taken_out(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    answers: dict[Any, Any] = {}
    for eqn in body.eqns:
        is_gemm = calls_op(eqn, Gemm) and any(b.may_cast for _, b in inputs_of(eqn, eqn.invars).terms)
        if is_gemm or calls_op(eqn, WeightGradient):
            if (key := _key(eqn)) not in answers:
                answers[key] = planner.trace(
                    functools.partial(_with_casts, eqn), eqn.invars, eqn.outvars, eqn
                )
            if not isinstance(answers[key], str):
                yield replacement(answers[key], eqn.invars, eqn.outvars, eqn)


def _with_casts(call: JaxprEqn, *arrays: jax.Array) -> list[jax.Array]:
    """The GEMM of FP8 matrices, whose product takes its old shape in the epilogue."""
    op, inputs = call.params["op"], inputs_of(call, arrays)
    if isinstance(op, WeightGradient):
        return [op.in_fp8(*inputs)]

    def in_fp8(term: Term) -> Term:
        b = as_matrices(term.b)
        k = b.extent("k")
        if b.may_cast:
            return Term(cast_factor(term.a, k, GROUPS), cast_factor(b, k, BLOCKS))
        return Term(Factor((term.a.values[0].reshape(-1, k),)), b)

    def epilogue(acc: jax.Array) -> list[jax.Array]:
        return op.epilogue(acc.reshape(op.epilogue.inputs[0].shape), *inputs.captured)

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
        casts = Cast(plain, transposed, dtype, "auto").bare(x.reshape(matrix))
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
        casts = [cast.bare(results[i].reshape(matrix)) for i, matrix, cast in steps]
        return [*(results[i] for i in stored), *jax.tree.leaves(casts)]

    return fused_gemm(inputs.terms, epilogue, op.backend, op.term_dtype, inputs.groups)


def _in_norms(body: Body, planner: GroupPlanner) -> Iterator[JaxprEqn]:
    """A norm's result that only its cast reads is no longer stored."""
    answers: dict[Any, Any] = {}
    for cast in (eqn for eqn in body.eqns if calls_op(eqn, Cast)):
        y = cast.invars[0]
        while (view := body.private_maker_of(y)) and storage.is_view(view) and view not in TRANSPOSES:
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
    while (eqn := body.maker_of(atom)) and storage.is_view(eqn) and eqn not in TRANSPOSES:
        atom = eqn.invars[0]
    return atom


def _parameter(var: Var, body: Body) -> Any:
    """The float32 input that `var` is rounded from, or else `var`. The cast rounds it on the way."""
    eqn = body.maker_of(var)
    if eqn and eqn in CASTS and type_of(wide := _source(eqn.invars[0], body)).dtype == "float32":
        return var if body.maker_of(wide) else wide
    return var
