"""How the loss is split over devices: by its tokens, and by its vocabulary. D stays whole."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxnorm.backends.base import Backend
from jaxnorm.backends.cuda import costs
from jaxnorm.backends.reference.gemm import product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.kernel_call import Buffer, KernelCall, Launch, Shard, Split, per_shard
from jaxnorm.errors import Unsupported
from jaxnorm.ops.gemm.op import Gemm
from jaxnorm.ops.loss.backward import backward
from jaxnorm.ops.loss.forward import forward
from jaxnorm.ops.loss.head import KERNEL_COLUMNS, HeadShard
from jaxnorm.sharding import mesh_axes
from jaxnorm.spec.gemm import Factor, GemmInputs, Term
from jaxnorm.spec.loss import LossInputs, LossOutputs, LossSpec, accumulator_dtype, only, stored_dtype
from jaxnorm.spec.work import DotWork, LossWork

_VOCABULARY, _HIDDEN = "vocabulary", "hidden"


class _LossCall(KernelCall):
    """What both passes share. Their first operands are the leaves of `LossInputs`."""

    _operand_tree: Any
    _result_tree: Any
    _has_gradient = True

    def __init__(self, types: LossInputs, spec: LossSpec) -> None:
        x, weight, bias, labels, scale = types
        if not all(isinstance(extent, int) for extent in weight.shape):
            raise Unsupported("the weight's shape is symbolic")
        self._spec, self._examples = spec, weight.ndim - 2
        self._tokens = tokens = tuple(f"tokens{axis}" for axis in range(labels.ndim))
        examples = tokens[: self._examples]
        matrix = (_VOCABULARY, _HIDDEN) if spec.transpose_weight else (_HIDDEN, _VOCABULARY)
        self._inputs = LossInputs(
            Buffer(x.shape, x.dtype, (*tokens, _HIDDEN)),
            Buffer(weight.shape, x.dtype, (*examples, *matrix)),
            bias and Buffer(bias.shape, bias.dtype, (*examples, _VOCABULARY)),
            Buffer(labels.shape, labels.dtype, tokens),
            scale and Buffer(scale.shape, scale.dtype, tokens),
        )
        logits = product_type(x, weight.update(dtype=x.dtype), spec.transpose_weight)
        row = Buffer(labels.shape, accumulator_dtype(x.dtype), tokens, complete=True)
        stored = Buffer(logits.shape, stored_dtype(x.dtype), (*tokens, _VOCABULARY))
        self._outputs = LossOutputs._make(row for _ in LossOutputs._fields)._replace(
            predicted=row._replace(dtype=labels.dtype), exponentials=stored, slopes=stored
        )
        self.whole = {_HIDDEN: "D is sharded, so XLA sums the partial logits"}
        self.explicit = dict(zip((*tokens, _VOCABULARY), mesh_axes(logits), strict=True))

    def _set_buffers(self, operands: Any, results: Any, options: Any) -> None:
        def is_buffer(node: Any) -> bool:
            return isinstance(node, Buffer)

        self.operands, self._operand_tree = jax.tree.flatten(operands, is_buffer)
        self.results, self._result_tree = jax.tree.flatten(results, is_buffer)
        self.key = repr((self._spec, options, self._operand_tree))

    @abstractmethod
    def _run(self, head: HeadShard, split: Split, *rest: LossOutputs) -> Any:
        """One example's results on one device."""

    def before(self, inputs: Any) -> list[jax.Array]:
        """A master weight is cast before it is gathered."""
        pairs = zip(jax.tree.leaves(inputs), self.operands, strict=True)
        return [array.astype(buffer.dtype) for array, buffer in pairs]

    def after(self, inputs: Any, results: Sequence[jax.Array]) -> Any:
        return self._result_tree.unflatten(results)

    def local(self, backend: Backend, shard: Shard) -> Launch:
        self._ask_for_kernel(backend, shard)
        if shard.automatic:
            tokens, width, vocabulary = self._sizes(shard)
            backend.check_faster(DotWork((tokens + vocabulary) * width + tokens * vocabulary, tokens))
            if self._is_small(shard):
                backend.check_faster(LossWork(tokens * vocabulary, self._has_gradient))
        return self._launch(shard, "cuda")

    def shard_reference(self, shard: Shard) -> Launch:
        return self._launch(shard, "reference")

    def _launch(self, shard: Shard, gemm_backend: str) -> Launch:
        axes = shard.split.get(_VOCABULARY, ())
        is_padded = self._outputs.exponentials.shape[-1] != self._spec.vocabulary
        is_small, may_be_sharded = self._is_small(shard), shard.devices > 1
        # Under `vmap`, both sides of a branch would run.
        branches = not (may_be_sharded or self._examples) and costs.branch_beats_pass(*self._sizes(shard))

        def of_example(inputs: LossInputs, *rest: LossOutputs) -> Any:
            width = inputs.weight.shape[self._spec.vocabulary_axis]
            first_column = lax.axis_index(axes) * width if axes else 0
            end = self._spec.vocabulary if is_padded else None
            head = HeadShard(
                *inputs, first_column, end, self._spec, gemm_backend, may_be_sharded, is_small, branches
            )
            with jax.default_matmul_precision(self._spec.precision):
                return self._run(head, shard.split, *rest)

        run: Callable[..., Any] = of_example
        for _ in range(self._examples):
            run = jax.vmap(run)
        return lambda *flat: jax.tree.leaves(run(*self._operand_tree.unflatten(flat)))

    def _is_small(self, shard: Shard) -> bool:
        spec = self._spec
        return not spec.recompute and costs.is_small_head(*self._sizes(shard), spec.transpose_weight)

    def _sizes(self, shard: Shard) -> tuple[int, int, int]:
        """One device's tokens, D and V. The tokens of all the examples of a `vmap` count."""
        x, weight = shard.operands[:2]
        return math.prod(x.shape[:-1]) // shard.devices, x.shape[-1], weight.shape[self._spec.vocabulary_axis]

    def _ask_for_kernel(self, backend: Backend, shard: Shard) -> None:
        """Raises `Unsupported` unless the GEMM kernel would serve this shard's logits."""
        x, weight = shard.operands[:2]
        shape = list(weight.shape)
        shape[self._spec.vocabulary_axis] += -shape[self._spec.vocabulary_axis] % KERNEL_COLUMNS
        a, b = ShapedArray(x.shape, x.dtype), ShapedArray(tuple(shape), x.dtype)
        epilogue = Graph(
            lambda z: [jnp.exp(z).astype(x.dtype)], product_type(a, b, self._spec.transpose_weight)
        )
        types = GemmInputs([Term(Factor((a,)), Factor((b,), self._spec.transpose_weight))], ())
        call = Gemm(epilogue, "cuda").kernel_call(types, on_mesh=False)
        per_shard(call, backend, {}, {}, shard.devices, shard.automatic)


class LossForwardCall(_LossCall):
    def __init__(self, types: LossInputs, spec: LossSpec, outputs: tuple[str, ...]) -> None:
        super().__init__(types, spec)
        self._wanted, self._has_gradient = outputs, "shift" in outputs
        self._set_buffers((self._inputs,), only(self._outputs, outputs), outputs)

    def _run(self, head: HeadShard, split: Split, *rest: LossOutputs) -> LossOutputs:
        return only(forward(head, self._wanted, split.get(_VOCABULARY, ())), self._wanted)


class LossBackwardCall(_LossCall):
    def __init__(
        self,
        types: LossInputs,
        saved: LossOutputs,
        cotangents: LossOutputs,
        spec: LossSpec,
        dtypes: LossInputs,
    ) -> None:
        super().__init__(types, spec)
        self._dtypes = dtypes
        rest = (
            only(self._outputs, [name for name, aval in outputs._asdict().items() if aval is not None])
            for outputs in (saved, cotangents)
        )
        gradients = (
            None if dtype is None else buffer._replace(dtype=dtype, complete=True)
            for buffer, dtype in zip(self._inputs, dtypes, strict=True)
        )
        self._set_buffers((self._inputs, *rest), LossInputs(*gradients), dtypes)

    def _run(self, head: HeadShard, split: Split, *rest: LossOutputs) -> LossInputs:
        """dx crosses devices before it is rounded. The weight's gradient is large, so it crosses after."""
        saved, cotangents = rest
        dtypes = self._dtypes
        if dtypes.x is not None and (split.get(_VOCABULARY) or head.may_be_sharded):
            dtypes = dtypes._replace(x=accumulator_dtype(dtypes.x))
        dx, dweight, dbias, _, dscale = backward(head, saved, cotangents, dtypes)
        token_axes = sum((split.get(factor, ()) for factor in self._tokens[self._examples :]), ())
        if head.may_be_sharded and token_axes and dweight is not None:
            # Under a partial shard_map, XLA's CPU compiler aborts on a sum in bfloat16.
            dweight = dweight.astype(accumulator_dtype(dweight.dtype))
        dx, dscale = lax.psum((dx, dscale), split.get(_VOCABULARY, ()))
        dweight, dbias = lax.psum((dweight, dbias), token_axes)
        sums = LossInputs(dx, dweight, dbias, scale=dscale)
        return jax.tree.map(lambda gradient, dtype: gradient.astype(dtype), sums, self._dtypes)
