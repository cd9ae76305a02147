"""Makes the forward pass keep in FP8 the factors that only FP8 GEMMs of the backward pass read.

Each is cast the way round that its gradient's GEMM needs. The forward GEMM needs the other way, and lowering
makes the two casts one.
"""

import functools
import itertools
import math
from collections.abc import Collection
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxnorm.core import planning
from jaxnorm.core.body import Body, is_sum, rewritten, size, type_of
from jaxnorm.core.op import calls_op
from jaxnorm.fusion import fp8, storage
from jaxnorm.fusion.absorb.factors import Factors, without_transposes
from jaxnorm.fusion.planner import GroupPlanner
from jaxnorm.fusion.region import Settings
from jaxnorm.jax_internals import RESHAPES, SLICES
from jaxnorm.ops.cast import Cast
from jaxnorm.ops.gemm.casting import cast_op, splits_only_tokens
from jaxnorm.sharding import mesh_axes, partitions, reshaped_by_rows, shard_counts
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.work import PartsWork

_SECOND_DERIVATIVE = (
    "jaxnorm.fuse(..., fp8=True) keeps FP8 arrays for the backward pass, which cannot be differentiated "
    "again. Leave out fp8=True for second derivatives."
)
# FP8 saves a byte for each element of a layer's input. The copies of its weights may take half of that.
_TOKENS_PER_OUTPUT = 2


def check_differentiable(closed: Any) -> None:
    if any(calls_op(eqn, Cast | fp8.Restore) for eqn in closed.jaxpr.eqns):
        raise NotImplementedError(_SECOND_DERIVATIVE)


def with_fp8_factors(joint: Body, tangents: Collection[Var], settings: Settings) -> Body:
    """`joint` holds both the forward and the linear part, whose variables are the `tangents`.

    A loop keeps none: it computes a GEMM's input again, and would have to stack each weight's copy. Nor does
    a mesh on which each GEMM casts its own shards.
    """
    if settings.is_looped or not any(map(fp8.is_permitted, joint.eqns)):
        return joint
    devices = _possible_devices(joint)
    planner = GroupPlanner(settings.backend, planning.likely_target()._replace(devices=devices))
    joint, eqns, restored = without_transposes(joint), list[JaxprEqn](), dict[Any, Var]()
    for eqn in joint.eqns:
        fixed = [side for side in (0, 1) if fp8.is_permitted(eqn) and eqn.invars[side] not in tangents]
        if len(fixed) == 1 and not fp8.why_in_16_bits(eqn, planner):
            (side,), operands = fixed, list(eqn.invars)
            is_kept = (
                (devices == 1 or _is_by_tokens(eqn, side))
                and not _may_be_cut(eqn, side, joint, planner)
                and not (side and _is_too_large(eqn, joint))
            )
            if is_kept and (form := _form(eqn, side)):
                if (key := (operands[side], form)) not in restored:
                    restored[key] = Var(operands[side].aval)
                    function = functools.partial(_through_fp8, *form)
                    eqns.append(rewritten(function, [operands[side]], [restored[key]], eqn))
                operands[side] = restored[key]
                eqn = eqn.replace(operands)
        eqns.append(eqn)
    return joint.replace(eqns=eqns).inlined(lambda _: False)


def _possible_devices(body: Body) -> int:
    """With no mesh in sight, `jit` may still have been given shardings over the devices that there are."""
    types = [var.aval for var in body.invars if isinstance(var.aval, jax.core.ShapedArray)]
    mesh = planning.mesh_of(types)
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    if mesh.empty:
        return jax.device_count()
    return math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def _is_by_tokens(dot: JaxprEqn, side: int) -> bool:
    """Whether the gradient's GEMM will read casts of its own. An FSDP weight must first be gathered again."""
    x, weight, product = map(type_of, (*dot.invars, *dot.outvars))
    contracted = dot.params["dimension_numbers"][0][0]
    if 0 in contracted or weight.sharding.mesh.empty or weight.sharding.spec.reduced:
        return False
    tokens = size(dot.invars[0]) // size(dot.invars[0], contracted)
    allowed = () if side else mesh_axes(x)[0]
    return splits_only_tokens(tokens, x, product) and {*itertools.chain(*mesh_axes(weight))} <= {*allowed}


def _form(dot: JaxprEqn, side: int) -> tuple[Fp8, tuple[int, int], bool] | None:
    """The factor's spec, its shape as a matrix, and whether the gradient's GEMM needs that transposed.

    That GEMM sums over the axes that this product does not.
    """
    shape, axes = type_of(dot.invars[side]).shape, list(dot.params["dimension_numbers"][0][side])
    is_transposed = 0 not in axes
    cut = len(shape) - len(axes) if is_transposed else len(axes)
    if axes != list(range(cut, len(shape)) if is_transposed else range(cut)):
        return None
    return BLOCKS if side else GROUPS, (math.prod(shape[:cut]), math.prod(shape[cut:])), is_transposed


def _is_too_large(dot: JaxprEqn, body: Body) -> bool:
    """Whether the backward pass should cast the weight again, since a copy would undo what FP8 saves.

    A weight that was computed, as from a float32 one, would be kept in any case.
    """
    weight, widths = dot.invars[1], dot.params["precision"].widths
    while (eqn := body.maker_of(weight)) and storage.is_view(eqn):
        weight = eqn.invars[0]
    shards = shard_counts(type_of(dot.invars[0]))[0]
    return not eqn and bool(widths) and _TOKENS_PER_OUTPUT * widths[2] * shards > fp8.tokens(dot)


def _may_be_cut(dot: JaxprEqn, side: int, body: Body, planner: GroupPlanner) -> bool:
    """Whether GEMMs may read the factor in parts, which they cannot do with its FP8 copy.

    They read the pieces of a concatenation. If it pays, they cut the weight to match those pieces, or the
    parts of the product.
    """
    x, weight = dot.invars
    if _is_concatenation(dot.invars[side], body):
        return True
    whole = x if _is_concatenation(x, body) else dot.outvars[0]
    if not side or not (whole is x or _is_in_parts(whole, len(Factors.of(dot, ()).rows), body)):
        return False
    return not planner.why_slower(PartsWork(size(whole), size(weight), size(whole) // 2))


def _is_in_parts(product: Any, axis: int, body: Body) -> bool:
    """Whether it is cut along this axis, as packed gate and up are. A rotation cuts a later one."""
    while len(readers := body.readers_of(product)) == 1 and (readers[0] in RESHAPES or is_sum(readers[0])):
        product = readers[0].outvars[0]
    lead = type_of(product).shape[: axis + 1]
    return any(cut in SLICES and type_of(cut.outvars[0]).shape[: axis + 1] != lead for cut in readers)


def _is_concatenation(atom: Any, body: Body) -> bool:
    while (eqn := body.maker_of(atom)) and storage.is_view(eqn):
        atom = eqn.invars[0]
    return bool(eqn) and eqn.primitive is lax.concatenate_p


def _through_fp8(spec: Fp8, matrix: tuple[int, int], is_transposed: bool, x: jax.Array) -> list[jax.Array]:
    pair = cast_op(spec, not is_transposed, x.dtype).bare(reshaped_by_rows(x, matrix))[is_transposed]
    return [fp8.Restore(spec, matrix, is_transposed, x.shape, x.dtype.name, partitions(x)).bare(pair)]
