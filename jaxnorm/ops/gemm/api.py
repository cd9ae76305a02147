"""The public `flex_gemm`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxnorm.backends.choice import requested_backend
from jaxnorm.backends.reference.gemm import product
from jaxnorm.compiler.graph import Graph
from jaxnorm.ops import checks
from jaxnorm.ops.explain import mark_reference
from jaxnorm.ops.gemm.vjp import CHECKPOINT_NAME, Options, differentiable_gemm
from jaxnorm.sharding import varying_alike

Result = TypeVar("Result")


def flex_gemm(
    a: ArrayLike,
    b: ArrayLike,
    epilogue: Callable[[jax.Array], Result],
    *,
    transpose_b: bool = False,
    backend: str | None = None,
) -> Result:
    """`epilogue(jnp.dot(a, b, preferred_element_type=jnp.float32))`, in one kernel on Hopper GPUs.

    Args:
        a: Of shape `(..., K)`.
        b: Of shape `(K, N)`, and of the dtype of `a`. The kernel takes bfloat16 and float16.
        epilogue: A `jax.numpy` function from the float32 `(..., N)` product to any pytree of arrays. It
            may close over arrays, and gradients reach them. docs/flex_gemm.md lists what can be fused.
        transpose_b: `b` is `(N, K)`. Unlike passing `b.T`, this copies nothing.
        backend: `"auto"`, `"cuda"` or `"reference"`; `None` takes the ambient choice.

    Example:
        def epilogue(acc):
            h = jax.nn.gelu(acc + bias)
            return h.astype(jnp.bfloat16), jnp.abs(h).reshape(M, -1, 128).max(-1)

        out, amax = jaxnorm.flex_gemm(a, b, epilogue)
    """
    return call(differentiable_gemm, a, b, epilogue, transpose_b, backend)


def call(
    gemm: Callable[..., list[jax.Array]],
    a: ArrayLike,
    b: ArrayLike,
    epilogue: Callable[[jax.Array], Result],
    transpose_b: bool,
    backend: str | None,
) -> Result:
    """`flex_gemm` through `differentiable_gemm`, or `bare_gemm` for a caller with a gradient of its own."""
    backend, transpose_b = requested_backend(backend), checks.switch("transpose_b", transpose_b)
    a, b = varying_alike(_checked_factors(a, b, transpose_b))
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product, got {type(epilogue).__name__}.")
    if backend == "reference":
        a = mark_reference(a, "flex_gemm", backend)
        return _named(epilogue(_named(product(a, b, transpose_b))))

    (acc_type,) = jax.make_jaxpr(partial(product, transpose_b=transpose_b))(a, b).out_avals
    closed, shapes = jax.make_jaxpr(epilogue, return_shape=True)(acc_type)

    def explicit(acc: jax.Array, *captured: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, captured, acc)

    if culprits := sorted({equation.primitive.name for equation in closed.eqns if equation.effects}):
        reason = f"the epilogue has side effects or collectives ({', '.join(culprits)})"
        a = mark_reference(a, "flex_gemm", backend, reason)
        results = explicit(_named(product(a, b, transpose_b)), *closed.consts)
    else:
        traced = Graph(explicit, acc_type, *closed.consts)
        # The product is traced again later, when a `with jax.default_matmul_precision` may have ended.
        options = Options(transpose_b, jax.default_matmul_precision.value, backend)
        results = gemm(traced, options, a, b, *closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), _named(results))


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
