"""Offers a group of equations to the kernels, and keeps the reasons for those that stay with XLA."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import JaxprEqn

from jaxnorm.backends import choice
from jaxnorm.core.body import Atom, Body, has_types, replacement, traced
from jaxnorm.core.calls import plan_all
from jaxnorm.core.contexts import explaining
from jaxnorm.core.planning import Target
from jaxnorm.errors import BackendError, Unsupported
from jaxnorm.fusion import constraints
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.loss.op import Loss
from jaxnorm.spec.work import DotWork, Fp8Work, GateWork, GatherWork, HeadWork, NormWork, PartsWork

Function = Callable[..., Sequence[jax.Array]]

_explained: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


class Remark(NamedTuple):
    """A line for `explain` about a norm, a loss or a GEMM that is left to XLA."""

    operation: str
    operand_type: Any
    reason: str
    source_info: Any
    sizes: str = ""


class GroupPlanner:
    """`target` counts the devices over which the current body may be split."""

    def __init__(self, backend: str, target: Target) -> None:
        self.backend, self.target = backend, target
        self.remarks: list[Remark] = []
        # A model repeats its layers, so most groups have been seen before. `explain` absorbs twice on an
        # Auto mesh, and must get the same calls both times to match them with what XLA decides.
        self._answers: dict[Any, Any] = (
            _explained.setdefault(explaining.value, {}) if explaining.value else {}
        )

    def why_slower(
        self, work: NormWork | DotWork | GatherWork | PartsWork | GateWork | HeadWork | Fp8Work
    ) -> str | None:
        """Why `"auto"` leaves work of this size to XLA, whatever could join it."""
        name = choice.automatic_backend(self.target.platform) if self.backend == "auto" else None
        try:
            if name and all(isinstance(size, int) for size in work):
                choice.load(name).check_faster(work)
        except Unsupported as error:
            return str(error)
        return None

    def group(self, group: Body, anchor: JaxprEqn, function: Function, way: str = "") -> JaxprEqn | str:
        """An equation that computes the group by `function`, or the reason why no kernel would.

        Answers are kept, so a second function for the same equations must name its `way`.
        """
        key = (self.backend, anchor.ctx, group.structure(), way)
        if key not in self._answers:
            self._answers[key] = self._answer(group, anchor, function)
        answer = self._answers[key]
        return answer if isinstance(answer, str) else replacement(answer, group.invars, group.outvars, anchor)

    def trace(
        self, function: Function, invars: Sequence[Atom], outvars: Sequence[Any], like: JaxprEqn
    ) -> Any:
        """The closed jaxpr of a function that calls ops, or the reason why it would reach no kernel."""
        try:
            closed = traced(function, invars, like)
            with like.ctx.manager:
                calls = list(plan_all(closed.jaxpr, self.target, jax.sharding.get_abstract_mesh()))
        except BackendError as error:
            return error.reason
        except Unsupported as error:
            return str(error)
        for op, types, *_ in calls:
            if isinstance(op, Loss):
                tokens = types.labels.size // self.target.devices
                if reason := self.why_slower(HeadWork(tokens, types.x.shape[-1], op.spec.vocabulary)):
                    return reason
        calls = [call for call in calls if not isinstance(call.op, Cast)]  # A cast only serves another call.
        if all(call.plan.choice.name == "reference" for call in calls):
            return calls[0].plan.choice.reason if calls else "no kernel serves it"
        if not has_types(closed.out_avals, outvars):
            return "a kernel would shard its results differently"
        return closed

    def _answer(self, group: Body, anchor: JaxprEqn, function: Function) -> Any:
        if (moved := constraints.moved_to_results(group, not self.target.why_hidden)) is None:
            return "a sharding constraint lies between it and the work beside it"

        def constrained(*arrays: jax.Array) -> list[jax.Array]:
            return constraints.constrained(group, function(*arrays), moved)

        return self.trace(constrained, group.invars, group.outvars, anchor)
