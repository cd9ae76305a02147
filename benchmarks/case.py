"""What a suite is made of. A suite is a function that returns a list of `Case`s and `Probe`s."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp


@dataclass(frozen=True)
class Random:
    """An input, drawn on the device from a normal distribution."""

    shape: tuple[int, ...]
    dtype: Any = jnp.bfloat16
    scale: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True)
class Contender:
    """One way to compute a case. Of several with one name, the fastest is reported.

    Attributes:
        function: Of the case's inputs. It is jitted, unless `needs` is given.
        setup: Untimed. Turns the inputs into the tuple of arguments that `function` gets instead.
        factor: Multiplies the time, as when a floor follows from a copy of a different size.
        needs: The module that a PyTorch peer imports. Such a peer gets tensors, and runs eagerly.
        takes: How many of the inputs it gets; by default all. Cases that begin alike then share its program.
    """

    name: str
    function: Callable[..., Any]
    setup: Callable[..., tuple[Any, ...]] | None = None
    factor: float = 1.0
    needs: Literal["torch", "quack"] | None = None
    takes: int | None = None


@dataclass(frozen=True)
class Target:
    """A bound on the ratio between `subject` and `peer`: see `at_most` and `faster`."""

    peer: str
    bound: float
    speedup: bool
    subject: str = "jaxnorm"
    quantity: Literal["microseconds", "scratch_mib"] = "microseconds"


def at_most(ratio: float, peer: str, **fields: Any) -> Target:
    return Target(peer, ratio, False, **fields)


def faster(ratio: float, peer: str, **fields: Any) -> Target:
    return Target(peer, ratio, True, **fields)


@dataclass(frozen=True)
class Case:
    """One row of a table.

    Attributes:
        inputs: A tuple of pytrees of `Random`.
        clock: "device" is the time for which a call keeps the GPU busy. "wall" includes launch gaps.
    """

    name: str
    inputs: tuple[Any, ...]
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    clock: Literal["device", "wall"] = "device"


@dataclass(frozen=True)
class Probe:
    """Figures that need no GPU time. `measure` returns `(name, value, upper limit)` for each."""

    name: str
    measure: Callable[[], list[tuple[str, float, float]]]
