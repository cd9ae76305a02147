"""The reference in place of the CUDA norm kernels, on the rows and parameters that those would get."""

import jax
import jax.numpy as jnp

from jaxnorm.backends.reference import norm as reference
from jaxnorm.backends.reference.cast import cast
from jaxnorm.backends.reference.rounding import round_to
from jaxnorm.spec.norm import Gradients


def forward(spec, rows, inputs, results, gpu):
    assert rows.devices == 1, "only the opaque back end can stand in for a kernel that XLA splits"
    outputs = reference.forward(inputs, spec, statistics=results.rstd is not None)
    pairs = zip(outputs, results, strict=True)
    return results._make(None if like is None else output.reshape(like.shape) for output, like in pairs)


def normalised_cast(x, by, spec, norm):
    mean, rstd, weight, bias = jax.tree.map(jnp.float32, by)
    h = (x if mean is None else x - mean) * rstd
    h = round_to(h, x.dtype) if norm.round_before_weight else h
    y = h * ((1 if weight is None else weight + norm.weight_offset) * norm.out_scale)
    return cast(y if bias is None else y + bias, spec)


def backward(spec, rows, inputs, results, rounded_to, gpu):
    assert rows.devices == 1, "only the opaque back end can stand in for a kernel that XLA splits"
    bias_axes = reference.broadcast_axes(results.dbias.shape) if results.dbias else ()
    dtypes = jax.tree.map(lambda like: like.dtype, results)
    return reference.backward(inputs, spec, Gradients(dtypes, rounded_to, bias_axes))
