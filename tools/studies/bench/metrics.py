"""From what a benchmark printed to its metrics."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from npucc.tools.studies.bench.arithmetic import Expression
from npucc.tools.studies.bench.schema import Measured
from npucc.tools.studies.bench.suite import Variant

_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": fmean,
    "final": lambda values: values[-1],
    "value": lambda values: values[0],
    "min": min,
    "max": max,
}
_EXPONENT = re.compile(r"[eE][+-]?\d")


def measure(
    variant: Variant, logs: Sequence[Path], processes: int
) -> tuple[dict[str, float], list[str]]:
    """Return the metrics that have a value, and why each of the others has none."""
    benchmark = variant.benchmark
    values: dict[str, float] = {}
    reasons = []
    for name in [*benchmark.measured, *benchmark.derived]:
        try:
            if name in benchmark.measured:
                value = _reduced(name, benchmark.measured[name], logs)
                value *= processes if name == "throughput" else 1
            else:
                value = _derived(benchmark.derived[name].expr, values, variant.parameters)
            if not math.isfinite(value):
                raise ValueError(f"it is {value}")
            values[name] = value
        except (ArithmeticError, TypeError, ValueError) as error:
            reasons.append(f"no '{name}': {error}")
    return values, reasons


def lines_of(logs: Sequence[Path]) -> Iterator[str]:
    for log in logs:
        with log.open(encoding="utf-8", errors="replace") as file:
            yield from (line.removesuffix("\n") for line in file)


def _reduced(name: str, metric: Measured, logs: Sequence[Path]) -> float:
    values = list(_matches(name, metric.regexp, logs))
    if not values:
        raise ValueError(f"nothing printed matches '{metric.regexp}'")
    if len(values) <= metric.skip:
        raise ValueError(f"skip is {metric.skip}, and there are only {len(values)} match(es)")
    if metric.reduction_type == "mean":
        # The worst go, which are not always the first.
        values = sorted(values, reverse=name == "latency")[metric.skip :]
    return _REDUCTIONS[metric.reduction_type](values)


def _matches(name: str, regexp: str, logs: Sequence[Path]) -> Iterator[float]:
    pattern, diverged = re.compile(regexp), _not_finite(regexp)
    for line in lines_of(logs):
        if diverged and (match := diverged.search(line)):
            raise ValueError(f"it is not a finite number in '{match[0]}'")
        for match in pattern.finditer(line):
            value = _number(match[pattern.groups] or "")
            if _EXPONENT.match(line, match.end(pattern.groups)):
                message = f"the pattern of '{name}' cuts the exponent off a number: '{regexp}'"
                warnings.warn(message, stacklevel=1)
            yield value


def _not_finite(regexp: str) -> re.Pattern[str] | None:
    r"""Find NaN or infinity where the number belongs, which `loss: (\d*\.\d*)` would pass over."""
    for opening in re.finditer(r"\(", regexp):
        label = regexp[: opening.start()]
        try:
            ends_in_group = re.compile(regexp[opening.start() :]).groups == 1
            is_group = not re.match(r"\(\?(?!P<)", regexp[opening.start() :])
            if ends_in_group and is_group and re.compile(label) and not re.match(label, ""):
                return re.compile(rf"{label}[+-]?(?i:nan|inf|infinity)\b")
        except re.error:
            continue
    return None


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"'{text[:40]}' is not a number") from None
    if not math.isfinite(number):
        raise ValueError(f"it is not a finite number in '{text}'")
    return number


def _derived(text: str, metrics: Mapping[str, float], parameters: Mapping[str, str]) -> float:
    expression = Expression(text)
    if missing := [n for n in expression.names if n not in metrics and n not in parameters]:
        raise ValueError(f"it needs '{missing[0]}'")
    return expression.value(
        {n: metrics[n] if n in metrics else _number(parameters[n]) for n in expression.names}
    )
