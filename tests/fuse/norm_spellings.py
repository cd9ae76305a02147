"""Ways to write a norm. Each takes `(x, weight, bias)`."""

import random

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

EPS = 1e-2  # large enough that a misplaced eps shows in float32
F32 = jnp.float32


def mean_square(x):
    return jnp.mean(x * x, -1, keepdims=True)


def rstd(x):
    return lax.rsqrt(mean_square(x) + EPS)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def cast_before_weight(x, w, b):
    wide = x.astype(F32)
    return w.astype(x.dtype) * (wide * rstd(wide)).astype(x.dtype)


def zero_centred_weight(x, w, b):
    wide = x.astype(F32)
    return (wide * rstd(wide)).astype(x.dtype) * (1.0 + w.astype(x.dtype))


def weight_by_einsum(x, w, b):
    wide = x.astype(F32)
    return jnp.einsum("...k,k->...k", (wide * rstd(wide)).astype(x.dtype), w.astype(x.dtype) + 0.0)


def weight_first(x, w, b):
    return (w.astype(x.dtype) * x / jnp.sqrt(mean_square(x.astype(F32)) + EPS)).astype(x.dtype)


def folded_shift(x, w, b):
    scale = w * lax.rsqrt(x.var(-1, keepdims=True) + EPS)
    return x * scale + (b - x.mean(-1, keepdims=True) * scale)


def reused_result(x, w, b):
    y = x * rstd(x)
    return y + y * w


def over_two_axes(x, w, b):
    return x * lax.rsqrt(jnp.mean(x**2, (-2, -1), keepdims=True) + EPS) * w


RMS_NORMS = {
    "cast before the weight": cast_before_weight,
    "zero-centred weight": zero_centred_weight,
    "weight by einsum": weight_by_einsum,
    "weight first": weight_first,
    "reused result": reused_result,
    "two axes": over_two_axes,
    "unit length": lambda x, w, b: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "scalar weight": lambda x, w, b: x * rstd(x) * 0.5 - 3.0,
    "mapped": lambda x, w, b: jax.vmap(jax.vmap(lambda row: w * row / jnp.sqrt(row @ row + EPS)))(x),
}

LAYER_NORMS = {
    "standardize": lambda x, w, b: jax.nn.standardize(x, epsilon=EPS) * w + b,
    "std": lambda x, w, b: centred(x) / x.std(-1, keepdims=True) * w - 2 * b,
    "N - 1": lambda x, w, b: centred(x) * lax.rsqrt(x.var(-1, keepdims=True, ddof=1) + EPS) * w + b,
    "folded shift": folded_shift,
}


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def statistic_returned(x, w, b):
    scale = rstd(x)
    return x * scale * w, scale


# Each with a part of its reason. `x` is a cube, so that every wrong axis has the right size.
NEAR_MISSES = {
    "eps outside": (lambda x, w, b: x / (jnp.sqrt(mean_square(x)) + EPS), "outside the root"),
    "eps as a floor": (lambda x, w, b: x * lax.rsqrt(jnp.maximum(mean_square(x), 1.0)), "`max`"),
    "negative eps": (lambda x, w, b: x * lax.rsqrt(mean_square(x) - EPS), "non-negative eps"),
    "traced eps": (lambda x, w, b: x * lax.rsqrt(mean_square(x) + w[0] ** 2), "traced value"),
    "another array": (lambda x, w, b: jnp.sin(x) * rstd(x), "other than the rows"),
    "another row": (lambda x, w, b: x * rstd(x).swapaxes(0, 1), "other than the rows"),
    "no keepdims": (lambda x, w, b: x * rstd(x)[..., 0], "other than the rows"),
    "not centred": (lambda x, w, b: x * lax.rsqrt(x.var(-1, keepdims=True) + EPS), "not the normalised"),
    "centred late": (lambda x, w, b: centred(x) * rstd(x), "not the normalised"),
    "times the root": (lambda x, w, b: x * jnp.sqrt(mean_square(x) + EPS), "not the normalised"),
    "returned": (statistic_returned, "used elsewhere"),
    "stopped": (lambda x, w, b: x * lax.stop_gradient(rstd(x)), "`stop_gradient`"),
    "named": (lambda x, w, b: x * lax.rsqrt(checkpoint_name(mean_square(x), "s") + EPS), "`name`"),
    "custom_vjp": (lambda x, w, b: x * doubled_gradient(rstd(x)), "`custom_vjp_call`"),
    "middle axis": (lambda x, w, b: x * lax.rsqrt(jnp.mean(x * x, 1, keepdims=True)), "not the last"),
}

# Each changes the value or the gradient of a step, or must be kept for another reason.
MUTATIONS = (
    lax.stop_gradient,
    doubled_gradient,
    jnp.abs,
    jnp.tanh,
    lambda a: a * 1.25,
    lambda a: a + 0.25,
    lambda a: a * a,
    lambda a: jnp.maximum(a, 0),
    lambda a: jnp.maximum(a, 0.75),
    lambda a: a.swapaxes(0, 1) if a.ndim > 1 else a[::-1],
    lambda a: a.swapaxes(0, -1),
    lambda a: a.mean(0, keepdims=True),
    lambda a: checkpoint_name(a, "kept"),
)


def random_norm(seed, mutate=False):
    """`(function, center)`. With `mutate`, one step is changed or also returned. `x` must then be a cube."""
    center = random.Random(seed).random() < 0.5

    def function(x, w, b):
        rng, returned = random.Random(f"spelling {seed}"), []
        target = rng.choice(["x", "mean", "centred", "squares", "variance", "root", "weight", "y"])
        mutation = rng.choice([*MUTATIONS, lambda a: returned.append(a) or a])
        width, dtype = x.shape[-1], x.dtype

        def pick(*choices):
            return rng.choice(choices)()

        def step(name, value):
            return mutation(value) if mutate and name == target else value

        def mean(a):
            return pick(
                lambda: a.mean(-1, keepdims=True),
                lambda: a.mean(-1)[..., None],
                lambda: a.sum(-1).reshape(*a.shape[:-1], 1) / width,
                lambda: (1 / width) * a.sum(-1, keepdims=True, dtype=F32),
                lambda: (a / width).sum(-1, keepdims=True),
            )

        def squares(a):
            power = pick(lambda: a * a, lambda: a**2, lambda: a**2.0, lambda: jnp.square(jnp.abs(a)))
            return step("squares", power)

        wide = pick(lambda: x, lambda: x.astype(F32), lambda: x.astype(F32))
        v = pick(lambda: wide, lambda: x.astype(F32), lambda: x)
        wide = step("x", wide)
        if center:
            average = step("mean", mean(wide))
            v = step("centred", v - average)
            variance = pick(
                lambda: mean(jnp.square(v)),
                lambda: wide.var(-1, keepdims=True),
                lambda: jnp.maximum(0, mean(squares(wide)) - average**2),
            )
        else:
            variance = pick(
                lambda: mean(squares(wide)),
                lambda: mean(squares(wide)),
                lambda: jnp.einsum("...d,...d->...", wide, wide)[..., None] / width,
            )
        variance = step("variance", variance)
        radicand = pick(lambda: variance + EPS, lambda: EPS + variance)
        w = pick(lambda: w, lambda: w.astype(dtype), lambda: w[None, None])
        w = step("weight", pick(lambda: w, lambda: 1 + w, lambda: w + 0.0, lambda: 0.5 * w))
        if rng.random() < 0.3:
            root = step("root", pick(lambda: jnp.sqrt(radicand), lambda: radicand**0.5))
            y = pick(lambda: v / root * w, lambda: w * v / root, lambda: v * (w / root))
        else:
            inverse = pick(
                lambda: lax.rsqrt(radicand),
                lambda: radicand**-0.5,
                lambda: 1 / jnp.sqrt(radicand),
                lambda: jnp.reciprocal(jnp.sqrt(radicand)),
            )
            inverse = step("root", inverse)
            y = pick(
                lambda: step("y", v * inverse) * w,
                lambda: w * (inverse * v).astype(dtype),
                lambda: v * (inverse * w),
                lambda: (v * w) * inverse.astype(dtype),
            )
        return pick(lambda: y, lambda: y + b).astype(dtype), returned

    return function, center
