"""Describes the kernel for one pass of a norm: its options, its buffers and its tiling. Needs no TileLang.

Where there is no such kernel, it raises `Unsupported`.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxnorm.backends.ascend.planner import Role, UbBuffer, UbTiling, choose_tiling, round_up
from jaxnorm.backends.base import Type
from jaxnorm.errors import Unsupported
from jaxnorm.spec.fp8 import Fp8
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, NormSpec

Direction = Literal["forward", "backward"]

FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_UINT8, _UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)
_FP8_BUFFERS = ("values", "scales", "zero_scales", "amax")  # their dtypes are not the user's choice


@dataclass(frozen=True)
class KernelSpec:
    """All that the generated code depends on. The row count is not among it."""

    direction: Direction
    spec: NormSpec
    width: int
    buffers: tuple[UbBuffer, ...]
    tiling: UbTiling
    rounded_to: np.dtype | None  # what the normalised value is rounded to before the weight

    @property
    def name(self) -> str:
        return f"{self.spec.name}_{self.direction}"

    @property
    def transposes_scales(self) -> bool:
        return self.spec.quantize is not None and self.spec.quantize.scale_layout != "row"


def describe_forward(spec: NormSpec, inputs: ForwardInputs[Any], results: ForwardOutputs[Type]) -> KernelSpec:
    width = inputs.x.shape[-1]
    buffers = [
        *_mirrors(inputs, ("x", "x2", "residual"), Role.INPUT),
        *_parameters(spec, inputs, ("weight", "bias")),
        *_mirrors(results, ("new_residual", "values"), Role.OUTPUT),
        UbBuffer("y", spec.out_dtype, width, _role_of(results.y)),
        _statistic("rstd", _role_of(results.rstd)),
    ]
    if spec.center:
        buffers += [_statistic(name, Role.SCRATCH) for name in ("rough_mean", "correction")]
    if results.mean is not None:
        buffers.append(_statistic("mean", Role.OUTPUT))
    if _needs_sum(spec, inputs):
        buffers.append(UbBuffer("sum", FLOAT32, width, Role.SCRATCH))
    if spec.quantize is not None:
        buffers += _quantization(spec.quantize, width)
    rounded_to = inputs.x.dtype if spec.round_before_weight else None
    return _planned("forward", spec, width, buffers, rounded_to)


def describe_backward(
    spec: NormSpec, inputs: BackwardInputs[Any], results: BackwardOutputs[Type], rounded_to: Any
) -> KernelSpec:
    width = inputs.prenorm.shape[-1]
    buffers = [
        *_mirrors(inputs, ("prenorm", "dy"), Role.INPUT),
        *(_statistic(name, Role.INPUT, a.dtype) for name, a in _present(inputs, ("mean", "rstd")).items()),
        *(UbBuffer(name, FLOAT32, width, Role.PARTIAL) for name in _present(results, ("dweight", "dbias"))),
    ]
    if input_gradients := _mirrors(results, ("dx", "dresidual"), Role.OUTPUT):
        means = ("mean_dh_h", "mean_dh") if spec.center else ("mean_dh_h",)
        buffers += [
            *input_gradients,
            *_mirrors(inputs, ("dnew_residual",), Role.INPUT),
            *_parameters(spec, inputs, ("weight",)),
            *(_statistic(name, Role.SCRATCH) for name in means),
        ]
    return _planned("backward", spec, width, buffers, None if rounded_to is None else np.dtype(rounded_to))


def _planned(
    direction: Direction, spec: NormSpec, width: int, buffers: list[UbBuffer], rounded_to: np.dtype | None
) -> KernelSpec:
    for buffer in buffers:
        if buffer.name not in _FP8_BUFFERS and buffer.dtype not in (BFLOAT16, FLOAT32):
            raise Unsupported(
                f"the Ascend kernels serve bfloat16 and float32, but {buffer.name} is {buffer.dtype}"
            )
    tiling = choose_tiling(buffers)
    return KernelSpec(
        direction, spec, width, tuple(b for b in buffers if b.versions(tiling)), tiling, rounded_to
    )


def _present(arrays: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: array for name in names if (array := getattr(arrays, name)) is not None}


def _mirrors(arrays: Any, names: tuple[str, ...], role: Role) -> list[UbBuffer]:
    return [UbBuffer(name, a.dtype, a.shape[-1], role) for name, a in _present(arrays, names).items()]


def _role_of(result: Type | None) -> Role:
    return Role.SCRATCH if result is None else Role.OUTPUT


def _statistic(name: str, role: Role, dtype: np.dtype = FLOAT32) -> UbBuffer:
    return UbBuffer(name, dtype, 1, role, per_row_scalar=True)


def _parameters(spec: NormSpec, inputs: Any, names: tuple[str, ...]) -> list[UbBuffer]:
    """A resident copy saves converting a parameter, and adjusting the weight, for every row."""
    parameters = _mirrors(inputs, names, Role.PARAMETER)
    adjusts_weight = spec.weight_offset != 0 or spec.out_scale != 1
    return parameters + [
        UbBuffer(f"resident_{p.name}", FLOAT32, p.columns, Role.RESIDENT)
        for p in parameters
        if p.dtype != FLOAT32 or (p.name == "weight" and adjusts_weight)
    ]


def _needs_sum(spec: NormSpec, inputs: ForwardInputs[Any]) -> bool:
    """Whether neither `x` nor the new residual holds exactly what gets normalised."""
    if inputs.residual is not None:
        return spec.residual_dtype != FLOAT32 and not spec.round_residual
    return spec.residual_dtype is None and (inputs.x2 is not None or spec.x_scale != 1)


def _quantization(fp8: Fp8, width: int) -> list[UbBuffer]:
    groups = width // fp8.group_size
    scales_dtype = _UINT8 if fp8.scale_format == "ue8m0" else FLOAT32
    columns = round_up(groups, fp8.scales_per_word)
    padding = [UbBuffer("zero_scales", scales_dtype, columns, Role.PADDING)] if fp8.row_alignment > 1 else []
    return [
        UbBuffer("amax", _UINT32, groups, Role.SCRATCH),
        UbBuffer("inverse_scales", FLOAT32, groups, Role.SCRATCH),
        UbBuffer("scales", scales_dtype, columns, Role.OUTPUT),
        *padding,
    ]
