"""What a suite is made of. A suite is a function that returns a list of `Case`s and `Probe`s."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp

from benchmarks.load import Load


@dataclass(frozen=True)
class Random:
    """An input, drawn on the device from a normal distribution."""

    shape: tuple[int, ...]
    dtype: Any = jnp.bfloat16
    scale: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True)
class Integers:
    """An input such as token ids, drawn evenly from `[0, below)`."""

    shape: tuple[int, ...]
    below: int
    dtype: Any = jnp.int32


def types_of(inputs: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)


@dataclass(frozen=True)
class Contender:
    """One way to compute a case. Of several with one name, the fastest is reported.

    Attributes:
        function: Of the case's inputs. It is jitted, unless `needs` is given.
        setup: Untimed. Turns the inputs into the tuple of arguments that `function` gets instead.
        factor: Multiplies the time, as when a floor follows from a copy of a different size.
        needs: The module that a PyTorch peer imports. Such a peer gets tensors, and runs eagerly.
        takes: How many of the inputs it gets; by default all. Cases that begin alike then share its program.
        part: A name and a pattern. The device time of the kernels that match is also reported, by that name.
    """

    name: str
    function: Callable[..., Any]
    setup: Callable[..., tuple[Any, ...]] | None = None
    factor: float = 1.0
    needs: Literal["torch", "quack", "liger_kernel", "torchao"] | None = None
    takes: int | None = None
    part: tuple[str, str] | None = None


@dataclass(frozen=True)
class Case:
    """One row of a table.

    Attributes:
        inputs: A tuple of pytrees of `Random` and `Integers`.
        clock: "device" is the time for which a call keeps the GPU busy. "wall" includes launch gaps.
        scratch: Whether to report each JAX contender's scratch memory too.
        load: What else runs on the GPU while the wall clock times it.
    """

    name: str
    inputs: tuple[Any, ...]
    contenders: Sequence[Contender]
    clock: Literal["device", "wall"] = "device"
    scratch: bool = False
    load: Load = Load()  # noqa: RUF009 (it is a tuple)


def by_both_clocks(case: Case) -> list[Case]:
    """For whole steps. Back to back they run into the card's power limit, which hides memory time."""
    return [replace(case, name=f"{case.name}, {clock}", clock=clock) for clock in ("device", "wall")]


@dataclass(frozen=True)
class Probe:
    """Figures other than a call's time, such as that of compiling.

    Attributes:
        measure: Returns `(name, value)` for each figure.
        alone: Run it after the suite's cases, not beside them, since it uses the GPU.
    """

    name: str
    measure: Callable[[], list[tuple[str, float]]]
    alone: bool = False
