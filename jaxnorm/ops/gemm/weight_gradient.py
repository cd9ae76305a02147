"""The gradient of a layer's weight in FP8. It sums over the tokens, which a mesh may shard in any way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import jax
from jax import lax

from jaxnorm.backends.base import Backend
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard, per_shard
from jaxnorm.core.op import Broadcast, Op, calls_op, inputs_of
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm.casting import cast_factor
from jaxnorm.ops.gemm.op import Gemm, fused_gemm
from jaxnorm.sharding import mesh_axes
from jaxnorm.spec.cast import BLOCKS, GROUPS
from jaxnorm.spec.gemm import Factor, Term


@dataclass(frozen=True)
class WeightGradient(Op):
    """From `x` (*tokens, *inputs) and `dy` (*tokens, *outputs) to the sum of shape (*inputs, *outputs).

    The kernel rounds both to FP8. The reference does not, as it runs where that would gain nothing.
    """

    token_axes: int
    dtype: str
    backend: str
    out_sharding: Any = None

    def reference(self, inputs: Sequence[jax.Array]) -> jax.Array:
        tokens = tuple(range(self.token_axes))
        options: Any = {"preferred_element_type": self.dtype, "out_sharding": self.out_sharding}
        return lax.dot_general(inputs[0], inputs[1], ((tokens, tokens), ((), ())), **options)

    def in_fp8(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        """On one device, or on a mesh that `splits_only_tokens`."""
        tokens, shape = math.prod(x.shape[: self.token_axes]), self.result_shape(x, dy)
        term = Term(*(cast_factor(Factor((y,), False), tokens, s) for y, s in ((x, GROUPS), (dy, BLOCKS))))

        def product(own: Term) -> jax.Array:
            return fused_gemm([own], lambda acc: [acc.astype(self.dtype)], self.backend)[0].reshape(shape)

        if axes := mesh_axes(x)[0]:
            specs: Any = {"mesh": self.out_sharding.mesh, "in_specs": jax.P(None, axes), "out_specs": jax.P()}
            found = jax.shard_map(lambda own: lax.psum(product(own), axes), check_vma=False, **specs)(term)
        else:
            found = product(term)
        return jax.reshard(found, self.out_sharding) if jax.typeof(x).sharding.mesh.explicit_axes else found

    def result_shape(self, x: Any, dy: Any) -> tuple[int, ...]:
        return (*x.shape[self.token_axes :], *dy.shape[self.token_axes :])

    def result_axes(self, x: Any, dy: Any) -> list[tuple[Any, ...]]:
        """The Explicit mesh axes that shard each axis of the result."""
        return mesh_axes(jax.core.ShapedArray(self.result_shape(x, dy), x.dtype, sharding=self.out_sharding))

    def describe(self, types: Sequence[Any]) -> tuple[str, str]:
        name, sizes = self.describe_reference(types)
        return name, f"{sizes} in FP8"

    def describe_reference(self, types: Sequence[Any]) -> tuple[str, str]:
        tokens, columns = types[1].shape[: self.token_axes], types[1].shape[self.token_axes :]
        return "flex_gemm", f"N = {math.prod(columns)}, K = {math.prod(tokens)}"

    def kernel_call(self, types: Sequence[Any], on_mesh: bool) -> KernelCall:
        return _WeightGradientCall(self, *types)

    def batch(self, inputs: Any, mapped: Any, broadcast: Broadcast) -> None:
        return None


class _WeightGradientCall(KernelCall):
    """Each device casts and multiplies its own tokens, and the products are summed as XLA's would be."""

    def __init__(self, op: WeightGradient, x: Any, dy: Any) -> None:
        if not all(isinstance(extent, int) for extent in (*x.shape, *dy.shape)):
            raise Unsupported("the shapes are symbolic")
        count = op.token_axes
        tokens = [f"tokens{i}" for i in range(count)]
        inputs, outputs = (
            [f"{side}{i}" for i in range(y.ndim - count)] for side, y in (("in", x), ("out", dy))
        )
        self._op, self.whole, self.key = op, {}, repr((count, op.dtype))
        self.operands = [
            Buffer(x.shape, x.dtype, (*tokens, *inputs)),
            Buffer(dy.shape, dy.dtype, (*tokens, *outputs)),
        ]
        result = Buffer(
            op.result_shape(x, dy), jax.numpy.dtype(op.dtype), (*inputs, *outputs), is_widened=False
        )
        self.results = [result]

        of_x, of_dy = mesh_axes(x), mesh_axes(dy)
        self.explicit = dict(zip((*tokens, *inputs, *outputs), (*of_x, *of_dy[count:]), strict=True))
        used = sum(self.explicit.values(), ())
        if of_x[:count] != of_dy[:count] or len(set(used)) < len(used):
            raise Unsupported("its factors are sharded so that XLA must move one of them first")
        # Devices that hold the same tokens each compute only their own part of the gradient.
        for factor, wanted in zip((*inputs, *outputs), op.result_axes(x, dy), strict=True):
            self.explicit[factor] = self.explicit[factor] or tuple(takewhile(lambda a: a not in used, wanted))

    def local(self, backend: Backend, shard: Shard) -> Launch:
        if shard.devices > 1:
            raise Unsupported("XLA would gather all the tokens for the kernel")
        eqns = jax.make_jaxpr(self._op.in_fp8)(*shard.operands).eqns
        (gemm,) = (eqn for eqn in eqns if calls_op(eqn, Gemm))
        types = inputs_of(gemm, [operand.aval for operand in gemm.invars])
        per_shard(gemm.params["op"].kernel_call(types, False), backend, {}, {}, 1, shard.automatic)
        return lambda x, dy: [self._op.in_fp8(x, dy)]
