"""Quantities with units, and the base of every validated section of a file that users type."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Annotated, Any

from pydantic import AllowInfNan, BaseModel, BeforeValidator, ConfigDict, PlainSerializer

_QUANTITY = re.compile(r"([+-]?(?:\d[\d_]*+\.?\d*+|\.\d++)(?:[eE][+-]?\d{1,3})?) ?(\D*)", re.ASCII)
_DECIMAL = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_PREFIXES = _DECIMAL | _BINARY


@dataclass(frozen=True, eq=False)
class Dimension:
    """One kind of quantity: how it is read and how it is written."""

    noun: str
    example: str
    units: Mapping[str, int | Fraction]
    written_units: tuple[str, ...]
    whole: bool = False

    def parse(self, value: object) -> int | float:
        """Read a quantity into base units. A bare number is in base units already."""
        if isinstance(value, Real) and not isinstance(value, bool):
            value = str(value)
        if not isinstance(value, str):
            raise ValueError(f"expected a {self.noun}, such as {self.example}")
        if re.search(r"\d,\d", value):
            raise ValueError("a comma in a number is ambiguous; use a point for decimals only")
        match = _QUANTITY.fullmatch(" ".join(value.split()))
        if not match:
            raise ValueError(f"expected a {self.noun}, such as {self.example}")
        exact = Fraction(match[1].replace("_", "")) * self._scale(match[2].replace(" ", ""))
        if abs(exact) > 10**30:
            raise ValueError(f"too large for a {self.noun}")
        if not self.whole:
            return float(exact)
        if exact.denominator != 1:
            raise ValueError(f"not a whole number of bytes; the nearest is {round(exact)}B")
        return int(exact)

    def format(self, value: float) -> str:
        """Write the shortest text that parses back to exactly this value."""
        exact = Fraction(str(value))
        if not exact:
            return "0" + next(unit for unit in self.written_units if self.units[unit] == 1)
        texts = []
        for unit in self.written_units:
            scaled = exact / self.units[unit]
            number = Decimal(scaled.numerator) / scaled.denominator
            if Fraction(number) == scaled and (abs(scaled) >= 1 or unit == self.written_units[-1]):
                texts.append(f"{number:f}{unit}")
        return min(texts, key=len)

    def _scale(self, unit: str) -> int | Fraction:
        if not unit:
            return 1
        if unit in self.units:
            return self.units[unit]
        alike = {self.units[name]: name for name in self.units if name.lower() == unit.lower()}
        if re.fullmatch(r"[kmgt]b", unit, re.IGNORECASE) or len(alike) > 1:
            prefix = unit[0].upper().replace("K", "k")
            choices = sorted(alike.values()) if len(alike) > 1 else [f"{prefix}B"]
            raise ValueError(
                f"the unit '{unit}' is ambiguous, since b means bits and B bytes; "
                f"write {' or '.join(choices)} (an i, as in MiB, makes it a power of 1024)"
            )
        if alike:
            return next(iter(alike))
        raise ValueError(
            f"'{unit}' is not a unit of {self.noun}; use one of {', '.join(self.written_units)}"
        )


def _prefixed(unit: str, scale: int | Fraction = 1) -> dict[str, int | Fraction]:
    return {prefix + unit: factor * scale for prefix, factor in _PREFIXES.items()}


_BIT = Fraction(1, 8)
SIZE = Dimension(
    "size",
    "16MiB",
    _prefixed("B") | {"byte": 1, "bytes": 1},
    ("TiB", "GiB", "MiB", "KiB", "TB", "GB", "MB", "kB", "B"),
    whole=True,
)
FREQUENCY = Dimension(
    "frequency",
    "940MHz",
    {prefix + "Hz": factor for prefix, factor in _DECIMAL.items()},
    ("GHz", "MHz", "kHz", "Hz"),
)
BANDWIDTH = Dimension(
    "bandwidth",
    "12.5GB/s or 100Gb/s",
    _prefixed("B/s")
    | _prefixed("Bps")
    | _prefixed("b/s", _BIT)
    | _prefixed("bps", _BIT)
    | _prefixed("bit/s", _BIT),
    ("TB/s", "GB/s", "MB/s", "kB/s", "B/s"),
)
DURATION = Dimension(
    "duration",
    "5ms",
    {
        "s": 1,
        "ms": Fraction(1, 10**3),
        **dict.fromkeys(("us", "µs", "μs"), Fraction(1, 10**6)),
        "ns": Fraction(1, 10**9),
        "ps": Fraction(1, 10**12),
    },
    ("s", "ms", "us", "ns", "ps"),
)
ENERGY = Dimension(
    "energy",
    "0.6pJ",
    {
        "J": 1,
        **dict.fromkeys(("uJ", "µJ", "μJ"), Fraction(1, 10**6)),
        "nJ": Fraction(1, 10**9),
        "pJ": Fraction(1, 10**12),
        "fJ": Fraction(1, 10**15),
    },
    ("J", "uJ", "nJ", "pJ"),
)
POWER = Dimension("power", "40W", {"kW": 1000, "W": 1, "mW": Fraction(1, 1000)}, ("W", "mW"))


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError("a comma in a number is ambiguous; use a point for decimals only")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("expected a finite number")
    return value


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Bytes = Annotated[int, BeforeValidator(SIZE.parse), PlainSerializer(SIZE.format), SIZE]
Hertz = Annotated[
    float, BeforeValidator(FREQUENCY.parse), PlainSerializer(FREQUENCY.format), FREQUENCY
]
BytesPerSecond = Annotated[
    float, BeforeValidator(BANDWIDTH.parse), PlainSerializer(BANDWIDTH.format), BANDWIDTH
]
Seconds = Annotated[
    float, BeforeValidator(DURATION.parse), PlainSerializer(DURATION.format), DURATION
]
Joules = Annotated[float, BeforeValidator(ENERGY.parse), PlainSerializer(ENERGY.format), ENERGY]
Watts = Annotated[float, BeforeValidator(POWER.parse), PlainSerializer(POWER.format), POWER]
Count = Annotated[int, BeforeValidator(_plain_number)]
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_plain_number)]
AnyCase = BeforeValidator(_fold_case)
"""Annotation for a choice among lower-case words: `Annotated[Literal["ws", "os"], AnyCase]`."""


class Section(BaseModel):
    """A frozen group of keys. Attributes carry units (`size_bytes`); files use the aliases."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)

    def unused_keys(self) -> Mapping[str, str]:
        """Map each optional key that has no effect here to the sibling key that decides that.

        The loader refuses such a key when it is given, and drops it when it is only inherited.
        """
        return {}
