"""Passes Python values to machine code, as one flat list of 64-bit words.

An integer is one word. An array is its address and then its shape. A tuple is its items in turn.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np


class ArrayLayout(NamedTuple):
    dtype: np.dtype
    dimensions: int


class TupleLayout(NamedTuple):
    names: tuple[str, ...]  # empty for a plain tuple
    items: tuple["Layout", ...]


Layout: TypeAlias = ArrayLayout | TupleLayout | None  # None is an integer


def flatten(value: Any, words: list[int]) -> Layout:
    """Append a value to `words`, and return the layout that compiled code reads it by."""
    if isinstance(value, np.ndarray) and value.flags.c_contiguous:
        words += (value.ctypes.data, *value.shape)
        return ArrayLayout(value.dtype, value.ndim)
    if isinstance(value, tuple):
        items = tuple([flatten(item, words) for item in value])
        return TupleLayout(getattr(value, "_fields", ()), items)
    if isinstance(value, int | np.integer):
        words.append(int(value))
        return None
    raise TypeError(f"Compiled code takes integers, contiguous arrays and tuples, not {value!r}.")


def word_count(layout: Layout) -> int:
    if isinstance(layout, TupleLayout):
        return sum(map(word_count, layout.items))
    return 1 + layout.dimensions if layout else 1
