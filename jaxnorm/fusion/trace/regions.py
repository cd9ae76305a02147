"""Walks a function and the bodies inside it, and makes a region of each stretch without side effects."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import new_name_stack

from jaxnorm.compiler import decisions
from jaxnorm.core.body import Body, renamed, variables
from jaxnorm.core.contexts import explaining
from jaxnorm.fusion import skipped, storage
from jaxnorm.fusion.planner import Remark
from jaxnorm.fusion.region import Settings, as_region, region_p
from jaxnorm.fusion.sealed import sealed
from jaxnorm.jax_internals import (
    CHECKPOINTS,
    REBUILDABLE,
    SCANS,
    SHARD_MAPS,
    WHILES,
    annotation,
    constant_count,
    is_plain_call,
    is_pure,
    recomputes_apart,
    with_bodies,
)

Rewrite = Callable[[Body], tuple[Body, list[Remark]]]


class RegionCutter:
    """`rewrite` may change each flat stretch before it becomes a region."""

    def __init__(self, backend: str, rewrite: Rewrite | None = None) -> None:
        self._backend, self._rewrite = backend, rewrite
        # Layers that share a body go on sharing one, so that JAX differentiates and lowers it once.
        self._done: dict[tuple[Any, bool, int], Any] = {}

    def jaxpr(self, jaxpr: Any, is_looped: bool = False, constants: int = 0) -> Any:
        """An open jaxpr with the same signature. A loop does not change its first `constants` inputs."""
        key = (jaxpr, is_looped, constants)
        if key not in self._done:
            self._done[key] = jaxpr.replace(eqns=list(self._stretches(*key)))
        return self._done[key]

    def equation(self, eqn: JaxprEqn, is_looped: bool = False) -> JaxprEqn:
        """A custom call is not entered, so it stays as it was written."""
        if eqn not in REBUILDABLE or annotation(eqn):
            return eqn
        if eqn in SHARD_MAPS and self._rewrite:
            return self._shard_map(eqn, is_looped)
        # Whether a loop stacks what the bodies keep for the backward pass.
        is_looped = eqn in SCANS or (is_looped and eqn not in WHILES and eqn not in CHECKPOINTS)
        constants = constant_count(eqn) if eqn in SCANS and self._rewrite else 0
        eqn = with_bodies(eqn, lambda jaxpr: self.jaxpr(jaxpr, is_looped, constants))
        return with_bodies(eqn, _as_whole_checkpoint) if recomputes_apart(eqn) else eqn

    def _stretches(self, jaxpr: Any, is_looped: bool, constants: int) -> Iterator[JaxprEqn]:
        last_read = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in variables(eqn.invars)}
        last_read |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
        end = 0
        for are_pure, group in itertools.groupby(jaxpr.eqns, is_pure):
            eqns = list(group)
            end += len(eqns)
            if not are_pure or all(map(annotation, eqns)):
                for eqn in eqns:
                    yield from self._with_remarks(self.equation(eqn, is_looped))
                continue
            made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
            inputs = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)
            if results := [var for var in made if last_read.get(var, -1) >= end]:
                yield from self._regions(
                    Body(list(inputs), results, eqns), is_looped, jaxpr.invars[:constants]
                )

    def _with_remarks(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """For an equation outside any region. An empty region before it carries its line in `explain`."""
        if not (explaining.value and self._rewrite):
            return [eqn]
        remarks = tuple(skipped.remarks(sealed(Body([], [], [eqn])).eqns))
        operand = next((x for x in variables(eqn.invars) if isinstance(x.aval, jax.core.ShapedArray)), None)
        if not (remarks and operand):
            return [eqn]
        same, settings = Var(operand.aval), Settings(self._backend, remarks=remarks)
        region = as_region(Body([operand], [operand], []), [operand], [same], settings, eqn)
        return [region, eqn.replace(renamed(eqn.invars, {operand: same}))]

    def _regions(self, stretch: Body, is_looped: bool, constants: Sequence[Var]) -> Iterator[JaxprEqn]:
        first = next(itertools.filterfalse(annotation, stretch.eqns))  # Its settings are the whole region's.
        like = first.replace(source_info=first.source_info.replace(name_stack=new_name_stack()))
        body = stretch.inlined(_is_inlined if self._rewrite else is_plain_call).pruned()
        body, remarks = self._rewrite(body) if self._rewrite else (body, [])
        body, operands = (
            body.replace(eqns=[self.equation(eqn, is_looped) for eqn in body.eqns]),
            stretch.invars,
        )
        if constants and (invariant := invariant_part(body, set(constants))).outvars:
            outvars = [Var(var.aval) for var in invariant.outvars]
            yield as_region(invariant, invariant.invars, outvars, Settings(self._backend), like)
            operands = [*operands, *outvars]
            body = body.replace(invars=[*body.invars, *invariant.outvars]).pruned()
        settings = Settings(self._backend, is_looped, tuple(remarks))
        yield as_region(body, operands, stretch.outvars, settings, like)

    def _shard_map(self, eqn: JaxprEqn, is_looped: bool) -> JaxprEqn:
        """The ops that `rewrite` traces need the mapped axes in scope, so the body is walked inside them."""
        mesh, axes, check_vma = (eqn.params[name] for name in ("mesh", "newly_manual_axes", "check_vma"))
        with eqn.ctx.manager:
            walked = inside_shard_map(
                lambda: self.jaxpr(eqn.params["jaxpr"], is_looped), mesh, axes, check_vma
            )
        return eqn.replace(params=eqn.params | {"jaxpr": walked})


def _as_whole_checkpoint(jaxpr: Any) -> Any:
    if [eqn.primitive for eqn in jaxpr.eqns] != [region_p]:
        return jaxpr
    (region,) = jaxpr.eqns
    settings = dataclasses.replace(region.params["settings"], is_whole_checkpoint=True)
    return jaxpr.replace(eqns=[region.replace(params=region.params | {"settings": settings})])


def _is_inlined(eqn: JaxprEqn) -> bool:
    """The work of an inner `fuse` joins the outer one's, which then chooses what the backward pass keeps."""
    if eqn.primitive is not region_p:
        return is_plain_call(eqn)
    return not (eqn.params["settings"].is_linear or eqn.params["settings"].is_repeated)


def inside_shard_map(function: Callable[[], Any], mesh: Any, axes: Any, check_vma: bool) -> Any:
    """The result of `function`, which may trace with the mesh's `axes` in scope but returns no array."""
    results = []
    options = {"mesh": mesh, "in_specs": (), "out_specs": None, "axis_names": axes, "check_vma": check_vma}
    jax.make_jaxpr(jax.shard_map(lambda: results.append(function()), **options))()
    return results[0]


def invariant_part(body: Body, constants: Collection[Var]) -> Body:
    """The values that depend only on the inputs `constants`, and that are not cheap to compute in passing.

    In a region of their own JAX moves them out of a loop. Otherwise it would stack a copy for each step.
    """
    invariant, wanted = {*constants, *body.consts}, list[Var]()
    results, in_memory = body.results, storage.read_from_memory(body)
    once = decisions.computed_once(body.eqns)
    for eqn in body.eqns:
        if invariant.issuperset(variables(eqn.invars)):
            invariant.update(eqn.outvars)
            stored = results if storage.is_view(eqn) else in_memory
            wanted += (
                var for var in eqn.outvars if var in stored or var in once or not storage.is_repeatable(eqn)
            )
    return Body([var for var in body.invars if var in constants], wanted, body.eqns, body.consts).pruned()
