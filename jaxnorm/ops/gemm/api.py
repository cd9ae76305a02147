"""The public `flex_gemm`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference.gemm import product, product_type
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops import checks
from jaxnorm.ops.gemm.op import CHECKPOINT_NAME, Gemm, GemmInputs, gemm_sizes
from jaxnorm.ops.notes import mark_reference
from jaxnorm.sharding import varying_alike

Result = TypeVar("Result")


def flex_gemm(
    a: ArrayLike,
    b: ArrayLike,
    epilogue: Callable[[jax.Array], Result],
    *,
    transpose_b: bool = False,
    fast_math: bool = False,
    backend: str | None = None,
) -> Result:
    """`epilogue(jnp.dot(a, b, preferred_element_type=jnp.float32))`, in one kernel on Hopper GPUs.

    Args:
        a: Of shape `(..., K)`.
        b: Of shape `(K, N)`, and of the dtype of `a`. The kernel takes bfloat16 and float16.
        epilogue: A `jax.numpy` function from the float32 `(..., N)` product to any pytree of arrays. It
            may close over arrays, and gradients reach them. docs/flex_gemm.md lists what can be fused.
        transpose_b: `b` is `(N, K)`. Unlike passing `b.T`, this copies nothing.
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
    a, b = varying_alike(_checked_factors(a, b, transpose_b))
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product, got {type(epilogue).__name__}.")
    if backend == "reference":  # plain JAX, which has forward mode too
        a = mark_reference(a, "flex_gemm", backend, sizes=gemm_sizes(b, transpose_b))
        return _named(epilogue(_named(product(a, b, transpose_b))))

    graph, captured, tree = Graph.closure_converted(epilogue, product_type(a, b, transpose_b))
    if culprits := sorted({equation.primitive.name for equation in graph.jaxpr.eqns if equation.effects}):
        reason = f"the epilogue has side effects or collectives ({', '.join(culprits)})"
        a = mark_reference(a, "flex_gemm", backend, reason, gemm_sizes(b, transpose_b))
        results = graph(_named(product(a, b, transpose_b)), *captured)
    else:
        results = Gemm(graph, transpose_b, backend, fast_math)(GemmInputs(a, b, captured))
    return jax.tree.unflatten(tree, _named(results))


def _named(tree: Any) -> Any:
    return jax.tree.map(lambda array: checkpoint_name(array, CHECKPOINT_NAME), tree)


def _checked_factors(a: Any, b: Any, transpose_b: bool) -> tuple[jax.Array, jax.Array]:
    a, b = checks.float_array("a", a), checks.float_array("b", b)
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}. Cast one with .astype.")
    if a.ndim == 0:
        raise ValueError("a must have shape (..., K), got a scalar.")
    if b.ndim != 2 or b.shape[transpose_b] != a.shape[-1]:
        wanted = f"(N, {a.shape[-1]})" if transpose_b else f"({a.shape[-1]}, N)"
        raise ValueError(f"b must have shape {wanted} for a of shape {a.shape}, got {b.shape}.")
    return a, b
