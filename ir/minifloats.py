"""Rounding to floats of a few bits. The results stay in the type that was given."""

import numpy as np

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nearest(x: np.ndarray, mantissa_bits: int, least_exponent: int, largest: float) -> np.ndarray:
    """Round to nearest, with ties to even. What is too large becomes the largest number."""
    x = np.clip(x, -largest, largest)
    step = np.maximum(np.frexp(x)[1] - 1, least_exponent) - mantissa_bits
    return np.ldexp(np.rint(np.ldexp(x, -step)), step)


def binade(x: np.ndarray) -> np.ndarray:
    """Give the greatest power of two that is not above a positive number."""
    return np.where(np.isfinite(x) & (x != 0), np.ldexp(np.sign(x), np.frexp(x)[1] - 1), x)


def e2m1_code(x: np.ndarray) -> np.ndarray:
    """Give the code, from 0 to 15, of a number that E2M1 holds."""
    return (np.searchsorted(E2M1_VALUES[:7], np.abs(x)) + 8 * np.signbit(x)).astype(x.dtype)


def e2m1_value(code: np.ndarray) -> np.ndarray:
    """Give the number that the low four bits of a whole number stand for."""
    return E2M1_VALUES.astype(code.dtype)[code.astype(np.int64) & 15]
