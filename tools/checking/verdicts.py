"""What the value check finds. This needs no torch."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from npucc.ir.graph import Location

VERDICTS = {True: "passed", False: "failed", None: "inconclusive"}


@dataclass(frozen=True)
class OutputCheck:
    """The verdict on one tensor. `index`, `got` and `want` describe its worst element."""

    name: str
    passed: bool | None  # None if it could not be judged
    max_abs_error: float  # infinite if a shape, a dtype, a NaN or an infinity does not match
    tolerance: float = 0.0  # of the worst element
    basis: str = "equality"  # how the tolerance was derived
    reference_error: float | None = None  # PyTorch's own error against float64, if measured
    index: tuple[int, ...] | None = None
    got: float | None = None
    want: float | None = None
    problem: str | None = None  # why the elements could not be compared or judged
    end_to_end_error: float | None = None  # the largest distance from PyTorch in float64

    @property
    def verdict(self) -> str:
        return VERDICTS[self.passed]

    def unjudged(self, reason: str) -> "OutputCheck":
        """Give this verdict as inconclusive, unless it is a failure."""
        return replace(self, passed=None, problem=reason) if self.passed else self

    def to_dict(self) -> dict[str, Any]:
        """Give strict JSON: an error that is not finite is null, and such a value is text."""
        index = None if self.index is None else list(self.index)
        data = {"verdict": self.verdict, **asdict(self), "index": index}
        for key, value in data.items():
            if isinstance(value, float) and not math.isfinite(value):
                data[key] = str(value) if key in ("got", "want") else None
        return data


@dataclass(frozen=True)
class Fault:
    """The first layer that is wrong, and the stage of compilation that made it so."""

    stage: str
    layer: str
    operators: tuple[str, ...]
    source: str
    element: OutputCheck
    rank: int | None = None  # of the chip, if there are several

    @staticmethod
    def at(stage: str, location: Location, element: OutputCheck) -> "Fault":
        layer = location.module or location.operator or element.name
        layer += f"/{location.phase}" * (location.phase not in ("", "forward"))
        return Fault(stage, layer, tuple(location.operators), location.source, element)

    def to_dict(self) -> dict[str, Any]:
        element = self.element.to_dict()
        return {
            "stage": self.stage,
            "layer": self.layer,
            "operators": list(self.operators),
            "source": self.source,
            "rank": self.rank,
            "tensor": self.element.name,
            **{key: element[key] for key in ("index", "got", "want", "max_abs_error")},
        }


@dataclass(frozen=True)
class Check:
    """The verdict on a run: that on each output, and on any other tensor that did not pass."""

    outputs: tuple[OutputCheck, ...]
    fault: Fault | None = None
    accuracy: dict[str, Any] | None = None  # of a quantised model; it decides no verdict

    @property
    def worst(self) -> OutputCheck:
        """The tensor with the largest error, among those with the worst verdict."""

        def badness(each: OutputCheck) -> tuple[bool, bool, float]:
            return each.passed is False, each.passed is None, each.max_abs_error

        return max(self.outputs, key=badness, default=OutputCheck("outputs", True, 0.0))

    @property
    def passed(self) -> bool | None:
        return self.worst.passed

    @property
    def verdict(self) -> str:
        return self.worst.verdict

    def to_dict(self) -> dict[str, Any]:
        """Give the `check` field of a report."""
        return self.worst.to_dict() | {
            "outputs": [output.to_dict() for output in self.outputs],
            "fault": self.fault and self.fault.to_dict(),
        }


def mismatch(name: str, problem: str) -> OutputCheck:
    """Fail a tensor whose elements cannot be compared."""
    return OutputCheck(name, passed=False, max_abs_error=math.inf, problem=problem)


def unlike(
    name: str, got: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> OutputCheck | None:
    """Fail a tensor that has another shape or type than it should."""
    if got.shape != shape:
        return mismatch(name, f"the shape is {list(got.shape)}, but should be {list(shape)}")
    if got.dtype.name != dtype.name:
        return mismatch(name, f"the dtype is {got.dtype.name}, but should be {dtype.name}")
    return None
