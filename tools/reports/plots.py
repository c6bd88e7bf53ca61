"""The geometry of scatter and line plots."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

TONES = ("blue", "orange", "green", "purple", "red", "teal")


class Marker(NamedTuple):
    x: float
    y: float
    label: str = ""
    radius: float = 4


class Series(NamedTuple):
    name: str  # empty for one that is not in the legend
    tone: str
    points: Sequence[Marker]
    style: Literal["dots", "faint", "line", "guide"] = "dots"


class Axis(NamedTuple):
    title: str
    form: Callable[[float], str] = "{:g}".format
    log_base: int | None = None  # a linear axis starts at 0


@dataclass(frozen=True)
class Scale:
    ticks: Sequence[float]  # the first and last are its ends
    is_log: bool
    pixels: tuple[int, int]

    def __call__(self, value: float) -> float:
        warp = math.log if self.is_log else float
        low, high = warp(self.ticks[0]), warp(self.ticks[-1])
        start, end = self.pixels
        return round(start + (warp(value) - low) / (high - low) * (end - start), 1)


@dataclass(frozen=True)
class Plot:
    kind: ClassVar = "plot"
    width: ClassVar = 540
    height: ClassVar = 320
    title: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    note: str = ""

    @cached_property
    def x(self) -> Scale:
        values = (point.x for series in self.series for point in series.points)
        return _scale(self.x_axis, values, (74, self.width - 24))

    @cached_property
    def y(self) -> Scale:
        values = (point.y for series in self.series for point in series.points)
        return _scale(self.y_axis, values, (self.height - 44, 12))

    @property
    def legend(self) -> list[tuple[str, str]]:
        return [(each.name, each.tone) for each in self.series if each.name and each.points]


def _scale(axis: Axis, numbers: Iterable[float], pixels: tuple[int, int]) -> Scale:
    values = list(numbers) or [1.0]
    if base := axis.log_base:
        low = math.floor(round(math.log(min(values), base), 9))
        high = max(math.ceil(round(math.log(max(values), base), 9)), low + 1)
        stride = math.ceil((high - low) / 8)
        return Scale([base**n for n in range(low, high + stride, stride)], True, pixels)
    most = max(values) or 1.0
    decade = 10.0 ** math.floor(math.log10(most / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if most <= 6 * decade * factor)
    return Scale([step * n for n in range(math.ceil(most / step) + 1)], False, pixels)
