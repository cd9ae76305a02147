"""QuACK's and PyTorch's norms as contenders, by operation. Neither is imported until it runs."""

import importlib

from benchmarks.case import Contender
from benchmarks.xla import EPS


def _quack():
    return importlib.import_module("quack.rmsnorm")  # the attribute of that name is a function


def _quack_saving(x, weight, dy):
    return x, weight, dy, _quack().rmsnorm_fwd(x, weight, eps=EPS, store_rstd=True)[2]


def _float_parameters(x, weight, bias, *dy):
    """QuACK's LayerNorm takes no others."""
    return x, weight.float(), bias.float(), *dy


def _quack_layer_norm_training(x, weight, bias, dy):
    y, rstd, mean = _quack().layernorm_fwd(x, weight, bias, EPS, return_rstd=True, return_mean=True)
    return y, _quack().layernorm_bwd(x, weight, dy, rstd, mean)


def _rms_norm(x, weight):
    import torch

    return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)


def _layer_norm(x, weight, bias):
    import torch

    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPS)


def _fused_add_rms_norm(x, residual, weight):
    stream = x + residual
    return _rms_norm(stream, weight), stream


def _graph(norm, *inputs):
    arguments = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
    return norm(*arguments), arguments, inputs[-1]


def _gradients(y, arguments, dy):
    import torch

    return torch.autograd.grad(y, arguments, dy, retain_graph=True)


def _pair(quack, pytorch, quack_setup=None, pytorch_setup=None):
    return [
        Contender("quack", quack, quack_setup, needs="quack"),
        Contender("pytorch", pytorch, pytorch_setup, needs="torch"),
    ]


FORWARD = {
    "rms_norm": _pair(lambda x, weight: _quack().rmsnorm_fwd(x, weight, eps=EPS), _rms_norm),
    "layer_norm": _pair(lambda *inputs: _quack().layernorm_fwd(*inputs, EPS), _layer_norm, _float_parameters),
    "fused_add_rms_norm": _pair(
        lambda x, residual, weight: _quack().rmsnorm_fwd(x, weight, residual=residual, eps=EPS),
        _fused_add_rms_norm,
    ),
}

BACKWARD = _pair(
    lambda *saved: _quack().rmsnorm_bwd(*saved),
    _gradients,
    _quack_saving,
    lambda *inputs: _graph(_rms_norm, *inputs),
)

TRAINING = {
    "rms_norm": _pair(
        lambda *inputs: _quack().rmsnorm_bwd(*_quack_saving(*inputs)),
        lambda *inputs: _gradients(*_graph(_rms_norm, *inputs)),
    ),
    "layer_norm": _pair(
        _quack_layer_norm_training,
        lambda *inputs: _gradients(*_graph(_layer_norm, *inputs)),
        _float_parameters,
    ),
}
