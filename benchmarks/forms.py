"""The norm forms in bfloat16, beside XLA and beside the plain norm with jax.numpy around it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxnorm
from benchmarks import floor, xla
from benchmarks.case import Case, Contender, Random

ROWS, HEADS = (16384, 4096), (8, 2048, 32, 128)


def _gate_then_norm(norm, x, gate, weight):
    return norm(x * jax.nn.silu(gate), weight)


def _norm_then_gate(norm, x, gate, weight):
    return norm(x, weight) * jax.nn.silu(gate)


def _norm_then_add(norm, x, residual, weight):
    return residual + norm(x, weight)


def _sandwich(norm, x, residual, post_weight, weight):
    stream = residual + norm(x, post_weight)
    return norm(stream, weight), stream


def _norm_then_rope(norm, x, weight, cos, sin):
    a, b = jnp.split(norm(x, weight), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Form(NamedTuple):
    name: str
    fused: Callable
    unfused: Callable  # of a norm, and then the form's arguments
    shape: tuple[int, ...]
    arguments: str  # a letter each: x for an activation, w for a weight, t for a rotary table
    forward_arrays: int  # activations that the forward pass reads or writes
    backward_arrays: int


_gate_first = functools.partial(jaxnorm.gated_rms_norm, gate_first=True)
FORMS = [
    Form("gate, then norm", _gate_first, _gate_then_norm, ROWS, "xxw", 3, 5),
    Form("norm of heads, then gate", jaxnorm.gated_rms_norm, _norm_then_gate, HEADS, "xxw", 3, 5),
    Form("norm, add", jaxnorm.rms_norm_add, _norm_then_add, ROWS, "xxw", 3, 3),
    Form("norm, add, norm", jaxnorm.sandwich_rms_norm, _sandwich, ROWS, "xxww", 4, 6),
    Form("norm of heads, RoPE", jaxnorm.rotary_rms_norm, _norm_then_rope, HEADS, "xwtt", 2, 3),
    Form("norm, add, norm", jaxnorm.sandwich_rms_norm, _sandwich, (65536, 1152), "xxww", 4, 6),
]


def _forward(function, form, *inputs):
    return function(*inputs[: len(form.arguments)])


def _both_passes(function, form, *inputs):
    """The tables need no gradient. Nor does an add's residual: returning its cotangent would copy it."""
    count, free = len(form.arguments), len(form.arguments.rstrip("t"))
    results, pullback = jax.vjp(lambda *some: function(*some, *inputs[free:count]), *inputs[:free])
    gradients = pullback(jax.tree.unflatten(jax.tree.structure(results), inputs[count:]))
    return results, gradients[::2] if form.unfused is _norm_then_add else gradients


def _case(form, passes, name, arrays):
    x = Random(form.shape)
    kinds = {
        "x": x,
        "w": Random(form.shape[-1:], scale=0.1, mean=1.0),
        "t": Random((form.shape[1], 1, form.shape[-1] // 2), jnp.float32),
    }
    cotangents = [x] * (2 if form.unfused is _sandwich else 1)
    functions = {
        "jaxnorm": form.fused,
        "xla": functools.partial(form.unfused, xla.rms_norm),
        "plain norm": functools.partial(form.unfused, jaxnorm.rms_norm),
    }
    contenders = [replace(add, factor=arrays / 3) for add in floor.add()]
    contenders += [Contender(who, functools.partial(passes, f, form)) for who, f in functions.items()]
    label = f"{form.name}, {' x '.join(map(str, form.shape))}, {name}"
    return Case(label, (*map(kinds.get, form.arguments), *cotangents), contenders)


def both_passes_case(form):
    return _case(form, _both_passes, "both passes", form.forward_arrays + form.backward_arrays)


def suite():
    """The floor streams each activation once, at the rate of an add."""
    return [
        *(_case(form, _forward, "forward", form.forward_arrays) for form in FORMS),
        *map(both_passes_case, FORMS),
    ]
