"""Polynomials over named symbols, with float coefficients."""

from collections.abc import Iterable, Mapping

import numpy as np

Monomial = tuple[str, ...]  # sorted, with a symbol repeated for each power: ("mean", "x", "x")

# Terms cancel if they agree to a few float32 roundings, so that `sum(x) * (1 / 768)` is the mean.
_CANCELS = 2.0**-22


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            total = self.terms.pop(monomial, 0.0) + coefficient
            if abs(total) > _CANCELS * abs(coefficient):
                self.terms[monomial] = total

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * -1.0

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        factor = other if isinstance(other, Polynomial) else number(other)
        return Polynomial(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in factor.terms.items()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and not (self - other).terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __repr__(self) -> str:
        return " + ".join("*".join((f"{c:g}", *monomial)) for monomial, c in self.terms.items()) or "0"

    @property
    def symbols(self) -> set[str]:
        return {name for monomial in self.terms for name in monomial}

    @property
    def lone_symbol(self) -> str | None:
        """The symbol's name, if the polynomial is one symbol and nothing else."""
        return next((name for name in self.symbols if self == symbol(name)), None)

    def coefficient(self, *monomial: str) -> float:
        """The coefficient of one term. With no arguments, that is the constant term."""
        return self.terms.get(tuple(sorted(monomial)), 0.0)

    def divide(self, name: str) -> "tuple[Polynomial, Polynomial]":
        """`(quotient, remainder)` such that `self == quotient * symbol(name) + remainder`."""
        quotient, remainder = [], []
        for monomial, coefficient in self.terms.items():
            if name in monomial:
                at = monomial.index(name)
                quotient.append((monomial[:at] + monomial[at + 1 :], coefficient))
            else:
                remainder.append((monomial, coefficient))
        return Polynomial(quotient), Polynomial(remainder)

    def substitute(self, values: "Mapping[str, Polynomial]") -> "Polynomial":
        total = Polynomial()
        for monomial, coefficient in self.terms.items():
            term = number(coefficient)
            for name in monomial:
                term *= values[name] if name in values else symbol(name)
            total += term
        return total


def number(value: float) -> Polynomial:
    return Polynomial([((), value)])


def tidy(factor: float) -> float:
    """Drops what rounding leaves of a factor such as `768 * (1 / 768)`, which would cost a multiplication."""
    return 1.0 if number(factor) == number(1.0) else factor


def fit_float32(*constants: float) -> bool:
    """Whether folded constants survive in a kernel. A subnormal one may be flushed to zero."""
    limits = np.finfo(np.float32)
    return all(c == 0 or float(limits.tiny) <= abs(c) <= float(limits.max) for c in constants)


def symbol(name: str) -> Polynomial:
    return Polynomial([((name,), 1.0)])
