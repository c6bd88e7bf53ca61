"""Comparing computed arrays with wanted ones, element by element. This needs no torch."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from npucc.tools.checking.verdicts import Check, OutputCheck, mismatch, unlike

DEFAULT_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
DEFAULT_TOLERANCES |= dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"), 0.125)
"""The allowed error as a fraction of an array's scale, where no model is at hand."""

ALL_NAN = "every element is NaN, as it should be, so there is no value to judge"

_MASK_GAP = 200  # a mask is this many times larger than the largest other element
_LEAST_MASK = 1000
_MASK_STEPS = 4
_SAMPLE = 4096
_TYPICAL_OVER_LOW = 8  # a normal distribution's deviation, over the lowest tenth of its magnitudes


def is_floating(array: np.ndarray) -> bool:
    """Say whether an array holds floats, bf16 included, which numpy does not count as one."""
    return array.dtype.name in DEFAULT_TOLERANCES


def epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def distances(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Give each element's error: 0 for the same infinity or two NaNs, and infinite for one NaN."""
    with np.errstate(all="ignore"):
        if want.dtype.kind in "biu":  # float64 cannot tell large integers apart
            return np.asarray(np.maximum(abs(got.astype(np.float64) - want), got != want))
        errors = np.asarray(got - want)
        np.abs(errors, out=errors)
    if np.isnan(errors.max(initial=0)):
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        errors = np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))
    return errors


def verdict_on(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    errors: np.ndarray,
    tolerances: np.ndarray | float,
    basis: str,
) -> OutputCheck:
    """Pass if no error is above its tolerance, and describe the largest error that matters."""
    if not errors.size:
        return OutputCheck(name, True, 0.0, 0.0, basis)
    is_wrong = errors > tolerances
    passed = not is_wrong.any()
    position = (errors if passed else np.where(is_wrong, errors, 0)).argmax()
    index = tuple(map(int, np.unravel_index(position, errors.shape)))
    if not np.isfinite(np.broadcast_to(tolerances, errors.shape)[index]):
        errors = np.where(np.isfinite(tolerances), errors, 0)
        return verdict_on(name, got, want, errors, np.nan_to_num(tolerances, posinf=0), basis)
    tolerance = float(np.broadcast_to(tolerances, errors.shape)[index])
    values = {"got": got[index].item(), "want": want[index].item()}
    return OutputCheck(name, passed, float(errors[index]), tolerance, basis, index=index, **values)


def typical_magnitude(array: np.ndarray) -> float:
    """Estimate the size of an array's elements in a way that masks and outliers do not sway."""
    step = max(array.size // _SAMPLE, 1)
    if step > 1:
        array = array.flat[np.random.default_rng(0).integers(0, array.size, _SAMPLE)]
    magnitudes = np.unique(np.abs(array.astype(np.float64)))
    magnitudes = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    if not len(magnitudes):
        return 0.0
    return float(min(magnitudes[len(magnitudes) // 10] * _TYPICAL_OVER_LOW, magnitudes[-1]))


def scale(want: np.ndarray) -> float:
    """Give the largest finite magnitude that is not a mask, such as -1e4 or -1e9.

    A mask lies far above all other elements, and would widen a tolerance until anything passed.
    """
    magnitudes = np.abs(want.astype(np.float64))
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    small = float(magnitudes[magnitudes < _LEAST_MASK].max(initial=0))
    large = np.unique(magnitudes[magnitudes >= _LEAST_MASK])
    steps = np.concatenate(([small], large)) if small or not len(large) else large
    gaps = np.flatnonzero(steps[1:] > steps[:-1] * _MASK_GAP)
    return float(steps[gaps[0] if len(gaps) else -1])


def compare_within(
    name: str, got: np.ndarray, want: np.ndarray, tolerance: float, basis: str
) -> OutputCheck:
    """Hold floats to one tolerance, and masks to a few rounding steps of their own size."""
    wide = want.astype(np.float64)
    own_steps = np.where(np.isfinite(wide), _MASK_STEPS * epsilon(got.dtype) * np.abs(wide), 0)
    errors = distances(got.astype(np.float64), wide)
    return verdict_on(name, got, want, errors, np.maximum(own_steps, tolerance), basis)


def compare_arrays(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> Check:
    """Check each wanted array against the output of that name, at the default tolerance."""
    if not want:
        return Check((OutputCheck("outputs", None, 0.0, problem="no array is expected"),))
    return Check(
        tuple(
            _compare_array(name, got[name], array)
            if name in got
            else mismatch(name, f"there is no such output; the outputs are {', '.join(got)}")
            for name, array in want.items()
        )
    )


def _compare_array(name: str, got: np.ndarray, want: np.ndarray) -> OutputCheck:
    if problem := unlike(name, got, want.shape, want.dtype):
        return problem
    if not is_floating(want):
        return verdict_on(name, got, want, distances(got, want), 0.0, "equality")
    fraction = DEFAULT_TOLERANCES[want.dtype.name]
    basis = f"{fraction:g} of the largest magnitude"
    verdict = compare_within(name, got, want, fraction * scale(want), basis)
    return verdict.unjudged(ALL_NAN) if is_all_nan(want) else verdict


def is_all_nan(array: np.ndarray) -> bool:
    return bool(array.size and array.flat[0] != array.flat[0] and np.isnan(array).all())
