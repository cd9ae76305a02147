"""The loss and its backward pass, as ops."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxnorm.backends.reference import loss as reference
from jaxnorm.core.op import Broadcast, Op
from jaxnorm.ops.loss.alignment import TokenPadding
from jaxnorm.ops.loss.kernel_call import LossBackwardCall, LossForwardCall
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.loss import LossInputs, LossOutputs, LossSpec, only

NAME = "linear_cross_entropy"


@dataclass(frozen=True)
class Loss(Op):
    """From `LossInputs` to the `LossOutputs` that are named in `outputs`."""

    spec: LossSpec
    outputs: tuple[str, ...]
    backend: str
    has_shard_reference = True

    def reference(self, inputs: LossInputs) -> LossOutputs:
        return only(reference.forward(inputs, self.spec), self.outputs)

    def describe(self, types: LossInputs) -> tuple[str, str]:
        return NAME, sizes(self.spec)

    def kernel_call(self, types: LossInputs, on_mesh: bool) -> LossForwardCall:
        return LossForwardCall(types, self.spec, self.outputs)

    def batch(self, inputs: LossInputs, mapped: LossInputs, broadcast: Broadcast) -> tuple[Op, LossInputs]:
        return self, varying_alike(_batched(inputs, mapped, broadcast, shares_weight=True))

    def forward(self, inputs: LossInputs, wanted: LossInputs) -> tuple[LossOutputs, Any]:
        names, padding = {*self.outputs, "shift", "label_logit", "others"}, TokenPadding()
        # The gradient of a scale needs the logits themselves, so they are computed again.
        if not self.spec.recompute and wanted.scale is None:
            names.add("exponentials")
            if "mean_logit" in names and self.spec.softcap is not None:
                names.add("slopes")
            padding = TokenPadding.of(inputs, self.spec)
        inputs = inputs._replace(weight=inputs.weight.astype(inputs.x.dtype))  # both passes read this copy
        inputs = padding.pad_inputs(inputs)
        saving = dataclasses.replace(
            self, outputs=tuple(name for name in LossOutputs._fields if name in names)
        )
        outputs = saving(inputs)
        if self.spec.checkpoint_name is not None:
            # All get the name, since the GEMM would run again for any one that a policy dropped.
            outputs = checkpoint_name(outputs, self.spec.checkpoint_name)
        saved = only(outputs, names - set(self.outputs))._replace(entropy=outputs.entropy)
        return padding.unpad(only(outputs, self.outputs)), (inputs, saved, padding)

    def backward(self, saved: Any, cotangents: LossOutputs, wanted: LossInputs) -> LossInputs:
        inputs, outputs, padding = saved
        # The entropy's gradient needs the logits too. What is dropped here, `jit` does not compute.
        unread = ("entropy",) if cotangents.entropy is None else ("exponentials", "slopes")
        outputs = outputs._replace(**dict.fromkeys(unread))
        cotangents = padding.pad(cotangents._replace(predicted=None, top_logit=None))
        dtypes = LossInputs._make(aval and aval.dtype for aval in wanted._replace(labels=None))
        gradients = LossBackward(self.spec, dtypes, self.backend)(
            LossBackwardInputs(inputs, outputs, cotangents)
        )
        return gradients._replace(x=padding.unpad(gradients.x), scale=padding.unpad(gradients.scale))

    def pruned(self, used: Sequence[bool], types: LossInputs) -> Op:
        return dataclasses.replace(self, outputs=tuple(compress(self.outputs, used)))


class LossBackwardInputs(NamedTuple):
    inputs: LossInputs
    saved: LossOutputs
    cotangents: LossOutputs


@dataclass(frozen=True)
class LossBackward(Op):
    """From `LossBackwardInputs` to the gradients for which `dtypes` has one."""

    spec: LossSpec
    dtypes: LossInputs
    backend: str
    has_shard_reference = True

    def reference(self, arrays: LossBackwardInputs) -> LossInputs:
        """It starts again from the inputs, so its own derivatives do not depend on how `saved` was made."""
        inputs, _, cotangents = arrays
        wanted = [name for name, dtype in self.dtypes._asdict().items() if dtype is not None]
        with_cotangent = [name for name, array in cotangents._asdict().items() if array is not None]

        def outputs(varied: dict[str, jax.Array]) -> LossOutputs:
            return only(reference.forward(inputs._replace(**varied), self.spec), with_cotangent)

        primals = {name: getattr(inputs, name).astype(getattr(self.dtypes, name)) for name in wanted}
        (gradients,) = jax.vjp(outputs, primals)[1](cotangents)
        return LossInputs(None, None)._replace(**gradients)

    def describe(self, types: LossBackwardInputs) -> tuple[str, str]:
        return f"{NAME}_backward", sizes(self.spec)

    def kernel_call(self, types: LossBackwardInputs, on_mesh: bool) -> LossBackwardCall:
        return LossBackwardCall(*types, self.spec, self.dtypes)

    def batch(
        self, arrays: LossBackwardInputs, mapped: LossBackwardInputs, broadcast: Broadcast
    ) -> tuple[Op, Any]:
        # A weight that is not mapped stays shared, unless each example is owed a gradient of its own.
        shares_weight = self.dtypes.weight is None and self.dtypes.bias is None
        inputs = _batched(arrays.inputs, mapped.inputs, broadcast, shares_weight)
        rest = jax.tree.map(lambda array, has: array if has else broadcast(array), arrays[1:], mapped[1:])
        return self, varying_alike(LossBackwardInputs(inputs, *rest))

    def pruned(self, used: Sequence[bool], types: LossBackwardInputs) -> Op:
        is_used = iter(used)
        kept = jax.tree.map(lambda dtype: dtype if next(is_used) else None, self.dtypes)
        return dataclasses.replace(self, dtypes=kept)


def sizes(spec: LossSpec) -> str:
    return f"V = {spec.vocabulary}"


def _batched(inputs: LossInputs, mapped: LossInputs, broadcast: Broadcast, shares_weight: bool) -> LossInputs:
    """The mapped axis becomes one more leading axis of the tokens, and of the weight only if it must."""
    if shares_weight and inputs.weight.ndim == 2 and not (mapped.weight or mapped.bias):
        mapped = mapped._replace(weight=True, bias=None if inputs.bias is None else True)
    return jax.tree.map(lambda array, has: array if has else broadcast(array), inputs, mapped)
