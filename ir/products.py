"""The arithmetic of a one-hot product, in which a row that is not picked has no effect at all."""

from collections.abc import Callable

import numpy as np

Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]


def skipping_zeros(multiply: Multiply, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return the sums of products that `multiply` gives, with 0 for zero times an infinity or a
    NaN.
    """
    with np.errstate(all="ignore"):
        sums = multiply(lhs, rhs)
        if not np.isnan(sums).any():
            return sums

        def meet(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return multiply(left.astype(sums.dtype), right.astype(sums.dtype)) > 0

        sums = multiply(np.where(np.isfinite(lhs), lhs, 0), np.where(np.isfinite(rhs), rhs, 0))
        sums[meet(np.isnan(lhs), rhs != 0) | meet(lhs != 0, np.isnan(rhs))] = np.nan
        for left_sign, right_sign in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            left, right = lhs * left_sign, rhs * right_sign
            is_infinite = meet(left == np.inf, right > 0) | meet(left > 0, right == np.inf)
            sums[is_infinite] += left_sign * right_sign * np.inf
        return sums
