"""Numbers with units, to three figures, for people."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def size(size_bytes: float) -> str:
    """Spell a size in powers of ten, like the bandwidths beside it."""
    return _scaled(size_bytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T", "P")).rstrip()


def joules(amount: float) -> str:
    return _scaled(amount * 1e12, ("pJ", "nJ", "µJ", "mJ", "J", "kJ"))


def watts(power: float) -> str:
    return _scaled(power * 1e3, ("mW", "W", "kW"))


def percent(share: float) -> str:
    return f"{share:.1%}"


def _scaled(number: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if abs(number) < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:.3g} {units[-1]}" if number < 999.5 else f"{number:,.0f} {units[-1]}"
