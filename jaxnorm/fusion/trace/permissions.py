"""Chooses the products that `fuse(..., fp8=True)` may round, while their purposes still show."""

import warnings
from collections.abc import Iterator

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.backends import choice
from jaxnorm.compiler import decisions
from jaxnorm.core.body import Atom, Body, size, type_of, variables
from jaxnorm.core.calls import equations
from jaxnorm.core.contexts import explaining
from jaxnorm.core.op import calls_op
from jaxnorm.core.planning import likely_target
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.absorb import fp8_gemms
from jaxnorm.fusion.absorb.factors import Factors, is_plain_gemm, why_not_operands
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.fusion.precision import cast_equation, factor_dtype, with_casts
from jaxnorm.fusion.sealed import sealed, unsealed
from jaxnorm.jax_internals import CALLS, RAGGED_DOTS, RANKINGS, REDUCTIONS, bodies, is_inside_vmap
from jaxnorm.ops.gemm.op import Gemm
from jaxnorm.ops.loss.op import Loss

_NARROWEST = 512  # Routers and adapters are narrower, and are sensitive to rounding.
_NARROW_RANGE = 'it has precision="F16_F16_F32", and float16 might not hold its result'


class Permissions:
    """Marks the products of one fused function, a body at a time, and warns if none will run in FP8."""

    def __init__(self) -> None:
        self._may_warn = True
        self._refusal = (0, "")  # the work of the largest product that stays in 16 bits, and the reason

    def warn_if_unused(self, why_unfused: str = "") -> None:
        """Only once, and not if an earlier call has used FP8. `explain` has its own lines for this."""
        if explaining.value:
            return
        if self._may_warn and (choice.automatic_backend(likely_target().platform) == "cuda"):
            reason = why_unfused or self._refusal[1]
            why = f"The largest stays in 16 bits, since {reason}." if reason else "It found none to round."
            warnings.warn(f"jaxnorm.fuse(..., fp8=True) runs no GEMM in FP8. {why}", stacklevel=3)
        self._may_warn = False

    def granted(self, body: Body, planner: GroupPlanner) -> Body:
        written = sealed(body)
        narrow = with_casts(written)
        if not (dots := list(filter(is_plain_gemm, narrow.eqns))):
            return body
        # The casts that a `precision` implies stay only where a marked product reads them.
        changed = [eqn for eqn in narrow.eqns if written.makers.keys().isdisjoint(eqn.outvars)]
        roles = _Roles(narrow)
        for dot in dots:
            marked, product = fp8.with_precision(dot, fp8.Permission(roles.widths(dot))), dot.outvars[0]
            is_wide = bool(factor_dtype(written.maker_of(product))) and type_of(product).dtype == jnp.float32
            if self._allows(marked, roles.why_not(dot), is_wide, planner):
                changed += _in_bfloat16(marked) if is_wide else [marked]
            elif fp8.is_permitted(dot):  # An inner `fuse` saw less of the model.
                changed.append(fp8.with_precision(dot, None))
        body = written.pruned(changed)
        return body.replace(eqns=list(map(unsealed, body.eqns)))

    def _allows(self, marked: JaxprEqn, reason: str | None, is_wide: bool, planner: GroupPlanner) -> bool:
        """Lowering has the last word on the size, unless the mark would narrow a float32 result."""
        if reason is None and isinstance(answer := fp8_gemms.alone(marked, planner), str):
            reason = f"no FP8 kernel takes it: {answer}"
        too_small = None if reason else fp8.why_in_16_bits(marked, planner)
        if is_wide and not reason:
            reason = too_small if type_of(marked.invars[0]).dtype == jnp.bfloat16 else _NARROW_RANGE
        if reason:
            planner.remarks.append(fp8.remark(marked, reason))
        # Under a `vmap` a product has more tokens than it shows, so it may yet be large enough.
        if refusal := reason or (None if is_inside_vmap() else too_small):
            work = size(marked.outvars[0]) * Factors.of(marked, ()).k(marked)
            self._refusal = max(self._refusal, (work, refusal))
        else:
            self._may_warn = False
        return reason is None


def _in_bfloat16(dot: JaxprEqn) -> Iterator[JaxprEqn]:
    """For a product under `BF16_BF16_F32`. With a result in 16 bits, its gradients' factors are so too."""
    (result,) = dot.outvars
    product = Var(type_of(result).update(dtype=(dtype := jnp.dtype(jnp.bfloat16))))
    yield dot.replace(outvars=[product], params=dot.params | {"preferred_element_type": dtype})
    yield cast_equation(product, result, dot)


class _Roles:
    """What the products of a body are for. That may show only inside a call, such as a custom softmax."""

    def __init__(self, body: Body) -> None:
        self._body = flat = body.inlined(lambda eqn: eqn in CALLS)
        exponents = decisions.summed_exponents(decisions.steps_of(flat.eqns))
        self._computed, self._multiplied = set[Var](), set[Var]()  # by a layer's product
        self._chosen_by, self._probabilities = set(exponents), set(exponents)
        for eqn in flat.eqns:
            if _multiplies(eqn) or not self._computed.isdisjoint(variables(eqn.invars)):
                self._computed.update(eqn.outvars)
            sizes = {size(var) for var in variables(eqn.invars) if var in self._probabilities}
            if sizes and storage.is_fused_by_xla(eqn):
                self._probabilities.update(var for var in eqn.outvars if size(var) in sizes)
        for eqn in reversed(flat.eqns):
            if _multiplies(eqn) or not self._multiplied.isdisjoint(eqn.outvars):
                self._multiplied.update(variables(eqn.invars))
            # A statistic, such as a folded norm's, does not make the stream that it measures into scores.
            is_on_the_way = storage.is_fused_by_xla(eqn) and eqn not in REDUCTIONS
            if eqn in RANKINGS or (is_on_the_way and not self._chosen_by.isdisjoint(eqn.outvars)):
                self._chosen_by.update(variables(eqn.invars))

    def widths(self, dot: JaxprEqn) -> tuple[int, int, int]:
        """Those of its `Permission`."""
        x, k, n = self._layer(dot)
        readers = (eqn for eqn in self._body.readers_of(x) if is_plain_gemm(eqn) and not self.why_not(eqn))
        return k, n, sum(self._layer(eqn)[2] for eqn in readers)

    def why_not(self, dot: JaxprEqn) -> str | None:
        """Why a product must stay as it is, if it must."""
        precision, product, (_, k, n) = dot.params["precision"], dot.outvars[0], self._layer(dot)
        factors = variables(self._body.maker_of(product).invars)
        if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision:
            return 'it has precision="highest"'
        if reason := why_not_operands(dot):
            return reason
        if min(k, n) < _NARROWEST:
            return f"its K or N is under {_NARROWEST}, as a router's or an adapter's is"
        if self._computed.issuperset(factors):
            return "both its factors come from other products, as in attention"
        if not self._probabilities.isdisjoint(factors):
            return "a softmax makes one of its factors, as in attention or in a head's gradient"
        if product in self._chosen_by:
            return "a softmax or a ranking reads it, as in a head or a router"
        if product not in self._multiplied and n > k:
            return "it widens its input and no later layer reads it, as a head does"
        return None

    def _layer(self, dot: JaxprEqn) -> tuple[Atom, int, int]:
        """Its input, K and N. The weight may be on the left, as in `vmap(lambda x: weight @ x)`."""
        dot = self._body.maker_of(product := dot.outvars[0])
        factors, (left, right) = Factors.of(dot, ()), dot.invars
        computed = self._computed.intersection(variables(dot.invars))
        is_turned = not factors.cols or Factors.of(dot, self._body.readers_of(product)).is_swapped
        is_input_right = computed.pop() is right if len(computed) == 1 else is_turned
        if is_input_right:
            return right, factors.k(dot), size(left, factors.rows)
        return left, factors.k(dot), size(right, factors.cols)


def _multiplies(eqn: JaxprEqn) -> bool:
    """Whether an equation is a layer's product, or holds one."""
    inner = (own for jaxpr in bodies(eqn) for own, _ in equations(jaxpr))
    return any(is_plain_gemm(e) or e in RAGGED_DOTS or calls_op(e, Gemm | Loss) for e in (eqn, *inner))
