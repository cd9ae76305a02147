"""The primitive that marks a stretch of the user's function for absorbing.

A region is a call, and every transform turns it into other regions. Work is absorbed only when a region is
lowered. By then the platform is known and no derivative or checkpoint policy can follow, so those have all
seen the user's own equations.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive

from jaxnorm.core.body import Body
from jaxnorm.core.stacks import NOT_STACKED, Stacked
from jaxnorm.fusion.planner import Remark


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    backend: str
    is_looped: bool = False  # whether a `scan` stacks what the region keeps for its backward pass
    remarks: tuple[Remark, ...] = ()
    is_linear: bool = False  # whether it is a derivative, which computes some values again on purpose
    is_repeated: bool = False  # whether a checkpoint runs its equations in both passes
    is_whole_checkpoint: bool = False  # whether it is all the body of one that `recomputes_apart`
    stacked: Stacked = NOT_STACKED  # set only while lowering

    def __repr__(self) -> str:
        return self.backend


def as_region(
    body: Body, operands: Sequence[Any], results: Sequence[Any], settings: Settings, like: JaxprEqn
) -> JaxprEqn:
    closed = body.closed()
    params = {"call_jaxpr": closed, "settings": settings}
    return like.replace(list(operands), list(results), region_p, params, closed.effects)


class _Region(Primitive):
    multiple_results = True

    def is_high(self, *types: Any, **params: Any) -> bool:
        """Its own lowering expands whatever JAX would have expanded before."""
        return False

    def bind(self, *operands: Any, subfuns: Any = None, **params: Any) -> Any:
        """`checkify` binds a call with a checked function for its body. That runs in place, step by step."""
        return subfuns[0].call_wrapped(*operands) if subfuns else super().bind(*operands, **params)


region_p = _Region("jaxnorm_fuse")
region_p.def_effectful_abstract_eval(lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects))
