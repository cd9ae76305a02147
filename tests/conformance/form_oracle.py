"""The norm forms and their gradients, derived by hand, in float64 NumPy. It shares no code with jaxnorm.

Each form takes its arrays and options by name. It returns its results, and a function from their
cotangents to the terms of each array's gradient, not yet summed over the axes that it is broadcast along.
"""

import numpy as np

from tests.conformance.bounded import Bounded


def _norm(v, weight, options):
    rstd = ((v * v).mean((-1,)) + options.get("eps", 1e-6)).rsqrt()
    h = v * rstd
    gain = Bounded.of(1.0) if weight is None else weight + np.float32(options.get("weight_offset", 0))

    def pullback(dy):
        dh = dy * gain
        return (dh - h * (dh * h).mean((-1,))) * rstd, dy * h

    return h * gain, pullback


def gated_rms_norm(x, gate, weight=None, gate_first=False, **options):
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    normalised, norm_pullback = _norm(x * silu if gate_first else x, weight, options)

    def pullback(dy):
        dv, dweight = norm_pullback(dy if gate_first else dy * silu)
        dsilu = dv * x if gate_first else dy * normalised
        dgate = dsilu * sigmoid + dsilu * gate * (sigmoid * (Bounded.of(1.0) - sigmoid))
        return {"x": dv * silu if gate_first else dv, "gate": dgate, "weight": dweight}

    return [normalised if gate_first else normalised * silu], pullback


def rms_norm_add(x, residual, weight=None, **options):
    normalised, norm_pullback = _norm(x, weight, options)
    return [residual + normalised], lambda dy: dict(
        zip(("x", "weight", "residual"), (*norm_pullback(dy), dy), strict=True)
    )


def sandwich_rms_norm(x, residual, post_weight=None, weight=None, **options):
    (stream,), first_pullback = rms_norm_add(x, residual, post_weight, **options)
    y, second_pullback = _norm(stream, weight, options)

    def pullback(dy, dstream):
        dv, dweight = second_pullback(dy)
        # Autodiff may add the stream's cotangent between the terms of dv, so it is rounded more than once.
        first = first_pullback(dv + (dstream + 0.0 + 0.0))
        return first | {"post_weight": first["weight"], "weight": dweight}

    return [y, stream], pullback


def rotary_rms_norm(x, cos, sin, weight=None, interleaved=False, **options):
    pairs = np.arange(cos.value.shape[-1])
    firsts, seconds = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))

    def halves(v):
        return v.moved(lambda a: a[..., firsts]), v.moved(lambda a: a[..., seconds])

    def turned(v, sin):
        (a, b), result = halves(v), v.moved(np.copy)
        for columns, part in ((firsts, a * cos - b * sin), (seconds, b * cos + a * sin)):
            result.value[..., columns], result.error[..., columns] = part.value, part.error
        return result

    normalised, norm_pullback = _norm(x, weight, options)

    def pullback(dy):
        dx, dweight = norm_pullback(turned(dy, Bounded(-sin.value)))
        (a, b), (da, db) = halves(normalised), halves(dy)
        return {"x": dx, "weight": dweight, "cos": da * a + db * b, "sin": db * a - da * b}

    return [turned(normalised, sin)], pullback
