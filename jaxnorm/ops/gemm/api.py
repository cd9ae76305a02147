"""The public `flex_gemm`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.compiler.graph import Graph
from jaxnorm.core.notes import mark_reference
from jaxnorm.ops import checks
from jaxnorm.ops.gemm import ragged
from jaxnorm.ops.gemm.op import CHECKPOINT_NAME, Gemm, why_impure
from jaxnorm.ops.gemm.terms import accumulator_type, dequantized, factor, multiply, sizes
from jaxnorm.ops.quantized import Quantized, check_arrays, with_one_gradient_path
from jaxnorm.sharding import varying_alike
from jaxnorm.spec.gemm import GemmInputs, Term

Result = TypeVar("Result")


def flex_gemm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    epilogue: Callable[[jax.Array], Result],
    *,
    transpose_b: bool = False,
    batch_dims: int = 0,
    group_sizes: ArrayLike | None = None,
    fast_math: bool = False,
    backend: str | None = None,
) -> Result:
    """`epilogue(jnp.dot(a, b, preferred_element_type=jnp.float32))`, in one kernel on Hopper GPUs.

    Args:
        a: Of shape `(..., K)`.
        b: Of shape `(K, N)`, and of the dtype of `a`. The kernel takes bfloat16 and float16. N may be
            several axes, as in `(K, heads, size)`, and the product then ends in those.
            Both factors may instead be `Quantized`, which stand for their `dequantize()`; see docs/fp8.md.
        epilogue: A `jax.numpy` function from the float32 `(..., N)` product to any pytree of arrays. It
            may close over arrays, and gradients reach them. docs/flex_gemm.md lists what can be fused.
        transpose_b: `b` is `(N, K)`. Unlike passing `b.T`, this copies nothing.
        batch_dims: So many leading axes of `a` lead `b` too, which then holds a matrix for each example.
        group_sizes: E integers that cut the rows of `a`, of shape `(M, K)`, into groups. `b` is then
            `(E, K, N)`, with a matrix for each group, and the product is `lax.ragged_dot(a, b, group_sizes)`.
        fast_math: The kernel may keep float32 where the epilogue rounds, and approximate `tanh`.
        backend: `"auto"`, `"cuda"` or `"reference"`; `None` takes the ambient choice.

    Example:
        def epilogue(acc):
            h = jax.nn.gelu(acc + bias)
            return h.astype(jnp.bfloat16), jnp.abs(h).reshape(M, -1, 128).max(-1)

        out, amax = jaxnorm.flex_gemm(a, b, epilogue)
    """
    backend, transpose_b = requested_backend(backend), checks.switch("transpose_b", transpose_b)
    fast_math = checks.switch("fast_math", fast_math)
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product, got {type(epilogue).__name__}.")
    if group_sizes is not None:
        a, b, groups = varying_alike(ragged.checked(a, b, group_sizes, transpose_b, batch_dims))
        term = Term(factor(a), factor(b, k_major=transpose_b))
        return _named(ragged.with_epilogue(term, groups, epilogue, backend, fast_math))
    a, b = varying_alike(_checked_factors(a, b, transpose_b, batch_dims))
    right = factor(b, k_major=transpose_b)
    columns = "n" * (len(right.shape) - batch_dims - 1)
    terms = [
        Term(factor(a), dataclasses.replace(right, roles=f"{columns}k" if transpose_b else f"k{columns}"))
    ]

    def in_plain_jax(reason: str = "") -> jax.Array:
        left, right = dequantized(terms[0])
        marked = mark_reference(left.values[0], "flex_gemm", backend, reason, sizes(terms))
        return _named(multiply(Term(factor(marked), right)))

    if backend == "reference":  # plain JAX, which has forward mode too
        return _named(epilogue(in_plain_jax()))

    graph, captured, tree = Graph.closure_converted(epilogue, accumulator_type(terms))
    if reason := why_impure(graph):
        results = graph(in_plain_jax(reason), *captured)
    else:
        results = Gemm(graph, backend, fast_math)(GemmInputs(terms, captured))
    return jax.tree.unflatten(tree, _named(results))


def _named(tree: Any) -> Any:
    return jax.tree.map(lambda array: checkpoint_name(array, CHECKPOINT_NAME), tree)


def _checked_factors(a: Any, b: Any, transpose_b: bool, batch_dims: int) -> tuple[Any, Any]:
    if isinstance(a, Quantized) != isinstance(b, Quantized):
        raise TypeError(
            "a and b must both be Quantized, or neither. Pass the plain one through jaxnorm.quantize, or "
            "call .dequantize(dtype) on the other."
        )
    if isinstance(a, Quantized):
        check_arrays(a)
        check_arrays(b)
        _check_shapes(a.values.shape, b.values.shape, transpose_b, batch_dims)
        if b.values.ndim > batch_dims + 2:
            raise ValueError(
                f"a Quantized b must be a matrix, or with batch_dims a batch of them, got shape "
                f"{b.values.shape}. Merge the axes of N before you quantise it, and reshape in the epilogue."
            )
        return with_one_gradient_path(a), with_one_gradient_path(b)
    a, b = checks.factors(a, b)
    _check_shapes(a.shape, b.shape, transpose_b, batch_dims)
    return a, b


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...], transpose_b: bool, batch_dims: Any) -> None:
    if not a:
        raise ValueError("a must have shape (..., K), got a scalar.")
    if type(batch_dims) is not int or not 0 <= batch_dims < len(a):
        raise ValueError(
            f"batch_dims must be an int from 0 to {len(a) - 1} for a of shape {a}, got {batch_dims!r}."
        )
    batch, own = a[:batch_dims], b[batch_dims:]
    if b[:batch_dims] != batch or len(own) < 2 or own[-1 if transpose_b else 0] != a[-1]:
        wanted = ", ".join(map(str, (*batch, "N", a[-1]) if transpose_b else (*batch, a[-1], "N")))
        hint = " N may be several axes. For a batch of matrices, pass batch_dims=." if len(b) > 2 else ""
        raise ValueError(f"b must have shape ({wanted}) for a of shape {a}, got {b}.{hint}")
