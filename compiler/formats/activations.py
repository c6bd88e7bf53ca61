"""Quantising on chip: with one scale that was measured before, or with one for each block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import frexp

import numpy as np

from npucc.compiler.formats.sides import Side, add
from npucc.compiler.formats.weights import SMALLEST_SCALE, element_of, stored_shifts
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.scalars import Scalar, apply
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.formats import Element, Encoding, Format
from npucc.ir.graph import Access, LazyArray
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

_FLOAT_HEADROOM = 8  # other inputs than the example may be so much larger, at no loss of precision
_BLOCK, _WORD, _PLACE = "block", "word", "place"


def scale_for(peak: Callable[[], float] | None, element: Element, headroom: float = 1) -> LazyArray:
    """Give the one scale of a tensor with this largest magnitude. A float's is a power of two."""

    def scale() -> np.ndarray:
        assert peak is not None
        step = (peak() or element.largest / _FLOAT_HEADROOM) / element.largest
        if element.dtype.is_float:
            return np.asarray(2.0 ** frexp(step * _FLOAT_HEADROOM)[1], np.float32)
        return np.asarray(max(step * headroom, SMALLEST_SCALE), np.float32)

    return scale if peak else None


def nearest(x: Scalar, element: Element) -> Scalar:
    code = apply(element.rounding, x)
    if element.dtype is DType.I8:
        return apply("min", apply("max", code, -int(element.largest)), int(element.largest))
    return code


def reciprocal(b: Builder, scale: View) -> Access:
    return at(b.pointwise(lambda each: 1 / each, scale, dtype=DType.F32), [])


def with_one_scale(b: Builder, side: Side, form: Format, scale: View) -> View:
    """Give the side's codes."""
    operands, element = [side.source, reciprocal(b, scale)], form.element
    return side.mapped(b, lambda x, by: nearest(x * by, element), operands, element.dtype)


def rescaled(
    b: Builder, side: Side, codes: Access, scale: View, form: Format, dtype: DType
) -> View:
    return side.mapped(b, lambda x, by: x * by, [codes, at(scale, [])], dtype, Encoding((form,)))


@dataclass(frozen=True)
class Blocks:
    """A side's codes and scales, with its loop `along` cut into blocks of words."""

    form: Format
    loops: dict[str, int]
    codes: Access
    scales: Access


def in_blocks(b: Builder, side: Side, along: str, block: int, length: int, form: Format) -> Blocks:
    """Quantise as the OCP's MX formats do: a block's scale follows its largest exponent."""
    element, outer = form.element, {x: n for x, n in side.loops.items() if x != along}
    places = 2 if element.bits == 4 and block % 2 == 0 else 1
    of_blocks = outer | {_BLOCK: length // block}
    of_words = of_blocks | {_WORD: block // places}

    def source(position: Affine) -> Access:
        return side.source.rewrite({along: Affine.of(_BLOCK) * block + position}, {})

    def made(loops: dict[str, int], dtype: DType) -> Access:
        return at(b.new([*loops.values()], dtype), loops)

    def scale(peak: Scalar) -> Scalar:
        power = apply("binade", apply("max", peak, SMALLEST_SCALE))
        return power * 2.0 ** (1 - frexp(element.largest)[1])

    def word(by: Scalar, *parts: Scalar) -> Scalar:
        codes = [nearest(x * by, element) for x in parts]
        if element.bits == 8:
            return codes[0]
        low, *high = (apply("e2m1_code", each) for each in codes)
        return low + high[0] * 16 if high else low

    peaks, inverses = made(of_blocks, DType.F32), made(of_blocks, DType.F32)
    scales, codes = made(of_blocks, DType.F8E8M0), made(of_words, element.dtype)
    of_elements, whole = of_blocks | {_PLACE: block}, [source(Affine.of(_PLACE))]
    add(b, of_elements, lambda x: apply("abs", x), whole, peaks, side.bounds, None, Combiner.MAX)
    add(b, of_blocks, scale, [peaks], scales, side.bounds)
    add(b, of_blocks, lambda each: 1 / each, [scales], inverses, side.bounds)
    parts = [source(Affine.of(_WORD) * places + place) for place in range(places)]
    add(b, of_words, word, [inverses, *parts], codes, side.bounds)
    return Blocks(form, of_words | {_PLACE: places}, codes, scales)


def from_blocks(b: Builder, side: Side, along: str, blocks: Blocks, dtype: DType) -> Access:
    """Give an access to what the blocks stand for."""
    element, loops = blocks.form.element, blocks.loops
    *outer, _, _, _ = loops
    split = b.new([*loops.values()], dtype)
    shift = stored_shifts(b, element, _PLACE) if loops[_PLACE] > 1 else None

    def value(code: Scalar, scale: Scalar, shift: Scalar | None) -> Scalar:
        return element_of(code, element, shift) * scale

    operands, encoding = [blocks.codes, blocks.scales, shift], Encoding((blocks.form,))
    add(b, loops, value, operands, at(split, loops), side.bounds, encoding)
    length = loops[_BLOCK] * loops[_WORD] * loops[_PLACE]
    joined = replace(split, shape=(*split.shape[:-3], length), strides=(*split.strides[:-3], 1))
    return side.read(joined, [*outer, along])
