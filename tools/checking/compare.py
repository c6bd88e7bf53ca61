"""Comparing computed arrays with wanted ones. Needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

DEFAULT_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""Allowed error as a fraction of the largest wanted magnitude, where no model is at hand."""

_MASK_MAGNITUDE = 1e9
_MASK_GAP = 1e3
_MASK_STEPS = 4


@dataclass(frozen=True)
class OutputCheck:
    """The verdict on one output. `index`, `got` and `want` describe its worst element."""

    name: str
    passed: bool
    max_abs_error: float
    """Infinite if a shape, a dtype, a NaN or an infinity does not match."""
    tolerance: float = 0.0
    basis: str = "equality"
    """How the tolerance was derived."""
    reference_error: float | None = None
    """PyTorch's own error against float64, where it was measured."""
    index: tuple[int, ...] | None = None
    got: float | None = None
    want: float | None = None
    problem: str | None = None
    """Why the elements could not be compared at all."""

    def describe(self) -> str:
        """One line for the terminal."""
        if self.problem:
            return f"{self.name}: {self.problem}"
        if self.passed:
            return f"largest error {self.max_abs_error:.3g}, tolerance {self.tolerance:.3g}"
        return (
            f"{self.name} at {list(self.index or ())} is {self.got}, but should be {self.want}: "
            f"error {self.max_abs_error:.3g}, tolerance {self.tolerance:.3g}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: an error that is not finite is null, and such a value is text."""
        data = asdict(self) | {"index": None if self.index is None else list(self.index)}
        for key, value in data.items():
            if isinstance(value, float) and not math.isfinite(value):
                data[key] = str(value) if key in ("got", "want") else None
        return data


@dataclass(frozen=True)
class Fault:
    """The first layer that differs, and the stage of compilation that made it so."""

    stage: str
    layer: str
    operators: tuple[str, ...]
    source: str
    element: OutputCheck

    def to_dict(self) -> dict[str, Any]:
        element = self.element.to_dict()
        return {
            "stage": self.stage,
            "layer": self.layer,
            "operators": list(self.operators),
            "source": self.source,
            "tensor": self.element.name,
            **{key: element[key] for key in ("index", "got", "want", "max_abs_error")},
        }


@dataclass(frozen=True)
class Check:
    """The verdict on all outputs. Its figures are those of the worst one."""

    outputs: tuple[OutputCheck, ...]
    fault: Fault | None = None

    @property
    def worst(self) -> OutputCheck:
        """The output with the largest error, among the failed ones if there are any."""
        nothing = OutputCheck("outputs", passed=True, max_abs_error=0.0)
        return max(self.outputs, key=lambda o: (not o.passed, o.max_abs_error), default=nothing)

    @property
    def passed(self) -> bool:
        return self.worst.passed

    @property
    def max_abs_error(self) -> float:
        return self.worst.max_abs_error

    @property
    def tolerance(self) -> float:
        return self.worst.tolerance

    @property
    def reference_error(self) -> float | None:
        return self.worst.reference_error

    def describe(self) -> str:
        """One line for the terminal."""
        return self.worst.describe()

    def to_dict(self) -> dict[str, Any]:
        """The `check` field of a report."""
        return self.worst.to_dict() | {
            "outputs": [output.to_dict() for output in self.outputs],
            "fault": self.fault and self.fault.to_dict(),
        }


def compare_arrays(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> Check:
    """Check each wanted array against the output of that name, at the default tolerance."""
    return Check(
        tuple(
            compare_array(name, got[name], array, *default_tolerance(array))
            if name in got
            else mismatch(name, f"there is no such output; the outputs are {', '.join(got)}")
            for name, array in want.items()
        )
    )


def default_tolerance(want: np.ndarray) -> tuple[float, str]:
    """The tolerance for an array of this dtype and scale, and how it was derived."""
    if not is_floating(want):
        return 0.0, "equality"
    fraction = DEFAULT_TOLERANCES[want.dtype.name]
    return fraction * scale(want), f"{fraction:g} of the largest magnitude"


def mismatch(name: str, problem: str) -> OutputCheck:
    """The verdict on an output whose elements cannot be compared."""
    return OutputCheck(name, passed=False, max_abs_error=math.inf, problem=problem)


def compare_array(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: float, basis: str
) -> OutputCheck:
    """Floats must be within `tolerance`, with NaN and infinities in place; all else, equal."""
    if got.shape != want.shape:
        return mismatch(name, f"the shape is {list(got.shape)}, but should be {list(want.shape)}")
    if got.dtype.name != want.dtype.name:
        return mismatch(name, f"the dtype is {got.dtype.name}, but should be {want.dtype.name}")
    verdict = OutputCheck(name, True, 0.0, tolerance if is_floating(want) else 0.0, basis)
    if want.size == 0:
        return verdict
    errors = _errors(got.ravel(), want.ravel())
    worst = int(errors.argmax())
    return replace(
        verdict,
        passed=bool(errors[worst] <= verdict.tolerance),
        max_abs_error=float(errors[worst]),
        index=tuple(map(int, np.unravel_index(worst, want.shape))),
        got=got.item(worst),
        want=want.item(worst),
    )


def is_floating(array: np.ndarray) -> bool:
    """True for bf16 too, which numpy does not count as floating."""
    return array.dtype.name in DEFAULT_TOLERANCES


def ordinary(want: np.ndarray) -> np.ndarray:
    """Which elements set an array's scale: the finite ones that are not an attention mask.

    A mask value, such as -1e9, would otherwise widen the tolerance until anything passed.
    """
    magnitudes = np.abs(want.astype(np.float64))
    finite = np.isfinite(magnitudes)
    small = magnitudes < min(_MASK_MAGNITUDE, float(ml_dtypes.finfo(want.dtype).max)) / 2
    gap = magnitudes[finite & ~small].min(initial=np.inf) / _MASK_GAP
    return small if small.any() and magnitudes[small].max() < gap else finite


def scale(want: np.ndarray) -> float:
    """The largest ordinary magnitude."""
    return float(np.abs(want[ordinary(want)].astype(np.float64)).max(initial=0.0))


def rounding_step(dtype: np.dtype, magnitude: float) -> float:
    """The distance between neighbouring values of `dtype` at this magnitude."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = math.frexp(max(magnitude, float(info.smallest_normal)))
    return math.ldexp(float(info.eps), exponent - 1)


def distance(values: np.ndarray, exact: np.ndarray, where: np.ndarray) -> float:
    """The largest finite difference among the chosen elements."""
    if values.shape != exact.shape:
        return 0.0
    with np.errstate(invalid="ignore"):
        differences = np.abs(values[where].astype(np.float64) - exact[where])
    return float(differences[np.isfinite(differences)].max(initial=0.0))


def _errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    wide_got, wide_want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(wide_got - wide_want)
    if not is_floating(want):
        return np.maximum(errors, got != want)  # float64 cannot tell large integers apart
    errors[np.isnan(errors)] = np.inf
    errors[(wide_got == wide_want) | (np.isnan(wide_got) & np.isnan(wide_want))] = 0
    masks = np.flatnonzero(np.isfinite(wide_want) & ~ordinary(want))
    allowed = _MASK_STEPS * float(ml_dtypes.finfo(want.dtype).eps) * np.abs(wide_want[masks])
    errors[masks[errors[masks] <= allowed]] = 0
    return errors
