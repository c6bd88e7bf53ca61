"""Integer expressions of the form constant + sum(coefficient * variable)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Affine:
    """The variables are loops in a graph, index values in a tile program, registers in code."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(value: Affine | int | str) -> Affine:
        """Make a constant from an int, or a variable from a name."""
        if isinstance(value, Affine):
            return value
        return Affine(0, ((value, 1),)) if isinstance(value, str) else Affine(value)

    @staticmethod
    def sum(parts: Iterable[Affine | int]) -> Affine:
        constant = 0
        coefficients: dict[str, int] = {}
        for part in parts:
            if isinstance(part, int):
                constant += part
                continue
            constant += part.constant
            for name, coefficient in part.terms:
                coefficients[name] = coefficients.get(name, 0) + coefficient
        return Affine(constant, tuple(term for term in coefficients.items() if term[1]))

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.terms)

    def __add__(self, other: Affine | int) -> Affine:
        return Affine.sum((self, other))

    def __sub__(self, other: Affine | int) -> Affine:
        return Affine.sum((self, other * -1))

    def __mul__(self, factor: int) -> Affine:
        if factor == 0:
            return Affine()
        return Affine(self.constant * factor, tuple((n, c * factor) for n, c in self.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def substitute(self, values: Mapping[str, Affine]) -> Affine:
        """Replace the variables that `values` names and keep the others."""
        if not self.terms:
            return self
        parts = (values[n] * c if n in values else Affine(0, ((n, c),)) for n, c in self.terms)
        return Affine.sum((self.constant, *parts))

    def bounds(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """Return the least and greatest value as each variable runs from 0 to its extent - 1."""
        spans = [coefficient * (extents[name] - 1) for name, coefficient in self.terms]
        return (
            self.constant + sum(span for span in spans if span < 0),
            self.constant + sum(span for span in spans if span > 0),
        )

    def __str__(self) -> str:
        parts = [(c, name if abs(c) == 1 else f"{abs(c)} * {name}") for name, c in self.terms]
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
        return ("-" if parts[0][0] < 0 else "") + text[3:]
