"""Turns a pass of a norm into a configured kernel and its buffers."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxnorm.backends.base import Type
from jaxnorm.backends.cuda import runtime
from jaxnorm.backends.cuda.device import Device
from jaxnorm.backends.cuda.norm import config
from jaxnorm.backends.cuda.norm.backward import Backward
from jaxnorm.backends.cuda.norm.finish import ParameterGradients
from jaxnorm.backends.cuda.norm.forward import Forward
from jaxnorm.spec.norm import BackwardInputs, BackwardOutputs, ForwardInputs, ForwardOutputs, NormSpec, Rows


def forward(
    spec: NormSpec, rows: Rows, inputs: ForwardInputs[jax.Array], results: ForwardOutputs[Type], gpu: Device
) -> ForwardOutputs[jax.Array]:
    sizes = config.Sizes(
        _sizes(inputs.activations), _sizes((results.y, results.new_residual)), _sizes(inputs.parameters)
    )
    tiling = config.forward_tiling(inputs.x.shape[-1], sizes, spec.quantize, gpu)
    kernel = Forward(spec, _axes_only(rows), tiling, gpu.uses_pdl)
    # A thread reads all of its inputs before it writes their places. Training keeps x for the backward.
    in_place: dict[int, int] = {}
    if results.y is not None and results.rstd is None:
        in_place[0] = 0
    if inputs.residual is not None and results.rstd is None:
        in_place[len(_sizes((inputs.x, inputs.x2)))] = len(in_place)
    return runtime.launch(kernel, gpu.arch, inputs, results, batch_rank=rows.batch_rank, in_place=in_place)


def backward(
    spec: NormSpec,
    rows: Rows,
    inputs: BackwardInputs[jax.Array],
    results: BackwardOutputs[Type],
    rounded_to: Any,
    gpu: Device,
) -> BackwardOutputs[jax.Array]:
    sizes = config.Sizes(
        _sizes((inputs.prenorm, inputs.dy, inputs.dnew_residual)), _sizes(results.activations)
    )
    grouped = bool(rows.outer_rank or rows.inner_rank)
    tiling = config.backward_tiling(inputs.prenorm.shape[-1], sizes, spec.center, gpu, grouped)
    workers = config.resident_workers(tiling, gpu)
    kernel = Backward(spec, _axes_only(rows), tiling, workers, rounded_to, gpu.uses_pdl)
    partials = ParameterGradients._make(
        None if total is None else _partials(total.shape, inputs.prenorm.shape, kernel, rows)
        for total in results.parameters
    )
    return runtime.launch(kernel, gpu.arch, inputs, (results, partials), batch_rank=rows.batch_rank)[0]


def _partials(parameter: tuple[Any, ...], activation: tuple[Any, ...], kernel: Backward, rows: Rows) -> Type:
    """Scratch for the workers' sums. The kernel takes no more workers than it finds room for."""
    *lead, width = parameter
    if rows.batch_rank:  # sized so that a device still has enough after the finest split
        slots_a_device = max(1, math.prod(lead) // rows.devices)
        return Type(
            (*lead[: rows.batch_rank], math.ceil(kernel.resident_workers / slots_a_device), width), np.float32
        )
    count = math.prod(activation[:-1])
    room = min(kernel.resident_workers, count) if isinstance(count, int) else kernel.resident_workers
    return Type((room, width), np.float32)


def _sizes(arrays: Any) -> list[int]:
    return [array.dtype.itemsize for array in arrays if array is not None]


def _axes_only(rows: Rows) -> Rows:
    """One kernel serves any number of devices."""
    return dataclasses.replace(rows, batch_rank=0, devices=1)
