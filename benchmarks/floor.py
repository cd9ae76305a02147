"""The time to stream an operation's bytes. No one spelling is the fastest on every card, so each is tried."""

import jax.numpy as jnp
from jax import lax

from benchmarks.case import Contender


def _negate(x):
    return -x


def _memcpy(x):
    return jnp.copy(x)


def _add_halves(x):
    """Three quarters of a copy's bytes."""
    return jnp.add(*x.reshape(2, -1))


def _add(x, *others):
    return x + others[-1]


def _negate_then_add(x, *others):
    y, x, others = lax.optimization_barrier((-x, x, others))
    return y, _add(x, *others)


def copy(factor=1.0):
    """One read and one write of the first input, times `factor`.

    Beside the copies stands a stricter bound: the same bytes at the rate of an add, which reads more
    than it writes and so turns the memory bus around less often.
    """
    return [
        Contender("floor", _negate, factor=factor, takes=1),
        Contender("floor", _memcpy, factor=factor, takes=1),
        Contender("at an add's rate", _add_halves, factor=factor * 4 / 3, takes=1),
        Contender("floor", _negate, factor=factor, needs="torch", takes=1),
    ]


def add():
    """Two reads and one write: the sum of the first input and the last."""
    return [Contender("floor", _add), Contender("floor", _add, needs="torch")]


def copy_and_add():
    return [
        Contender("floor", _negate_then_add),
        Contender("floor", _add, factor=5 / 3),
        Contender("floor", lambda *inputs: (_negate(inputs[0]), _add(*inputs)), needs="torch"),
    ]
