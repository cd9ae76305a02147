"""The reference in place of the CUDA norm kernels, on the rows and parameters that those would get."""

import jax

from jaxnorm.backends.reference import norm as reference
from jaxnorm.spec.norm import Gradients


def forward(spec, rows, inputs, results, gpu):
    assert rows.devices == 1, "only the opaque back end can stand in for a kernel that XLA splits"
    outputs = reference.forward(inputs, spec, statistics=results.rstd is not None)
    return jax.tree.map(lambda output, like: output.reshape(like.shape), outputs, results)


def backward(spec, rows, inputs, results, rounded_to, gpu):
    assert rows.devices == 1, "only the opaque back end can stand in for a kernel that XLA splits"
    bias_axes = reference.broadcast_axes(results.dbias.shape) if results.dbias else ()
    dtypes = jax.tree.map(lambda like: like.dtype, results)
    return reference.backward(inputs, spec, Gradients(dtypes, rounded_to, bias_axes))
